"""Time SmolLM2-135M-Instruct's prompt and steps beside llama.cpp, and compare its perplexity with torchao's."""

import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer, logging

from benchmarks.bounds import Row, ms, report
from benchmarks.contest import WrongAnswerError
from benchmarks.fresh import measure
from benchmarks.generation import MODEL, models, perplexity
from benchmarks.generation.engines import Stream, open_stream, peak_memory
from bridge.runtime.timing import wait_for_idle_threads

PROMPT, STEPS, LONG, PASSAGE = 128, 32, 2048, 512
"""Tokens."""
PASSAGES = 32
"""Rounding alone moves the perplexity of a thousand tokens by 1%, in torchao too."""
_BOUNDS = {8: (3.0, 1.6), 4: (1.8, 1.4)}
"""llama.cpp's time over ours on one thread, for the prompt and for a step."""


def _timed(stream: Stream, tokens: Sequence[int]) -> float:
    start = time.perf_counter()
    stream.feed(tokens)
    return 1000 * (time.perf_counter() - start)


def short_streams(streams: Sequence[Stream], tokens: Sequence[int], turns: int) -> np.ndarray:
    """The median prompt and step of each. They take turns, and the first turn warms up."""

    def turn(stream: Stream) -> tuple[float, float]:
        wait_for_idle_threads()
        stream.reset()
        prompt = _timed(stream, tokens[:PROMPT])
        return prompt, statistics.median(_timed(stream, [token]) for token in tokens[PROMPT:][:STEPS])

    return np.median([list(map(turn, streams)) for _ in range(turns + 1)][1:], axis=0).T


def late_steps(streams: Sequence[Stream], tokens: Sequence[int]) -> np.ndarray:
    """The median of the last steps up to `LONG` tokens, in turns of eight."""
    for stream in streams:
        stream.reset()
        stream.feed(tokens[: LONG - STEPS])
    turns = np.reshape(tokens[LONG - STEPS : LONG], (-1, 8)).tolist()
    times = [[[_timed(stream, [token]) for token in turn] for stream in streams] for turn in turns]
    return np.median(times, axis=(0, 2))


def _speeds(name: str, paths: Sequence[str], bits: int, tokens: list[int], turns: int) -> Iterator[Row]:
    for threads, count in ((1, "1 thread"), (2, "2 threads")):
        streams = [open_stream(path, threads) for path in paths]
        bounds = (*_BOUNDS[bits], None) if threads == 1 else (None,) * 3
        times = [*short_streams(streams, tokens, turns), late_steps(streams, tokens)]
        for what, (ours, other), bound in zip(
            (f"prompt of {PROMPT}", "step after it", f"step at {LONG:,}"), times, bounds, strict=True
        ):
            yield Row(f"{name}, {count}: {what}", ms(ours), ms(other), other / ours, bound, is_floor=True)


def _answers(name: str, paths: Sequence[str], bits: int, tokens: list[int]) -> Iterator[Row]:
    passages = np.reshape(tokens[: PASSAGES * PASSAGE], (PASSAGES, PASSAGE)).tolist()
    exact, source = (
        perplexity.of_source(models.language_model(each), passages, PROMPT) for each in (None, bits)
    )
    ours, other = (perplexity.of_stream(open_stream(path, 2), passages, PROMPT) for path in paths)
    print(f"Perplexity in float {exact:.3f}, and in llama.cpp at {bits} bits {other:.3f}", file=sys.stderr)
    if not other < 1.5 * source:
        raise WrongAnswerError("llama.cpp's file does not hold the same model")
    gap = 100 * abs(ours / source - 1)
    yield Row(f"{name}: perplexity, and percent from torchao's", f"{ours:.3f}", f"{source:.3f}", gap, 1)


def rows(bits: int, seconds: float) -> Iterator[Row]:
    name, kind = f"{bits} bits", f"Q{bits}_0"
    tokens = AutoTokenizer.from_pretrained(MODEL)(perplexity.TEXT, verbose=False).input_ids
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/model.tar", f"{folder}/model.gguf"]
        cost = measure(models.write_artifact, bits, paths[0])
        models.write_gguf(models.language_model(), kind, Path(paths[1]))
        yield from _speeds(f"{name} and {kind}", paths, bits, tokens, round(5 * seconds) or 1)
        for length in (PROMPT, LONG - STEPS):
            ours, other = (measure(peak_memory, path, length, STEPS)["peak"] for path in paths)
            what = f"{name} and {kind}: peak memory at {length + STEPS:,} tokens"
            yield Row(what, f"{ours:.0f} MB", f"{other:.0f} MB", ours / other)
        yield from _answers(name, paths, bits, tokens)
    yield Row(f"{name}: import and compile", f"{cost['seconds']:.0f} s", "60 s", cost["seconds"] / 60, 1)
    yield Row(f"{name}: its peak memory", f"{cost['peak']:.0f} MB", "4000 MB", cost["peak"] / 4000, 1)


if __name__ == "__main__":
    logging.disable_progress_bar()
    sys.exit(
        report({str(bits): functools.partial(rows, bits) for bits in _BOUNDS}, "generation", __doc__, "ours")
    )
