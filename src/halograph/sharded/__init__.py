"""Matrices whose rows are spread over workers."""
