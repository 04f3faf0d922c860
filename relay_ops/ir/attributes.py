"""What a module's `main` says beyond its ops. Pickled modules hold these names, so they must not change."""

import json
from dataclasses import dataclass
from typing import Any

import tvm


@dataclass(frozen=True)
class Attribute:
    """Held as JSON, which keeps a user's names text."""

    name: str

    def get(self, mod: tvm.IRModule, default: Any = None) -> Any:
        attributes = mod["main"].attrs or {}
        return json.loads(attributes[self.name]) if self.name in attributes else default

    def set(self, mod: tvm.IRModule, value: Any) -> None:
        mod["main"] = mod["main"].with_attr(self.name, json.dumps(value))


OUTPUTS = Attribute("bridge.outputs")
"""How the source nests its outputs: the `structure` of docs/formats.md."""
ARGUMENTS = Attribute("bridge.arguments")
"""How the source takes its inputs: the `arguments` of docs/formats.md."""
AXES = Attribute("bridge.axes")
"""By name, the example size of each open axis."""
CONDITIONS = Attribute("bridge.conditions")
"""What the model requires of those sizes."""
MAY_FIX_AXES = Attribute("bridge.may_fix_axes")
"""The axes that the caller did not insist on. Whatever needs them fixed may take their example sizes."""
DECLINED = Attribute("bridge.declined")
"""By layer, why a product in it stays float."""
STATE = Attribute("bridge.state")
"""For a phase of a model that keeps state: the fields of `state.State`."""
HALF_PRODUCTS = Attribute("bridge.half_products")
"""By layer, the 16-bit float that all of the source's float products there took, or "" if there is no such one."""
