"""The graph layers that run on our kernels: a file for each family, and the table of them."""
