"""One device's share of a product, inside `shard_map`. No pass holds entries x width."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from halograph.partition.stacked import Entries, Stages

_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def product(stages: Stages, x: Array, messages: int, axes: tuple[str, ...]) -> Array:
    """[columns, width] to [rows, width]."""
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))

    def zeros(rows: int) -> Array:
        return jnp.zeros_like(wide, shape=(rows, x.shape[1]))

    def add(out: Array, entries: Entries, x: Array) -> Array:
        return _add_product(out, entries.rows, entries.columns, entries.values.astype(x.dtype), x)

    received = lax.all_to_all(add(zeros(messages), stages.send, wide), axes, 0, 0, tiled=True)
    y = add(zeros(len(stages.row_order)), stages.local, wide)
    return add(y, stages.remote, received).astype(x.dtype)


@jax.custom_vjp
def _add_product(out: Array, rows: Array, columns: Array, values: Array, x: Array) -> Array:
    """out + matrix @ x, with a zero in the spare row."""

    def add_chunk(out: Array, chunk: tuple[Array, ...]) -> tuple[Array, None]:
        rows, columns, values = chunk
        terms = values[:, None] * x.at[columns].get(**_UNCHECKED)
        return out.at[rows].add(terms, **_UNCHECKED), None

    return lax.scan(add_chunk, out, (rows, columns, values))[0].at[-1].set(0)


def _backward(saved: tuple[Array, ...], grad: Array) -> tuple[Array | None, ...]:
    """JAX's own would keep each chunk's rows. What is not needed is compiled away."""
    rows, columns, values, x = saved
    of_values = lax.map(partial(_dots, grad, x), (rows, columns))
    return grad, None, None, of_values, _add_product(jnp.zeros_like(x), columns, rows, values, grad)


@jax.checkpoint
def _dots(left: Array, right: Array, chunk: tuple[Array, Array]) -> Array:
    return (left.at[chunk[0]].get(**_UNCHECKED) * right.at[chunk[1]].get(**_UNCHECKED)).sum(1)


_add_product.defvjp(lambda out, *rest: (_add_product(out, *rest), rest), _backward)
