"""Attention by tiles, with the product kernel's parts. A warp has 16 queries, so four lanes hold all of a row.

for each block (head, 64 queries, up to 128 columns of the values):
    for each tile of keys that the mask leaves open:
        scores in registers = queries x keys
        weights in shared memory = their powers
        results in registers += weights x values

Weights that go straight into the product are scaled as the largest score grows, as in FlashAttention. Any others,
such as quantized ones, need the finished softmax, so a first pass finds each row's largest score and its sum.
"""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from bridge.relay_ops import qnn
from bridge.relay_ops.dtypes import size_of
from bridge.relay_ops.ir.products import input_zero_point
from bridge.relay_ops.sizes import gcd, is_open, typical
from bridge.targets.cuda.device import ptx, runs
from bridge.targets.cuda.device.formulas import exp_of_negative, held_as, number
from bridge.targets.cuda.device.grid import VECTOR, Pointer, all_of, below, clamped, int32
from bridge.targets.cuda.device.row_groups import across_lanes
from bridge.targets.cuda.device.writer import CudaWriter, vector_count
from bridge.targets.cuda.product.algorithms import left_matrix, right_matrix
from bridge.targets.cuda.product.microkernel import Warp, zero_for
from bridge.targets.cuda.product.shared_memory import Block, Loader, SharedTile, pipelined
from bridge.targets.cuda.product.tiling import TENSOR_CORE_ARCH, Tiling, dot_for
from bridge.targets.kernel.code import Expr, Index, ceil_div, divide, round_up
from bridge.targets.kernel.masks import CLOSED, OPEN, at_zero, mask_of
from bridge.targets.kernel.patterns import half_of
from bridge.targets.kernel.terms import Apply, Result
from bridge.targets.kernel.writer import Span

_QUERIES, _WARP_ROWS, _LANES_IN_ROW = 64, 16, 4
_DEEPEST = 128


