"""PyG models on a shard."""
