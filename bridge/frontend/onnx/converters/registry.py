"""The table of our converters, by op type."""

from collections.abc import Callable

from bridge.frontend.onnx.context import NodeContext, Value

MICROSOFT = "com.microsoft"
"""The domain of ONNX Runtime's own ops."""

Converter = Callable[[NodeContext], Value]
"""Returns one value, or a list with one for each output."""
CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register
