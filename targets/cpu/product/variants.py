"""Which algorithms and microkernels are exact for a product, and which of them is taken unmeasured."""

import math
from dataclasses import replace
from typing import TypeVar

import numpy as np

from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.ir.products import centered_weights, fits_int8, input_zero_point, multiply_adds
from bridge.relay_ops.sizes import is_open, typical
from bridge.targets.cpu.product.algorithms import as_matrix
from bridge.targets.cpu.product.lhs.borders import plan_tiles, products_in
from bridge.targets.cpu.product.microkernels.base import (
    ByteDot,
    FloatDot,
    Int16Dot,
    Microkernel,
    TileDot,
)
from bridge.targets.cpu.product.microkernels.byte_pairs import BytePairs, GuardedBytes, may_have_small_pairs
from bridge.targets.cpu.product.microkernels.exact import for_bytes, for_int16
from bridge.targets.cpu.product.microkernels.long_products import pairs_fit
from bridge.targets.cpu.product.microkernels.nibble_sums import NibbleSums
from bridge.targets.cpu.product.microkernels.short_sums import FEWEST_USES, SHORT_SUMS, mostly_fit
from bridge.targets.cpu.product.microkernels.signed_sums import SignedSums, lies_around_zero
from bridge.targets.cpu.product.microkernels.split_weights import SplitWeights, share_in_excess
from bridge.targets.cpu.product.operands import prepare_weights
from bridge.targets.cpu.product.tiling import FEW_ROWS, Algorithm
from bridge.targets.cpu.product.winograd import kernel as winograd
from bridge.targets.cpu.product.winograd.filters import POSITIONS
from bridge.targets.cpu.vector.isa import Dot, Isa
from bridge.targets.cpu.vector.processor import Processor
from bridge.targets.kernel.code import Expr, index
from bridge.targets.kernel.problems import BlockMatmul, Convolution, Matmul, problem_of
from bridge.targets.kernel.terms import Term

Option = TypeVar("Option")
Variant = tuple[Algorithm, type[Microkernel]]

_WINOGRADS = (Algorithm.WINOGRAD, Algorithm.FRESH_WINOGRAD)
_MOST_BORDER_PIXELS = 1024
"""The borders algorithm stages a whole image, and has a table entry for each pixel."""
_FEWEST_TILE_COLUMNS, _SHORTEST_TILE_DEPTH = 32, 64
_FEWEST_FOR_PAIRS = 2**16
"""Multiply-adds. A smaller product of one row gains less than a microsecond from three times the code."""
_SLIGHT_EXCESS, _MOST_EXCESS, _MOST_TUNED_EXCESS = 0.02, 0.12, 0.3
"""The share that split weights may add: to cost next to nothing, to beat the 16-bit dot, and to be worth a trial."""
_FEWEST_WINOGRAD_CHANNELS = 32
_FEWEST_FOR_STORED, _FEWEST_FOR_FRESH = 32, 12
"""Patches in an image. Beside an exact byte dot, transforming filters on each call would gain too little."""


def variants_of(isa: Isa, product: Node, lhs: Term) -> list[Variant]:
    """Every one that gives the right bits and might be the fastest, with the default first."""
    problem = problem_of(product)
    if isinstance(problem, BlockMatmul):
        return _block_variants(isa, problem)
    weights = centered_weights(product) if not isinstance(problem, Matmul) or problem.has_weights else None
    if isinstance(problem, Convolution) and as_matrix(problem, lhs) is None:
        assert weights is not None
        algorithms = _convolution_algorithms(isa, product, problem, weights)
    else:
        algorithms = [Algorithm.MATMUL if weights is None else Algorithm.DENSE]
    microkernels = _microkernels(isa, product, weights, Algorithm.DENSE in algorithms)
    return [
        (algorithm, microkernel)
        for algorithm in algorithms
        for microkernel in ([for_int16(isa)] if algorithm in _WINOGRADS else microkernels)
    ]


def _block_variants(isa: Isa, problem: BlockMatmul) -> list[Variant]:
    options: list[type[Microkernel]] = [NibbleSums if problem.bits == 4 else Int16Dot]
    if problem.dtypes[0] == "float32":
        options = [FloatDot]
    elif isa.has_exact_bytes:
        options = for_bytes(isa, "int8", problem.bits == 4)
    # Weights are paired for a matrix multiply only on their way to scratch memory.
    packed = Algorithm.PACKED, next(each for each in options if not each.dot_for(isa).pairs_words)
    unpacked = Algorithm.UNPACKED, options[0]
    return [packed, unpacked] if typical(problem.m) <= FEW_ROWS else [unpacked, packed]


def _with_first(options: list[Option], first: Option) -> list[Option]:
    return list(dict.fromkeys([first, *options]))


def _convolution_algorithms(
    isa: Isa, product: Node, conv: Convolution, weights: np.ndarray
) -> list[Algorithm]:
    algorithms, default = [Algorithm.DIRECT], Algorithm.DIRECT
    if (
        conv.groups == 1
        and any(conv.window.padding)
        and not is_open(*conv.image)
        and conv.pixels <= _MOST_BORDER_PIXELS
    ):
        algorithms.append(Algorithm.BORDERS)
    if conv.groups == 1 and _skips_much_padding(conv):
        default = Algorithm.BORDERS
    zero_point = input_zero_point(product) + 128 * (conv.dtypes[0] == "int8")
    # Its products are in 16 bits, and a quarter as many.
    may_gain = not (isa.has_long_multiply and isa.has_byte_dot)
    if product.qnn and may_gain and winograd.fits_window(conv) and winograd.is_exact(weights, zero_point):
        algorithms += _WINOGRADS
        default = _usual_winograd(isa, conv) or default
    return _with_first(algorithms, default)


