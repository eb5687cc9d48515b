"""One device's product with a local matrix, compiled by XLA. No pass holds entries x width."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

_compiled = tf.function(jit_compile=True, autograph=False)


def product(
    height: int, trains: bool, rows: tf.Tensor, columns: tf.Tensor, values: tf.Tensor, x: tf.Tensor
) -> tf.Tensor:
    """[height, width], from entries [chunks, chunk]. `trains` gives the values a gradient."""
    values = tf.cast(values, x.dtype)

    @tf.custom_gradient
    def multiply(x: tf.Tensor, *trained: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def backward(grad: tf.Tensor) -> list[tf.Tensor]:
            with tf.device(device):  # Outside strategy.run, nothing else would place it.
                grad = tf.convert_to_tensor(grad)
                of_x = product(x.shape[0], trains, columns, rows, values, grad)
                return [of_x, _sampled(rows, columns, grad, x)] if trains else [of_x]

        # Or a tape would have the compiled loop keep every chunk's rows.
        y = _multiply(height, rows, columns, *map(tf.stop_gradient, (values, x)))
        device = y.device
        return y, backward

    return multiply(x, values) if trains else multiply(x)


def _sampled(rows: tf.Tensor, columns: tf.Tensor, left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """left @ right.T at the entries, as [chunks, chunk]."""

    @tf.custom_gradient
    def dots(left: tf.Tensor, right: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def backward(grad: tf.Tensor) -> list[tf.Tensor]:
            with tf.device(device):
                return [
                    product(left.shape[0], True, rows, columns, grad, right),
                    product(right.shape[0], True, columns, rows, grad, left),
                ]

        found = _dots(rows, columns, *map(tf.stop_gradient, (left, right)))
        device = found.device
        return found, backward

    return dots(left, right)


@_compiled
def _multiply(
    height: int, rows: tf.Tensor, columns: tf.Tensor, values: tf.Tensor, x: tf.Tensor
) -> tf.Tensor:
    def add_chunk(at: tf.Tensor, out: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        terms = tf.gather(values, at)[:, None] * tf.gather(x, _index(columns, at))
        return at + 1, tf.tensor_scatter_nd_add(out, _index(rows, at)[:, None], terms)

    out = _loop(rows.shape[0], add_chunk, tf.zeros([height, tf.shape(x)[1]], x.dtype))
    return tf.tensor_scatter_nd_update(out, [[height - 1]], tf.zeros_like(x[:1]))  # The spare row.


@_compiled
def _dots(rows: tf.Tensor, columns: tf.Tensor, left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    def put_chunk(at: tf.Tensor, out: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        terms = tf.gather(left, _index(rows, at)) * tf.gather(right, _index(columns, at))
        return at + 1, tf.tensor_scatter_nd_update(out, [[at]], tf.reduce_sum(terms, 1)[None])

    return _loop(rows.shape[0], put_chunk, tf.zeros(rows.shape, left.dtype))


def _loop(count: int, step: Callable[..., Any], start: tf.Tensor) -> tf.Tensor:
    return tf.while_loop(lambda at, _: at < count, step, (0, start), maximum_iterations=count)[1]


def _index(array: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.gather(array, at), tf.int32)
