"""Rules that rewrite PyTorch's ops into primitives. Importing this package registers them."""

from bridge.frontend.pytorch.rules import (
    affine,
    arithmetic,
    bags,
    indexing,
    integer_products,
    normalization,
    open_gathers,
    open_numbers,
    open_views,
    packed,
    products,
    quantization,
    recurrent,
    reductions,
    shapes,
    weights,
    windows,
)
from bridge.frontend.pytorch.rules.registry import RULES

__all__ = [
    "RULES",
    "affine",
    "arithmetic",
    "bags",
    "indexing",
    "integer_products",
    "normalization",
    "open_gathers",
    "open_numbers",
    "open_views",
    "packed",
    "products",
    "quantization",
    "recurrent",
    "reductions",
    "shapes",
    "weights",
    "windows",
]
