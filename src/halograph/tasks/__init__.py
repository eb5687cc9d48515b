"""Whole training jobs, from a store to a run folder."""
