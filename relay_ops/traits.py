"""What kind of thing each op is. Passes, fusion and reports ask here, and keep no lists of their own."""

import enum


class Trait(enum.Flag):
    NONE = 0
    STRIDED = enum.auto()
    """A view that is only a map of offsets, which a kernel applies as it reads. Every view becomes one."""
    RESHAPES = enum.auto()
    """It keeps the elements and their order."""
    VIEW = enum.auto()
    """It rearranges or packs up elements in a way that no value decides, and computes nothing."""
    SELECTS = enum.auto()
    """Every element of the result is one of the first operand, so the op can run on codes."""
    MATMUL = enum.auto()
    CONVOLUTION = enum.auto()
    TRANSPOSED = enum.auto()
    """A convolution that spreads each input over a window of outputs."""
    POOL = enum.auto()
    REDUCTION = enum.auto()
    SOFTMAX = enum.auto()
    QUANTIZES = enum.auto()
    DEQUANTIZES = enum.auto()
    FINDS_RANGE = enum.auto()

    PRODUCT = MATMUL | CONVOLUTION
    CONVERSION = QUANTIZES | DEQUANTIZES | FINDS_RANGE


def _by_rank(pattern: str, traits: Trait) -> dict[str, Trait]:
    return {pattern.format(rank): traits for rank in (1, 2, 3)}


_STRIDED = Trait.STRIDED | Trait.VIEW | Trait.SELECTS

TRAITS: dict[str, Trait] = {
    "reshape": _STRIDED | Trait.RESHAPES,
    **dict.fromkeys(("permute_dims", "strided_slice", "broadcast_to"), _STRIDED),
    **dict.fromkeys(("expand_dims", "squeeze", "flatten", "nn.batch_flatten"), Trait.VIEW | Trait.RESHAPES),
    **dict.fromkeys(("flip", "tile", "repeat", "nn.pixel_shuffle"), Trait.VIEW | Trait.SELECTS),
    **dict.fromkeys(("split", "tuple", "item"), Trait.VIEW),
    "take": Trait.SELECTS,
    "matmul": Trait.MATMUL,
    **_by_rank("nn.conv{}d", Trait.CONVOLUTION),
    **_by_rank("nn.conv{}d_transpose", Trait.CONVOLUTION | Trait.TRANSPOSED),
    **_by_rank("nn.max_pool{}d", Trait.POOL | Trait.SELECTS),
    **_by_rank("nn.avg_pool{}d", Trait.POOL),
    **_by_rank("nn.adaptive_avg_pool{}d", Trait.POOL),
    **dict.fromkeys(("sum", "mean"), Trait.REDUCTION),
    **dict.fromkeys(("max", "min"), Trait.REDUCTION | Trait.SELECTS),
    **dict.fromkeys(("nn.softmax", "nn.log_softmax"), Trait.SOFTMAX),
}
"""By the name of a Relax op. A `qnn` op states its own traits, and is added when it is registered."""
