"""The product whose weights have a scale for each block of K, and stay packed."""
