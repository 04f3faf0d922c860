"""The pool against C's memory model, which is as weak as Arm's. Neither x86 nor QEMU on it would show a fault."""

import shutil
import subprocess
from pathlib import Path

import pytest
from tvm_ffi import libinfo

from bridge import runtime

WEAKENED = {
    "the offer": (
        "atomic_exchange(&each->state, OFFERED)",
        "atomic_exchange_explicit(&each->state, OFFERED, 0)",
    ),
    "the finish": ("atomic_exchange(&self->state, IDLE)", "atomic_exchange_explicit(&self->state, IDLE, 0)"),
}


def sanitized(folder, old="", new=""):
    sources = shutil.copytree(Path(runtime.__file__).with_name("c"), folder / "c") / "library"
    text = (sources / "pool.c").read_text()
    assert old in text
    (sources / "pool.c").write_text(text.replace(old, new))
    includes = [
        f"-I{each}" for each in (sources, libinfo.find_include_path(), libinfo.find_dlpack_include_path())
    ]
    program, flags = Path(__file__).with_name("pool_race.c"), ["-O1", "-D_GNU_SOURCE", "-fsanitize=thread"]
    subprocess.run(["gcc", *flags, *includes, program, "-o", folder / "race"], check=True)
    # The sanitizer cannot run where addresses are randomized widely.
    return subprocess.run(["setarch", "-R", folder / "race"], capture_output=True, text=True, timeout=120)


def test_there_is_no_race(tmp_path):
    done = sanitized(tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("name", WEAKENED)
def test_a_relaxed_order_would_be_one(tmp_path, name):
    assert "data race" in sanitized(tmp_path, *WEAKENED[name]).stderr
