"""Inputs and expected results, in a form that travels to the GPU machine. It needs only NumPy."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from bridge.runtime.formats.manifest import TensorSpec

Expected = dict[str, Any]
WRONG = "WRONG"
_SAMPLE = 2**12
"""How many of an output's numbers are held to its tolerance. A digest stands for all of them."""
_EXACT_SAMPLE = 2**7
"""With no tolerance the digest decides, and these only say how far off a wrong output is."""


def make_inputs(name: str, specs: Sequence[TensorSpec]) -> list[np.ndarray]:
    """The same bits on every machine, from the generator whose stream NumPy has frozen."""
    random = np.random.RandomState(0)
    spread = 1 if name == "siren" else 3**0.5  # As wide as the data that the workload is calibrated on.
    return [
        random.uniform(-spread, spread, spec.shape).astype("float32")
        if spec.dtype == "float32"
        else random.randint(256, size=spec.shape, dtype="uint8").view(spec.dtype)
        for spec in specs
    ]


@np.errstate(invalid="ignore")
def digest(output: np.ndarray) -> str:
    """All zeros are alike, and all NaNs."""
    if "float" in output.dtype.name:
        output = np.where(output != output, np.nan, output.astype("float64") + 0)
    return hashlib.sha256(output.tobytes()).hexdigest()


@np.errstate(invalid="ignore")
def sample(output: np.ndarray) -> np.ndarray:
    flat = output.ravel()
    picked = flat if flat.size <= _SAMPLE else flat[np.random.RandomState(0).randint(flat.size, size=_SAMPLE)]
    return picked.astype("float64")


def distance(values: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(values - expected) / np.linalg.norm(expected))


def expecting(output: np.ndarray, tolerance: float) -> Expected:
    """With no tolerance, only the same bits will do."""
    kept = sample(output)[: _SAMPLE if tolerance else _EXACT_SAMPLE]
    return {"digest": digest(output), "tolerance": tolerance, "sample": kept.tolist()}


def verdict(output: np.ndarray, expected: Expected) -> str:
    if digest(output) == expected["digest"]:
        return "identical"
    wanted = np.array(expected["sample"])
    found = sample(output)[: len(wanted)]
    is_finite = np.isfinite(wanted)
    if not np.array_equal(found[~is_finite], wanted[~is_finite], equal_nan=True):
        return f"{WRONG}: it has other infinities or NaNs"
    with np.errstate(all="ignore"):
        far = distance(found[is_finite], wanted[is_finite])
    return f"within {far:.2g}" if far < expected["tolerance"] else f"{WRONG}: {far:.2g} away"


def worst(verdicts: Sequence[str]) -> str:
    return min(
        verdicts, key=lambda each: (not each.startswith(WRONG), each == "identical"), default="identical"
    )
