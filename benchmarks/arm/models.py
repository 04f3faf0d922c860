"""Whole models under QEMU: whether they agree with x86, and how many instructions they take."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import tvm
from torch.export import Dim

import bridge
from benchmarks import real_models, workloads
from benchmarks.arm.emulator import Core, EmulatedSession
from bridge.linker import toolchain
from bridge.runtime.formats.artifact import Artifact
from bridge.runtime.model import Session

Calls = Sequence[Sequence[np.ndarray]]
"""The flat inputs of each call in one session."""


class Model(NamedTuple):
    mod: tvm.IRModule
    calls: Calls
    truth: np.ndarray
    """The float model's first output for the last call."""
    source: np.ndarray
    """That of PyTorch's own quantized run."""


def _own(name: str) -> Model:
    network, inputs = workloads.workload(name)
    source = workloads.best_pytorch_int8(name, network, inputs)
    calls = [[each.numpy() for each in inputs]]
    return Model(
        bridge.from_pytorch_quantized(source, inputs),
        calls,
        network(*inputs).numpy(),
        source(*inputs).numpy(),
    )


def _minilm(has_float_activations: bool) -> Model:
    """With an open length: a short text, and then 128 tokens."""
    from torchao import quantization as ao

    network, (inputs, *_) = real_models.real_model("minilm")
    truth, axis = network(*inputs).numpy(), {1: Dim("tokens", max=512)}
    config = ao.Int8WeightOnlyConfig if has_float_activations else ao.Int8DynamicActivationInt8WeightConfig
    ao.quantize_(network, config())
    mod = bridge.from_pytorch_quantized(network, inputs, dynamic_shapes=(axis, axis))
    calls = [[each.numpy()[:, :length] for each in inputs] for length in (7, 128)]
    return Model(mod, calls, truth, network(*inputs).numpy())


def _decoder() -> Model:
    """SmolLM2-135M at 4 bits: a prompt of 32 tokens, and then two steps."""
    from benchmarks.generation.models import imported, language_model

    ids = torch.randint(1000, 20000, (1, 34), generator=torch.Generator().manual_seed(0))
    source, calls = language_model(4), [[each.numpy()] for each in ids.split([32, 1, 1], 1)]
    truth, own = (each(ids).logits[:, -1:].numpy() for each in (language_model(), source))
    return Model(imported(source), calls, truth, own)


MODELS: dict[str, Callable[[], Model]] = {
    **{name: functools.partial(_own, name) for name in ("mobilenet_v2", "resnet18", "encoder")},
    "minilm": functools.partial(_minilm, has_float_activations=False),
    "minilm_weight_only": functools.partial(_minilm, has_float_activations=True),
    "decoder": _decoder,
}


def last_output(session: Session | EmulatedSession, calls: Calls) -> np.ndarray:
    found: np.ndarray = [session.run_flat(call) for call in calls][-1][0]
    return found


def instructions(artifact: Artifact, core: Core, calls: Calls) -> int:
    """Of the last call, on one thread. It is what a session runs with that call, less what it runs without."""
    with tempfile.TemporaryDirectory(prefix="bridge-") as folder:
        plugin, total, counts = Path(folder, "counter.so"), Path(folder, "total"), []
        toolchain.run(
            ["gcc"],
            ["-O2", "-shared", "-fPIC", str(Path(__file__).with_name("counter.c")), "-o", str(plugin)],
        )
        for made in (calls[:-1], calls):
            session = EmulatedSession(artifact, core, 1, ["-plugin", f"{plugin},to={total}"])
            for call in made:
                session.run_flat(call)
            session.close()
            counts.append(int(total.read_text()))
    return counts[1] - counts[0]
