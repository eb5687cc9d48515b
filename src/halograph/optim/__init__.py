"""Optimizers for a `ShardedEmbedding`."""

from halograph.optim.optimizers import SGD, Adagrad, RowWiseAdagrad, SparseAdam

__all__ = ["SGD", "Adagrad", "RowWiseAdagrad", "SparseAdam"]
