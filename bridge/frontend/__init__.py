"""The importers, from PyTorch and from ONNX."""

import threading

IMPORTING = threading.RLock()
"""Held during an import, which changes global state: torch's flags, the warning filters and TVM's builder."""
