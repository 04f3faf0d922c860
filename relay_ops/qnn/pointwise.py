"""A QNN op that is declared by its formula alone."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, Self

import numpy as np
from tvm import relax, te, tirx

from bridge.relay_ops.formula import Formula, Step
from bridge.relay_ops.qnn.base import QnnOp, Type, broadcast_load, constant
from bridge.relay_ops.quantization import Quantization
from bridge.relay_ops.scalar import in_numpy, step_in_tir
from bridge.relay_ops.sizes import broadcast_shapes


@dataclasses.dataclass(frozen=True, eq=False)
class PointwiseOp(QnnOp):
    """Each element of the result depends only on that element of the broadcast operands.

    The type rule, the reference, the portable lowering and every backend's code all follow from `formula`.
    """

    formula: ClassVar[Callable[..., Step]]
    """One element of the result, from one of each operand, in the terms of `relay_ops.formula`."""
    check: ClassVar[Callable[..., None]] = lambda *_: None
    """Raises TypeError for operand types that the op cannot take."""

    @property
    def uniform(self) -> bool:
        """Whether the op treats all positions alike, having no per-channel parameter."""
        return not any(
            np.ndim(value.scale if isinstance(value, Quantization) else value)
            for value in (getattr(self, field.name) for field in dataclasses.fields(self))
        )

    def permuted(self, order: tuple[int, ...]) -> Self | None:
        """The same op on operands that are transposed by `order`, or None if it cannot follow them."""
        return self if self.uniform else None

    def traced(self, operands: Sequence[Type]) -> Formula:
        rank = max(len(operand.shape) for operand in operands)
        steps = (
            Step("operand", operand.dtype, value=index, rank=rank) for index, operand in enumerate(operands)
        )
        return Formula.of(self.formula(*steps))

    def result_type(self, *operands: Type) -> Type:
        self.check(*operands)
        formula, shape = self.traced(operands), broadcast_shapes(*(operand.shape for operand in operands))
        fits = all(
            array.ndim <= len(shape)
            and all(n in (1, extent) for n, extent in zip(array.shape[::-1], shape[::-1], strict=False))
            for array in formula.constants
        )
        self.require(fits, "one parameter for each channel")
        return Type(shape, formula.dtype)

    def reference(self, *operands: np.ndarray) -> np.ndarray:
        arrays = [np.asarray(operand) for operand in operands]
        return in_numpy(self.traced([Type(array.shape, array.dtype.name) for array in arrays]), *arrays)

    def legalize(self, builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        formula, count = self.traced([Type.of(operand) for operand in call.args]), len(call.args)
        lookups = [step for step in formula.steps if step.kind == "lookup"]

        def lower(*tensors: te.Tensor) -> te.Tensor:
            tables = dict(zip(lookups, tensors[len(tensors) - len(lookups) :], strict=True))

            def apply(step: Step, values: list[tirx.Expr]) -> tirx.Expr:
                if step in tables:
                    return tables[step][values[0].astype("int32") & 255]
                return step_in_tir(step, values)

            def element(*index: tirx.Expr) -> tirx.Expr:
                values = [broadcast_load(tensor, index) for tensor in tensors[: len(tensors) - len(lookups)]]
                return formula.evaluate(values[:count], values[count:], apply)

            return te.compute(Type.of(call).shape, element, "pointwise")

        arrays = [*formula.constants, *(step.value for step in lookups)]
        return builder.call_te(lower, *call.args, *map(constant, arrays), primfunc_name_hint=self.symbol)
