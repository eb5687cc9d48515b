"""Nested state as JSON beside named tensors, so that nothing is pickled."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.spread.tensor import Spread


def encode(value: object, tensors: dict[str, Tensor], where: str) -> object:
    """Collective. It adds to `tensors`. All but plain values become {kind: content}."""
    if isinstance(value, Spread):
        value = value.whole("hg.save", asked=True)
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_complex():
        # safetensors refuses tensors that share memory, as tied weights do.
        copy = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        tensors[name := f"{len(tensors)}:{where}"] = copy
        return {"tensor": name}
    if isinstance(value, dict):
        pairs = (
            (encode(k, tensors, where), encode(v, tensors, f"{where}.{k}"))
            for k, v in value.items()
        )
        return {"dict": list(pairs)}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [encode(item, tensors, where) for item in value]}
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise HalographError(
        f"hg.save cannot keep `{where}`, a {type(value).__name__}. It takes tables, objects with a "
        "state_dict, and dense real tensors, numbers and strings in lists and dicts."
    )


def decode(tree: object, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {decode(key, tensors): decode(value, tensors) for key, value in content}
    items = [decode(item, tensors) for item in content]
    return items if kind == "list" else tuple(items)
