"""The CPU backend. Only `isa` and `product.microkernels` name an instruction."""
