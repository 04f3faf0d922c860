"""A check for a machine that has a CUDA card and PyTorch, but no TVM and no network."""