class TiledAttention:
    def __init__(self, writer: CudaWriter) -> None:
        self.writer, self.code, (first, softmax, last) = writer, writer.code, writer.group.chain
        assert first.anchor and last.anchor
        self.score_term, self.weight_term = softmax.operands[0], last.operands[0]
        self.queries = left_matrix(writer, first.anchor, first.operands[0])
        self.keys = right_matrix(writer, first.anchor, first.operands[1])
        self.values = right_matrix(writer, last.anchor, last.operands[1])
        self.shape = (*self.queries.shape[:2], self.keys.shape[1])
        self.dtypes = [
            (half, half) if (half := half_of(product)) else (product.inputs[0].dtype, product.inputs[1].dtype)
            for product in (first.anchor, last.anchor)
        ]
        self.dots = [dot_for(writer.arch, dtypes[0]) for dtypes in self.dtypes]
        self.weight_zero = input_zero_point(last.anchor)
        self._choose_tilings()
        term = self.weight_term
        bare = term.operands[0] if isinstance(term, Apply) and isinstance(term.node.qnn, qnn.Narrow) else term
        self.is_online = isinstance(bare, Result)
        adds_nothing = self.is_online or at_zero(term) == self.weight_zero
        self.mask = (
            mask_of(self.score_term, math.prod(self.shape)) if adds_nothing and self.tiles != 1 else None
        )

    def _choose_tilings(self) -> None:
        size, on_tensor_cores = size_of(self.dtypes[1][0]), self.dots == ["mma", "mma"]
        # 128 keys take many registers, and are worth them only if that saves the first pass.
        fits_one = (
            on_tensor_cores and size == 1 and not is_open(self.shape[2]) and 64 < self.shape[2] <= _DEEPEST
        )
        keys = _DEEPEST if fits_one else 64 if on_tensor_cores else 32
        self.depth, self.tiles = (
            self.queries.depth * size_of(self.queries.dtype),
            ceil_div(self.shape[2], keys),
        )
        step = next(
            (each for each in (32, 64) if typical(self.depth) <= each), _DEEPEST if on_tensor_cores else 64
        )
        self.scoring = Tiling(
            _QUERIES,
            keys,
            _WARP_ROWS,
            keys,
            step,
            2 if self.writer.arch < TENSOR_CORE_ARCH or on_tensor_cores else 4,
        )
        widest = 128 if on_tensor_cores and not fits_one else 64
        columns = min(round_up(typical(self.values.shape[1]), 16), widest)
        self.mixing = Tiling(_QUERIES, columns, _WARP_ROWS, columns, keys * size, 1)

    @property
    def description(self) -> str:
        passes = "one pass" if self.is_online or self.tiles == 1 else "two passes"
        skipping = ", skipping masked keys" * (self.mask is not None)
        return f"attention by {' and '.join(dict.fromkeys(self.dots))}, in {passes}{skipping}"

    def write(self) -> None:
        code, (batches, queries, _), width = self.code, self.shape, self.values.shape[1]
        self.down, self.across = ceil_div(queries, _QUERIES), ceil_div(width, self.mixing.columns)
        with code.launch(batches * self.down * self.across, self.scoring.threads, 2) as (block, self.thread):
            self.batch, row, column = code.digits(block, batches, self.down, self.across)
            self.first_row, self.first_column = (
                code.let(row * _QUERIES),
                code.let(column * self.mixing.columns),
            )
            self.block = Block(
                self.scoring.threads, self.thread, self.batch, self.writer.arch >= TENSOR_CORE_ARCH
            )
            self._allocate()
            self.peaks, self.sums = (
                code.filled(2, number(-math.inf), "peaks"),
                code.filled(2, number(0), "sums"),
            )
            if not self.is_online and self.tiles != 1:
                with self._each_tile() as first_key:
                    self._measure(self._scores(first_key))
                self._invert_sums()
            run = gcd(vector_count(width, self.writer.group.root.dtype), self.mixing.columns // _LANES_IN_ROW)
            sums = (self.values.zero_point != 0, self.weight_zero != 0)
            self.results = Warp(
                code, self.mixing, self.thread, self.dots[1], zero_for(self.dtypes[1]), run, sums
            )
            self.seen = code.filled(1, int32(0), "seen")
            with self._each_tile() as first_key:
                self._mix(first_key)
            if self.is_online:
                self._invert_sums()
            self._emit()

    def _allocate(self) -> None:
        scoring, mixing = self.scoring, self.mixing
        stages = scoring.stages_for(self.depth)
        sizes = [(_QUERIES, scoring.depth, stages), (scoring.columns, scoring.depth, stages)]
        sizes += [(_QUERIES, mixing.depth, 1), (mixing.columns, mixing.depth, 1)]
        start, tiles = self.code.array(sum(map(math.prod, sizes)), "uint8", "shared", "shared.dyn"), []
        for size in sizes:
            tiles.append(SharedTile(start, *size[:2]))
            start += math.prod(size)
        self.query_tile, self.key_tile, self.weight_tile, self.value_tile = tiles
        self.query_loader = Loader(self.block, self.queries, self.query_tile, self._query)
        self.steps = ceil_div(self.depth, scoring.depth)
        self.keeps_queries = self.tiles != 1 and not is_open(self.steps) and self.steps <= stages
        if self.keeps_queries:
            with self.code.unrolled(self.steps, "step") as step:
                self.query_loader.fetch(step, step)
                self.query_loader.land(step)
            self._await(self.query_loader)

    def _query(self, row: Index) -> Index:
        return clamped(self.first_row + row, self.shape[1], self.down * _QUERIES)

    def _await(self, loader: Loader) -> None:
        if loader.is_async:
            self.code.do(ptx.commit_copies())
            self.code.do(ptx.await_copies(0))

    @contextmanager
    def _each_tile(self) -> Iterator[Index]:
        """Each begins with a barrier, which frees the last one's shared memory."""
        code = self.code
        with code.repeat(self.tiles, "tile") as tile:
            first_key = code.let(tile * self.scoring.columns)
            if self.mask is None and self.tiles != 1:
                code.do(ptx.barrier())
            with code.when(self.mask is None or tirx.Not(ptx.all_threads(self._is_closed(first_key)))):
                yield first_key

    def _is_closed(self, first_key: Index) -> Expr:
        """Whether the thread's rows have met an open key, and its share of this tile has none."""
        assert self.mask is not None
        code, keys, count = self.code, self.shape[2], self.scoring.columns // 2
        is_closed = code.filled(
            1, tirx.all(self.peaks[0] > OPEN, self.peaks[1] > OPEN).astype("int32"), "is_closed"
        )
        row, half = code.digits(self.thread, _QUERIES, 2)
        at = code.filled(1, int32(0), "at")
        with code.as_long_as(tirx.all(is_closed[0] > 0, at[0] < count)):
            key = code.let(tirx.min(first_key + 2 * at[0] + half, int32(keys - 1)))
            value = self.writer.read(
                self.mask, Span(self.shape, (self.batch, code.let(self._query(row)), key))
            )(0)
            is_closed[0], at[0] = (value <= CLOSED).astype("int32"), at[0] + 1
        return is_closed[0] > 0

    @contextmanager
    def _spans(
        self, warp: Warp, first_key: Index, own: Index, run: Index
    ) -> Iterator[tuple[Span, Index, Expr | bool]]:
        """The parts of one of a lane's runs that can be read at once. Each has its first column, and may be outside."""
        code, keys, reach = self.code, self.shape[2], self.tiles * self.scoring.columns
        count = gcd(keys, warp.run)
        with code.unrolled(warp.run // count, "part") as part:
            key = code.let(first_key + warp.column(run) + part * count)
            position = (
                self.batch,
                code.let(self._query(warp.row(own))),
                clamped(key, keys - count + 1, reach - count + 1),
            )
            yield Span(self.shape, position, count), run * warp.run + part * count, below(key, keys, reach)

    def _scores(self, first_key: Index) -> tuple[Warp, Pointer]:
        """After scaling and masking. A key past the last gets minus infinity."""
        code, writer, keys, tiling = self.code, self.writer, self.keys, self.scoring
        run = min(VECTOR // size_of(self.dtypes[1][0]), tiling.columns // _LANES_IN_ROW)
        sums = (keys.zero_point != 0, self.queries.zero_point != 0)
        warp = Warp(code, tiling, self.thread, self.dots[0], zero_for(self.dtypes[0]), run, sums)

        def key_of(row: Index) -> Index:
            return clamped(first_key + warp.source_of(row), self.shape[2], self.tiles * tiling.columns)

        def add(step: Index, stage: Index) -> None:
            warp.accumulate(self.dtypes[0], self.query_tile, self.key_tile, stage)

        loaders = [
            *[self.query_loader] * (not self.keeps_queries),
            Loader(self.block, keys, self.key_tile, key_of),
        ]
        pipelined(code, loaders, self.steps, tiling.stages, add)
        zeros = [
            writer.scalar(side.zero_point, "int32") if any(sums) else None for side in (self.queries, keys)
        ]
        scores = code.array(warp.size, "float32", "scores")
        with (
            code.unrolled(warp.rows, "row") as own,
            code.unrolled(warp.runs, "run") as number_,
            self._spans(warp, first_key, own, number_) as (span, column, inside),
        ):
            found = writer.read(
                self.score_term,
                span,
                lambda i: warp.centered(own, column + i, zeros, self.steps * tiling.depth),
            )
            with code.unrolled(span.count) as i:
                warp.accumulator(own, column + i, scores)[0] = _chosen(inside, found(i), number(-math.inf))
        return warp, scores

    def _measure(self, scored: tuple[Warp, Pointer]) -> Pointer:
        """Take a tile into each row's largest score and the lane's sum, and leave the scores' powers in their place.

        Gives what each row's earlier powers must be scaled by.
        """
        code, (warp, scores) = self.code, scored
        changes = code.array(2, "float32", "changes")
        with code.unrolled(warp.rows, "row") as own:
            running = code.filled(1, self.peaks[own], "running")
            with code.unrolled(warp.runs * warp.run) as i:
                running[0] = tirx.Max(running[0], warp.accumulator(own, i, scores)[0])
            peak = across_lanes(code, running[0], tirx.Max, _LANES_IN_ROW)
            shift = code.let(tirx.Select(peak > number(-math.inf), peak, number(0)))
            changes[own] = exp_of_negative(self.peaks[own] - shift)
            self.peaks[own], self.sums[own] = peak, self.sums[own] * changes[own]
            with code.unrolled(warp.runs * warp.run) as i:
                score = warp.accumulator(own, i, scores)
                score[0] = exp_of_negative(score[0] - shift)
                self.sums[own] = self.sums[own] + score[0]
        return changes

    def _invert_sums(self) -> None:
        with self.code.unrolled(2, "row") as own:
            self.sums[own] = number(1) / across_lanes(self.code, self.sums[own], operator.add, _LANES_IN_ROW)

    def _mix(self, first_key: Index) -> None:
        code, results = self.code, self.results

        def column_of(row: Index) -> Index:
            return clamped(
                self.first_column + results.source_of(row),
                self.values.shape[1],
                self.across * self.mixing.columns,
            )

        loader = Loader(self.block, self.values, self.value_tile, column_of)
        loader.fetch(divide(first_key, self.scoring.columns), 0)
        warp, scores = scored = self._scores(first_key)
        if self.is_online:
            changes = self._measure(scored)
            with code.unrolled(results.rows, "row") as own, code.unrolled(results.runs * results.run) as i:
                results.accumulator(own, i)[0] = results.accumulator(own, i)[0] * changes[own]
        elif self.tiles == 1:
            self._measure(scored)
            self._invert_sums()
        self._stage_weights(warp, scores, first_key)
        loader.land(0)
        self._await(loader)
        code.do(ptx.barrier())
        results.accumulate(self.dtypes[1], self.weight_tile, self.value_tile, 0)
        self.seen[0] = self.seen[0] + self.scoring.columns

    def _stage_weights(self, warp: Warp, scores: Pointer, first_key: Index) -> None:
        code, dtype = self.code, self.weight_term.dtype
        nothing = (
            self.writer.scalar(self.weight_zero, "int32")
            if self.weight_zero
            else tirx.const(0, held_as(dtype))
        )
        with code.unrolled(warp.rows, "row") as own, code.unrolled(warp.runs, "run") as number_:
            weights = code.array(warp.run, held_as(dtype), "weights")
            with self._spans(warp, first_key, own, number_) as (span, column, inside):

                def share(i: Index) -> Expr:
                    found = warp.accumulator(own, column + i, scores)[0]
                    if self.is_online:
                        return found
                    return (
                        found if self.tiles == 1 else exp_of_negative(found - self.peaks[own])
                    ) * self.sums[own]

                found = self.writer.read(self.weight_term, span, share)
                with code.unrolled(span.count) as i:
                    weights[column - number_ * warp.run + i] = _chosen(inside, found(i), nothing)
            byte = code.let(warp.column(number_) * size_of(dtype))
            place = self.weight_tile.at(0, warp.row(own), divide(byte, VECTOR)) + (byte & VECTOR - 1)
            runs.store(place, weights.__getitem__, dtype, warp.run)

    def _emit(self) -> None:
        code, writer, warp, (batches, queries, keys) = self.code, self.writer, self.results, self.shape
        width, reach, run = self.values.shape[1], self.across * self.mixing.columns, warp.run
        zeros = [
            writer.scalar(each, "int32") if any(warp.sums) else None
            for each in (self.weight_zero, self.values.zero_point)
        ]
        with code.unrolled(warp.rows, "row") as own, code.unrolled(warp.runs, "run") as number_:

            def result(i: Index) -> Expr:
                value = warp.centered(own, number_ * run + i, zeros, self.seen[0])
                return (
                    _chosen(not is_open(keys) or int32(keys) > 0, value * self.sums[own], number(0))
                    if self.is_online
                    else value
                )

            row, column = (
                code.let(self.first_row + warp.row(own)),
                code.let(self.first_column + warp.column(number_)),
            )
            position = (
                self.batch,
                clamped(row, queries, self.down * _QUERIES),
                clamped(column, width - run + 1, reach - run + 1),
            )
            inside = all_of(below(row, queries, self.down * _QUERIES), below(column, width, reach))
            writer.emit(Span((batches, queries, width), position, run), result, inside)


def _chosen(condition: Expr | bool, value: Expr, otherwise: Expr) -> Expr:
    return value if condition is True else tirx.Select(condition, value, otherwise)
