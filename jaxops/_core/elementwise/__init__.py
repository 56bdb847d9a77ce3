"""Launchers for elementwise kernels: one for Pallas, and the Python side of the CUDA skeleton."""
