"""Drafting a schema from a folder of tables."""
