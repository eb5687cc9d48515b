"""The sharded product beside the framework's own: `python -m benchmarks.frameworks GRAPH NAME`."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.sparse

from halograph.partition.stacked import CPU_CHUNK, stack_plans

Contenders = dict[str, Callable[[], np.ndarray]]


def on_jax(matrix: scipy.sparse.coo_array, x: np.ndarray, devices: int) -> Contenders:
    import jax
    from jax.experimental.sparse import BCOO

    from halograph.jax import ShardedMatrix

    jax.config.update("jax_num_cpu_devices", devices)
    a = ShardedMatrix(matrix, jax.sharding.Mesh(jax.devices(), "rows"))
    own = BCOO.from_scipy_sparse(matrix)
    own.indices_sorted = True
    contenders = {}
    for name, given in {"halograph": (a, a.scatter(x)), "BCOO": (own, jax.device_put(x))}.items():
        product = jax.jit(lambda a, x: a @ x).lower(*given).compile()
        held = product.memory_analysis().temp_size_in_bytes * len(given[1].devices())
        print(f"{name}: {held / 1e6:.1f} MB of temporary memory on all devices")
        contenders[name] = lambda product=product, given=given: product(*given).block_until_ready()
    np.testing.assert_allclose(a.gather(contenders["halograph"]()), matrix @ x, 1e-3, 1e-3)
    return contenders


def on_tensorflow(matrix: scipy.sparse.coo_array, x: np.ndarray, devices: int) -> Contenders:
    import tensorflow as tf

    from halograph.tensorflow import ShardedMatrix

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * devices
    )
    strategy = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(devices)])
    own, whole = (
        tf.SparseTensor(np.stack(matrix.coords, 1), matrix.data, matrix.shape),
        tf.constant(x),
    )
    a = ShardedMatrix(own, strategy)
    rows, ours = a.scatter(x), tf.function(lambda x: strategy.run(lambda x: a @ x, (x,)))
    np.testing.assert_allclose(a.gather(ours(rows)), matrix @ x, 1e-3, 1e-3)
    theirs = tf.function(tf.sparse.sparse_dense_matmul)
    csr = tf.raw_ops.SparseTensorToCSRSparseMatrix(
        indices=own.indices, values=own.values, dense_shape=own.dense_shape
    )
    return {
        "halograph": lambda: ours(rows),
        "sparse_dense_matmul": lambda: theirs(own, whole),
        "raw_ops.SparseMatrixMatMul": lambda: tf.raw_ops.SparseMatrixMatMul(a=csr, b=whole),
    }


def print_shares(matrix: scipy.sparse.coo_array, devices: int) -> None:
    stages, _ = stack_plans(*matrix.coords, matrix.data, matrix.shape, devices, CPU_CHUNK)
    held = sum((entries.source < matrix.nnz).sum((1, 2)) for entries in stages[:3])
    slots, even = sum(entries.source[0].size for entries in stages[:3]), matrix.nnz / devices
    print(
        f"The fullest of {devices} devices holds {held.max() / even:.3f} of an even share of the "
        f"entries, and {slots / even:.3f} with the plan's unit entries and the padding"
    )


def main() -> None:
    frameworks = {"jax": on_jax, "tensorflow": on_tensorflow}
    parser = argparse.ArgumentParser("python -m benchmarks.frameworks", description=__doc__)
    parser.add_argument("graph", type=Path, help="a folder with edge_index.npy")
    parser.add_argument("framework", choices=frameworks)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    source, target = np.load(args.graph / "edge_index.npy")
    rng, size = np.random.default_rng(0), int(max(source.max(), target.max())) + 1
    values = rng.random(len(source), np.float32)
    matrix = scipy.sparse.csr_array((values, (target, source)), (size, size)).tocoo()
    print_shares(matrix, 8)
    contenders = frameworks[args.framework](
        matrix, rng.random((size, 64), np.float32), args.devices
    )

    def seconds(product: Callable[[], object]) -> float:
        start = time.perf_counter()
        product()
        return time.perf_counter() - start

    rounds = [[*map(seconds, contenders.values())] for _ in range(1 + args.rounds)][1:]
    medians = [statistics.median(each) for each in zip(*rounds, strict=True)]
    for name, median in zip(contenders, medians, strict=True):
        print(f"{name}: {1000 * median:.1f} ms, {median / medians[0]:.2f} of the first")


if __name__ == "__main__":
    main()
