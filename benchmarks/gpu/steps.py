"""What the check does on the card. Each step takes an artifact's path and its case, and gives its findings."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import bridge
from benchmarks.gpu.cases import WRONG, make_inputs, verdict, worst
from bridge.relay_ops.dtypes import numpy_dtype
from bridge.runtime.profile import profile
from bridge.runtime.timing import interleave

Case = dict[str, Any]
Findings = dict[str, Any]
"""Its "verdict" is the line that is printed."""
Step = Callable[[Path, Case, float], Findings]
"""It also takes the seconds for a timing."""
_ATTRIBUTES = {"multiprocessors": 16, "threads": 39, "major": 75, "minor": 76, "shared_memory": 81}


def card(_path: Path, _case: Case, _seconds: float) -> Findings:
    driver, name, found = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(256), {}
    if driver.cuInit(0) or driver.cuDeviceGetName(name, len(name), 0):
        return {"verdict": f"{WRONG}: there is no card"}
    for key, attribute in _ATTRIBUTES.items():
        driver.cuDeviceGetAttribute(ctypes.byref(value := ctypes.c_int()), attribute, 0)
        found[key] = value.value
    arch = 10 * found.pop("major") + found.pop("minor")
    return {
        "verdict": f"{name.value.decode()}, sm_{arch}",
        "name": name.value.decode(),
        "arch": arch,
        **found,
    }


def kernel_test(path: Path, case: Case, _seconds: float) -> Findings:
    """The calls that a test made under the shim."""
    model, arrays = bridge.load(path), np.load(path.with_suffix(".npz"))
    session, verdicts = model.session(), list[str]()
    for call, outputs in enumerate(case["calls"]):
        inputs = [
            arrays[f"{call} {at}"].view(numpy_dtype(spec.dtype)) for at, spec in enumerate(model.inputs)
        ]
        try:
            found = session.run_flat(inputs)
        except bridge.InputError:
            if case["raises"]:
                return {"verdict": "refused, as it should be"}
            raise
        verdicts += map(verdict, found, outputs)
    return {"verdict": f"{WRONG}: it was not refused" if case["raises"] else worst(verdicts)}


def values(path: Path, case: Case, _seconds: float) -> Findings:
    """Against x86. The later calls are those of a CUDA graph."""
    model = bridge.load(path)
    inputs = make_inputs(case["name"], model.inputs)
    return {"verdict": worst([verdict(model(*inputs), case["output"]) for _ in range(3)])}


def torch_tensors(path: Path, case: Case, _seconds: float) -> Findings:
    """On a busy stream of its own, where a call on any other stream would read its input too soon."""
    import torch

    model = bridge.load(path)
    inputs = make_inputs(case["name"], model.inputs)
    expected, given = model(*inputs), [torch.from_numpy(x).cuda() for x in inputs]
    with torch.cuda.stream(torch.cuda.Stream()):
        model(*given)
        late = [torch.zeros_like(x) for x in given]
        torch.cuda._sleep(10**8)
        found = [model(*(to.copy_(x) for to, x in zip(late, given, strict=True))) for _ in range(4)]
        has_waited = torch.cuda.current_stream().query()
        if not all(np.array_equal(each.cpu().numpy(), expected) for each in found):
            return {"verdict": f"{WRONG}: a CUDA tensor gives another result than a host array"}
    return {
        "verdict": f"{WRONG}: a call waited for the card"
        if has_waited
        else "the same, on the caller's stream"
    }


def times(path: Path, case: Case, seconds: float) -> Findings:
    """Every call starts with its inputs on the card, and ends when the card is done."""
    import torch

    model = bridge.load(path)
    inputs = make_inputs(case["name"], model.inputs)
    on_card = [torch.from_numpy(x).cuda() for x in inputs]

    def finished(call: Callable[[], object]) -> Callable[[], object]:
        return lambda: (call(), torch.cuda.synchronize())

    calls = [finished(call) for call in (lambda: model(*on_card), *peers(case, inputs, "cuda"))]
    ours, half, bare = (each.median_ms for each in interleave(calls, seconds, seconds / 2))
    products = f", torch._int_mm {bare:.3f} ms" if case["products"] else ""
    line = f"{ours:.3f} ms, PyTorch fp16 {half:.3f} ms ({half / ours:.2f}x){products}"
    return {"verdict": line, "ms": ours, "fp16_ms": half, "int_mm_ms": bare}


def peers(case: Case, inputs: list[np.ndarray], device: str) -> list[Callable[[], object]]:
    """The float network in half precision, and the bare int8 products of its dense layers and convolutions."""
    import torch

    from benchmarks.workloads import workload

    torch.backends.cudnn.benchmark = True
    network = workload(case["name"], case["batch"] if case["name"] == "encoder" else 1)[0]
    for module in list(network.modules()):
        if isinstance(module, torch.nn.Sequential) and [type(part) for part in module][1:2] == [
            torch.nn.BatchNorm2d
        ]:
            module[0], module[1] = torch.nn.utils.fuse_conv_bn_eval(module[0], module[1]), torch.nn.Identity()
    network, halves = (
        network.to(device).half(),
        [torch.from_numpy(tensor).to(device).half() for tensor in inputs],
    )
    if any(isinstance(module, torch.nn.Conv2d) for module in network.modules()):
        network, halves[0] = (module.to(memory_format=torch.channels_last) for module in (network, halves[0]))

    def codes(rows: int, depth: int) -> Any:
        """torch._int_mm takes more than 16 rows, and multiples of 8."""
        shape = (-(-max(rows, 17) // 8) * 8, -(-depth // 16) * 16)
        return torch.randint(-128, 128, shape, dtype=torch.int8, device=device)

    products = [(codes(rows, depth), codes(columns, depth).T) for rows, depth, columns in case["products"]]
    return [
        torch.inference_mode()(lambda: network(*halves)),
        lambda: [torch._int_mm(a, b) for a, b in products],
    ]


def kernels(path: Path, case: Case, seconds: float) -> Findings:
    """Each launch alone, by the card's clock."""
    model = bridge.load(path)
    found = profile(model, model.resident(make_inputs(case["name"], model.inputs)), seconds / 2)
    launches = [{"layers": each.layers, "kernel": each.kernel, "seconds": taken} for each, taken in found]
    slowest, most = max(found, key=lambda pair: pair[1])
    line = f"{1e3 * sum(taken for _, taken in found):.3f} ms in all; {1e3 * most:.3f} ms in {slowest.kernel}"
    return {"verdict": line, "launches": launches}


def tilings(path: Path, case: Case, seconds: float) -> Findings:
    """The artifact has one product several times, each with a tiling of its own. The default comes first."""
    model = bridge.load(path)
    outputs = model.run_flat(make_inputs(case["name"], model.inputs))
    if (found := worst([verdict(each, case["output"]) for each in outputs])).startswith(WRONG):
        return {"verdict": found}
    taken = [launch["seconds"] for launch in kernels(path, case, seconds)["launches"]]
    line = f"{found}; {1e6 * taken[0]:.1f} us, {taken[0] / min(taken):.2f} times the best"
    return {"verdict": line, "shape": case["shape"], "tilings": case["tilings"], "seconds": taken}
