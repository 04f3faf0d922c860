"""Check each packed workload on this machine's card against its x86 result, and time it beside PyTorch."""

import argparse
import hashlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

_SAMPLE = 2**14
"""About how many of an output's numbers are kept. A digest stands for all of them."""


def make_inputs(name: str, shapes: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """The same bits on every machine, from the generator whose stream NumPy has frozen."""
    random = np.random.RandomState(0)
    spread = 1 if name == "siren" else 3**0.5  # As wide as the data that the workload is calibrated on.
    return [random.uniform(-spread, spread, shape).astype("float32") for shape in shapes]


def digest(*arrays: np.ndarray) -> str:
    """Adding zero makes -0.0 and 0.0 alike."""
    return hashlib.sha256(b"".join((array + 0).tobytes() for array in arrays)).hexdigest()


def sample(output: np.ndarray) -> np.ndarray:
    return output.ravel()[np.random.RandomState(0).randint(output.size, size=min(output.size, _SAMPLE))]


def distance(values: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(values - expected) / np.linalg.norm(expected))


def verdict(output: np.ndarray, case: dict[str, Any]) -> str:
    """Integer networks must give the x86 bits. Float sums run in another order, which can move a code."""
    if digest(output) == case["output"]:
        return "identical"
    found = distance(sample(output), np.array(case["sample"], "float32"))
    return f"{'within' if found < case['tolerance'] else 'WRONG:'} {found:.2%}"


def _peers(
    name: str, case: dict[str, Any], inputs: list[np.ndarray], device: str
) -> list[Callable[[], object]]:
    """The float network in half precision, and the bare int8 products of its dense layers and convolutions."""
    import torch

    from benchmarks.workloads import workload

    torch.backends.cudnn.benchmark = True
    network = workload(name, case["batch"] if name == "encoder" else 1)[0]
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


def _time(model: Any, name: str, case: dict[str, Any], inputs: list[np.ndarray], seconds: float) -> str:
    """Every call starts with its inputs on the card, and ends when the card is done."""
    import torch

    from bridge.runtime.timing import interleave

    on_card = [torch.from_numpy(tensor).cuda() for tensor in inputs]
    if not np.array_equal(model(*on_card).cpu().numpy(), model(*inputs)):
        return "WRONG: a CUDA tensor gives another result than a host array"

    def finished(call: Callable[[], object]) -> Callable[[], object]:
        return lambda: (call(), torch.cuda.synchronize())

    calls = [lambda: model(*on_card), *map(finished, _peers(name, case, inputs, "cuda"))]
    ours, half, bare = (times.median_ms for times in interleave(calls, seconds, seconds / 2))
    products = f", torch._int_mm {bare:.3f} ms" if case["products"] else ""
    return f"{ours:.3f} ms, PyTorch fp16 {half:.3f} ms ({half / ours:.2f}x){products}"


def _check(folder: Path, name: str, case: dict[str, Any], options: argparse.Namespace) -> str:
    from bridge.runtime.formats.artifact import Artifact
    from bridge.runtime.model import CompiledModel
    from bridge.runtime.profile import profile

    model = CompiledModel(Artifact.read(folder / f"{name}.tar"))
    inputs = make_inputs(name, [spec.shape for spec in model.inputs])
    if digest(*inputs) != case["inputs"]:
        return "WRONG: this NumPy makes other inputs than those of the x86 run"
    if options.no_card:
        for call in _peers(name, case, inputs, "cpu"):
            call()
        return "artifact and inputs are whole, and PyTorch's side runs; no kernel was run"
    found = verdict(model(*inputs), case)
    if options.seconds:
        found += "; " + _time(model, name, case, inputs, options.seconds)
    for launch, seconds in profile(model, model.resident(inputs)) if options.profile else ():
        found += f"\n  {seconds * 1e6:9.1f} us  {launch.symbol}: {launch.kernel}"
    return found


def main(folder: Path, arguments: Sequence[str] | None = None) -> int:
    cases = json.loads((folder / "cases.json").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(cases)} (default: all)")
    parser.add_argument("--seconds", type=float, default=1, help="for each timing; 0 skips them (default: 1)")
    parser.add_argument("--profile", action="store_true", help="also time each kernel")
    parser.add_argument("--no-card", action="store_true", help="do only what a CPU can")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - cases.keys():
        parser.error(f"{', '.join(sorted(unknown))} was not packed")
    if Path("/usr/local/cuda/include").is_dir():
        os.environ.setdefault("CUDA_PATH", "/usr/local/cuda")
    failed = False
    for name in options.names or cases:
        try:
            found = _check(folder, name, cases[name], options)
        except Exception as error:  # One workload's fault must not hide the others' results.
            found = f"WRONG: {type(error).__name__}: {error!s:.1000}"
        failed |= "WRONG" in found
        print(f"{name}, batch {cases[name]['batch']}: {found}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(Path("workloads")))
