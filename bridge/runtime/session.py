"""One stream of calls to a compiled model, with the state that they keep."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from bridge.relay_ops.errors import InputError
from bridge.runtime.native import NativeSession

if TYPE_CHECKING:
    from bridge.runtime.model import CompiledModel


class Session:
    """Call it as the source model was called, without the arguments that held its state.

    Sessions share their model's weights and nothing else, so each can run on a thread of its own.
    """

    def __init__(self, model: "CompiledModel", state: NativeSession | None) -> None:
        self._model, self._state = model, state

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        """If the call fails, the state stays as it was."""
        return self._model._assemble(self.run_flat(self._model._in_order(args, named)))

    def run_flat(self, values: Sequence[Any]) -> list[Any]:
        """One array for each of the model's `outputs`, from one for each of its `inputs`."""
        if self._state is None:
            return self._model.run_flat(values)
        return self._model._like(values, self._state.run(values, self._model.threads))

    def reset(self) -> None:
        """Go back to the state that the model was imported with. The memory is kept for the next stream."""
        if self._state is not None:
            self._state.reset()

    def __reduce__(self) -> NoReturn:
        raise InputError("A session cannot be copied or pickled. Keep its model, and make its calls again.")
