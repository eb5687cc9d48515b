"""One product at width 64 in JAX and TensorFlow: the sharded one, and the framework's own."""

import numpy as np
import scipy.sparse

from benchmarks.contenders.job import Job


def weighted_matrix(graph: str) -> scipy.sparse.coo_array:
    source, target = np.load(f"{graph}/edge_index.npy")
    size = int(max(source.max(), target.max())) + 1
    values = np.random.default_rng(0).random(len(source), np.float32)
    return scipy.sparse.csr_array((values, (target, source)), (size, size)).tocoo()


class Product(Job):
    def __init__(self, inputs: dict, device: str, devices: int) -> None:
        self.matrix, self.devices = weighted_matrix(inputs["graph"]), devices
        self.x = np.random.default_rng(1).random((self.matrix.shape[1], 64), np.float32)

    def check(self, result: np.ndarray) -> None:
        np.testing.assert_allclose(result, self.matrix @ self.x, 1e-3, 1e-3)


class OnJax(Product):
    def load(self) -> None:
        import jax

        jax.config.update("jax_num_cpu_devices", self.devices)
        self.given, gather = self.operands(jax)
        self.product = jax.jit(lambda a, x: a @ x).lower(*self.given).compile()
        self.check(gather(self.product(*self.given)))

    def operands(self, jax) -> tuple:
        from halograph.jax import ShardedMatrix

        a = ShardedMatrix(self.matrix, jax.sharding.Mesh(jax.devices(), "rows"))
        return (a, a.scatter(self.x)), a.gather

    def step(self) -> None:
        self.product(*self.given).block_until_ready()

    def rest(self) -> dict[str, float]:
        held = self.product.memory_analysis().temp_size_in_bytes * len(self.given[1].devices())
        return {"Temporary MB, on all devices": held / 1e6}


class Bcoo(OnJax):
    def operands(self, jax) -> tuple:
        from jax.experimental.sparse import BCOO

        a = BCOO.from_scipy_sparse(self.matrix)
        a.indices_sorted = True
        return (a, jax.device_put(self.x)), np.asarray


class OnTensorFlow(Product):
    def load(self) -> None:
        import tensorflow as tf

        (cpu,) = tf.config.list_physical_devices("CPU")
        logical = [tf.config.LogicalDeviceConfiguration()] * self.devices
        tf.config.set_logical_device_configuration(cpu, logical)
        a = tf.SparseTensor(np.stack(self.matrix.coords, 1), self.matrix.data, self.matrix.shape)
        self.product, gather = self.multiplier(tf, a, tf.constant(self.x))
        self.check(gather(self.product()))

    def multiplier(self, tf, whole, _) -> tuple:
        from halograph.tensorflow import ShardedMatrix

        strategy = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(self.devices)])
        a = ShardedMatrix(whole, strategy)
        rows, product = (
            a.scatter(self.x),
            tf.function(lambda x: strategy.run(lambda x: a @ x, (x,))),
        )
        return lambda: product(rows), a.gather

    def step(self) -> None:
        self.product()


class TfSparse(OnTensorFlow):
    def multiplier(self, tf, a, x) -> tuple:
        product = tf.function(tf.sparse.sparse_dense_matmul)
        return lambda: product(a, x), np.asarray


class TfCsr(OnTensorFlow):
    def multiplier(self, tf, a, x) -> tuple:
        parts = {"indices": a.indices, "values": a.values, "dense_shape": a.dense_shape}
        csr = tf.raw_ops.SparseTensorToCSRSparseMatrix(**parts)
        return lambda: tf.raw_ops.SparseMatrixMatMul(a=csr, b=x), np.asarray
