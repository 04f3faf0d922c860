"""The passes from a module of ops to machine code. They know a target only through its `Backend`."""
