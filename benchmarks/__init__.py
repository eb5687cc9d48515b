"""Halograph raced against its peers. See README.md in this folder."""
