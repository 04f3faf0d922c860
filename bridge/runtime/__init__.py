"""Load and run compiled models. This package needs only NumPy, and TVM's runtime for a card or for format 1."""

from bridge.runtime.formats import old_pickles

old_pickles.install()
