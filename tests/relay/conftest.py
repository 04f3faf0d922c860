import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest


class OldTvm:
    """One process of TVM 0.19 for all the tests, since it is slow to start."""

    def __init__(self, python, folder):
        self.folder = folder
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        self.process = subprocess.Popen(
            [python, Path(__file__).with_name("old_tvm.py")],
            env=environment | {"TOPHUB_LOCATION": "NONE", "TVM_NUM_THREADS": "1"},
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def ask(self, request):
        """All that it printed if the request failed, else None."""
        print(json.dumps(request), file=self.process.stdin, flush=True)
        printed = []
        for line in self.process.stdout:
            if line.startswith("reply "):
                failure = json.loads(line.removeprefix("reply "))
                return failure and "".join([*printed, str(failure)])
            printed.append(line)
        return "".join([*printed, "TVM 0.19 exited"])

    def run(self, text, *inputs, has_floats=False):
        """By its own `tvmc compile` and `tvmc run`, with the shapes that the program's first comment gives."""
        shapes = re.search(r'--input-shapes "(.*)"', text)[1]
        (self.folder / "model.relay").write_text(text)
        np.savez(
            self.folder / "in.npz",
            **dict(zip(re.findall(r"(\w+):", shapes), map(np.asarray, inputs), strict=True)),
        )
        # This build of TVM writes invalid debug information for the float variables that CSE makes.
        options = ["--pass-config", "tir.disable_cse_tir=true"] * has_floats
        for command in (
            [
                "compile",
                "model.relay",
                "--target",
                "llvm",
                *options,
                "--input-shapes",
                shapes,
                "-o",
                "module.tar",
            ],
            ["run", "module.tar", "-i", "in.npz", "-o", "out.npz"],
        ):
            failure = self.ask(command)
            assert failure is None, f"{failure[:1500]}\n...\n{failure[-1500:]}"
        with np.load(self.folder / "out.npz") as outputs:
            return [outputs[f"output_{index}"] for index in range(len(outputs))]


@pytest.fixture(scope="session")
def old_tvm(tmp_path_factory):
    python = os.environ.get("RELAY_PYTHON")
    if not python:
        pytest.skip("set RELAY_PYTHON to the python of an environment with TVM 0.19; scripts/test makes one")
    old = OldTvm(os.path.abspath(python), tmp_path_factory.mktemp("relay"))
    with old.process:
        yield old
