"""Where an interpolation reads its image, in floats or in vectors of them."""

from collections.abc import Callable

from tvm import tirx

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.sizes import Extent
from bridge.targets.kernel.code import Code, Expr, Index, index


def as_real(count: Index, lanes: int = 1) -> Expr:
    real = index(count).astype("float32")
    return real if lanes == 1 else tirx.Broadcast(real, lanes)


def _lanes(value: Expr) -> int:
    return int(str(value.ty).partition("x")[2] or 1)


def clipped(x: Expr, last: Expr) -> Expr:
    """NaN becomes 0, so that no position is ever outside the image."""
    return tirx.Min(tirx.Max(x, as_real(0, _lanes(x))), last)


def taps(
    code: Code, resize: Node, at: Expr, old: Extent, new: Extent, floor: Callable[[Expr], Expr]
) -> tuple[list[Expr], list[Expr]]:
    """The source's positions under those at `at`, as int32, and their weights. The steps are PyTorch's."""
    mode = resize.attrs.coordinate_transformation_mode
    before, after, zero, one = (as_real(count, _lanes(at)) for count in (old, new, 0, 1))
    if mode == "align_corners":
        position = (before - 1.0) / tirx.Max(after - 1.0, one) * at
    else:
        position = before / after * at if mode == "asymmetric" else before / after * (at + 0.5) - 0.5
    if mode == "pytorch_half_pixel":
        position = tirx.Select(after > one, position, zero)
    whole = code.let(floor(position := code.let(position)))
    t = code.let(position - whole)
    weights = [1.0 - t, t]
    if resize.attrs.method == "cubic":
        a = float(resize.attrs.cubic_alpha)
        near = [((a + 2) * x - (a + 3)) * x * x + 1.0 for x in (t, 1.0 - t)]
        far = [((a * x - 5 * a) * x + 8 * a) * x - 4 * a for x in (t + 1.0, 2.0 - t)]
        weights = [far[0], *near, far[1]]
    offsets, integer = range(1 - len(weights) // 2, 1 + len(weights) // 2), str(at.ty).replace("float", "int")
    sources = [
        code.let(tirx.Cast(integer, clipped(whole + float(offset), before - 1.0))) for offset in offsets
    ]
    return sources, list(map(code.let, weights))
