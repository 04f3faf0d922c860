"""We install one name, so a user's own `targets` and `relay_ops` stay theirs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
JOB = """
import sys, torch, bridge, targets, relay_ops
from torch.ao.quantization import quantize_dynamic

model, x = quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(16, 8))), torch.randn(2, 5, 16)
bridge.compile(bridge.from_pytorch_quantized(model, x)).save("model.tar")
torch.testing.assert_close(bridge.load("model.tar")(x), model(x), atol=0.02, rtol=0)
assert targets.MINE and relay_ops.MINE
files = [vars(module).get("__file__") for name, module in sys.modules.items() if name.split(".")[0] == "bridge"]
assert all(file.startswith(sys.argv[1]) for file in files if file), files
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_main_job_beside_a_users_modules(tmp_path, route):
    clone, site, work = (tmp_path / name for name in ("clone", "site", "work"))
    shutil.copytree(
        ROOT, clone, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    )
    if route == "wheel":
        pip("wheel", clone, "--wheel-dir", tmp_path)
        (source,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        source = f"git+{clone.as_uri()}"
    pip("install", source, "--target", site)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "bridge"}
    work.mkdir()
    for name, text in (("targets", "MINE = 1"), ("relay_ops", "MINE = 1"), ("job", JOB)):
        (work / f"{name}.py").write_text(text)
    for command in (["job.py", site], ["-m", "bridge", "run", "model.tar"]):
        subprocess.run(
            [sys.executable, *command], cwd=work, env=os.environ | {"PYTHONPATH": str(site)}, check=True
        )
