"""Load and run compiled models. This package needs only NumPy and TVM's runtime."""
