"""What a QNN op is, and how it becomes a Relax op.

An op is a frozen dataclass. Its fields are the call's attributes, and calling it builds the call.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, te, tirx

from bridge.relay_ops.quantization import Quantization
from bridge.relay_ops.sizes import Shape, from_tir
from bridge.relay_ops.traits import TRAITS, Trait


class Type(NamedTuple):
    shape: Shape
    dtype: str

    @staticmethod
    def of(value: relax.Expr) -> Type:
        return Type(tuple(map(from_tir, value.ty.shape)), str(value.ty.dtype))


@dataclasses.dataclass(frozen=True, eq=False)
class QnnOp:
    name: ClassVar[str]
    result_type: ClassVar[Callable[..., Type]]
    """The type rule: operand types to result type. Raises TypeError for operands it cannot take."""
    reference: ClassVar[Callable[..., np.ndarray]]
    """The NumPy definition, whose bits every target gives."""
    lower: ClassVar[Callable[..., te.Tensor]]
    """The portable lowering: operands, then `constants`, to a tensor expression."""
    traits: ClassVar[Trait] = Trait.NONE

    @property
    def symbol(self) -> str:
        return self.name.replace(".", "_")

    def constants(self) -> list[np.ndarray]:
        """What the lowering reads besides operands. Passed as arguments, so that layers share code."""
        return []

    def legalize(self, builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        arguments = [*call.args, *map(constant, self.constants())]
        return builder.call_te(self.lower, *arguments, primfunc_name_hint=self.symbol)

    def __call__(self, *operands: relax.Expr) -> relax.Call:
        attrs: dict[str, Any] = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Quantization):
                attrs |= {f"{field.name}_{key}": part for key, part in vars(value).items()}
            else:
                attrs[field.name] = value
        encoded = {key: _encode(value) for key, value in attrs.items() if value is not None}
        return relax.Call(tvm.ir.Op.get(self.name), operands, tvm.ir.make_node("ir.DictAttrs", **encoded))

    @classmethod
    def from_call(cls, call: relax.Call) -> Self:
        attrs = {str(key): _decode(value) for key, value in call.attrs.items()}
        values = {}
        for field in dataclasses.fields(cls):
            value = attrs.get(field.name)
            if field.type in (Quantization, "Quantization"):
                parts = (f"{field.name}_{part.name}" for part in dataclasses.fields(Quantization))
                value = Quantization.of(*map(attrs.get, parts))  # type: ignore[arg-type]
            elif field.type in (np.ndarray, "np.ndarray") and not isinstance(value, np.ndarray):
                value = np.array(value, "float32" if isinstance(value, float) else "int32")
            values[field.name] = value
        return cls(**values)

    def require(self, holds: bool, what: str) -> None:
        if not holds:
            raise TypeError(f"{self.name} takes {what}")


OPS: dict[str, type[QnnOp]] = {}
OpClass = TypeVar("OpClass", bound=type[QnnOp])


def register(cls: OpClass) -> OpClass:
    def infer_type(call: relax.Call, _context: object = None) -> relax.TensorType:
        return relax.TensorType(*cls.from_call(call).result_type(*map(Type.of, call.args)))

    def legalize(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        return cls.from_call(call).legalize(builder, call)

    tvm_ffi.get_global_func("ir.RegisterOp")(cls.name, cls.__doc__)
    op = tvm.ir.Op.get(cls.name)
    op.set_attr("FPurity", True)
    op.set_attr("FInferType", infer_type)
    op.set_attr("FLegalize", legalize)
    OPS[cls.name], TRAITS[cls.name] = cls, cls.traits
    return cls


def constant(array: np.ndarray | np.generic) -> relax.Expr:
    """A Relax constant of exactly the array's dtype."""
    return relax.const(tvm.runtime.tensor(np.asarray(array, order="C")))


def extents(tensor: te.Tensor) -> Shape:
    return tuple(map(from_tir, tensor.shape))


def broadcast_load(tensor: te.Tensor, index: Sequence[tirx.Expr]) -> tirx.Expr:
    shape = extents(tensor)
    trailing = index[len(index) - len(shape) :]
    return tensor(*(0 if extent == 1 else at for extent, at in zip(shape, trailing, strict=True)))


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.item() if value.ndim == 0 else tvm.runtime.tensor(np.ascontiguousarray(value))
    return value


def _decode(value: Any) -> Any:
    if isinstance(value, tvm.runtime.Tensor):
        return value.numpy()
    if isinstance(value, tvm_ffi.Array):
        return tuple(int(item) for item in value)
    return str(value) if isinstance(value, str) else value
