"""Numba kernels: the forms of `ops`, those that only the host runs, and what they share."""
