"""Join a product, the softmax of its rows and the product after that into one group.

It works on groups, so it takes whatever elementwise ops lie between the three, in integers or in float.
"""

from collections import Counter
from dataclasses import replace

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.traits import Trait
from bridge.targets.kernel.group import Group, Partition
from bridge.targets.kernel.masks import by_diagonals
from bridge.targets.kernel.problems import Matmul, problem_of
from bridge.targets.kernel.strided import Layout
from bridge.targets.kernel.terms import Result, Term, loads, replaced, walk
from bridge.targets.passes.fuse import MAX_FUSED


def fuse_attention(fused: Partition[Group]) -> Partition[Group]:
    readers = Counter(source for step in fused.steps for source in step.inputs)
    readers.update(fused.graph.outputs)
    private = {step.root: step for step in fused.steps if isinstance(step, Group) and readers[step.root] == 1}
    steps: list[Group | Node] = []
    needed = set(fused.graph.outputs)
    for step in reversed(fused.steps):
        if (step if isinstance(step, Node) else step.root) in needed:
            steps.append(step if isinstance(step, Node) else _attention(step, private) or step)
            needed.update(steps[-1].inputs)
    return Partition(fused.graph, tuple(reversed(steps)))


def _attention(last: Group, private: dict[Node, Group]) -> Group | None:
    mixing = _product_of_activations(last)
    if mixing is None or (weights := _traced(last.operands[0], private, Trait.SOFTMAX)) is None:
        return None
    softmax = weights[1]
    assert softmax.anchor is not None
    if softmax.anchor.op != "nn.softmax" or not (
        scores := _traced(softmax.operands[0], private, Trait.MATMUL)
    ):
        return None
    scoring, first = _product_of_activations(scores[1]), scores[1]
    if scoring is None or (scoring.batches, scoring.m, scoring.n) != (mixing.batches, mixing.m, mixing.k):
        return None
    if (
        softmax.anchor.shape[-1] != scoring.n
        or softmax.anchor.size != scoring.batches * scoring.m * scoring.n
    ):
        return None
    assert first.anchor is not None and last.anchor is not None
    first = Group(first.anchor, Result(first.anchor.dtype), first.anchor, first.operands)
    masked = by_diagonals(scores[0], (scoring.batches, scoring.m, scoring.n))
    middle = Group(softmax.anchor, Result("float32"), softmax.anchor, (masked,), first)
    operands = (weights[0], last.operands[1])
    whole = replace(last, operands=operands, before=middle)
    return None if {softmax.root, scores[1].root} & set(whole.inputs) else whole


def _product_of_activations(group: Group) -> Matmul | None:
    if group.anchor is None or group.anchor.op not in ("matmul", "qnn.batch_matmul"):
        return None
    problem = problem_of(group.anchor)
    return problem if isinstance(problem, Matmul) and not problem.has_weights else None


def _traced(term: Term, private: dict[Node, Group], trait: Trait) -> tuple[Term, Group] | None:
    """The term on the `Result` of an anchor with this trait, if it reads that in order; and the anchor's group."""
    for load in loads(term):
        group = private.get(load.source) if isinstance(load.source, Node) else None
        if group is None or (group.anchor and not group.anchor.has(trait)):
            continue
        same = [each for each in loads(term) if each.source is load.source]
        if any(each.layout != Layout.contiguous(group.root.size) for each in same):
            continue
        longer = replaced(term, dict.fromkeys(same, group.result))
        if group.anchor:
            return longer, group
        if sum(1 for _ in walk(longer)) <= MAX_FUSED and (found := _traced(longer, private, trait)):
            return found
    return None
