"""A parallelized `NodeModel` on all nodes with all their neighbours: a layer at a time, and in each
layer a chunk of nodes at a time.

A layer's rows [own nodes, width] may lie in pinned host memory, so a card needs room only for a
chunk. The backward pass keeps those rows and nothing else, and runs each chunk again.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halograph.cluster import group
from halograph.homes.transit import Store, add_rows, overlapped, read_rows, write_rows
from halograph.kernels.csr import sum_dtype
from halograph.kernels.first_order import first_order
from halograph.models import moments
from halograph.models.architecture import Norm, Step
from halograph.models.forward import edges_of, in_pass, sample_inputs
from halograph.models.node_model import NodeModel, vectors_of
from halograph.sampling.hop import Sample
from halograph.sharded.lookup import LookUp
from halograph.spread.keys import current_draws


class Chunk(NamedTuple):
    """Some of a worker's nodes. Its tensors are on the device."""

    own: Tensor  # [targets]: their places among that worker's rows.
    sample: Sample  # One hop, with all edges into them.
    inputs: LookUp | None  # Of a row for each of the sample's nodes. None: it has their features.


@dataclass(frozen=True)
class Layerwise:
    model: NodeModel
    # Collective, for a layer's number and a mask of the nodes. Every worker gets as many.
    chunks: Callable[[int, Tensor | None], Iterator[Chunk]]
    # Room for [own nodes, width] of a dtype: between two layers, and in host memory.
    new_rows: Callable[[int, torch.dtype], Tensor]
    new_outputs: Callable[[int, torch.dtype], Tensor]
    num_nodes: int  # On all workers.
    features: Tensor | None = None  # [own nodes, features], unless the samples have them.

    def outputs(self, mask: Tensor | None = None) -> Tensor:
        """Collective and differentiable: [own nodes, outputs] in host memory, or only the rows in
        `mask` [own nodes]."""
        leaves = list[Tensor](self.model.parameters())
        leaves += [] if (vectors := vectors_of(self.model)) is None else [vectors._anchor]
        run = partial(_AllLayers.apply, self, mask, torch.is_grad_enabled(), *leaves)
        out = in_pass(self.model, run)
        return out if mask is None else out[mask]


class _AllLayers(torch.autograd.Function):
    """One function for all layers, since autograd would round and copy the rows between them."""

    @staticmethod
    def forward(
        ctx: Any, run: Layerwise, mask: Tensor | None, has_backward: bool, *leaves: Tensor
    ) -> Tensor:
        ctx.run, ctx.leaves, ctx.layers = run, leaves, []

        def in_chunks(
            number: int, step: Step[Any], x: Tensor, x_0: Tensor
        ) -> tuple[Tensor, Tensor]:
            layer = _Layer(run, number, step, x if number else run.features, x_0, mask)
            if has_backward:
                ctx.layers.append(layer)
            return layer.forward()

        # It stands for the features, of which `run` reads only the dtype and the device.
        return run.model.architecture.run(leaves[0].new_empty(0), in_chunks)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        assert ctx.run.model.architecture.output_scale is None  # Only a finished model has one.
        grad = ctx.run.new_rows(grad.size(1), grad.dtype).copy_(grad)
        grads = _Gradients(ctx.leaves)
        while ctx.layers:
            grad = ctx.layers.pop().backward(grad, grads)
        return None, None, None, *grads.of_leaves


class _Gradients:
    """Those that add up over the chunks of all layers."""

    def __init__(self, leaves: tuple[Tensor, ...]) -> None:
        self._leaves, self.of_x_0 = leaves, torch.empty(0)
        self.of_leaves: list[Tensor | None] = [None] * len(leaves)

    def add(self, outs: list[Tensor], grads: list[Tensor], *inputs: Tensor | None) -> list[Any]:
        """Takes the leaves' share of the `grads` of `outs`, and returns that of the `inputs`."""
        asked = [t for t in (*self._leaves, *inputs) if t is not None and t.requires_grad]
        grads = [grad.to(out.dtype) for out, grad in zip(outs, grads, strict=True)]
        found = torch.autograd.grad(outs, asked, grads, allow_unused=True)
        by_id = dict(zip(map(id, asked), found, strict=True))
        for place, (leaf, total) in enumerate(zip(self._leaves, self.of_leaves, strict=True)):
            if (grad := by_id.get(id(leaf))) is not None:
                self.of_leaves[place] = grad if total is None else total + grad
        return [by_id.get(id(each)) for each in inputs]


class _Loaded(NamedTuple):
    chunk: Chunk
    x: Tensor | None  # [the sample's nodes, width]
    x_0: Tensor | None  # [targets, width]
    grads: list[Tensor]  # [targets, width] for each result, in the backward pass.


