"""Measurements that each need a process of their own.

A .tar file is run by us and an .onnx file by ONNX Runtime, each with its default settings.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.fresh import Figures, megabytes

Call = Callable[[], Any]

_HANG_SECONDS, _ENOUGH_FAILURES = 5, 10


def _open(path: str, threads: int | None = None) -> Call:
    import numpy as np

    random = np.random.default_rng(0)
    if path.endswith(".tar"):
        import bridge

        model = bridge.load(path, threads)
        values = [random.standard_normal(spec.shape, "float32") for spec in model.inputs]
        return lambda: model(*values)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {each.name: random.standard_normal(each.shape, "float32") for each in session.get_inputs()}
    return lambda: session.run(None, feed)[0]


def memory(path: str) -> Figures:
    call = _open(path)
    for _ in range(3):
        call()
    return {"peak": megabytes("VmHWM")}


def random_shapes(path: str, calls: int) -> Figures:
    """Resident memory of a model whose inputs are batches of tokens. Most are short, as a server gets them."""
    import numpy as np

    import bridge

    model, random = bridge.load(path, 1), np.random.default_rng(0)

    def call(batch: int, length: int) -> float:
        model(*[np.ones((min(batch, 4), min(length, 512)), spec.dtype) for spec in model.inputs])
        return megabytes("VmHWM")

    figures = {"short": call(1, 9), "largest": call(4, 512)}
    for _ in range(calls):
        figures["peak"] = call(random.geometric(0.7), random.zipf(1.7))
    return figures


def reloading(path: str, loads: int) -> Figures:
    def held() -> Figures:
        mappings = len(Path("/proc/self/maps").read_text().splitlines())
        files, threads = (len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task"))
        return {"megabytes": megabytes("VmRSS"), "mappings": mappings, "files": files, "threads": threads}

    for _ in range(5):
        _open(path)()
    before = held()
    for _ in range(loads):
        _open(path)()
    return {name: value - before[name] for name, value in held().items()}


def loading(path: str) -> Figures:
    """From before the first import, NumPy's included."""
    start = time.perf_counter()
    _open(path)
    return {"seconds": time.perf_counter() - start, "imports": sorted({"torch", "tvm"} & sys.modules.keys())}


def compiling(path: str, pytorch_layers: int = 0) -> Figures:
    """Writes the artifact beside the file. A PyTorch model is in memory throughout, and counts."""
    import bridge
    from benchmarks.serving.models import WIDTH, pytorch_stack

    if pytorch_layers:
        import torch

        source = pytorch_stack(pytorch_layers)
        mod = bridge.from_pytorch_quantized(source, torch.ones(1, WIDTH))
    else:
        mod = bridge.from_onnx_quantized(path)
    bridge.compile(mod).save(Path(path).with_suffix(".tar"))
    return {"peak": megabytes("VmHWM")}


def contention(path: str, seconds: int) -> Figures:
    from bridge.runtime.timing import interleave

    calls = [_open(path), _open(path, 1)]
    with contextlib.ExitStack() as busy:
        for _ in range(2):
            process = busy.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            busy.callback(process.kill)
        default, single = interleave(calls, seconds, warmup=0.5)
    return {"median": [default.median_ms, single.median_ms], "p99": [default.p99_ms, single.p99_ms]}


def new_threads(path: str, requests: int) -> Figures:
    """Milliseconds of the whole process's CPU time."""

    def in_new_thread() -> None:
        thread = threading.Thread(target=call)
        thread.start()
        thread.join()

    def cost(request: Call) -> float:
        request()
        start = time.process_time()
        for _ in range(requests):
            request()
        return (time.process_time() - start) / requests * 1000

    call = _open(path)
    return {"call": cost(call), "request": cost(in_new_thread)}


def forking(path: str, forks: int) -> Figures:
    """Another thread keeps calling. Each child calls, checks the result, and exits as a program does."""

    def keep_calling() -> None:
        while not done.is_set():
            call()

    call, failures, made = _open(path), 0, 0
    expected, done, caller = call(), threading.Event(), threading.Thread(target=keep_calling)
    caller.start()
    while made < forks and failures < _ENOUGH_FAILURES:
        if not (child := os.fork()):
            signal.alarm(_HANG_SECONDS)
            sys.exit(not (call() == expected).all())
        made, failures = made + 1, failures + bool(os.waitpid(child, 0)[1])
    done.set()
    caller.join()
    return {"forks": made, "failures": failures}
