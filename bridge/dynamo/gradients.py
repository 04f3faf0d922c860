"""Gradients of a compiled part: the backward pass runs the part again in PyTorch, as checkpointing does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        compiled: Callable[[Sequence[Any]], list[torch.Tensor]],
        in_pytorch: Callable[..., Any],
        differentiable: list[bool],
        *arguments: Any,
    ) -> tuple[torch.Tensor, ...]:
        outputs = compiled(arguments)
        # `save_for_backward` would refuse inference tensors, even in a call that no backward pass follows.
        ctx.in_pytorch, ctx.arguments, ctx.versions = in_pytorch, arguments, _versions(arguments)
        ctx.mark_non_differentiable(
            *(y for y, wanted in zip(outputs, differentiable, strict=True) if not wanted)
        )
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if _versions(ctx.arguments) != ctx.versions:
            raise RuntimeError(
                "An input or a weight of a part that tvm_qnn compiled was changed in place before the backward "
                "pass, which needs it. Change a clone, or train without this backend."
            )
        wanted = ctx.needs_input_grad[-len(ctx.arguments) :]
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # The views stop each gradient here, even where one argument was computed from another.
            arguments = [x.view_as(x) if wants else x for x, wants in zip(ctx.arguments, wanted, strict=True)]
            outputs = ctx.in_pytorch(*arguments)
        pairs = [
            (y, dy) for y, dy in zip(outputs, gradients, strict=True) if dy is not None and y.requires_grad
        ]
        found = iter(
            torch.autograd.grad(
                [y for y, _ in pairs],
                [x for x, wants in zip(arguments, wanted, strict=True) if wants],
                [dy for _, dy in pairs],
                allow_unused=True,
                create_graph=torch.is_grad_enabled(),
            )
        )
        return None, None, None, *(next(found) if wants else None for wants in wanted)


def _versions(arguments: Sequence[Any]) -> list[int]:
    with torch._C.DisableTorchFunctionSubclass():
        return [x._version for x in arguments if isinstance(x, torch.Tensor) and not x.is_inference()]
