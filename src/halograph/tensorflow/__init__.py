"""One sparse-dense product over many devices, from TensorFlow."""

from halograph.base.errors import require_extra

require_extra("tensorflow")

from halograph.tensorflow.matrix import ShardedMatrix  # noqa: E402

__all__ = ["ShardedMatrix"]
