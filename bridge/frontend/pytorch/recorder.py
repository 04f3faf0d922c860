"""Record a run at PyTorch's dispatcher, reducing every op to the primitives that the importer converts.

An op that the user has defined is replaced by its definition, and an op on constants just runs. Any other is,
in this order: rewritten by one of our rules, recorded as a primitive, decomposed by PyTorch, or refused.
Definitions, rules and decompositions are themselves recorded.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from bridge.frontend.pytorch import decoys, definitions, halves, schemas, unpacking
from bridge.frontend.pytorch.custom_ops import definition_of
from bridge.frontend.pytorch.open_tensors import SYMBOLIC_NUMBERS, OpenTensor, root_of
from bridge.frontend.pytorch.primitives import DEQUANTIZING, PRIMITIVES, overloads
from bridge.frontend.pytorch.read_guard import ReadGuard
from bridge.frontend.pytorch.refusals import DRAWS_RANDOM, DeclinedError, current_line
from bridge.frontend.pytorch.replay import replayed
from bridge.frontend.pytorch.rules import RULES, quantization
from bridge.frontend.pytorch.rules.open_numbers import TAKE_SIZES, as_tensor
from bridge.frontend.pytorch.rules.open_views import into_base
from bridge.frontend.pytorch.rules.registry import (
    CONSTANT_RULES,
    OPEN_RULES,
    OPTIONAL_RULES,
    record,
    rule_of,
    varies,
)
from bridge.frontend.pytorch.subclasses import is_wrapper
from bridge.frontend.pytorch.tape import Tape
from bridge.frontend.pytorch.torchscript import ENTER_LAYER
from bridge.frontend.pytorch.unsupported import refuse, refuse_unknown, run_on_examples
from bridge.relay_ops.errors import UnsupportedModelError

aten = torch.ops.aten
Arguments = dict[str, Any]
_UNINITIALIZED = overloads("empty.memory_format empty_strided empty_like new_empty new_empty_strided")
"""These return zeros during capture, so that uninitialized memory never becomes a constant."""
_FUNCTIONALIZED = ("auto_functionalized", "auto_functionalized_v2")
"""What an exported program wraps around a custom op that writes to its arguments."""


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self,
        tape: Tape,
        before_write: Callable[[torch.Tensor], None],
        decoy: int,
        defining: tuple[OpOverload, ...] = (),
        is_inner: bool = False,
    ) -> None:
        """An inner one records code that stands for one op of the model. `defining` holds the ops whose
        definitions enclose that code."""
        super().__init__()
        self._defining, self._is_inner = defining, is_inner
        self._tape, self._memory, self._before_write, self._decoy = tape, tape.memory, before_write, decoy
        self._written: list[torch.Tensor] = []
        self._calls: Counter[OpOverload] = Counter()
        self._op_stack: list[OpOverload] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(
        self, op: OpOverload, _types: Any, args: tuple[Any, ...] = (), kwargs: Arguments | None = None
    ) -> Any:
        tape = self._tape
        if op is ENTER_LAYER:
            (tape.layer,) = args
            return None
        if not self._op_stack:
            tape.line = current_line(tape.caller)
            if not self._is_inner:
                tape.source_op = str(op), self._calls[op]
                self._calls[op] += 1
        self._op_stack.append(op)
        try:
            if isinstance(op, OpOverload):
                with tape.asked_by(model=False):
                    run = partial(self._dispatch, op, args, kwargs or {})
                    is_long = op.name() in OPTIONAL_RULES and definition_of(op) is None
                    result = replayed(tape, op, (args, kwargs), run) if is_long else run()
            elif op.name() in _FUNCTIONALIZED:
                on_copies = op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd]
                result = self._under_recorder(on_copies, *args, **(kwargs or {}))
            else:
                raise UnsupportedModelError("control flow is not supported; use torch.where")
        except UnsupportedModelError as error:
            tape.refuse(str(error))  # TorchScript would turn the error into text.
            raise
        finally:
            self._op_stack.pop()
        if not self._op_stack:
            self._fill_handles(_tensors(result))
        return result

    def _fill_handles(self, results: list[torch.Tensor]) -> None:
        """Fill the handles that the model can see. Intermediate results of rules need no contents."""
        results = [x for x in results if not is_wrapper(x)]
        new = [x for x in results if self._memory.is_traced(x) and x.untyped_storage() in self._tape.unfilled]
        for handle in (*new, *self._written):
            decoys.fill(self._tape, handle, self._decoy)
        self._written.clear()
        for x in results:
            if x.layout == torch.strided and not self._memory.is_traced(x):
                self._tape.constant_origins.setdefault(x.untyped_storage(), self._tape.origin)

    def _dispatch(self, op: OpOverload, args: Sequence[Any], kwargs: Arguments) -> Any:
        tensors = _tensors((args, kwargs))
        arguments = schemas.bind(op, args, kwargs)
        if (definition := definition_of(op)) is not None:
            return self._expand(op, definition, arguments)
        self._tape.packed.admit(op.name(), arguments)
        if wrappers := [type(x) for x in tensors if is_wrapper(x) and not isinstance(x, OpenTensor)]:
            return self._ask_subclass(op, tuple(dict.fromkeys(wrappers)), args, kwargs)
        has_sizes = self._tape.symbols is not None and bool(schemas.find_each(SYMBOLIC_NUMBERS, arguments))
        if op in CONSTANT_RULES and not has_sizes and not varies(tensors):
            positional, options = schemas.split(op, arguments)
            if (result := CONSTANT_RULES[op](*positional, **options)) is not NotImplemented:
                return result
        rule = rule_of(op)
        keeps_codes = op in DEQUANTIZING or (rule and rule.on_constants)
        is_recorded = keeps_codes or has_sizes or any(map(self._memory.is_traced, tensors))
        if is_recorded and halves.are_among(arguments) and _computes(op):
            dtype = halves.result_dtype(op, arguments)
            with halves.computing_in(self._tape, dtype):
                result = self._dispatch(
                    op, *schemas.split(op, halves.widened(self._tape, op, arguments, dtype))
                )
            return halves.narrowed(self._tape, result, dtype)
        if has_sizes or any(isinstance(tensor, OpenTensor) for tensor in tensors):
            if (result := self._on_open_axes(op, arguments)) is not NotImplemented:
                return result
            tensors = _tensors(arguments)
        if schemas.is_composite(op) and not rule and op not in PRIMITIVES:
            is_plain = not any(tensor.is_quantized for tensor in tensors)
            if is_plain or op.is_view or schemas.written(op):
                return self._compose(op, arguments)
        if schemas.written(op) and not rule:
            return self._write(op, arguments)
        if op in _UNINITIALIZED and not any(tensor.is_quantized for tensor in tensors):
            return op(*args, **kwargs).zero_()
        if (
            not all(tensor.numel() for tensor in tensors)
            and (empty := self._if_empty(op, arguments)) is not None
        ):
            return empty
        if not is_recorded and torch.Tag.nondeterministic_seeded not in op.tags:
            try:
                result = op(*args, **kwargs)
                self._tape.packed.follow(tensors, result)
                return result
            except RuntimeError as error:
                if isinstance(error, NotImplementedError) and schemas.is_extension(op) and not rule:
                    return self._refuse_unknown(arguments)
                if not _is_quantized(op, tensors):
                    raise
        if rule and op.namespace == "quantized":
            unpacking.check(op, arguments, partial(self._convert, op))
        return self._convert(op, arguments)

    def _on_open_axes(self, op: OpOverload, arguments: Arguments) -> Any:
        """Apply the op's rule for open axes, if it has one. Sizes that it takes as numbers become tensors."""
        numbers = [name for name in schemas.numbers(op) if isinstance(arguments[name], SYMBOLIC_NUMBERS)]
        if numbers and op not in TAKE_SIZES and not schemas.written(op):
            arguments |= {name: self._under_recorder(as_tensor, arguments[name]) for name in numbers}
            if op not in RULES and op not in OPEN_RULES:  # PyTorch picks the overload that takes tensors.
                args, kwargs = schemas.split(op, arguments)
                return self._under_recorder(op.overloadpacket, *args, **kwargs)
        if op not in OPEN_RULES:
            return NotImplemented
        args, kwargs = schemas.split(op, arguments)
        return self._under_recorder(OPEN_RULES[op], *args, **kwargs)

    def _expand(self, op: OpOverload, definition: Callable[..., Any], arguments: Arguments) -> Any:
        if op in self._defining:
            raise UnsupportedModelError(f"the definition of {op.name()} calls that op itself; use other ops")
        return definitions.expand(self._tape, op, definition, arguments, self._inner_modes(op))

    def _inner_modes(self, *defining: OpOverload) -> tuple[ReadGuard, Recorder]:
        inner = Recorder(self._tape, self._before_write, self._decoy, (*self._defining, *defining), True)
        return ReadGuard(self._tape, self._before_write), inner

    def _ask_subclass(
        self, op: OpOverload, kinds: tuple[Any, ...], args: Sequence[Any], kwargs: Arguments
    ) -> Any:
        """Record what the tensor's own class does for the op, with the guards that the model's code has."""
        guard, inner = self._inner_modes()
        failure = None
        for kind in kinds:
            try:
                with torch._C._EnableTorchFunction(), torch._C.DisableTorchFunctionSubclass(), guard, inner:
                    result = kind.__torch_dispatch__(op, kinds, tuple(args), kwargs)
            except NotImplementedError as error:
                result, failure = NotImplemented, error
            if result is not NotImplemented:
                return result
        if schemas.is_composite(op):
            return self._compose(op, schemas.bind(op, args, kwargs))
        raise UnsupportedModelError(
            f"{kinds[0].__name__} does not implement it; leave this layer unquantized, or dequantize() its weights"
        ) from failure

    def _convert(self, op: OpOverload, arguments: Arguments) -> Any:
        rule = RULES.get(op)
        if _is_quantized(op, _tensors(arguments)) and not (op.is_view or (rule and rule.on_quantized)):
            return self._through_float(op, arguments)
        return self._reduce(op, arguments)

    def _reduce(self, op: OpOverload, arguments: Arguments) -> Any:
        args, kwargs = schemas.split(op, arguments)
        if rule := rule_of(op):
            try:
                result = self._under_recorder(rule.rewrite, *args, **kwargs)
            except DeclinedError as reason:
                if op.namespace == "aten" and not rule.on_constants and not varies(arguments):
                    return run_on_examples(self._tape, op, arguments)
                return refuse(self._tape, op, arguments, str(reason))
            if result is not NotImplemented:
                return result
        if op in PRIMITIVES:
            return record(op, *args)  # Rules let it through only if its keyword arguments are the defaults.
        if schemas.is_composite(op):
            return self._compose(op, arguments)
        if op.is_view:
            return op(*args, **kwargs)  # Memory resolves any view from its strides. An open tensor refuses.
        if torch.Tag.nondeterministic_seeded in op.tags:
            return refuse(self._tape, op, arguments, DRAWS_RANDOM)
        if not varies(arguments):
            return run_on_examples(self._tape, op, arguments)
        if op in decomposition_table and op not in self._op_stack[:-1]:
            result = self._under_recorder(decomposition_table[op], *args, **kwargs)
            if result is not NotImplemented:
                return result
        return self._refuse_unknown(arguments)

    def _under_recorder(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def _compose(self, op: OpOverload, arguments: Arguments) -> Any:
        args, kwargs = schemas.split(op, arguments)
        return self._under_recorder(
            op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs
        )

    def _if_empty(self, op: OpOverload, arguments: Arguments) -> Any:
        """PyTorch's results if all are empty. They become constants, so rules need not handle that case."""
        if torch.Tag.dynamic_output_shape in op.tags:
            return None
        try:
            result = run_on_examples(self._tape, op, arguments)
        except RuntimeError:
            return None
        return result if _tensors(result) and not any(tensor.numel() for tensor in _tensors(result)) else None

    def _through_float(self, op: OpOverload, arguments: Arguments) -> Any:
        """Compute in float. Quantize the result as the op asks, or as PyTorch's own kernel does, if any."""
        if op.namespace != "aten" and op not in RULES:
            return self._refuse_unknown(arguments)
        wanted = quantization.requested(arguments)
        if wanted is None:
            try:
                wanted = tree_map(quantization.found_on, run_on_examples(self._tape, op, arguments))
            except RuntimeError:
                wanted = None
        floats = self._under_recorder(tree_map_only, torch.Tensor, quantization.to_float, arguments)
        result = self._reduce(op, floats)
        return self._under_recorder(quantization.quantize_results, result, wanted)

    def _write(self, op: OpOverload, arguments: Arguments) -> Any:
        targets = _tensors([arguments[name] for name in schemas.written(op)])
        args, kwargs = schemas.split(op, arguments)
        for target in targets:
            self._before_write(root_of(target))
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        has_sizes = bool(schemas.find_each(SYMBOLIC_NUMBERS, arguments))
        if not is_random and not has_sizes and not any(map(self._memory.is_traced, _tensors(arguments))):
            for target in targets:
                self._memory.forget(target)
            self._tape.packed.follow(_tensors(arguments), targets)
            return op(*args, **kwargs)
        functional = schemas.functional_form(op)
        if schemas.is_extension(op) and functional not in RULES:
            return self._refuse_unknown(arguments)  # A user's `wave_` need not compute what `wave` does.
        if functional is None:
            results = (
                refuse(self._tape, op, arguments, DRAWS_RANDOM)
                if is_random
                else self._refuse_unknown(arguments)
            )
        else:
            inputs, options = schemas.split(functional, arguments)
            results = self._under_recorder(functional, *inputs, **options)
        if torch.Tag.inplace_view in op.tags and functional and functional.is_view:
            return op(*args, **kwargs)
        for target, result in zip(targets, _tensors(results), strict=False):
            if not isinstance(target, OpenTensor) and target.shape != result.shape:
                target.resize_(result.shape)
            if not target.is_quantized:
                result = self._under_recorder(
                    lambda x, dtype: quantization.to_float(x).to(dtype), result, target.dtype
                )
            if isinstance(target, OpenTensor):
                target, result = self._under_recorder(into_base, target, result)
            if target.numel():
                self._memory.write(target, self._tape.value(result))
                self._written.append(target)
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _refuse_unknown(self, arguments: Arguments) -> Any:
        return refuse_unknown(self._tape, self._op_stack, arguments, in_definition=bool(self._defining))


def _tensors(tree: Any) -> list[torch.Tensor]:
    return schemas.find_each(torch.Tensor, tree)


def _computes(op: OpOverload) -> bool:
    """Whether 16-bit operands are widened for it. Views and writes need the model's own memory."""
    if rule := rule_of(op):
        return not (op.is_view or rule.on_halves)
    is_composed = schemas.is_composite(op) and op not in PRIMITIVES and op not in OPEN_RULES
    return not (op.is_view or schemas.written(op) or is_composed)


def _is_quantized(op: OpOverload, tensors: list[torch.Tensor]) -> bool:
    return op.namespace == "quantized" or any(tensor.is_quantized for tensor in tensors)
