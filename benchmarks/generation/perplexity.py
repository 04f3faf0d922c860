"""The perplexity of passages of a fixed text, each after its own prompt."""

import math
from collections.abc import Iterable, Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.generation.engines import Stream

TEXT = " ".join(word for name in sorted(topics) for word in topics[name].split())
"""Python's language reference."""

Passages = Sequence[Sequence[int]]


class _QuickProducts(TorchDispatchMode):
    """Without VNNI, PyTorch's int8 product takes 50 ms a token. Doubles give the same integers."""

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._int_mm.default:
            return (args[0].double() @ args[1].double()).int()
        return op(*args, **(kwargs or {}))


def _perplexity(logits: Iterable[torch.Tensor], passages: Passages, prompt: int) -> float:
    pairs = zip(logits, passages, strict=True)
    losses = (
        torch.nn.functional.cross_entropy(rows, torch.tensor(tokens[prompt:])) for rows, tokens in pairs
    )
    return math.exp(sum(losses) / len(passages))


def of_stream(stream: Stream, passages: Passages, prompt: int) -> float:
    """After the prompt, it is given one token at a time."""

    def logits(tokens: Sequence[int]) -> torch.Tensor:
        stream.reset()
        calls = [tokens[:prompt], *([token] for token in tokens[prompt:-1])]
        return torch.stack([torch.tensor(stream.feed(call)) for call in calls])

    return _perplexity(map(logits, passages), passages, prompt)


def of_source(model: Any, passages: Passages, prompt: int) -> float:
    with torch.no_grad(), _QuickProducts():
        logits = (model(torch.tensor([tokens[:-1]])).logits[0, prompt - 1 :] for tokens in passages)
        return _perplexity(logits, passages, prompt)
