"""What a model costs a server: memory, loading, and calls on a busy machine."""
