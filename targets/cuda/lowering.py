"""What a GPU adds to the way from finished TIR to an artifact."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import tvm
from tvm import tirx

from bridge.targets.kernel.writer import FINISHED

_SWITCH = "TVM_COMPILE_FORCE_FALLBACK"


@tvm.transform.module_pass(opt_level=0)
def split_off_kernels(mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
    """Make each launch a function of its own, which is as finished as the one that it came from."""
    if not any(function.attrs["target"].kind.name == "cuda" for function in mod.functions.values()):
        return mod
    split = tirx.transform.SplitHostDevice()(mod)
    return tirx.transform.Apply(lambda function: function.with_attr(FINISHED, True))(split)


@contextmanager
def left_as_source() -> Iterator[None]:
    """Where it finds a driver, TVM would assemble the kernels at once, for the card at hand and not for the target."""
    earlier = os.environ.get(_SWITCH)
    os.environ[_SWITCH] = "1"
    try:
        yield
    finally:
        if earlier is None:
            os.environ.pop(_SWITCH, None)
        else:
            os.environ[_SWITCH] = earlier
