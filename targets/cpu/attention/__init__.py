"""Attention as one kernel, whose scores never leave a thread's cache."""
