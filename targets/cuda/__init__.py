"""Kernels for NVIDIA GPUs: integer tensor cores from sm_80 on, and dp4a before."""
