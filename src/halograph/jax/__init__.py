"""One sparse-dense product over many devices, from JAX."""

from halograph.base.errors import require_extra

require_extra("jax")

from halograph.jax.matrix import ShardedMatrix  # noqa: E402

__all__ = ["ShardedMatrix"]