def _skips_much_padding(conv: Convolution) -> bool:
    """With few channels, the shorter loops would cost more than the skipped taps save."""
    if (
        is_open(*conv.image)
        or not 16 <= conv.pixels <= _MOST_BORDER_PIXELS
        or min(conv.in_channels, conv.out_channels) < 64
    ):
        return False
    needed = min(products_in(plan_tiles(conv.window, conv.image, height)) for height in (5, 6))
    return needed < 0.97 * conv.pixels * math.prod(conv.window.kernel)


def _usual_winograd(isa: Isa, conv: Convolution) -> Algorithm | None:
    """None where the transforms, or the patches' overhang, would outweigh the products that are saved."""
    conv = replace(conv, image=tuple(map(typical, conv.image)))
    patches = winograd.patches_in(conv)
    if conv.pixels < 12 * patches or min(conv.in_channels, conv.out_channels) < _FEWEST_WINOGRAD_CHANNELS:
        return None
    if patches >= _FEWEST_FOR_STORED:
        return Algorithm.WINOGRAD
    return Algorithm.FRESH_WINOGRAD if patches >= _FEWEST_FOR_FRESH and not isa.has_exact_bytes else None


def too_small_for_winograd(processor: Processor, conv: Convolution) -> Expr | None:
    """Whether a call's open image has too few patches to repay fetching filters that the cache cannot hold."""
    filter_size = 2 * POSITIONS * conv.in_channels * conv.out_channels
    if not is_open(*conv.image) or filter_size <= 2 * processor.l2_size:
        return None
    return index(conv.batches * winograd.patches_in(conv)) < _FEWEST_FOR_FRESH


def _microkernels(
    isa: Isa, product: Node, weights: np.ndarray | None, sums_rows: bool
) -> list[type[Microkernel]]:
    """`weights` are centered, or None if the right side is not constant."""
    if product.qnn is None:
        return [FloatDot]
    if product.inputs[0].dtype == "int16" or not _weights_are_bytes(product, weights, sums_rows):
        return [for_int16(isa)]
    if isa.has_tiles and sums_rows and weights is not None and fits_int8(weights):
        rows = typical(product.size) // len(weights)
        fills_tiles = (
            rows > FEW_ROWS
            and len(weights) >= _FEWEST_TILE_COLUMNS
            and weights[0].size >= _SHORTEST_TILE_DEPTH
        )
        return [TileDot, ByteDot] if fills_tiles else [ByteDot, TileDot]
    if isa.has_exact_bytes:
        may_pair = not isa.has_byte_dot and weights is not None and fits_int8(weights) and pairs_fit(weights)
        return for_bytes(isa, product.inputs[0].dtype, may_pair)
    return _without_byte_dot(isa, product, weights is not None, sums_rows)


def _without_byte_dot(isa: Isa, product: Node, has_weights: bool, is_dense: bool) -> list[type[Microkernel]]:
    problem, dot = problem_of(product), Dot(isa, "uint8")
    is_tiny = typical(multiply_adds(product)) < _FEWEST_FOR_PAIRS and product.size == product.shape[-1]
    is_worth_checks = may_have_small_pairs(product) and not is_tiny
    if not has_weights or (isinstance(problem, Convolution) and problem.groups > 1):
        return _with_first([BytePairs, Int16Dot], BytePairs if is_worth_checks else Int16Dot)
    weights = prepare_weights(product, dot)
    values = weights.values
    share = share_in_excess(dot, values) if is_dense else 1
    guards: list[type[GuardedBytes]] = (
        [BytePairs, SplitWeights] if share <= _MOST_TUNED_EXCESS else [BytePairs]
    )
    sums = {
        guard: [kind for kind in SHORT_SUMS[guard] if values.shape[1] % (4 * kind.sum_length) == 0]
        for guard in guards
    }
    options: list[type[Microkernel]] = [
        *(kind for guard in guards for kind in (*sums[guard], guard)),
        Int16Dot,
    ]
    rows = problem.m if isinstance(problem, Matmul) else problem.pixels * (problem.batches if is_dense else 1)
    # Layers that share their weights must pack them alike, whatever their rows.
    waits_for_weights = typical(rows) <= FEW_ROWS and product.inputs[1].uses == 1
    splits = share <= (_SLIGHT_EXCESS if may_have_small_pairs(product) or waits_for_weights else _MOST_EXCESS)
    if is_dense and weights.zero_points is None and values.shape[1] % (4 * SignedSums.sum_length) == 0:
        options.append(SignedSums)
        is_wide = len(values) >= FEWEST_USES and not waits_for_weights
        if is_wide and share > _SLIGHT_EXCESS and lies_around_zero(product):
            return _with_first(options, SignedSums)
    if not (splits or is_worth_checks):
        return _with_first(options, Int16Dot)
    guard = SplitWeights if splits else BytePairs
    fitting = (kind for kind in sums[guard] if mostly_fit(product, values, typical(rows), kind.sum_length))
    return _with_first(options, next(fitting, guard))


def _weights_are_bytes(product: Node, weights: np.ndarray | None, sums_rows: bool) -> bool:
    """Row sums make up for a zero point that cannot be taken off the weights, if there is one a column."""
    if weights is None or fits_int8(weights):
        return True
    op = product.qnn
    return sums_rows and isinstance(op, qnn.Dense | qnn.Conv) and op.kernel_zero_point.shape[1:] in ((), (1,))
