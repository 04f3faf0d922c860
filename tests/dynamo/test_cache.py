"""The cache on disk, and the options that set it."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bridge
from bridge.dynamo import backend
from bridge.frontend.pytorch.custom_ops import DEFINITIONS
from tests.dynamo.models import Around, Layer, check, compiled, needs_entry_point

X = torch.linspace(-3, 3, 32).view(4, 8)

SCRIPT = """
import sys, torch, torch.ao.quantization.fx._decomposed

ops, codes = torch.ops.quantized_decomposed, (0.125, 0, -128, 127, torch.int8)

def model(x):
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *codes), *codes).lgamma()

x = torch.linspace(1, 3, 32)
assert "bridge" not in sys.modules
assert torch.equal(torch.compile(model, backend="tvm_qnn")(x), model(x))
print("bridge.runtime" in sys.modules, "tvm" in sys.modules)
"""


def afresh(model, x=X, **options):
    torch._dynamo.reset()
    check(compiled(model, options=options), model, x)


@needs_entry_point
def test_a_second_process_finds_the_backend_by_name_and_loads_no_compiler(cache_dir):
    exec(SCRIPT.replace('assert "bridge" not in sys.modules', ""), {})
    assert len(list(cache_dir.glob("*.tar"))) == 1
    root = Path(__file__).parents[2]
    second = subprocess.run([sys.executable, "-c", SCRIPT], cwd=root, capture_output=True, text=True)
    assert second.stdout == "True False\n", second.stderr


def test_the_key_has_the_code_the_weights_and_the_shapes(seen):
    model = Around(lambda m, x: m.a(x) * m.gain)
    model.gain = 2.0
    afresh(model)
    afresh(copy.deepcopy(model))
    assert (seen.compiled, len(seen.lines("from the cache"))) == (1, 1)
    model.gain = 2.5
    afresh(model)
    model.a.codes[3, 3] += 9
    afresh(model)
    afresh(model, X[:3])
    assert (seen.compiled, len(seen.runs)) == (4, 5)


def test_a_damaged_entry_is_replaced(cache_dir, seen):
    model = Layer()
    afresh(model)
    for suffix, damage in [
        ("tar", lambda data: data[:5000] + b"?" * 9 + data[5009:]),
        ("json", lambda _: b"["),
    ]:
        [path] = cache_dir.glob(f"*.{suffix}")
        path.write_bytes(damage(path.read_bytes()))
        afresh(model)
    afresh(model)
    assert (seen.compiled, len(seen.runs)) == (3, 4)


def test_the_least_recently_used_entry_goes(cache_dir, seen):
    first, second, third = Layer(), Layer(), Layer()
    afresh(first)
    room = sum(path.stat().st_size for path in cache_dir.iterdir()) * 5 // 2
    foreign, draft = cache_dir / "notes.json", cache_dir / ".0123456789abcdef.partial"
    for path in (foreign, draft):
        path.write_bytes(bytes(room))
        os.utime(path, (0, 0))
    for model in (second, first, third, first):
        afresh(model, cache_bytes=room)
    assert seen.compiled == 3 and len(list(cache_dir.glob("*.tar"))) == 2
    assert foreign.exists() and not draft.exists()


def test_a_folder_that_cannot_be_written_gives_a_warning(tmp_path, seen):
    (tmp_path / "file").touch()
    afresh(Layer(), cache_dir=tmp_path / "file" / "cache")
    assert seen.runs and seen.lines("Give it another 'cache_dir'")


def test_an_op_that_is_registered_later_is_compiled(cache_dir, seen):
    @torch.library.custom_op("dynamo_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    model = Around(lambda m, x: twice(m.a(x)))
    afresh(model)
    kept = set(cache_dir.iterdir())
    try:
        bridge.register_op(twice, lambda x: x + x)
        afresh(model)
    finally:
        DEFINITIONS.clear()
    assert len(seen.lines("in PyTorch")) == 1 and len(seen.runs) == 2
    assert set(cache_dir.iterdir()) == kept


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "max-autotune"}, "has no mode 'max-autotune'"),
        ({"options": {"cache": 1}}, "no option 'cache'. It takes cache_dir and cache_bytes"),
        ({"options": {"cache_dir": 1}}, "Give a path"),
        ({"options": {"cache_bytes": "1G"}}, "Give a positive integer"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(Layer(), backend=backend, **settings)(X)
