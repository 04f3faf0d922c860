"""Vector code that serves any instruction set."""