class _Layer:
    """One layer's part in one pass, from its rows x and x_0."""

    def __init__(
        self,
        run: Layerwise,
        number: int,
        step: Step[Any],
        x: Tensor | None,
        x_0: Tensor,
        mask: Tensor | None,
    ) -> None:
        architecture, draws = run.model.architecture, current_draws()
        assert draws is not None
        self._run, self._number, self._step, self._x, self._x_0 = run, number, step, x, x_0
        self._draws, self._drawn_before = draws, draws.count
        self._gives_x_0 = architecture.reads_x_0 and number == 0
        self._reads_x_0 = architecture.reads_x_0 and number > 0
        self._is_last = number == len(architecture.convs) - 1
        self._norm = architecture.norm_over_nodes(number)
        self._mask = mask if self._is_last and self._norm is None else None
        self._sums: Tensor | None = None  # Over all nodes, of what that norm reads.

    def forward(self) -> tuple[Tensor, Tensor]:
        run, rows = self._run, list[Tensor]()
        if self._norm is not None:
            self._measure()

        def compute(loaded: _Loaded) -> Store:
            results, own = self._results(loaded), loaded.chunk.own
            if not rows:  # Only now are their widths and dtypes known.
                new_rows = run.new_outputs if self._is_last else run.new_rows
                rows.extend(new_rows(each.size(1), each.dtype) for each in results)

            def store() -> None:
                for whole, part in zip(rows, results, strict=True):
                    write_rows(whole, own, part)

            return store

        overlapped(self._loads(), compute)
        return rows[0], rows[1] if self._gives_x_0 else self._x_0

    def backward(self, grad: Tensor, grads: _Gradients) -> Tensor:
        """The gradient of x, from that of the result. Features get none."""
        self._draws = copy(self._draws)
        of_x, of_sums = torch.empty(0), list[Tensor]()
        if self._number and self._x is not None:
            of_x = self._zeros_like(self._x)
        if self._is_last and self._reads_x_0:
            grads.of_x_0 = self._zeros_like(self._x_0)

        def compute(run: Callable[[_Loaded], list[Tensor]], loaded: _Loaded) -> Store:
            own, inputs, x, x_0 = loaded.chunk.own, loaded.chunk.inputs, loaded.x, loaded.x_0
            for rows in (x, x_0):
                if self._number and rows is not None:
                    rows.requires_grad_()
            with torch.enable_grad(), self._draws.entered(), self._autocast():
                outs = run(loaded)
            for_x, for_x_0, for_sums = grads.add(
                outs[: len(loaded.grads)], loaded.grads, x, x_0, self._sums
            )
            of_sums[:] = [] if for_sums is None else [sum(of_sums, for_sums)]

            def store() -> None:
                if for_x is not None and inputs is not None:
                    for index, rows in inputs.sent_back(for_x):
                        add_rows(of_x, index, rows)
                if for_x_0 is not None:
                    add_rows(grads.of_x_0, own, for_x_0)

            return store

        given = [grad, grads.of_x_0] if self._gives_x_0 and not self._is_last else [grad]
        overlapped(self._loads(*given), partial(compute, self._results))
        if of_sums:  # Each node has also moved all others, through the norm's statistics.
            total = [group.all_reduce(of_sums.pop().contiguous())]
            loads = (loaded._replace(grads=total) for loaded in self._loads())
            overlapped(loads, partial(compute, self._own_sums))
        return of_x

    def _measure(self) -> None:
        total = list[Tensor]()

        def compute(loaded: _Loaded) -> Store:
            (sums,) = self._own_sums(loaded)
            total[:] = [sum(total, sums)]
            return lambda: None

        overlapped(self._loads(), compute)
        assert self._norm is not None
        moments.keep_statistics(self._norm, group.all_reduce(total[0]), self._run.num_nodes)
        self._sums = total[0].requires_grad_()

    def _loads(self, *grads: Tensor) -> Iterator[_Loaded]:
        for chunk in self._run.chunks(self._number, self._mask):
            if chunk.inputs is None or self._x is None:
                x = chunk.sample.array("x")
            else:
                x = chunk.inputs(self._x, read_rows)
            x_0 = read_rows(self._x_0, chunk.own) if self._reads_x_0 else None
            yield _Loaded(chunk, x, x_0, [read_rows(grad, chunk.own) for grad in grads])

    def _results(self, loaded: _Loaded) -> list[Tensor]:
        """The chunk's rows of the next x, and of x_0 if this layer makes it."""
        norm = None
        if self._norm is not None and self._sums is not None:
            norm = partial(moments.normalized, self._norm, self._sums, self._run.num_nodes)
        x, x_0 = self._stepped(loaded, norm)
        return [x, x_0[: len(x)]] if self._gives_x_0 else [x]

    def _own_sums(self, loaded: _Loaded) -> list[Tensor]:
        """The chunk's share of the sums that the norm needs."""
        found = list[Tensor]()

        def measure(x: Tensor) -> Tensor:
            found.append(moments.sums_of(x[: len(loaded.chunk.own)]))
            return x.detach().clone()  # The activation overwrites it.

        self._stepped(loaded, measure)
        return found

    def _stepped(self, loaded: _Loaded, norm: Norm | None) -> tuple[Tensor, Tensor]:
        model, sample = self._run.model, loaded.chunk.sample
        edges = edges_of(model, sample.trimmed(0))
        x = loaded.x if self._number else sample_inputs(model, sample, edges, loaded.x)
        assert x is not None
        # Each chunk draws the same keys, so a node or an edge has one mask in all of them.
        self._draws.count = self._drawn_before
        with model.architecture.normalizing_by(norm):
            x, x_0 = self._step(x, x if loaded.x_0 is None else loaded.x_0, edges)
        return model.architecture.as_matrix(x, edges), x_0

    def _autocast(self) -> torch.autocast:
        return self._run.model.architecture.autocast(group.device())

    def _zeros_like(self, rows: Tensor) -> Tensor:
        return self._run.new_rows(rows.size(1), sum_dtype(rows.dtype)).zero_()
