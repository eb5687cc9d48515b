"""The permutations of `draws.hashing.shuffled`, for places and a key that are on the device."""

import torch
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.draws import hashing
from halograph.kernels.registry import Operation


@Operation
def shuffled(places: Tensor, count: int, key: Tensor) -> Tensor:
    """[n]: the items at `places` [n] of a permutation of `count` things, and -1 for a place that it
    does not have. `key` holds one number. All are int64."""
    number = int(key)
    items = [
        hashing.shuffled(place, place + 1, count, number)[0] if 0 <= place < count else -1
        for place in places.tolist()
    ]
    return torch.tensor(items, dtype=torch.int64, device=places.device)


@shuffled.example(lambda places, count, key: (places.device, torch.float32, 1))
def _example(sample: Sample) -> tuple[Tensor, int, Tensor]:
    places = torch.arange(-1, 72, device=sample.device)
    return places, 70, places.new_full((1,), 3**39)
