"""Notice whether the weights of a call are those that a part was compiled with, without reading them all."""

import ctypes
import weakref
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch

from bridge.dynamo.facts import inner_tensors
from bridge.runtime.model import CompiledModel

_SMALL_BYTES = 4096
_SAMPLE_BYTES = 128
_CHANGES_COMPILED_AT_ONCE = 2
_CALLS_THAT_REPAY = 1000

_address = torch.Tensor.data_ptr


class Version:
    """One module's weights, as they were at one time. It keeps none of them alive."""

    def __init__(self, owners: list[int], tensors: list[torch.Tensor]) -> None:
        """`owners` has, for each tensor, the position of its weight among the part's inputs."""
        self.model: CompiledModel | None = None
        self.calls = 0
        self.changed: set[int] = set()
        """The positions of the weights that differ from the version before."""
        self.is_dead = False
        """Some of its memory has been freed, so another tensor may have the same address."""
        self._owners, self._wasted, self._was_compiled = owners, 0, False
        own = weakref.ref(self)

        def on_death(_: Any) -> None:
            if (version := own()) is not None:
                version._retire()

        self._storages = [weakref.ref(x.untyped_storage(), on_death) for x in tensors]
        self._addresses = list(map(_address, tensors))
        self._is_counted = [not x.is_inference() for x in tensors]
        self._counts = self._counts_of(tensors)
        # PyTorch counts neither writes through `.data` or NumPy nor those to an inference tensor.
        windows = list(map(_windows, tensors))
        self._samples = [b"".join(own_windows) for own_windows in windows]
        self._all_windows = [window for own_windows in windows for window in own_windows]
        self._all_samples = b"".join(self._samples)

    def matches(self, tensors: list[torch.Tensor]) -> bool:
        return (
            not self.is_dead
            and list(map(_address, tensors)) == self._addresses  # Only then are the windows safe to read.
            and self._counts_of(tensors) == self._counts
            and b"".join(self._all_windows) == self._all_samples
        )

    def succeed(self, earlier: "Version") -> None:
        earlier._retire()
        states = zip(self._owners, self._states(), earlier._states(), strict=True)
        self.changed = {owner for owner, now, before in states if now != before}
        self._wasted = earlier._wasted + earlier._was_compiled if earlier.calls < _CALLS_THAT_REPAY else 0

    @property
    def has_settled(self) -> bool:
        """Each compilation that a change soon makes useless doubles the calls to wait for before the next."""
        return not self.changed or self.calls > 2**self._wasted >> (_CHANGES_COMPILED_AT_ONCE + 1)

    def _retire(self) -> None:
        self._was_compiled |= self.model is not None
        self.is_dead, self.model = True, None

    def _states(self) -> list[Any]:
        return list(zip(self._storages, self._addresses, self._counts, self._samples, strict=True))

    def _counts_of(self, tensors: list[torch.Tensor]) -> list[int]:
        return [counted and x._version for x, counted in zip(tensors, self._is_counted, strict=True)]


def _windows(tensor: torch.Tensor) -> list[Any]:
    """Views of all of a small tensor's memory, or of a larger one's start, middle and end."""
    if "" not in inner_tensors(tensor) or not tensor.numel():
        return []
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size()
    if size <= _SMALL_BYTES:
        return [(ctypes.c_char * size).from_address(_address(tensor))]
    starts = (0, size // 2, size - _SAMPLE_BYTES)
    return [(ctypes.c_char * _SAMPLE_BYTES).from_address(_address(tensor) + start) for start in starts]


class Watch:
    """The current version of each module's weights. Dynamo gives one graph to all modules of a kind."""

    def __init__(self, positions: list[int], arguments: Sequence[Any]) -> None:
        self._positions = positions
        # A write to a subclass is counted on the wrapper, and one to a tensor inside it on that tensor.
        inner = [(at, path) for at in positions for path in inner_tensors(arguments[at]) if path]
        self._inner = [(at, attrgetter(path)) for at, path in inner]
        self._owners = positions + [at for at, _ in inner]
        # Codes tell modules apart, or else parameters. Any other tensor may be state that each call replaces.
        tensors = list(enumerate(self._tensors(arguments)))
        codes = [index for index, x in tensors if x.dtype in (torch.int8, torch.uint8)]
        self._telling = codes or [index for index, x in tensors if isinstance(x, torch.nn.Parameter)]
        self._versions: dict[tuple[int, ...], Version] = {}

    def version_of(self, arguments: Sequence[Any]) -> Version:
        with torch._C.DisableTorchFunctionSubclass():
            tensors = self._tensors(arguments)
            key = tuple([_address(tensors[index]) for index in self._telling])
            version = self._versions.get(key)
            if version is None or not version.matches(tensors):
                version = self._add(key, Version(self._owners, tensors))
        version.calls += 1
        return version

    def _tensors(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        return [arguments[at] for at in self._positions] + [get(arguments[at]) for at, get in self._inner]

    def _add(self, key: tuple[int, ...], version: Version) -> Version:
        """New codes are another module's, unless some have died that they may have replaced."""
        versions = self._versions
        dead = (other for other, kept in list(versions.items()) if kept.is_dead)
        if (earlier := versions.pop(key if key in versions else next(dead, key), None)) is not None:
            version.succeed(earlier)
        versions[key] = version
        return version
