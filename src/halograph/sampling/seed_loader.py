"""An epoch of seeds, each perhaps asked about at a time, as `Sample`s."""

import zlib
from collections.abc import Callable

import numpy as np

from halograph.cluster import group
from halograph.homes.choice import Need
from halograph.kernels.draws.hashing import key_of
from halograph.sampling import batch, requests
from halograph.sampling.epochs import Batch, Loader, NumNeighbors, Step
from halograph.sampling.requests import Neighbourhood, Source
from halograph.sharded.lookup import own_share


class SeedLoader(Loader):
    """Collective. With each sample comes `input_id` [own seeds], their rows in `seeds`.

    Args:
        seeds: [n] indices in the union, those of all workers. None stands for all nodes.
        times: [n]. They, `strict` and `latest` are as in a `Neighbourhood`.
        shuffle: With `times`, the order in which the seeds are given then plays no part.
        fixed: Whether a seed's sample is the same in every batch, epoch and run.
    """

    _in_place = False  # See `InPlaceLoader`.
    _numbers_seeds = True  # Whether its batches have `input_id`.
    _order: np.ndarray | None = None  # The rows, as they stand before shuffling.

    def __init__(
        self,
        source: Source,
        seeds: np.ndarray | None,
        *,
        num_neighbors: NumNeighbors,
        batch_size: int,
        times: np.ndarray | None = None,
        strict: bool = False,
        latest: bool = False,
        shuffle: bool = False,
        fixed: bool = False,
        weighted: bool = False,
        storage: str = "auto",
        need: Need | None = None,
    ) -> None:
        super().__init__(source, num_neighbors, batch_size, shuffle, weighted, storage)
        self._in_place = self._in_place and source.metadata.sets.is_plain
        self._seeds, self._times, self._need = seeds, times, need
        self._strict, self._latest, self._fixed = bool(strict), bool(latest), fixed
        self._count = source.metadata.num_nodes if seeds is None else len(seeds)
        group.require_same("input_nodes", [self._count, checksum(seeds)])
        if not source.metadata.sets.is_plain:
            group.require_same("input_time", [checksum(times), self._strict, self._latest])
        all_seeds = np.broadcast_to(0, self._count) if seeds is None else seeds
        self._request(all_seeds, 0, times=times).check(source.metadata)
        if times is not None and shuffle:
            self._order = np.lexsort((_keys_of(source, seeds), times))
        if sampler := self._device_sampler():
            arrays = (seeds, times, self._order)
            self._on_card = [
                None if a is None else group.to_device(np.array(a, np.int64)) for a in arrays
            ]
            self._repeats = seeds is not None and len(np.unique(seeds)) < len(seeds)
            self._draw_with(sampler)

    def _key(self, epoch: int, step: int) -> int:
        return key_of("fixed") if self._fixed else super()._key(epoch, step)

    def _own_rows(self, numbers: np.ndarray) -> np.ndarray:
        own = numbers[own_share(len(numbers))]
        return own if self._order is None else self._order[own]

    def _own_request(self, numbers: np.ndarray, key: int) -> Neighbourhood:
        own = self._own_rows(numbers)
        return self._request(
            own if self._seeds is None else self._seeds[own],
            key,
            times=None if self._times is None else self._times[own],
            in_place=self._in_place and self._device.type == "cpu",
        )

    def _load(self, numbers: np.ndarray, key: int) -> Callable[[], Batch]:
        assemble = batch.fetch(self._source, self._own_request(numbers, key), self._device)
        given = batch.uploaded({"input_id": self._own_rows(numbers)}) if self._numbers_seeds else {}
        return lambda: (assemble(), given)

    def _draw(self, step: Step, *, padded: bool) -> Batch:
        assert self._sampler is not None
        own, (seeds, times, order) = self._chosen(step, own_share(step.size)), self._on_card
        own = own if order is None else order[own]
        sample = self._sampler.sample(
            own if seeds is None else seeds[own],
            step.numbers[3:],
            times=None if times is None else times[own],
            repeats=self._repeats,
            in_place=self._in_place and self._sampler.resident.of_nodes["x"].host is None,
            padded=padded,
        )
        return sample, {"input_id": own} if self._numbers_seeds else {}


def _keys_of(source: Source, seeds: np.ndarray | None) -> np.ndarray:
    """[seeds]: the store's, which unlike indices stay the same when rows are added."""
    seeds = np.arange(source.metadata.num_nodes) if seeds is None else seeds
    keys = np.zeros(len(seeds), np.int64)
    for number, nodes in enumerate(source.metadata.sets.nodes):
        is_own = (nodes.first <= seeds) & (seeds < nodes.first + nodes.count)
        if is_own.any():
            keys[is_own] = requests.rows_of_set(source, number)["key"][seeds[is_own] - nodes.first]
    return keys


def checksum(array: np.ndarray | None) -> int | None:
    return None if array is None else zlib.crc32(np.ascontiguousarray(array).data)
