"""What tuning knows about kernels: their choices, the search among them, and the records of it."""
