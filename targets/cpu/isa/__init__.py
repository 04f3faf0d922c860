"""The instruction sets, each an implementation of `vector.isa.Isa`."""
