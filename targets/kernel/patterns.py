"""The ops that targets have kernels for."""

import enum
from collections.abc import Callable

from bridge.relay_ops import qnn
from bridge.relay_ops.dtypes import HALF_DTYPES, stored_as
from bridge.relay_ops.ir.elementwise import may_trap, relax_formula
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.views import axes_of
from bridge.relay_ops.quantization import BYTE_DTYPES
from bridge.relay_ops.sizes import is_open
from bridge.relay_ops.traits import Trait
from bridge.targets.kernel.pooling import pooling_of

DTYPES = ("float32", "float64", "int64", "int32", "int16", "uint16", "bool", *BYTE_DTYPES)


class Pattern(enum.Enum):
    """The kernels that a backend writes."""

    ELEMENTWISE = enum.auto()
    """No anchor: views and elementwise ops alone."""
    PRODUCT = enum.auto()
    ATTENTION = enum.auto()
    """A product of two activations, the softmax of its rows, and their product with a third."""
    SOFTMAX = enum.auto()
    LAYER_NORM = enum.auto()
    CHOOSE_PARAMS = enum.auto()
    POOL = enum.auto()
    ROW_REDUCTION = enum.auto()
    SCAN = enum.auto()
    CONCAT = enum.auto()
    TAKE = enum.auto()
    PAD = enum.auto()
    BAG = enum.auto()
    RECURRENCE = enum.auto()
    RESIZE = enum.auto()
    GRID_SAMPLE = enum.auto()


def is_elementwise(node: Node) -> bool:
    if not node.is_tensor or node.size == 0 or may_trap(node):
        return False
    if isinstance(node.qnn, qnn.PointwiseOp):
        return stored_as(node.dtype) in DTYPES
    formula = relax_formula(node)
    if formula is None:
        return False
    return {*(operand.dtype for operand in node.inputs), *(step.dtype for step in formula.steps)} <= set(
        DTYPES
    )


def half_of(node: Node) -> str:
    """The type of its operands, if it is a product of 16-bit floats that sums in float32."""
    is_product = node.has(Trait.PRODUCT) and node.dtype == "float32"
    return node.inputs[0].dtype if is_product and node.inputs[0].dtype in HALF_DTYPES else ""


def pattern_of(node: Node) -> Pattern | None:
    """The kernel that can take this op as its anchor."""
    dtypes = (*DTYPES, *HALF_DTYPES) if half_of(node) else DTYPES
    if not all(value.is_tensor and value.size and value.dtype in dtypes for value in (node, *node.inputs)):
        return None
    return next((pattern for pattern, matches in _MATCHERS if matches(node)), None)


def _is_matmul(node: Node) -> bool:
    if node.op == "matmul":
        dtype = half_of(node) or "float32"
        return node.dtype == "float32" and all(
            len(side.shape) >= 2 and side.dtype == dtype for side in node.inputs
        )
    takes_weights = node.op in ("qnn.dense", "qnn.block_dense")
    return node.op == "qnn.batch_matmul" or (takes_weights and node.inputs[1].is_constant)


def is_convolution(node: Node) -> bool:
    """Over two axes or three, with channels last and constant weights."""
    if node.op in ("nn.conv2d", "nn.conv3d"):
        layouts = (node.attrs.data_layout, node.attrs.kernel_layout)
        fits = layouts in (("NHWC", "OIHW"), ("NDHWC", "OIDHW")) and node.inputs[0].dtype == (
            half_of(node) or "float32"
        )
    else:
        fits = isinstance(node.qnn, qnn.Conv) and node.qnn.channels_last
    return fits and node.inputs[1].is_constant


def _is_softmax(node: Node) -> bool:
    if not node.has(Trait.SOFTMAX) or node.dtype != "float32":
        return False
    return int(node.attrs.axis) in (-1, len(node.shape) - 1)


def _is_layer_norm(node: Node) -> bool:
    if node.op != "nn.layer_norm" or node.dtype != "float32" or not (node.attrs.center and node.attrs.scale):
        return False
    rank, axes = len(node.shape), node.attrs.axes
    return [int(axis) % rank for axis in axes] == list(range(rank - len(axes), rank))


def _is_take(node: Node) -> bool:
    return node.op == "take" and node.attrs.axis is not None and node.attrs.mode in ("fast", "clip")


def _is_resize(node: Node) -> bool:
    if node.op != "image.resize2d" or node.dtype != "float32" or node.attrs.layout not in ("NCHW", "NHWC"):
        return False
    is_interpolated = node.attrs.method == "linear" or (
        node.attrs.method == "cubic" and not node.attrs.cubic_exclude
    )
    return is_interpolated and "tf_" not in node.attrs.coordinate_transformation_mode


def _is_grid_sample(node: Node) -> bool:
    return (
        node.op == "image.grid_sample"
        and len(node.shape) == 4
        and node.attrs.method != "bicubic"
        and node.dtype == "float32"
    )


def _is_recurrence(node: Node) -> bool:
    return isinstance(node.qnn, qnn.Recurrence) and all(each.is_constant for each in node.inputs[2:4])


def _is_scan(node: Node) -> bool:
    return node.op in ("cumsum", "cumprod") and node.dtype != "bool"


def _is_pool(node: Node) -> bool:
    if not node.has(Trait.POOL) or node.attrs.layout[-1] != "C":
        return False
    return node.dtype == "float32" or (node.dtype in BYTE_DTYPES and node.has(Trait.SELECTS))


def _is_reduction(node: Node) -> bool:
    """Over one run of neighbouring axes."""
    if not node.has(Trait.REDUCTION) or node.dtype == "bool" or (node.op == "mean" and "int" in node.dtype):
        return False
    axes = axes_of(node)
    return bool(axes) and axes[-1] - axes[0] == len(axes) - 1


def _is_row_reduction(node: Node) -> bool:
    return _is_reduction(node) and pooling_of(node).channels == 1


_MATCHERS: tuple[tuple[Pattern, Callable[[Node], bool]], ...] = (
    (Pattern.PRODUCT, _is_matmul),
    (Pattern.PRODUCT, is_convolution),
    (Pattern.SOFTMAX, _is_softmax),
    (Pattern.LAYER_NORM, _is_layer_norm),
    (Pattern.CHOOSE_PARAMS, lambda node: node.has(Trait.FINDS_RANGE)),
    (Pattern.POOL, _is_pool),
    (Pattern.ROW_REDUCTION, _is_row_reduction),
    (Pattern.POOL, _is_reduction),
    (Pattern.SCAN, _is_scan),
    (Pattern.CONCAT, lambda node: node.op == "concat"),
    (Pattern.PAD, lambda node: node.op == "nn.pad" and node.attrs.pad_mode == "constant"),
    (Pattern.TAKE, _is_take),
    (Pattern.BAG, lambda node: isinstance(node.qnn, qnn.EmbeddingBag) and not is_open(node.shape[1])),
    (Pattern.RECURRENCE, _is_recurrence),
    (Pattern.RESIZE, _is_resize),
    (Pattern.GRID_SAMPLE, _is_grid_sample),
)
