"""Run a CUDA artifact by its own library, which needs only NVIDIA's driver."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int
from typing import Any

import numpy as np

from bridge.relay_ops.errors import InputError, TargetError
from bridge.runtime.arrays import Port, is_on_card, is_torch, plain_torch
from bridge.runtime.dlpack import CardArray, borrow
from bridge.runtime.formats.artifact import Artifact
from bridge.runtime.native import Layout, NativeEngine, NativeSession, host_array

_ANY_CARD = -1
_SPARES_KEPT = 16


class CardEngine(NativeEngine):
    """With torch's CUDA tensors, a call only puts its work on torch's current stream. Any other waits for the card."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        if artifact.manifest.cuda_code == "source":
            with contextlib.suppress(ImportError, RuntimeError):  # The library says what is missing.
                from cuda.pathfinder import load_nvidia_dynamic_lib

                load_nvidia_dynamic_lib("nvrtc")
        self.build, _ = self._choose_card()
        self._spares: list[tuple[int, int, int]] = []
        """The card, size and address of some memory that outputs had. Allocating it takes longer than a call."""
        weakref.finalize(self, _free, self._owner, self._spares, 0).atexit = False

    def run(self, values: Sequence[Any], threads: int, session: NativeSession | None = None) -> list[Any]:
        on_card = [value for value in values if is_on_card(value)]
        if not on_card:
            self.library.use_card(_ANY_CARD, None, True)
            return super().run(values, threads, session)
        card, *others = cards = sorted(set(map(_card_of, on_card)))
        if others:
            raise InputError(f"The inputs are on the cards {cards}. Move them to one.")
        torch = sys.modules["torch"] if all(map(is_torch, on_card)) else None
        inputs = [
            _input(port, value, torch is not None) for port, value in zip(self.inputs, values, strict=True)
        ]
        self.library.use_card(card, torch and torch.cuda.current_stream(card).cuda_stream, torch is None)

        def allocate(layout: Layout) -> tuple[Any, int]:
            if values[0] is not on_card[0]:
                return host_array(layout)
            if torch is None:
                return self._array(card, *layout[:2])
            tensor = torch.empty(layout[0], dtype=getattr(torch, _name(layout[1])), device=values[0].device)
            return tensor, tensor.data_ptr()

        return self.call(
            [given for given, _ in inputs], [address for _, address in inputs], allocate, threads, session
        )

    def resident(self, values: Sequence[Any]) -> list[Any]:
        _, card = self._choose_card()
        self.library.use_card(card, None, True)

        def upload(array: np.ndarray) -> CardArray:
            uploaded, address = self._array(card, array.shape, array.dtype)
            self._copy(card, address, array.ctypes.data, array.nbytes)
            return uploaded

        pairs = zip(self.inputs, values, strict=True)
        return [value if is_on_card(value) else upload(port.as_numpy(value)) for port, value in pairs]

    def finish(self) -> None:
        """Wait for the stream of this thread's last call."""
        self.require(lambda: self.library.card_copy(self.instance, None, None, 0))

    def _choose_card(self) -> tuple[int, int]:
        if (build := self.library.choose_card(byref(card := c_int(_ANY_CARD)))) < 0:
            raise TargetError(f"{self.library.error()}.")
        return build, card.value

    def _copy(self, card: int, to: int, source: int, size: int) -> None:
        self.library.use_card(card, None, True)
        self.require(lambda: self.library.card_copy(self.instance, to, source, size))

    def _array(self, card: int, shape: tuple[int, ...], dtype: np.dtype) -> tuple[CardArray, int]:
        size = int(np.prod(shape)) * dtype.itemsize
        try:
            self._spares.remove(
                spare := next(each for each in self._spares[::-1] if each[:2] == (card, size))
            )
        except (StopIteration, ValueError):  # Another thread may have taken it.
            self.finish()  # It loads the model onto the card, or raises.
            spare = card, size, self.library.card_allocate(self.instance, size)
        if not spare[2]:
            raise MemoryError(f"{self.library.error()}.")
        array = CardArray(card, spare[2], shape, dtype, functools.partial(self._copy, card))
        weakref.finalize(array.memory, self._keep, spare).atexit = False
        return array, spare[2]

    def _keep(self, spare: tuple[int, int, int]) -> None:
        self._spares.append(spare)
        _free(self._owner, self._spares, _SPARES_KEPT)


def _free(owner: Any, spares: list[tuple[int, int, int]], kept: int) -> None:
    with contextlib.suppress(IndexError):
        while len(spares) > kept:
            card, _, address = spares.pop(0)
            owner.library.card_free(owner.instance, card, address)


_name = functools.cache(lambda dtype: dtype.name)


def _card_of(value: Any) -> int:
    return int(value.device.index if is_torch(value) else value.__dlpack_device__()[1])


def _input(port: Port, value: Any, is_torchs_stream: bool) -> tuple[Any, int]:
    """What must last the call, which has a shape; and its address."""
    if not is_on_card(value):
        return (array := port.as_numpy(value)), array.ctypes.data
    if is_torch(value):
        value = plain_torch(value).contiguous()
    if is_torchs_stream:
        port.check(value.shape, str(value.dtype).removeprefix("torch."))
        return value, value.data_ptr()
    lent = borrow(value)
    port.check(lent.shape, lent.dtype)
    if not lent.is_contiguous:
        raise InputError(f"Input {port.spec.name!r} is a strided CUDA tensor. Make it contiguous.")
    return lent, lent.address
