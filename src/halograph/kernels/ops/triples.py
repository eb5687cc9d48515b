"""A knowledge-graph step's triples and negatives, drawn as `draws.hashing.shuffled` draws them."""

import torch
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.ops.gather import Tiered, example_array, gather
from halograph.kernels.ops.shuffle import shuffled
from halograph.kernels.registry import Operation, Variant


@Operation
def draw_triples(
    triples: Tiered, numbers: Tensor, size: int, negatives: int, entities: int, relations: int
) -> tuple[Tensor, Tensor]:
    """The heads, the tails and then the negatives [2 x size + negatives], and the relations and
    then their inverses [2 x size].

    `triples` [count, 3] are heads, relations and tails. `numbers` are the first place in their
    order, the key of that order, and the key of the negatives.
    """
    first, order, noise = numbers
    places = torch.arange(max(size, negatives), device=numbers.device)
    chosen = shuffled.reference(first + places[:size], triples.shape[0], order)
    head, relation, tail = gather.reference(triples, chosen).long().t()
    ids = torch.cat([head, tail, shuffled.reference(places[:negatives], entities, noise)])
    return ids, torch.cat([relation, relation + relations])


def _variant(triples: Tiered, *_: object) -> Variant:
    return triples.device, torch.float32, 1, triples.host is not None


@draw_triples.example(_variant, cases=[(False,), (True,)])
def _example(sample: Sample, is_cached: bool) -> tuple[object, ...]:
    rows = torch.arange(120, dtype=torch.int32, device=sample.device).view(40, 3)
    numbers = torch.tensor([17, 3**39, 5**27], device=sample.device)
    return example_array(rows, 2) if is_cached else Tiered(rows), numbers, 23, 30, 120, 200
