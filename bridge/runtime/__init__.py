"""Load and run compiled models. This package needs only NumPy, and TVM's runtime for RPC and for older artifacts."""

from bridge.runtime.formats import old_pickles

old_pickles.install()
