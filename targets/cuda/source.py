"""Keep the kernels as CUDA source in the artifact, wherever it is built."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_SWITCH = "TVM_COMPILE_FORCE_FALLBACK"


@contextmanager
def left_as_source() -> Iterator[None]:
    """Where it finds a driver, TVM would assemble them at once, for the card at hand and not for the target."""
    earlier = os.environ.get(_SWITCH)
    os.environ[_SWITCH] = "1"
    try:
        yield
    finally:
        if earlier is None:
            os.environ.pop(_SWITCH, None)
        else:
            os.environ[_SWITCH] = earlier
