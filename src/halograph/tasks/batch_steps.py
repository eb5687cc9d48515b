"""A built-in model's steps on sampled batches, which a card pads and captures if it can."""

from collections.abc import Callable, Mapping

from torch import Tensor
from torch.optim import Optimizer

from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.homes import choice
from halograph.models.node_model import NodeModel
from halograph.runs.settings import Settings
from halograph.sampling.epochs import Batch, Loader, Step
from halograph.sampling.hop import Sample
from halograph.tasks.footprint import Footprint, need_of_weights
from halograph.tasks.trainer import Trainer

# Padding may multiply a batch's rows by so much, or bring them up to so many.
_MOST_GROWTH, _FEW_ROWS = 3, 2**16

# Of a sample, and of any `edge_label_index` and `edge_label` that go with it.
Losses = Callable[[Sample, Mapping[str, Tensor]], Tensor]


def on_batches(
    model: NodeModel,
    loader: Loader,
    settings: Settings,
    optimizers: list[Optimizer],
    losses: Losses,
) -> Trainer:
    """Collective."""

    def of_batch(batch: Batch) -> Tensor:
        return losses(*batch)

    def of_padded(step: Step) -> Tensor:
        return losses(*loader._draw(step, padded=True))

    if obstacle := _obstacle_to_padding(model, loader, settings):
        return Trainer(optimizers, loader._batches, of_batch, obstacle)
    return Trainer(optimizers, loader._steps, of_padded)


def _obstacle_to_padding(model: NodeModel, loader: Loader, settings: Settings) -> str | None:
    """Collective, and judged by the first batch."""
    architecture = model.architecture
    if loader._sampler is None or not len(loader):
        return "the host prepares its batches"
    if architecture.norm not in ("none", "layer"):
        return "its norm would count a batch's padding"
    if not architecture.takes_padding:
        return "its layers read sizes back"
    first = loader._step(0, 0)
    padded, exact = (loader._draw(first, padded=each)[0] for each in (True, False))
    most = max(_FEW_ROWS, _MOST_GROWTH * sum(exact.num_nodes))
    if group.all_reduce_any(not padded.is_padded or sum(padded.num_nodes) > most):
        return "its batches are far smaller than they could be, or have no useful bound"
    # Under a budget, only steps of exact sizes save their activations in host memory.
    footprint = Footprint.of(settings, loader._source.metadata, architecture.out_channels)
    hops = zip(padded.num_nodes[:-1], padded.num_nodes[1:], padded.num_edges, strict=True)
    need = footprint.of_batch([*hops]) + need_of_weights(model)
    is_short = need > choice.free_bytes() and current_worker().memory is not None
    return "a padded step might exceed --memory" if group.all_reduce_any(is_short) else None
