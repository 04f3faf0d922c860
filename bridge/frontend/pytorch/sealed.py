"""Stand-ins for values that differ on each call: a counter, a list that grows, a random number.

A model may update one, store it or print it. Any use that could decide its results is reported.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from bridge.frontend.pytorch.holders import GLOBAL_GENERATORS, Holder, variables
from bridge.frontend.pytorch.refusals import DRAWS_RANDOM, Origin
from bridge.frontend.pytorch.tape import Tape
from bridge.relay_ops.errors import UnsupportedModelError

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_ABSORBED = "neg pos abs invert round call setitem delitem"
_DECIDING = "bool int float complex index len iter next getitem contains hash eq ne lt le gt ge array"


class Sealed:
    def __init__(self, tape: Tape, name: str, reason: str, origin: Origin | None = None) -> None:
        self._tape, self._name, self._reason, self._origin = tape, name, reason, origin

    def __getattr__(self, name: str) -> Sealed:
        if name.startswith("_"):  # Libraries ask for these to find out what an object can do.
            raise AttributeError(name)
        return self

    def __format__(self, _spec: str) -> str:
        return "?"

    def _derive(self, *_args: Any, **_kwargs: Any) -> Sealed:
        return Sealed(self._tape, self._name, self._reason, self._origin or self._tape.here(self._name))

    def _refuse(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        self._tape.refuse(
            self._reason, self._origin or self._tape.here(self._name)
        )  # The model may catch it.
        raise UnsupportedModelError(f"{self._name}: {self._reason}")


for _name in (
    *_ARITHMETIC.split(),
    *(f"r{operator}" for operator in _ARITHMETIC.split()),
    *_ABSORBED.split(),
):
    setattr(Sealed, f"__{_name}__", Sealed._derive)
for _name in _DECIDING.split():
    setattr(Sealed, f"__{_name}__", Sealed._refuse)


class GlobalRandom:
    """Stand-ins for `random` and `numpy.random`. Only the importing thread draws from copied generators."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._thread = tape, threading.get_ident()
        self._initial = copy.deepcopy(list(GLOBAL_GENERATORS.values()))
        self.modules: list[Holder] = []
        self.stand_ins: dict[int, Callable[..., Any]] = {}
        """By the `id` of the function that each replaces."""
        for number, (module, generator) in enumerate(GLOBAL_GENERATORS.items()):
            names = [name for name in module.__all__ if hasattr(generator, name)]
            self.modules.append(variables(vars(module), names))
            for name in names:
                function = getattr(module, name)
                self.stand_ins[id(function)] = self._stand_in(number, name, function)
        self.start(False)

    def start(self, seals: bool) -> None:
        """Rewind the generators. With `seals`, draws are sealed unless the model seeds the generator itself."""
        self._generators, self._seals = copy.deepcopy(self._initial), seals
        self._seeded: set[int] = set()

    def stop(self) -> None:
        """Make the stand-ins call the originals, since a module imported during capture may have kept one."""
        self._thread = 0
        del self._tape

    def _stand_in(self, number: int, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return function(*args, **kwargs)
            result = getattr(self._generators[number], name)(*args, **kwargs)
            if name == "seed" and any(argument is not None for argument in (*args, *kwargs.values())):
                self._seeded.add(number)
            if not self._seals or number in self._seeded or name.endswith(("seed", "state")):
                return result
            sealed = Sealed(self._tape, f"random.{name}", DRAWS_RANDOM)
            return sealed._refuse() if name == "shuffle" else sealed._derive()

        return draw
