"""Tuning: measure a model's kernels in a worker process, here or over RPC, and record the winners."""
