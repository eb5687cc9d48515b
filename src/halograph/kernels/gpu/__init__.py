"""Triton kernels, each named after the operation that calls it. Imported only when one runs."""
