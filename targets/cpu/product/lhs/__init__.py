"""The left-hand sides of a product: how its activations are staged and cut into register tiles."""
