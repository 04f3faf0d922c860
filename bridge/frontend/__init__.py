"""Readers of quantized models, one package for each source."""
