"""Products whose weights are in blocks: equation (8) of docs/arithmetic.md. The weights stay packed in memory."""
