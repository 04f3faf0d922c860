"""One error for every node that cannot be converted."""

from relay_ops.errors import BridgeError, UnsupportedModelError

_NAMES_SHOWN = 3


class Refusals:
    def __init__(self) -> None:
        self._layers: dict[tuple[str, str], dict[str, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._layers)

    def add(self, layer: str, op_type: str, cause: str | Exception) -> None:
        reason = str(cause).strip().partition("\n")[0]
        if not isinstance(cause, str | BridgeError):
            reason = f"cannot take these operands ({reason or type(cause).__name__})"
        self._layers.setdefault((op_type, reason), {})[layer] = None

    def raise_if_any(self) -> None:
        count = sum(map(len, self._layers.values()))
        lines = [f"{count} operation{'s' * (count != 1)} cannot be converted"]
        for (op_type, reason), layers in self._layers.items():
            more = f" and {len(layers) - _NAMES_SHOWN} more" * (len(layers) > _NAMES_SHOWN)
            lines.append(f"  {', '.join(list(layers)[:_NAMES_SHOWN])}{more}   {op_type}   {reason}")
        if count:
            raise UnsupportedModelError("\n".join(lines))
