"""The innermost loops of a product."""
