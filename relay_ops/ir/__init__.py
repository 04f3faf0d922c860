"""Reading, rewriting and interpreting Relax graphs."""
