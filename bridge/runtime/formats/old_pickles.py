"""Open the pickles of release cf4b4f2, which name classes by the modules that held them then.

One of those is `targets.compiled`, and the name `targets` is now the user's. A pickle asks for `Launch` from
there just after it asks for `Manifest`, so that name is borrowed between the two and then given back.
"""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def install() -> None:
    for name in ("artifact", "manifest"):
        sys.modules[f"bridge.runtime.{name}"] = _alias(f"bridge.runtime.formats.{name}", _on_lookup)


def _alias(home: str, on_lookup: Callable[[str], None]) -> ModuleType:
    def find(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(importlib.import_module(home), name)
        on_lookup(name)
        return found

    module = ModuleType(home)
    vars(module)["__getattr__"] = find
    return module


def _on_lookup(name: str) -> None:
    if name != "Manifest":
        return
    owners = {key: sys.modules.get(key) for key in ("targets", "targets.compiled")}

    def give_back(_name: str) -> None:
        for key, module in owners.items():
            if module is None:
                sys.modules.pop(key, None)
            else:
                sys.modules[key] = module

    sys.modules.setdefault("targets", ModuleType("targets"))
    sys.modules["targets.compiled"] = _alias("bridge.targets.launch", give_back)
