"""The on-disk graph."""
