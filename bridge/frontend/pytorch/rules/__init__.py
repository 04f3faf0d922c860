"""Rules that rewrite PyTorch's ops into primitives. Importing this package registers them."""

from bridge.frontend.pytorch.rules import (
    arithmetic,
    indexing,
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
    windows,
)
from bridge.frontend.pytorch.rules.registry import RULES

__all__ = [
    "RULES",
    "arithmetic",
    "indexing",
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
    "windows",
]
