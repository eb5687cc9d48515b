"""A strategy's replicas: what each holds, running on them, and the exchange between them."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from halograph.base.errors import HalographError

# Inside `strategy.run` one replica's tensor, and outside it those of all.
Value: TypeAlias = tf.Tensor | tf.distribute.DistributedValues


def replicas_of(strategy: tf.distribute.Strategy) -> "Replicas":
    if isinstance(strategy, tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy):
        return TpuReplicas(strategy)
    is_default = type(strategy).__name__ == "_DefaultDistributionStrategy"
    served = tf.distribute.MirroredStrategy | tf.distribute.OneDeviceStrategy
    if is_default or isinstance(strategy, served):
        return Replicas(strategy)
    name = type(strategy).__name__.replace("CollectiveAllReduce", "MultiWorkerMirrored")
    raise HalographError(
        f"ShardedMatrix cannot serve a {name}. It takes a MirroredStrategy, a TPUStrategy, a "
        "OneDeviceStrategy or the default strategy."
    )


class Replicas:
    """Of one process, which copies rows from device to device."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy, self.count = strategy, strategy.num_replicas_in_sync
        if self.are_running and tf.distribute.has_strategy():
            raise HalographError(
                "Make a ShardedMatrix once, outside strategy.run, and use it there."
            )
        self.devices = [own.device for own in self.parts(self.hold(np.zeros(self.count, bool)))]

    @property
    def are_running(self) -> bool:
        """Whether the caller is one replica."""
        if tf.distribute.has_strategy() and tf.distribute.get_strategy() is not self._strategy:
            raise HalographError("This ShardedMatrix belongs to another strategy than the current.")
        context = tf.distribute.get_replica_context()
        return context is not None and context.strategy is self._strategy

    def hold(self, stacked: np.ndarray) -> tf.Variable:
        """A variable that has stacked[i] on replica i. A TPU would copy a constant to all cores."""
        # TensorFlow keeps a GPU's int32 on the host.
        stacked = stacked.view(np.uint32) if stacked.dtype == np.int32 else stacked
        on_read = tf.VariableSynchronization.ON_READ
        with self._strategy.scope():
            variable = tf.Variable(stacked[0], trainable=False, synchronization=on_read)
        for own, value in zip(self.parts(variable), stacked, strict=True):
            own.assign(value)
        return variable

    def parts(self, value: Value) -> tuple[tf.Tensor, ...]:
        """Each replica's, or the one that all share."""
        return self._strategy.experimental_local_results(value)

    def joined(self, parts: list[tf.Tensor]) -> Value:
        def own(context: tf.distribute.experimental.ValueContext) -> tf.Tensor:
            with tf.device(self.devices[context.replica_id_in_sync_group]):
                return tf.identity(parts[context.replica_id_in_sync_group])

        return self._strategy.experimental_distribute_values_from_function(own)

    def each(self, function: Callable[..., tf.Tensor], *values: Value) -> Value:
        """`function` of each replica's own `values`, on its device."""
        if self.are_running:
            return function(*map(tf.convert_to_tensor, values))
        results, parts = [], [self.parts(value) for value in values]
        for replica, device in enumerate(self.devices):
            with tf.device(device):
                own = (tf.convert_to_tensor(part[replica % len(part)]) for part in parts)
                results.append(function(*own))
        return self.joined(results)

    def exchange(self, rows: Value) -> Value:
        """Piece j of replica i's rows becomes piece i of replica j's. It is its own transpose."""
        if self.count == 1:
            return rows
        if tf.__internal__.get_enclosing_xla_context() is not None:
            raise HalographError(
                "jit_compile=True would put all of a MirroredStrategy's product on one device. "
                "Leave it out around a ShardedMatrix, which compiles each device's part itself."
            )
        if not self.are_running:
            return self._copy(self._strategy, rows)

        @tf.custom_gradient  # No gradient passes through a merge_call.
        def merged(rows: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            return tf.distribute.get_replica_context().merge_call(self._copy, (rows,)), backward

        def backward(grad: tf.Tensor) -> tf.Tensor:
            if not self.are_running:
                raise HalographError(
                    "A product inside strategy.run needs its GradientTape inside it too."
                )
            return self.exchange(tf.convert_to_tensor(grad))

        return merged(rows)

    def _copy(self, _: tf.distribute.Strategy, rows: Value) -> Value:
        pieces, received = [], []
        for device, own in zip(self.devices, self.parts(rows), strict=True):
            with tf.device(device):
                pieces.append(tf.split(own, self.count))
        for replica, device in enumerate(self.devices):
            with tf.device(device):
                received.append(tf.concat([sent[replica] for sent in pieces], 0))
        return self.joined(received)


class TpuReplicas(Replicas):
    """Cores that all run one compiled program."""

    def exchange(self, rows: Value) -> Value:
        if not self.are_running:
            raise HalographError("On a TPU, multiply inside strategy.run, within a tf.function.")

        @tf.custom_gradient
        def all_to_all(rows: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            return tf.ensure_shape(self._all_to_all(rows), rows.shape), self.exchange

        return all_to_all(tf.convert_to_tensor(rows))

    def _all_to_all(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.AllToAll(
            input=rows,
            group_assignment=[list(range(self.count))],
            concat_dimension=0,
            split_dimension=0,
            split_count=self.count,
        )
