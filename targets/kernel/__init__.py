"""What the kernels of every backend are made from."""
