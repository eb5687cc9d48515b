"""Which hop of a batch the next graph layer takes."""

import weakref

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary


class HopCounter:
    def __init__(self, hops: int, x: Tensor | None) -> None:
        self._hops, self._x, self.layers = hops, x, 0
        self._inputs: list[tuple[weakref.ref[Tensor], int]] = []  # The last layer's.
        self._models, self._results = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def begin(self, model: nn.Module | None, inputs: object) -> None:
        """A pass starts: of a `model`, or of a lone layer. It may carry on from the last one, as
        a decoder does from an encoder."""
        given = float_tensors(inputs)
        if not any(rows in self._results for rows in given):
            again = model is not None and model in self._models
            if again or self.layers >= self._hops or any(rows is self._x for rows in given):
                self.layers, self._inputs = 0, []
        if model is not None:
            self._models[model] = True

    def end(self, result: object) -> None:
        self._results.update((rows, True) for rows in float_tensors(result) if rows is not self._x)

    def take(self, inputs: object) -> int:
        """The hop, which is negative if none is left. Layers with the very same inputs, such as
        two heads, share one."""
        given = float_tensors(inputs)
        if any(rows.is_inference() for rows in given):  # Changes to those leave no trace.
            given = []
        same = 0 < len(given) == len(self._inputs) and all(
            last() is rows and version == rows._version
            for rows, (last, version) in zip(given, self._inputs, strict=True)
        )
        self.layers += not same
        self._inputs = [(weakref.ref(rows), rows._version) for rows in given]
        return self._hops - self.layers


def float_tensors(tree: object) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.is_floating_point()]
