"""Build small Relax modules, evaluate them in NumPy, and run them on each instruction set."""

import numpy as np
import pytest
import tvm
from tvm import relax

from benchmarks.arm import emulator
from bridge import pipeline
from bridge.compiler import package
from bridge.linker.toolchain import find_linkers
from bridge.relay_ops import qnn
from bridge.relay_ops.ir.graph import Graph
from bridge.relay_ops.ir.interpreter import evaluate
from bridge.relay_ops.quantization import Quantization
from bridge.runtime.model import CompiledModel
from bridge.targets import host
from bridge.targets.cpu.backend import CpuBackend
from bridge.targets.cpu.isa import arm, isa_of
from bridge.targets.cpu.isa import x86 as isas
from bridge.targets.portable.backend import PortableBackend
from bridge.targets.spec import architecture, parse_target, required_features
from tests.emulation import Emulated

_TARGETS = {
    "amx": (isas.AVX512_AMX, "llvm -mcpu=x86-64-v4 -mattr=+avx512vnni,+avx512vbmi,+amx-tile,+amx-int8"),
    "vbmi": (isas.AVX512_VBMI, "llvm -mcpu=x86-64-v4 -mattr=+avx512vnni,+avx512vbmi"),
    "avx512_vnni": (isas.AVX512_VNNI, "llvm -mcpu=x86-64-v4 -mattr=+avx512vnni"),
    "avx512": (isas.AVX512, "llvm -mcpu=x86-64-v4"),
    "avx_vnni": (isas.AVX_VNNI, "llvm -mcpu=x86-64-v3 -mattr=+avxvnni"),
    "avx2": (isas.AVX2, "llvm -mcpu=x86-64-v3"),
    "portable": (None, "llvm -mcpu=x86-64"),
    "neon": (arm.NEON, emulator.CORES["neon"].target),
    "dotprod": (arm.DOT_PRODUCT, emulator.CORES["dotprod"].target),
    "i8mm": (arm.I8MM, emulator.CORES["i8mm"].target),
}
ARM = list(emulator.CORES)
each_isa = pytest.mark.parametrize("isa", [name for name in _TARGETS if name != "amx"])
"""Only dense products use AMX, and test_tiles.py has those."""


def module(function, *inputs):
    """The module that applies `function` to variables shaped like the arrays."""
    parameters = [relax.Var(f"x{i}", relax.TensorType(x.shape, x.dtype.name)) for i, x in enumerate(inputs)]
    builder = relax.BlockBuilder()
    with builder.function("main", parameters):
        with builder.dataflow():
            result = function(*parameters)
            output = builder.emit_output(relax.Tuple(result) if isinstance(result, tuple) else result)
        builder.emit_func_output(output)
    return builder.get()


def ops(mod):
    return [node.op for node in Graph(mod).nodes]


def reference(mod, *inputs):
    """The result by the ops' NumPy references. Takes QNN ops, elementwise ops and views."""
    graph = Graph(mod)
    results = evaluate(graph, inputs)
    return results if graph.returns_tuple else results[0]


def native_target(isa):
    return parse_target(_TARGETS[isa][1])


def can_run(isa):
    return _runs_here(native_target(isa))


def _runs_here(target):
    target = target.host or target
    return architecture(target) == host.architecture() and set(required_features(target)) <= host.features()


def build(mod, backend, choose=None):
    return pipeline.build(pipeline.lower(mod, backend, choose), backend)


def tiled(**changes):
    """For `choose`: each product's default tiling, with these fields changed."""
    return lambda space: space.tiling_from(vars(space.default) | changes)


def backend_of(isa):
    """With the instruction set itself if this CPU has it, else with its instructions emulated."""
    description = _TARGETS[isa][0]
    if can_run(isa) or (isa in ARM and emulator.is_installed()):
        target = native_target(isa)
    elif can_run("avx2") and isa not in ARM:
        target, description = native_target("avx2"), Emulated(**vars(description))
    else:
        pytest.skip(f"this CPU cannot run {isa}")
    return CpuBackend(target, description) if description else PortableBackend(target)


