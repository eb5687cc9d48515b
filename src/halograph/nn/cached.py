"""A layer with `cached=True`, which ignores all edges but those of its first call.

A kernel needs no such cache. So the layer's attribute for it holds that first call, and is filled
only if other inputs ever come. `reset_parameters` clears it either way.
"""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing, SGConv

from halograph.base.errors import HalographError
from halograph.nn.arguments import Method
from halograph.nn.layers.table import Inputs
from halograph.spread.edges import SpreadEdges


class FirstCall:
    def __init__(self, conv: MessagePassing, inputs: Inputs) -> None:
        self._names = ["edge_index", "edge_weight", *["x"] * isinstance(conv, SGConv)]
        self._kept = {name: inputs.get(name) for name in self._names}
        self._versions = [*map(_version, self._kept.values())]

    def is_repeated_by(self, inputs: Inputs) -> bool:
        """A cache passes no gradient on, so a trainable input differs from it."""
        given = [inputs.get(name) for name in self._names]
        return self._versions == [*map(_version, given)] and all(
            x is kept and not (x is not None and x.is_floating_point() and x.requires_grad)
            for x, kept in zip(given, self._kept.values(), strict=True)
        )

    def replay(self, conv: MessagePassing, own: Method, inputs: Inputs) -> None:
        """The layer fills its cache, as it would have at first."""
        if self._versions != [*map(_version, self._kept.values())]:
            raise HalographError(
                f"{type(conv).__name__} has cached=True, but the inputs of its first call have "
                "been changed in place since. Leave `cached` out: what is constant is kept anyway."
            )
        training, conv.training = conv.training, False  # It draws nothing.
        try:
            with torch.inference_mode(False):
                own(**inputs | self._kept)
        finally:
            conv.training = training

    def __deepcopy__(self, memo: object) -> "FirstCall":
        return self

    def __reduce__(self) -> Any:
        """A pickle of the layer has cached nothing."""
        return type(None), ()


def _version(x: Tensor | None) -> int | None:
    if isinstance(x, SpreadEdges):  # Its numbers need not exist.
        return int(not x.is_unchanged)
    return None if x is None or x.is_inference() else x._version
