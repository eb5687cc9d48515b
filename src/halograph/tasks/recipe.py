"""From a run's settings to its model, and from the trained model to what loads it again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from halograph.errors import HalographError
from halograph.nn.parallelize import parallelize
from halograph.tasks.models import NodeModel
from halograph.tasks.settings import MODELS, Settings

_MOST_RELATIONS = 1024  # Each has a weight matrix and an exchange in every layer.


def model_arguments(
    settings: Settings, features: int, outputs: int, relations: int | None = None
) -> dict[str, Any]:
    """Those of `NodeModel`. `relations` counts the graph's edge types, if it has any."""
    arguments: dict[str, Any] = {
        "kind": settings.model,
        "in_channels": features,
        "hidden_channels": settings.hidden,
        "out_channels": outputs,
        "num_layers": settings.layers,
    }
    same = ["dropout", "input_dropout", "norm", "residual"]
    if MODELS[settings.model].attends:
        same += ["heads", "attention_dropout"]
    if MODELS[settings.model].edge_input == "edge_type":
        if relations is None or relations > _MOST_RELATIONS:
            raise HalographError(
                f"--model {settings.model} needs edges of 1 to {_MOST_RELATIONS:,} types, but "
                f"this graph's have {relations or 'none'}. Import it with --edge-type COLUMN "
                "(edge_type= in halograph.build)."
            )
        arguments["num_relations"] = relations
    return arguments | {name: getattr(settings, name) for name in same}


def make_model(arguments: dict[str, Any], settings: Settings, dtype: torch.dtype) -> NodeModel:
    """Collective: the parallelized model, for features of `dtype`."""
    model = parallelize(NodeModel(**arguments).to(dtype))
    if settings.precision == "bf16":
        if dtype == torch.float64:
            raise HalographError(
                "--precision bf16 needs features of at most 32 bits, and this store's have 64. "
                "Build it with x.float(), or leave the option out."
            )
        on_card = not next(model.parameters()).is_cpu
        if on_card and not torch.cuda.is_bf16_supported(including_emulation=False):
            name = torch.cuda.get_device_name()
            raise HalographError(f"{name} has no bf16. Leave out --precision.")
        model._autocast = torch.bfloat16
    return model


@contextmanager
def dense_precision(precision: str) -> Iterator[None]:
    """TF32 is a switch of the whole process, which also covers the backward pass."""
    matmul = torch.backends.cuda.matmul
    earlier = matmul.fp32_precision
    if precision == "tf32":
        matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = earlier


def portable(
    model: NodeModel, arguments: dict[str, Any], scale: tuple[Tensor, Tensor] | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The summary's recipe, and weights for it. They predict `factor * out + offset` of `scale`.

    The class is one of PyG's own where one fits.
    """
    weights, pyg_class = model.state_dict(), MODELS[arguments["kind"]].pyg_class
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    if pyg_class is None or arguments["residual"] or arguments["norm"] != "none":
        arguments = arguments | {"output_scale": scale and [part.tolist() for part in scale]}
        return {"class": "halograph.NodeModel", "arguments": arguments, "dtype": dtype}, weights
    if scale:
        weights = _rescale_layer(weights, f"convs.{len(model.convs) - 1}", *scale)
    known = ("in_channels", "hidden_channels", "out_channels", "num_layers", "dropout")
    return {
        "class": f"torch_geometric.nn.models.{pyg_class}",
        "arguments": {name: arguments[name] for name in known},
        "dtype": dtype,
    }, weights


def _rescale_layer(
    weights: dict[str, Tensor], layer: str, factor: Tensor, offset: Tensor
) -> dict[str, Tensor]:
    """The layer must be linear in its weights, and add its one bias last."""
    names = [name for name in weights if name.startswith(f"{layer}.")]
    assert sum(name.endswith(".bias") for name in names) == 1
    rescaled, device = dict(weights), weights[names[0]].device
    factor, offset = factor.to(device), offset.to(device)
    for name in names:
        value = weights[name]
        scaled = value * factor + offset if name.endswith(".bias") else value * factor[:, None]
        rescaled[name] = scaled.to(value.dtype)
    return rescaled
