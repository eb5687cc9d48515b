"""The on-disk format of a graph, and reading it."""
