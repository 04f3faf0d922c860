"""From the many forms of `example_inputs` to one call of the model."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from bridge.frontend.pytorch import torchscript
from bridge.relay_ops.errors import InputError
from bridge.relay_ops.ir.axes import usual_size

_FORMS = 'a tensor, a tuple, a dict by keyword, or [("name", shape)] or [("name", (shape, dtype))]'


@dataclass(frozen=True)
class Call:
    """Arguments by name, in order. Each tensor in them is an input; anything else is fixed."""

    arguments: dict[str, Any]
    keywords: tuple[str, ...] = ()
    """The names of those that are passed by keyword."""
    open_axes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By argument, the axes to which a list of shapes gave no size."""

    @property
    def inputs(self) -> dict[str, torch.Tensor]:
        """A tensor inside a list or a dict is named after its path, as in "images_0"."""
        found = {}
        for keys, leaf in pytree.tree_leaves_with_path(self.arguments):
            if isinstance(leaf, torch.Tensor):
                name = "_".join(map(key_name, keys))
                if name in found:
                    raise InputError(f"two inputs would both be named {name!r}; rename one")
                found[name] = leaf
        return found

    def on(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """A copy of the arguments, with their tensors replaced by `inputs`."""
        supply = iter(inputs)
        return pytree.tree_map_only(torch.Tensor, lambda _: next(supply), self.arguments)

    def split(self, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Split arguments into positional and keyword ones."""
        positional = [value for name, value in arguments.items() if name not in self.keywords]
        return positional, {name: arguments[name] for name in self.keywords}


def key_name(key: pytree.KeyEntry) -> str:
    return str(getattr(key, "key", str(key).strip(".[]")))


def example_call(model: nn.Module, example_inputs: Any) -> Call:
    names, declared = _parameter_names(model), _declared_call(model)
    if example_inputs is None:
        call = declared or _traced_call(model, names)
    elif _is_shape_list(example_inputs):
        call = _call_of_shapes(model, names, example_inputs, declared)
    else:
        call = call_of_values(names, example_inputs)
    if declared:
        call = replace(_as_exported(model, call, declared), open_axes=call.open_axes)
    if not call.inputs:
        raise InputError(f"example_inputs holds no tensor; give {_FORMS}")
    for name, tensor in call.inputs.items():
        if tensor.device.type != "cpu" or tensor.layout != torch.strided:
            raise InputError(f"the example of input {name!r} must be a dense tensor on the CPU")
    return call


def call_of_values(names: list[str], values: Any) -> Call:
    values = dict(values) if isinstance(values, Mapping) else values
    values = pytree.tree_map_only(np.ndarray, lambda array: torch.from_numpy(array.copy()), values)
    if isinstance(values, dict):
        order = [name for name in names if name in values] + [name for name in values if name not in names]
        return Call({name: values[name] for name in order}, tuple(order))
    values = values if isinstance(values, tuple | list) else [values]
    names = names + [f"input_{index}" for index in range(len(names), len(values))]
    return Call(dict(zip(names, values, strict=False)))


def _parameter_names(model: nn.Module) -> list[str]:
    if torchscript.is_script(model):
        return [parameter.name for parameter in torchscript.parameters(model)]
    named = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [
        name
        for name, parameter in inspect.signature(model.forward).parameters.items()
        if parameter.kind in named
    ]


def _traced_call(model: nn.Module, names: list[str]) -> Call:
    is_script = torchscript.is_script(model)
    values = torchscript.traced_inputs(model) if is_script else None
    if values is None:
        hint = (
            ". A traced script that was saved keeps them if you pass its path as the model"
            if is_script
            else ""
        )
        raise InputError(f"this model does not carry its input shapes; give example_inputs ({_FORMS}){hint}")
    return call_of_values(names, values)


def _is_shape_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[0], str) for entry in value
    )


def _call_of_shapes(model: nn.Module, names: list[str], entries: Any, declared: Call | None) -> Call:
    given = [name for name, _ in entries]
    if len(set(given)) < len(given):
        raise InputError(f"example_inputs names an input twice: {given}")
    known = list((declared or Call({})).inputs.values())
    if torchscript.is_script(model):
        known = torchscript.traced_inputs(model) or []
    by_name = not torchscript.is_script(model) and set(given) <= set(names)
    likes = (declared.inputs if declared else {}) if by_name else dict(zip(given, known, strict=False))
    arguments, open_axes = {}, {}
    for name, spec in entries:
        shape, dtype = _shape_and_dtype(name, spec, getattr(likes.get(name), "dtype", torch.float32))
        open_axes[name] = [at for at, size in enumerate(shape) if size is None]
        own = getattr(likes.get(name), "shape", ())
        for at in open_axes[name]:
            shape[at] = own[at] if len(own) == len(shape) else usual_size(at, len(shape))
        arguments[name] = _zeros(name, shape, dtype)
    return Call(
        arguments, tuple(given) if by_name else (), {name: at for name, at in open_axes.items() if at}
    )


def _shape_and_dtype(name: str, spec: Any, dtype: Any) -> tuple[list[Any], Any]:
    shape = spec
    if isinstance(spec, list | tuple) and len(spec) == 2 and isinstance(spec[0], list | tuple):
        shape, dtype = spec
    if not isinstance(shape, list | tuple) or not all(
        n is None or (isinstance(n, int | np.integer) and n >= 0) for n in shape
    ):
        raise InputError(
            f"the shape of input {name!r} must be whole numbers, 0 or more, with None for an open axis, "
            f"not {shape!r}"
        )
    return list(shape), dtype


def _zeros(name: str, shape: Sequence[int], dtype: Any) -> torch.Tensor:
    try:
        if not isinstance(dtype, torch.dtype):
            dtype = torch.from_numpy(np.zeros((), "float32" if dtype == "float" else dtype)).dtype
    except TypeError:
        raise InputError(
            f'input {name!r} has the unknown dtype {dtype!r}; name one such as "float32"'
        ) from None
    try:
        return torch.zeros([int(n) for n in shape], dtype=dtype)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"input {name!r} of shape {list(shape)} is too large to hold in memory") from error


def _declared_call(model: nn.Module) -> Call | None:
    """The inputs that an exported module was exported with."""
    if not isinstance(model, fx.GraphModule) or getattr(model, "_in_spec", None) is None:
        return None
    nodes = model.graph.find_nodes(op="placeholder")
    if not all("val" in node.meta for node in nodes):
        return None

    def example(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value.node.hint if isinstance(value, torch.SymInt) else value
        return torch.zeros(
            [n if isinstance(n, int) else example(n) or 1 for n in value.shape], dtype=value.dtype
        )

    args, kwargs = pytree.tree_unflatten([example(node.meta["val"]) for node in nodes], model._in_spec)
    return Call(call_of_values(_parameter_names(model), args).arguments | kwargs, tuple(kwargs))


def _as_exported(model: fx.GraphModule, call: Call, declared: Call) -> Call:
    """Check the call against the export's arguments and static sizes, and pass it by position."""
    names = list(declared.arguments)
    if call.keywords and set(call.arguments) <= set(names):
        call = Call({name: call.arguments.get(name, value) for name, value in declared.arguments.items()})
    leaves, nodes = pytree.tree_leaves(call.arguments), model.graph.find_nodes(op="placeholder")
    if call.keywords or len(leaves) != len(nodes):
        raise InputError(f"the exported program takes {names}, and example_inputs has {list(call.arguments)}")
    for node, given in zip(nodes, leaves, strict=True):
        wanted = node.meta["val"]
        if isinstance(wanted, torch.Tensor):
            fits = isinstance(given, torch.Tensor) and (given.ndim, given.dtype) == (
                wanted.ndim,
                wanted.dtype,
            )
            if not fits or any(
                isinstance(n, int) and n != m for n, m in zip(wanted.shape, given.shape, strict=True)
            ):
                raise InputError(
                    f"input {node.name!r} was exported as {wanted.dtype} of shape {list(wanted.shape)}; "
                    "give that, or export the model again"
                )
        elif not isinstance(wanted, torch.SymInt) and given != wanted:
            raise InputError(f"argument {node.name!r} was exported as {wanted!r}; export the model again")
    return Call(call.arguments)
