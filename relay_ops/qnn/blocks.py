"""Weights that have a scale for each block of codes: equation (8) of docs/arithmetic.md."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import te, tirx

from bridge.relay_ops.dtypes import HALF_DTYPES
from bridge.relay_ops.qnn.accumulation import exact_fma, exact_matmul
from bridge.relay_ops.qnn.base import QnnOp, Type, broadcast_load, register
from bridge.relay_ops.qnn.quantize import Dequantize
from bridge.relay_ops.quantization import Quantization
from bridge.relay_ops.traits import Trait

LONGEST_BLOCK = 256
"""Of a product. A block's integer sum is then exact in float32, and its unpacked weights fit the first cache."""


def _fits(parameters: Quantization, codes: Type) -> bool:
    if not parameters.block_size or parameters.axis is None or parameters.axis >= len(codes.shape):
        return False
    blocks = list(codes.shape)
    blocks[parameters.axis] = -(-blocks[parameters.axis] // parameters.block_size)
    return codes.dtype == parameters.dtype and tuple(blocks) == parameters.scale.shape


@register
@dataclass(frozen=True, eq=False)
class BlockDequantize(QnnOp):
    """`qnn.dequantize` for codes in blocks."""

    name = "qnn.block_dequantize"
    traits = Trait.DEQUANTIZES
    input: Quantization

    def result_type(self, codes: Type) -> Type:
        self.require(_fits(self.input, codes), f"{self.input.dtype} codes, with one scale for each block")
        return Type(codes.shape, "float32")

    def reference(self, codes: np.ndarray) -> np.ndarray:
        assert self.input.axis is not None and self.input.block_size
        block = np.arange(codes.shape[self.input.axis]) // self.input.block_size
        scale, zero = (each.take(block, self.input.axis) if each.ndim else each for each in self.constants())
        return (codes.astype("float32") - zero) * scale

    def constants(self) -> list[np.ndarray]:
        return [self.input.scale, self.input.zero_point.astype("float32")]

    def lower(self, codes: te.Tensor, scale: te.Tensor, zero: te.Tensor) -> te.Tensor:
        def element(*index: tirx.Expr) -> tirx.Expr:
            block = [
                at // self.input.block_size if n == self.input.axis else at for n, at in enumerate(index)
            ]
            return (codes(*index).astype("float32") - broadcast_load(zero, block)) * scale(*block)

        return te.compute(codes.shape, element, "block_dequantize")


def dequantize_op(parameters: Quantization) -> Dequantize | BlockDequantize:
    plain = parameters.without_blocks()
    return BlockDequantize(parameters) if plain is None else Dequantize(plain)


@register
@dataclass(frozen=True, eq=False)
class BlockDense(QnnOp):
    """(rows, depth) floats or int8 codes times the transpose of (units, depth) codes in blocks, in float32.

    Codes on the left may have a third operand: their own scales, (rows, blocks). Only a backend makes one of
    16-bit floats, and then gives up the order of the sums and may round each weight to that type.
    """

    name = "qnn.block_dense"
    traits = Trait.MATMUL
    kernel: Quantization

    @property
    def block_size(self) -> int:
        assert self.kernel.block_size
        return self.kernel.block_size

    def result_type(self, data: Type, weight: Type, scales: Type | None = None) -> Type:
        self.require(len(data.shape) == len(weight.shape) == 2, "matrices; reshape other ranks around it")
        self.require(data.shape[1] == weight.shape[1], "data and weights of one depth")
        self.require(
            _fits(self.kernel, weight) and self.kernel.axis == 1, "weights in blocks along their depth"
        )
        self.require(self.block_size <= LONGEST_BLOCK, f"blocks of at most {LONGEST_BLOCK}")
        self.require(weight.dtype in ("int8", "uint8"), "weights of at most 8 bits")
        if data.dtype not in ("float32", *HALF_DTYPES) or scales:
            self.require(data.dtype == "int8", "float data, or int8 codes")
            self.require(self.kernel.zero_point.dtype == "int32", "codes only with whole zero points")
        wanted = Type((data.shape[0], self.kernel.scale.shape[1]), "float32")
        self.require(scales in (None, wanted), "one float32 scale for each block of its data")
        return Type((data.shape[0], weight.shape[0]), "float32")

    def _centered_block(self, weight: np.ndarray, number: int) -> np.ndarray:
        """One block of every unit, less its zero point, as float32."""
        zeros = np.broadcast_to(self.kernel.zero_point, self.kernel.scale.shape)[:, number, None]
        return weight[:, self._block(number)].astype("float32") - zeros.astype("float32")

    def _block(self, number: int) -> slice:
        return slice(number * self.block_size, (number + 1) * self.block_size)

    def reference(self, data: np.ndarray, weight: np.ndarray, scales: np.ndarray | None = None) -> np.ndarray:
        result = np.zeros((len(data), len(weight)), "float32")
        for number, scale in enumerate(self.kernel.scale.T):
            left, right = data[:, self._block(number)], self._centered_block(weight, number).T
            if data.dtype == "int8":
                total = exact_matmul(left, right).astype("float32")
            else:
                total = np.zeros_like(result)
                for column, row in zip(left.T, right, strict=True):
                    total = exact_fma(column[:, None].astype("float32"), row, total)
            result = exact_fma(total, scale if scales is None else scales[:, number, None] * scale, result)
        return result

    def constants(self) -> list[np.ndarray]:
        return [self.kernel.scale, self.kernel.zero_point.astype("float32")]

    def lower(self, *tensors: te.Tensor) -> te.Tensor:
        """As plain loops, since a reduction has no defined order. Sums of codes are exact in float32 too."""
        (rows, depth), (units, blocks) = tensors[0].shape, self.kernel.scale.shape

        def body(inputs: Sequence[tirx.Var], outputs: Sequence[tirx.Var]) -> tirx.Stmt:
            data, weight, *own_scales, scale, zero = inputs
            total = tirx.decl_buffer((1,), "float32", "total", scope="local", layout=None)

            def add_block(i: tirx.Var, j: tirx.Var, block: tirx.Var) -> tirx.Stmt:
                first, by = block * self.block_size, scale[j, block]
                center = tirx.BufferLoad(zero, [j, block][: len(zero.shape)])

                def add_product(k: tirx.Var) -> tirx.Stmt:
                    left, right = data[i, first + k].astype("float32"), weight[j, first + k].astype("float32")
                    return _add_product(total, [0], left, right - center)

                return tirx.SeqStmt(
                    [
                        tirx.BufferStore(total, tirx.const(0, "float32"), [0]),
                        _loop(tirx.min(depth - first, self.block_size), add_product),
                        _add_product(
                            outputs[0], [i, j], total[0], own_scales[0][i, block] * by if own_scales else by
                        ),
                    ]
                )

            def element(i: tirx.Var, j: tirx.Var) -> tirx.Stmt:
                start = tirx.BufferStore(outputs[0], tirx.const(0, "float32"), [i, j])
                return tirx.SeqStmt([start, _loop(blocks, lambda block: add_block(i, j, block))])

            loops = _loop(units, lambda j: _loop(rows, lambda i: element(i, j)))
            return tirx.SeqStmt([tirx.AllocBuffer(total), loops])

        return te.extern([(rows, units)], list(tensors), body, name="block_dense", dtype="float32")


def _loop(extent: int | tirx.Expr, body: Callable[[tirx.Var], tirx.Stmt]) -> tirx.Stmt:
    at, count = tirx.Var("at", "int64"), tirx.IntImm("int64", extent) if isinstance(extent, int) else extent
    return tirx.For(at, tirx.IntImm("int64", 0), count, tirx.ForKind.SERIAL, body(at))


def _add_product(buffer: tirx.Var, index: list[tirx.Expr], a: tirx.Expr, b: tirx.Expr) -> tirx.Stmt:
    fused = tirx.call_llvm_pure_intrin("float32", "llvm.fma", a, b, tirx.BufferLoad(buffer, index))
    return tirx.BufferStore(buffer, fused, index)
