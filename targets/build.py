"""Compile a module with `qnn.*` ops for a target."""

from collections.abc import Callable

import tvm
from tvm import relax

from targets.compiled import Build, Launch


def plan(mod: tvm.IRModule, target: tvm.target.Target) -> tuple[Launch, ...]:
    return ()


def build(
    mod: tvm.IRModule, target: tvm.target.Target, *, progress: Callable[[str], None] | None = None
) -> Build:
    return Build(tvm.compile(mod, target), (), relax.transform.LegalizeOps()(mod))
