"""The innermost loops of a product. A new instruction or trick is a subclass of `base.Microkernel`."""
