"""Write down each test's calls and what the shim made of them, for benchmarks/gpu to repeat on a card."""

import hashlib
import json
import re
from pathlib import Path

import numpy as np

from benchmarks.gpu.cases import expecting
from bridge.relay_ops.errors import InputError

# A card's own approximations, and its order of adding 16-bit products.
_INEXACT = re.compile(rb"ex2\.approx|m16n8k16|[ (](?:exp|log|a?sin|a?cos|a?tan|erf|pow|rsqrt)\w*\(")
_TOLERANCE = 5e-3


class Recorder:
    def __init__(self, shim, folder, test):
        self._shim, self._folder, self._test, self._count = shim, folder, test, 0

    def run(self, artifact, inputs):
        return self.session(artifact, [inputs])[0]

    def session(self, artifact, calls):
        try:
            found = self._shim.session(artifact, calls)
        except InputError:
            self._write(artifact, calls, [[]] * len(calls), raises=True)
            raise
        tolerance = _TOLERANCE * bool(_INEXACT.search(artifact.library))
        self._write(artifact, calls, [[expecting(y, tolerance) for y in done.outputs] for done in found])
        return found

    def _write(self, artifact, calls, expected, raises=False):
        if not artifact.manifest.cuda_code:
            return  # It needs TVM.
        self._count += 1
        name = f"{self._test} {self._count}"
        path = Path(self._folder, f"test{hashlib.sha256(name.encode()).hexdigest()[:12]}.tar")
        artifact.write(path)
        arrays = {
            f"{call} {at}": x.view(f"u{x.itemsize}")
            for call, given in enumerate(calls)
            for at, x in enumerate(given)
        }
        np.savez(path.with_suffix(".npz"), **arrays)
        case = {"name": name, "file": path.name, "calls": expected, "raises": raises}
        path.with_suffix(".case.json").write_text(json.dumps(case))
