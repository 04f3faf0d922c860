"""Each registered op, alone, gives its reference's bits. An op that has no case fails."""

from bridge.relay_ops import qnn
from tests.cuda.harness import artifact, each_arch
from tests.every_op import CASES, check
from tests.harness import module, ops

_IN_A_SESSION = {"bridge.append", "bridge.put_in_place"}
"""Only the compiler makes these. test_models.py runs them, and test_loops.py a recurrence."""


def test_no_op_is_left_out():
    tested = {name for function, *inputs in CASES for name in ops(module(function, *inputs))}
    ours = {name for name, op in qnn.OPS.items() if op.__module__.startswith("bridge.")}  # Tests add others.
    assert ours - tested == _IN_A_SESSION | {qnn.Recurrence.name}


@each_arch
def test_the_bits_of_the_references(card, arch):
    check(lambda mod, inputs: card.run(artifact(mod, arch), inputs).outputs)
