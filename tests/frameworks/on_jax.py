"""halograph.jax on eight CPU devices. test_frameworks.py runs this in a process of its own."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO, BCSR
from jax.sharding import Mesh
from matrices import (
    GENERATED,
    SQUARE,
    assert_close,
    cases,
    check_docstring,
    check_examples,
    problem,
    random,
)

from halograph import HalographError
from halograph.jax import ShardedMatrix

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_enable_x64", True)


def mesh_of(count):
    return Mesh(jax.devices()[:count], "rows")


@jax.jit
def with_gradients(a, x, values, weight):
    y, backward = jax.vjp(lambda x, v: a.gather(a.with_values(v) @ a.scatter(x)), x, values)
    return y, *backward(weight)


@pytest.fixture(scope="module")
def a():
    return ShardedMatrix(SQUARE, mesh_of(4))


@pytest.mark.parametrize(("matrix", "devices"), cases())
def test_values_and_gradients_equal_scipys(matrix, devices):
    x, weight, expected = problem(matrix, 3)
    a = ShardedMatrix(matrix, mesh_of(devices))
    assert_close(with_gradients(a, x, matrix.data.astype(float), weight), expected)


def test_a_mesh_with_two_explicit_axes():
    x, weight, expected = problem(SQUARE)
    mesh = jax.make_mesh((2, 4), ("i", "j"))
    with jax.set_mesh(mesh):
        assert_close(with_gradients(ShardedMatrix(SQUARE, mesh), x, SQUARE.data, weight), expected)


def test_products_chain_and_padding_is_never_read():
    matrix = random(50, 70, 400)
    a, (x, *_) = ShardedMatrix(BCSR.from_scipy_sparse(matrix), mesh_of(4)), problem(matrix)
    y = a @ jnp.where(a.scatter(np.ones(70, bool)), a.scatter(x), jnp.nan)
    assert len({shard.device for shard in y.addressable_shards}) == 4
    expected = [matrix.T @ (matrix @ x), (matrix @ x).sum()]
    assert_close([a.T.gather(a.T @ y), y.sum()], expected)


def test_vmap_over_x_and_over_values_and_a_second_derivative(a):
    xs, values = np.random.default_rng(0).normal(size=(2, 300)), np.outer([1, 2], SQUARE.data)

    def times(x, v=SQUARE.data):
        return a.gather(a.with_values(v) @ a.scatter(x))

    assert_close([jax.vmap(times, (0, 0))(xs, values)], [(SQUARE @ xs.T * [1, 2]).T])
    slope = jax.grad(lambda x: (times(x) ** 2).sum() / 2)
    curvature = jax.jit(jax.grad(lambda x: slope(x) @ xs[1]))(xs[0])
    assert_close([curvature], [SQUARE.T @ (SQUARE @ xs[1])])


def test_the_values_of_a_padded_bcoo_train():
    x, weight, expected = problem(matrix := GENERATED["wide"], 2)
    indices = jnp.array(np.vstack([np.stack(matrix.coords, 1), matrix.shape]))

    def loss(data):
        a = ShardedMatrix(BCOO((data, indices), shape=matrix.shape), mesh_of(2))
        return (a.gather(a @ a.scatter(x)) * weight).sum()

    assert_close([jax.jit(jax.grad(loss))(np.append(matrix.data, 7))], [np.append(expected[2], 0)])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_summed_in_full(dtype):
    a = ShardedMatrix(BCOO.fromdense(jnp.ones((1, 4096))), mesh_of(2))
    y = a.gather(a @ a.scatter(jnp.ones(4096, dtype)))
    assert (y.dtype, y.tolist()) == (dtype, [4096])


def test_each_device_has_its_share_and_no_buffer_of_entries_by_width():
    matrix = random(1000, 1000, 200_000)
    a = ShardedMatrix(matrix, mesh_of(8))
    for array in jax.tree.leaves(a):
        assert [own.data.size for own in array.addressable_shards] == [array.size // 8] * 8
    x, weight, _ = problem(matrix, 256)
    compiled = with_gradients.lower(a, x, matrix.data, weight).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < matrix.nnz / 8 * 256 * 8 / 3
    text = jax.jit(lambda a, x: a @ x).lower(a, a.scatter(x)).compile().as_text()
    assert set(re.findall(r" (all-\w+(?:-all)?)\(", text)) == {"all-to-all"}


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_product_and_its_gradient_lower_for(a, platform):
    x, weight, _ = problem(SQUARE, 8)
    given = (array.astype(np.float32) for array in (x, SQUARE.data, weight))
    lowered = with_gradients.trace(a, *given).lower(lowering_platforms=(platform,))
    assert lowered.as_text().count("stablehlo.all_to_all") == 2


def test_mistakes_are_named(a):
    bcoo = BCOO.from_scipy_sparse(SQUARE)
    for mistake, message in [
        (lambda: ShardedMatrix(np.eye(2), mesh_of(1)), "not ndarray"),
        (lambda: ShardedMatrix(SQUARE * 1j, mesh_of(1)), "real matrix"),
        (lambda: ShardedMatrix(SQUARE, jax.devices()), "takes a jax.sharding.Mesh"),
        (lambda: jax.jit(lambda m: ShardedMatrix(m, mesh_of(1)))(bcoo), "outside jit"),
        (lambda: a @ np.ones(300), r"a.scatter\(x\)"),
        (lambda: a.gather(np.ones(300)), "padded rows"),
        (lambda: a.scatter(np.ones(3)), "300 columns"),
        (lambda: a @ a.scatter(np.ones(300, int)), "floating-point"),
        (lambda: a.with_values(np.ones(3)), r"shape \[5000\]"),
    ]:
        with pytest.raises(HalographError, match=message):
            mistake()


def test_the_docstrings_example():
    check_docstring(ShardedMatrix)


def test_the_manuals_examples():
    with jax.enable_x64(False):
        check_examples("JAX")


def test_torch_stays_out():
    assert "torch" not in sys.modules
