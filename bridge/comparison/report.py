"""The result of a comparison, and how its figures are measured."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from bridge.comparison.cuts import Cut
from bridge.relay_ops import qnn
from bridge.relay_ops.dtypes import is_float
from bridge.relay_ops.quantization import along
from bridge.tables import format_table, printable


@dataclass(frozen=True)
class LayerResult:
    name: str
    op: str
    dtype: str
    identical: float
    """The share of codes that equal the source's."""
    max_steps: float
    """The largest difference. For a float result, a step is 1/255 of the range of the source's."""
    saturated: float | None
    """The share of our codes at an end of their range, other than a real zero. None for a float result."""
    native: bool
    """False if the source's value is from PyTorch's float ops, for want of a kernel of its own."""


@dataclass(frozen=True)
class OutputResult:
    max_error: float
    relative_error: float
    """The norm of the difference over the norm of the source's output."""


@dataclass(frozen=True)
class Comparison:
    source: str
    """What computed the values that we are compared with."""
    tolerance: float
    layers: tuple[LayerResult, ...]
    outputs: tuple[OutputResult, ...]
    """Of the whole model, run from its inputs."""

    @property
    def first_disagreement(self) -> LayerResult | None:
        return next((layer for layer in self.layers if layer.max_steps > self.tolerance), None)

    @property
    def ok(self) -> bool:
        return self.first_disagreement is None

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, which has no infinity: such an error is None."""
        first = self.first_disagreement
        fields = asdict(self, dict_factory=lambda pairs: {k: None if v == np.inf else v for k, v in pairs})
        return fields | {"ok": self.ok, "first_disagreement": first and first.name}

    def __str__(self) -> str:
        rows = [
            [
                (layer.name or "-") + " *" * (not layer.native),
                layer.op,
                layer.dtype,
                _percent(layer.identical),
                f"{layer.max_steps:.3g}",
                "-" if layer.saturated is None else _percent(layer.saturated),
            ]
            for layer in self.layers
        ]
        lines = [f"Source: {self.source}", ""]
        lines += [
            format_table(["layer", "op", "result", "identical", "steps", "saturated"], rows, (3, 4, 5)),
            "",
        ]
        if not all(layer.native for layer in self.layers):
            lines += ["* Compared with PyTorch's float ops between quantize and dequantize.", ""]
        lines += [
            f"End to end, output_{index}: relative error {output.relative_error:.3g}, largest {output.max_error:.3g}"
            for index, output in enumerate(self.outputs)
        ]
        limit = f"{self.tolerance:g} step{'s' * (self.tolerance != 1)}"
        if first := self.first_disagreement:
            verdict = (
                f"First layer off by more than {limit}: {printable(first.name)} ({first.max_steps:.3g})."
            )
        else:
            verdict = f"Every layer is within {limit}."
        return "\n".join([*lines, verdict])


def _percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{np.floor(share * 10000) / 100:.2f}%"


def _differences(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Equal infinities and NaNs agree. One on a single side is infinitely wrong."""
    ours, theirs = found.astype("float64"), expected.astype("float64")
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
    return np.where((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)), 0, gaps)


def layer_result(cut: Cut, found: np.ndarray) -> LayerResult:
    steps, saturated = _differences(found, cut.expected), None
    if is_float(found.dtype):
        finite = cut.expected[np.isfinite(cut.expected)].astype("float64")
        steps = steps / max((finite.max(initial=0) - finite.min(initial=0)) / 255, np.finfo("float32").tiny)
    elif isinstance(cut.node.qnn, qnn.Quantize):
        codes = cut.node.qnn.output
        is_zero = found == along(codes.zero_point, codes.axis, found.ndim)
        saturated = float((((found == codes.low) | (found == codes.high)) & ~is_zero).mean())
    identical, worst = float((steps < 0.5).mean()), round(float(steps.max()) / cut.coarseness, 3)
    return LayerResult(cut.layer, cut.op, cut.node.dtype, identical, worst, saturated, cut.is_native)


def output_result(found: np.ndarray, expected: np.ndarray) -> OutputResult:
    gaps, size = (
        _differences(found, expected),
        np.linalg.norm(expected[np.isfinite(expected)].astype("float64")),
    )
    return OutputResult(float(gaps.max()), float(np.linalg.norm(gaps) / max(size, np.finfo("float32").tiny)))
