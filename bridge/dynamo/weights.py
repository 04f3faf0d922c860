"""Notice, in microseconds, whether the weights of a call are those that a part was compiled with."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch

from bridge.dynamo.facts import inner_tensors

_SMALL_BYTES = 4096
_SAMPLE_BYTES = 128
_CHANGES_COMPILED_AT_ONCE = 2
_CALLS_THAT_REPAY = 1000

_address = torch.Tensor.data_ptr


class Version:
    """One set of weights, as it was at one time. It keeps none of them alive."""

    def __init__(
        self, owners: list[int], tensors: list[torch.Tensor], on_death: Callable[[Any], None]
    ) -> None:
        """`owners` has the position among the part's inputs of the weight that each tensor belongs to."""
        self.model: Any = None
        self.calls = 0
        self._owners = owners
        self._storages = [weakref.ref(x.untyped_storage(), on_death) for x in tensors]
        self._addresses = list(map(_address, tensors))
        # PyTorch counts neither writes through `.data` or NumPy nor those to an inference tensor.
        self._is_counted = [not x.is_inference() for x in tensors]
        self._counts = self._counts_of(tensors)
        self._windows = list(map(_windows, tensors))
        self._all_windows = [window for windows in self._windows for window in windows]
        self._samples = [b"".join(windows) for windows in self._windows]
        self._all_samples = b"".join(self._samples)
        self.is_dead = False
        """Some of its memory has been freed, so another tensor may have the same address."""

    def matches(self, tensors: list[torch.Tensor]) -> bool:
        return (
            not self.is_dead
            and list(map(_address, tensors)) == self._addresses  # Only then are the windows safe to read.
            and self._counts_of(tensors) == self._counts
            and b"".join(self._all_windows) == self._all_samples
        )

    def differences(self, other: "Version") -> set[int]:
        pairs = zip(self._owners, self._states(), other._states(), strict=True)
        return {owner for owner, ours, theirs in pairs if ours != theirs}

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
        # Codes tell modules apart. Any other tensor may be state, which one module replaces on each call.
        tensors = self._tensors(arguments)
        self._telling = [
            index for index, x in enumerate(tensors) if x.dtype in (torch.int8, torch.uint8)
        ] or [index for index, at in enumerate(self._owners) if isinstance(arguments[at], torch.nn.Parameter)]
        self._versions: dict[tuple[int, ...], Version] = {}
        self._latest: Version | None = None
        self._wasted = 0
        self.restless: set[int] = set()
        """The positions of the weights that changed last."""

    def version_of(self, arguments: Sequence[Any]) -> Version:
        with torch._C.DisableTorchFunctionSubclass():
            tensors = self._tensors(arguments)
            key = tuple([_address(tensors[index]) for index in self._telling])
            version = self._versions.get(key)
            if version is None or not version.matches(tensors):
                version = self._add(key, tensors)
        version.calls += 1
        return version

    def has_settled(self, version: Version) -> bool:
        """Each compilation that a change makes useless doubles the calls to wait for before the next."""
        return version.calls > 2**self._wasted >> (_CHANGES_COMPILED_AT_ONCE + 1)

    def _tensors(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        return [arguments[at] for at in self._positions] + [get(arguments[at]) for at, get in self._inner]

    def _add(self, key: tuple[int, ...], tensors: list[torch.Tensor]) -> Version:
        def on_death(_: Any) -> None:
            if (dying := own()) is not None:
                dying.is_dead = True
                self._retire(dying)

        version = Version(self._owners, tensors, on_death)
        own = weakref.ref(version)
        if (earlier := self._versions.get(key)) is not None:
            self._retire(earlier)
        if (earlier := earlier or self._latest) is not None:
            self.restless = version.differences(earlier)
        self._versions = {other: kept for other, kept in self._versions.copy().items() if not kept.is_dead}
        self._versions[key] = self._latest = version
        return version

    def _retire(self, version: Version) -> None:
        if version.model is not None:
            self._wasted = self._wasted + 1 if version.calls < _CALLS_THAT_REPAY else 0
            version.model = None
