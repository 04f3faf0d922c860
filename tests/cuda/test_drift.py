"""Why the benchmark's encoder ends some percent from x86. With `-m slow -s`, it prints the table of docs/cuda.md."""

import numpy as np
import pytest
from tvm import relax

import bridge
from benchmarks import workloads
from benchmarks.gpu.cases import distance
from bridge.relay_ops.ir.graph import Graph
from tests.cuda.harness import artifact
from tests.harness import module

_MADE_BY = {"qnn.batch_matmul": "attention", "nn.layer_norm": "layer norm"}


def kernel_results(graph):
    """The codes that each kernel stores, and what kind of kernel it is."""
    found = {}
    for node in graph.nodes:
        readers = {user.op for user in graph.users[node]}
        if node.op in ("qnn.add", "qnn.lookup"):
            found[node] = "dense"
        elif node.dtype == "uint8" and node.inputs[0].op in _MADE_BY and readers != {"qnn.dequantize"}:
            found[node] = _MADE_BY[node.inputs[0].op]
    return found


def tapped(graph, x, taps, given):
    """A module that returns each tap and then the result. What follows a tap in `given` reads that array instead."""

    def network(x, *replacements):
        values, results, replaced = {graph.parameters[0]: x}, [], dict(zip(given, replacements, strict=True))
        for node in graph.nodes:
            value = relax.BlockBuilder.current().emit(
                node.on(*(values.get(each, each.expr) for each in node.inputs))
            )
            results += [value] * (node in taps)
            values[node] = replaced.get(node, value)
        return (*results, value)

    return module(network, x, *given.values()), [x, *given.values()]


@pytest.mark.slow
def test_a_few_ties_round_the_other_way_and_the_network_multiplies_them(shim):
    network, inputs = workloads.workload("encoder")
    source, x = workloads.fx(network, inputs), inputs[0].numpy()
    taps = kernel_results(graph := Graph(bridge.from_pytorch_quantized(source, inputs)))

    def on_x86(given):
        mod, arrays = tapped(graph, x, taps, given)
        return bridge.compile(mod).run_flat(arrays)

    def on_card(given):
        mod, arrays = tapped(graph, x, taps, given)
        return shim.run(artifact(mod), arrays).outputs

    x86 = on_x86({})
    free, alone = on_card({}), on_card(dict(zip(taps, x86, strict=False)))
    steps = [np.abs(ours.astype(int) - theirs) for ours, theirs in zip(alone[:-1], x86, strict=False)]
    first = next(at for at, each in enumerate(steps) if each.any())
    seeded = on_x86({list(taps)[first]: alone[first]})
    print(
        "\nlayer, kernel, codes that differ from x86's: on its inputs, in a whole run, on x86 with the first few"
    )
    for at, (node, kind) in enumerate(taps.items()):
        print(
            node.layer,
            kind,
            *(np.count_nonzero(run[at] != x86[at]) for run in (alone, free, seeded)),
            "of",
            node.size,
        )
    others = [free[-1], seeded[-1], *(each(*inputs).detach().numpy() for each in (source, network))]
    gap, control, pytorch, exact = (distance(each, x86[-1]) for each in others)
    print(
        f"from x86: CUDA {gap:.2%}, x86 with the first few {control:.2%}, PyTorch {pytorch:.2%}, float {exact:.2%}"
    )
    print(f"from PyTorch: CUDA {distance(free[-1], others[2]):.2%}")

    assert not any(each.any() for each, kind in zip(steps, taps.values(), strict=True) if kind == "dense")
    assert all(each.max() <= 1 and each.mean() < 1e-3 for each in steps)
    assert gap < 1.5 * control and gap < exact / 2
