import pytest

import bridge
from benchmarks.arm import emulator
from tests.harness import ARM, native_target, session_of

needs_qemu = pytest.mark.skipif(not emulator.is_installed(), reason="run scripts/install-arm-tools")
each_level = pytest.mark.parametrize("isa", ARM)


def session(isa, mod):
    return session_of(bridge.compile(mod, native_target(isa))._artifact, native_target(isa))
