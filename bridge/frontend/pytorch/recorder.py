"""Record a run at PyTorch's dispatcher, reducing every op to the primitives that the importer converts.

An op on constants just runs. Any other is, in this order: rewritten by one of our rules, recorded as a
primitive, decomposed by PyTorch, or refused. Rules and decompositions run under the recorder in turn.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from bridge.frontend.pytorch import schemas
from bridge.frontend.pytorch.primitives import DEQUANTIZING, PRIMITIVES
from bridge.frontend.pytorch.refusals import DeclinedError, reads_value
from bridge.frontend.pytorch.rules import RULES, quantization
from bridge.frontend.pytorch.rules.registry import record
from bridge.frontend.pytorch.state import State
from bridge.frontend.pytorch.tape import Tape
from bridge.frontend.pytorch.torchscript import marked_layer
from bridge.frontend.pytorch.values import Value
from relay_ops.errors import UnsupportedModelError

aten = torch.ops.aten
Arguments = dict[str, Any]


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tape: Tape, state: State) -> None:
        super().__init__()
        self._tape, self._memory, self._state = tape, tape.memory, state
        self._calls: Counter[OpOverload] = Counter()
        self._open: list[OpOverload] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(
        self, op: OpOverload, _types: Any, args: tuple[Any, ...] = (), kwargs: Arguments | None = None
    ) -> Any:
        tape = self._tape
        if (layer := marked_layer(op, args)) is not None:
            tape.layer = layer
        if not self._open:
            tape.source_op = (str(op), self._calls[op])
            self._calls[op] += 1
        self._open.append(op)
        try:
            if not isinstance(op, OpOverload):
                raise UnsupportedModelError("control flow is not supported; use torch.where")
            return self._dispatch(op, args, kwargs or {})
        except UnsupportedModelError as error:
            # TorchScript would turn the error into text.
            tape.refusals.append(tape.refusal(str(error)))
            raise
        finally:
            self._open.pop()

    def _dispatch(self, op: OpOverload, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        tensors = _tensors((args, kwargs))
        arguments = schemas.bind(op, args, kwargs)
        rule = RULES.get(op)
        if schemas.is_composite(op) and not rule and op not in PRIMITIVES:
            is_plain = not any(each.is_quantized for each in tensors)
            if is_plain or op.is_view or schemas.written(op):
                return self._compose(op, arguments)
        if schemas.written(op) and not rule:
            return self._write(op, arguments)
        self._state.note_reads(tensors)
        keeps_codes = op in DEQUANTIZING or (rule and rule.on_constants)
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if not (keeps_codes or is_random or any(map(self._memory.is_traced, tensors))):
            try:
                return op(*args, **kwargs)
            except RuntimeError:
                if not _is_quantized(op, tensors):
                    raise
        if _is_quantized(op, tensors) and not (op.is_view or (rule and rule.on_quantized)):
            return self._through_float(op, arguments)
        return self._reduce(op, arguments)

    def _reduce(self, op: OpOverload, arguments: Arguments) -> Any:
        args, kwargs = schemas.split(op, arguments)
        if op in RULES:
            try:
                result = self._under_recorder(RULES[op].rewrite, *args, **kwargs)
            except DeclinedError as reason:
                return self._refuse(op, arguments, str(reason))
            if result is not NotImplemented:
                return result
        if op in PRIMITIVES:
            return record(op, *args)  # Rules let it through only if its keyword arguments are the defaults.
        if schemas.is_composite(op):
            return self._compose(op, arguments)
        if op.is_view:
            return op(*args, **kwargs)  # Memory finds the elements of any view.
        if torch.Tag.nondeterministic_seeded in op.tags:
            return self._refuse(op, arguments, "draws random numbers; pass them in as an input")
        if not any(map(self._tape.varies, _tensors(arguments))):
            return self._run(op, arguments)
        if op in decomposition_table and op not in self._open[:-1]:
            result = self._under_recorder(decomposition_table[op], *args, **kwargs)
            if result is not NotImplemented:
                return result
        return self._refuse(op, arguments, "no converter")

    def _under_recorder(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def _compose(self, op: OpOverload, arguments: Arguments) -> Any:
        args, kwargs = schemas.split(op, arguments)
        return self._under_recorder(
            op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs
        )

    def _run(self, op: OpOverload, arguments: Arguments) -> Any:
        """What PyTorch gives in this run."""
        args, kwargs = schemas.split(
            op, tree_map_only(torch.Tensor, lambda x: self._tape.example(x).clone(), arguments)
        )
        return op(*args, **kwargs)

    def _through_float(self, op: OpOverload, arguments: Arguments) -> Any:
        """Compute in float. Quantize the result as the op asks, or as PyTorch's own kernel does, if any."""
        if op.namespace != "aten" and op not in RULES:
            return self._refuse(op, arguments, "no converter")
        wanted = quantization.requested(arguments)
        if wanted is None:
            try:
                wanted = tree_map(quantization.found_on, self._run(op, arguments))
            except RuntimeError:
                wanted = None
        floats = self._under_recorder(tree_map_only, torch.Tensor, quantization.to_float, arguments)
        result = self._reduce(op, floats)
        return self._under_recorder(quantization.quantize_results, result, wanted)

    def _write(self, op: OpOverload, arguments: Arguments) -> Any:
        targets = _tensors([arguments[name] for name in schemas.written(op)])
        args, kwargs = schemas.split(op, arguments)
        if self._state.note_writes(targets, self._tape.layer, self._tape.op_name):
            return targets[0]
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if not is_random and not any(map(self._memory.is_traced, _tensors(arguments))):
            self._state.note_reads(_tensors(arguments))
            for target in targets:
                self._memory.forget_constant(target)
            return op(*args, **kwargs)
        functional = schemas.functional_form(op)
        if functional is None:
            results = self._refuse(op, arguments, "draws random numbers" if is_random else "no converter")
        else:
            inputs, options = schemas.split(functional, arguments)
            results = self._under_recorder(functional, *inputs, **options)
        if torch.Tag.inplace_view in op.tags and functional and functional.is_view:
            return op(*args, **kwargs)
        for target, result in zip(targets, _tensors(results), strict=False):
            if target.shape != result.shape:
                target.resize_(result.shape)
            if not target.is_quantized:
                result = self._under_recorder(
                    lambda x, dtype: quantization.to_float(x).to(dtype), result, target.dtype
                )
            if target.numel():
                self._memory.write(target, self._tape.value(result))
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _refuse(self, op: OpOverload, arguments: Arguments, reason: str) -> Any:
        """Go on with PyTorch's result, so that one error can list all that is wrong."""
        tape, result = self._tape, self._run(op, arguments)
        if not _tensors(result):
            tape.refusals.append(reads_value(tape.layer, tape.op_name))
            return result
        if torch.Tag.dynamic_output_shape in op.tags:
            tape.refusals.append(tape.refusal("its shape depends on an input's value; use torch.where"))
            return result
        sources = [tape.value(each) for each in _tensors(arguments) if self._memory.is_traced(each)]

        def handle(example: torch.Tensor) -> torch.Tensor:
            example = quantization.to_float(example)
            node = tape.call(op, sources, {}, example)
            node.meta["refusal"] = tape.refusal(reason)
            return tape.handle(Value(node, example))

        return tree_map_only(torch.Tensor, handle, result)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _is_quantized(op: OpOverload, tensors: list[torch.Tensor]) -> bool:
    return op.namespace == "quantized" or any(each.is_quantized for each in tensors)
