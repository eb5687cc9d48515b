"""Numba kernels, and the vectors and compiler settings that they share."""
