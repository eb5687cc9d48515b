"""halograph.tensorflow on eight CPU devices. test_frameworks.py runs this in its own process."""

import sys
from functools import cache

import numpy as np
import pytest
import tensorflow as tf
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
from tensorflow.python.eager import context

from halograph import HalographError
from halograph.tensorflow import ShardedMatrix, replicas

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 8
)


@cache
def mirrored(count):
    return tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(count)])


def with_gradients(a, x, values, weight, share=1):
    with tf.GradientTape() as tape:
        tape.watch([x, values])
        y = a.gather(a.with_values(values) @ a.scatter(x))
    return y, *tape.gradient(y, [x, values], weight * share)


def on_replicas(strategy, a, *given):
    """Each replica has a share of the loss, and their gradients add up."""
    y, *gradients = strategy.run(with_gradients, (a, *given, 1 / strategy.num_replicas_in_sync))
    last = strategy.experimental_local_results(y)[-1]
    return last, *(strategy.reduce("SUM", gradient, None) for gradient in gradients)


def posed(matrix, *width):
    x, weight, expected = problem(matrix, *width)
    return [tf.constant(array, tf.float64) for array in (x, matrix.data, weight)], expected


@pytest.mark.parametrize(("matrix", "devices"), cases())
def test_values_and_gradients_equal_scipys(matrix, devices):
    given, expected = posed(matrix, 3)
    strategy = mirrored(devices)
    assert_close(on_replicas(strategy, ShardedMatrix(matrix, strategy), *given), expected)


@pytest.mark.parametrize("inside", [True, False], ids=["inside run", "outside run"])
@pytest.mark.parametrize("compiled", [True, False], ids=["function", "eager"])
def test_each_device_runs_its_share_of_a_vector_in_each_context(inside, compiled):
    given, expected = posed(SQUARE)
    a = ShardedMatrix(SQUARE, mirrored(2))

    def step(*given):
        return on_replicas(mirrored(2), a, *given) if inside else with_gradients(a, *given)

    with context.collect_graphs(optimized=True) as graphs:  # As placed, just before they run.
        assert_close((tf.function(step) if compiled else step)(*given), expected)
    if compiled:
        nodes = max((graph.node for graph in graphs), key=len)
        calls = [n for n in nodes if n.op.endswith("PartitionedCall") or n.op == "_XlaRun"]
        devices = sorted(node.device[-5:] for node in calls)
        assert devices == ["CPU:0"] * 9 + ["CPU:1"] * 9  # 3 matrices, 3 passes.


@pytest.mark.parametrize("kind", [tf.Variable, tf.keras.Variable])
def test_mirrored_variables_get_their_whole_gradient_outside_run(kind):
    (x, values, weight), expected = posed(SQUARE)
    a = ShardedMatrix(SQUARE, mirrored(2))
    with mirrored(2).scope():
        x, values = (kind(each, dtype="float64") for each in (x, values))
    with tf.GradientTape() as tape:
        y = a.gather(a.with_values(values) @ a.scatter(x))
    assert_close([y, *tape.gradient(y, [x, values], weight)], expected)


def test_the_gradient_of_the_values_has_a_gradient():
    (x, values, weight), expected = posed(SQUARE)
    with tf.GradientTape() as tape:
        tape.watch([x, weight])
        of_values = with_gradients(ShardedMatrix(SQUARE, mirrored(2)), x, values, weight)[2]
    assert_close(tape.gradient(of_values, [weight, x], values), expected[:2])


def test_a_signature_may_leave_sizes_open():
    given, expected = posed(SQUARE, 1)
    a, unknown = ShardedMatrix(SQUARE, mirrored(2)), tf.TensorSpec([None, None], tf.float64)
    step = tf.function(lambda x: with_gradients(a, x, *given[1:]), input_signature=[unknown])
    assert_close(step(given[0]), expected)
    with pytest.raises(tf.errors.InvalidArgumentError, match="300"):
        step(tf.zeros([301, 1], tf.float64))


@pytest.mark.parametrize(
    "strategy", [tf.distribute.get_strategy, lambda: tf.distribute.OneDeviceStrategy("CPU:1")]
)
def test_the_values_of_a_sparse_tensor_train_on_one_device(strategy):
    (x, values, weight), expected = posed(matrix := GENERATED["wide"], 3)
    values = tf.Variable(values)
    with tf.GradientTape() as tape:
        sparse = tf.SparseTensor(np.stack(matrix.coords, 1), values, matrix.shape)
        a = ShardedMatrix(sparse, strategy())
        y = a.gather(a @ a.scatter(x))
    assert_close([y, tape.gradient(y, values, weight)], expected[::2])


