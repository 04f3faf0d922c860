"""One stream of tokens in each engine. Neither imports PyTorch, so that a process's memory is the engine's."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.fresh import Figures, megabytes

LONGEST = 2304
"""Tokens in a stream."""


class Stream(NamedTuple):
    reset: Callable[[], None]
    feed: Callable[[Sequence[int]], np.ndarray]
    """Returns the logits after the last token."""


def open_stream(path: str, threads: int, longest: int = LONGEST) -> Stream:
    return _ours(path, threads) if path.endswith(".tar") else _llama_cpp(path, threads, longest)


def _ours(path: str, threads: int) -> Stream:
    import bridge

    session = bridge.load(path, threads).session()
    return Stream(session.reset, lambda tokens: session(input_ids=np.array([tokens]))["logits"][0, -1])


@functools.cache
def llama_library() -> Any:
    import llama_cpp

    llama_cpp.quiet = llama_cpp.llama_log_callback(lambda *_: None)  # The library keeps only its address.
    llama_cpp.llama_log_set(llama_cpp.quiet, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    return llama_cpp


def _llama_cpp(path: str, threads: int, longest: int) -> Stream:
    """Through its C functions, with its default settings."""
    llama = llama_library()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_threads, settings.n_threads_batch, settings.n_ctx = threads, threads, longest
    context = llama.llama_init_from_model(model, settings)
    words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def feed(tokens: Sequence[int]) -> np.ndarray:
        given = (llama.llama_token * len(tokens))(*tokens)
        if status := llama.llama_decode(context, llama.llama_batch_get_one(given, len(tokens))):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(llama.llama_get_logits(context), (words,))

    return Stream(lambda: llama.llama_memory_clear(llama.llama_get_memory(context), False), feed)


def peak_memory(path: str, prompt: int, steps: int) -> Figures:
    """llama.cpp's context is only as long as the stream."""
    stream = open_stream(path, 1, prompt + steps)
    for count in [prompt] + [1] * steps:
        stream.feed(range(1000, 1000 + count))
    return {"peak": megabytes("VmHWM")}
