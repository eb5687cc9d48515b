"""Triton kernels: the forms of `ops`. Imported only when one runs."""