def build_for(isa, mod, choose=None):
    return build(mod, backend_of(isa), choose)


def updates_in_place(mod):
    """For each phase, how many tensors of the state it appends to or writes into."""
    phases = pipeline.phases(mod, backend_of("portable"))
    return [sum(op in ("bridge.append", "bridge.put_in_place") for op in ops(each)) for each in phases]


def artifact_of(built):
    return package(built.lowered.mod, [built], find_linkers(built.target))


def session_of(artifact, target):
    """Under QEMU, on the oldest core that will do, if the target is an Arm CPU that this is not."""
    if _runs_here(target) or architecture(target) != "aarch64":
        return CompiledModel(artifact).session()
    (name,) = (name for name in ARM if _TARGETS[name][0] == isa_of(target))
    return emulator.EmulatedSession(artifact, emulator.CORES[name])


def loaded(built):
    """A function of flat inputs, which gives one array or a list of them."""
    model = session_of(artifact_of(built), built.target)
    returns_tuple = Graph(built.lowered.mod).returns_tuple
    return lambda *inputs: model.run_flat(inputs)[slice(None) if returns_tuple else 0]


def execute(built, *inputs):
    return loaded(built)(*inputs)


def run(isa, mod, *inputs, **options):
    return execute(build_for(isa, mod, **options), *inputs)


def run_plainly(mod, *inputs):
    """By TVM alone: no pass or kernel of ours."""
    result = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"](
        *map(tvm.runtime.tensor, inputs)
    )
    return result.numpy() if isinstance(result, tvm.runtime.Tensor) else [tensor.numpy() for tensor in result]


def check_exact(isa, function, *inputs, launches=None, **options):
    """The kernels give the reference's bits, on a result that is not mostly saturated."""
    mod = module(function, *inputs)
    expected = reference(mod, *inputs)
    if expected.dtype.itemsize == 1 and expected.size >= 64:
        limits = np.iinfo(expected.dtype)
        assert np.isin(expected, [limits.min, limits.max]).mean() < 0.6
    built = build_for(isa, mod, **options)
    result = execute(built, *inputs)
    np.testing.assert_array_equal(result, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(result), np.signbit(expected))
    if launches is not None and isa != "portable":
        assert len(built.lowered.launches) == launches, built.lowered.launches
        assert not any("TVM" in launch.kernel for launch in built.lowered.launches)


def random_codes(rng, shape, dtype):
    """Over the whole range, with the extremes more common than chance makes them."""
    limits = np.iinfo(dtype)
    codes = rng.integers(limits.min, limits.max, shape, endpoint=True)
    extremes = rng.choice([limits.min, limits.max], shape)
    return np.where(rng.random(shape) < 0.1, extremes, codes).astype(dtype)


def random_parameters(rng, dtype, scale=0.05):
    """Half of the scales are powers of two, which make ties."""
    limits = np.iinfo(dtype)
    chosen = 2.0 ** np.round(np.log2(scale)) if rng.random() < 0.5 else scale * rng.uniform(0.7, 1.4)
    return Quantization.of(chosen, rng.integers(limits.min + 40, limits.max - 40), dtype)


def epilogue(rng, accumulators, axis, dtype, relu=False):
    """A requantize that spreads these accumulators over most of the codes."""
    channels, output = accumulators.shape[axis], random_parameters(rng, dtype)
    if relu:
        output = Quantization.of(output.scale, output.zero_point, dtype, low=int(output.zero_point))
    step = 2.0 ** np.round(np.log2(30 * float(output.scale) / (np.abs(accumulators).mean() + 1)))
    scales = step * (rng.uniform(0.5, 1.5, channels) if rng.random() < 0.7 else np.array(1.0))
    bias = rng.normal(0, 0.5, channels) if rng.random() < 0.7 else np.array(0.0)
    return qnn.Requantize(np.asarray(scales, "float32"), bias.astype("float32"), axis, output)
