"""Rewrite rules from float ops between quantize and dequantize to `qnn.*` ops. `bridge.pipeline` orders them."""
