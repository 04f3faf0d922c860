"""Device code: instructions, thread grids, memory accesses and fused elementwise ops."""