def test_products_chain_and_padding_is_never_read():
    matrix, strategy = random(50, 70, 400), mirrored(2)
    a, (x, *_) = ShardedMatrix(matrix, strategy), problem(matrix)

    def chain(x):
        y = a @ tf.where(a.scatter(np.ones(70, bool)), x, np.nan)
        return a.T @ y, tf.reduce_sum(y)

    z, total = strategy.run(chain, (a.scatter(x),))
    expected = [matrix.T @ (matrix @ x), (matrix @ x).sum()]
    assert_close([a.T.gather(z), strategy.reduce("SUM", total, None)], expected)


def test_half_precision_is_summed_in_full():
    a = ShardedMatrix(tf.sparse.from_dense(tf.ones((1, 4096))), mirrored(2))
    y = a.gather(a @ a.scatter(tf.ones(4096, tf.float16)))
    assert (y.dtype, y.numpy().tolist()) == (tf.float16, [4096])


def test_each_device_holds_its_own_share_and_no_buffer_of_entries_by_width():
    matrix, strategy = random(1000, 1000, 200_000), mirrored(4)
    a, (given, _) = ShardedMatrix(matrix, strategy), posed(matrix, 64)
    for entries in a._stages[:3]:
        parts = strategy.experimental_local_results(entries.values)
        assert [part.device[-5:] for part in parts] == [f"CPU:{i}" for i in range(4)]
    assert sum(np.prod(entries.values.shape) for entries in a._stages[:3]) < 0.45 * matrix.nnz
    graph = tf.function(with_gradients).get_concrete_function(a, *given).graph
    shapes = [out.shape for op in graph.get_operations() for out in op.outputs]
    assert max(shape.num_elements() or 0 for shape in shapes) < 2 * matrix.nnz


@pytest.fixture
def tpu_branch(monkeypatch):
    """The branch for TPUs, on the replicas of a CPU."""
    monkeypatch.setattr(tf.distribute, "TPUStrategy", tf.distribute.MirroredStrategy)
    return ShardedMatrix(SQUARE, mirrored(4))


def test_the_tpu_branch_traces_with_static_shapes(tpu_branch):
    given = [tf.cast(tensor, tf.float32) for tensor in posed(SQUARE, 3)[0]]
    step = tf.function(lambda *given: mirrored(4).run(with_gradients, (tpu_branch, *given)))
    operations = step.get_concrete_function(*given).graph.get_operations()
    assert [op.type for op in operations].count("AllToAll") == 4 * 4  # Product and gather, twice.
    assert [o for op in operations for o in op.outputs if not o.shape.is_fully_defined()] == []


def test_the_tpu_branch_is_right_with_a_stand_in_for_its_all_to_all(tpu_branch, monkeypatch):
    def all_to_all(self, rows):
        return tf.distribute.get_replica_context().merge_call(self._copy, (rows,))

    monkeypatch.setattr(replicas.TpuReplicas, "_all_to_all", all_to_all)
    given, expected = posed(SQUARE, 3)
    assert_close(on_replicas(mirrored(4), tpu_branch, *given), expected)


def test_mistakes_are_named():
    strategy = mirrored(2)
    a = ShardedMatrix(SQUARE, strategy)
    x, central = np.ones(300), tf.distribute.experimental.CentralStorageStrategy(["CPU:0"])
    compiled = tf.function(lambda x: a @ a.scatter(x), jit_compile=True, autograph=False)
    workers = object.__new__(tf.distribute.MultiWorkerMirroredStrategy)  # It starts no server.

    def tape_outside():
        inside = tf.function(lambda x: strategy.run(lambda: a.gather(a.scatter(x))))
        with tf.GradientTape():
            inside(tf.Variable(x))

    for mistake, message in [
        (lambda: ShardedMatrix(SQUARE, workers), "MultiWorkerMirroredStrategy"),
        (tape_outside, "GradientTape inside"),
        (lambda: ShardedMatrix(SQUARE, central), "CentralStorageStrategy"),
        (lambda: ShardedMatrix(np.eye(2), strategy), "not ndarray"),
        (lambda: strategy.run(lambda: ShardedMatrix(SQUARE, strategy)), "outside strategy.run"),
        (lambda: mirrored(4).run(lambda: a.scatter(x)), "another strategy"),
        (lambda: compiled(x), "jit_compile"),
        (lambda: a @ x, r"a.scatter\(x\)"),
        (lambda: a @ a.scatter(np.ones(300, int)), "floating-point"),
        (lambda: a.with_values(np.ones(3)), r"shape \[5000\]"),
    ]:
        with pytest.raises(HalographError, match=message):
            mistake()


def test_the_docstrings_example():
    check_docstring(ShardedMatrix)


def test_the_manuals_examples():
    check_examples("TensorFlow")


def test_torch_stays_out():
    assert "torch" not in sys.modules
