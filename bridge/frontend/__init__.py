"""The importers, from PyTorch and from ONNX."""

import threading

IMPORTING = threading.RLock()
"""Imports take turns. Each borrows what is global: torch's flags, the warning filters, TVM's current builder."""
