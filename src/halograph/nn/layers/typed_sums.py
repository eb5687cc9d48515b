"""Linear maps of sums over several relations: the part of a typed layer that needs no halo.

A relation is summed and then projected, if that leaves fewer numbers to multiply, and else the
other way round. All sums over one node set are one product, and with them what other workers asked
for: by each relation's plan, rows or partial sums, whichever are fewer.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from halograph.kernels.csr import sum_dtype
from halograph.kernels.ops.dense import compute_dtype, project_sum
from halograph.kernels.ops.product import Terms
from halograph.nn.neighbours import ENTRY_COST, may_be_sparse, sparse_product
from halograph.sharded.async_exchange import AsyncExchange, Parcel
from halograph.sharded.device_plan import LocalPlan
from halograph.sharded.product import Product
from halograph.sharded.relation import Entries, Relation
from halograph.sharded.relations import Relations

Matrix = Tensor | Product  # A sparse one is the product with it.


class Sum(NamedTuple):
    """Of one relation's sources."""

    number: int
    is_mean: bool
    weight: Tensor | None  # [outputs, inputs]


@dataclass
class Total:
    """A result for a node set: projected sums, its own projected rows, and biases. A sum without
    a weight stands alone."""

    target: int
    sums: list[Sum] = field(default_factory=list)
    roots: list[Tensor] = field(default_factory=list)
    biases: list[Tensor] = field(default_factory=list)


def project_set(
    relations: Relations, number: int, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """x @ weight.T + bias, for rows of that node set."""
    return _project(_best_form(relations, number, x), weight, bias)


class Sums:
    """Collective: send its `parcels`, take each total's `local` part, and then `complete` it."""

    def __init__(
        self, relations: Relations, totals: Sequence[Total], xs: Mapping[int, Tensor]
    ) -> None:
        self._relations, self._xs = relations, xs
        self.parcels: dict[Hashable, Parcel] = {}
        self._targets: dict[int, Tensor] = {}  # By node set.
        # By relation: its local sums, and their nodes unless it has one for each.
        self._summed: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._kept: dict[int, Matrix] = {}  # By relation: what has arrived of constant rows.
        by_source: dict[int, list[Sum]] = {}
        for each in (each for total in totals for each in total.sums):
            by_source.setdefault(relations.sets.edges[each.number].source, []).append(each)
        for source, sums in by_source.items():
            self._sum_over(source, sums)

    def targets(self, number: int) -> Tensor:
        """The rows of a node set's nodes, among those of its inputs."""
        if number not in self._targets:
            x, count = self._xs[number], self._relations.nodes.counts[number]
            self._targets[number] = x if len(x) == count else x[:count]
        return self._targets[number]

    def local(self, total: Total) -> Tensor:
        """[nodes, outputs], without what other workers add."""
        relations, (first, *_) = self._relations, total.sums
        if first.weight is None:
            return self._summed.pop(first.number)[0].clone()
        bias = reduce(torch.add, total.biases) if total.biases else None
        dense, sparse, scattered = [], list[tuple[Product, Tensor]](), []
        if total.roots:
            root = reduce(torch.add, total.roots)
            rows = _best_form(relations, total.target, self.targets(total.target))
            if isinstance(rows, Tensor):
                dense.append((rows, root))
            else:
                sparse.append((rows, root.t()))
        for each in total.sums:
            assert each.weight is not None
            if each.number not in self._summed:
                source = relations.sets.edges[each.number].source
                rows = project_set(relations, source, self._xs[source], each.weight, None)
                sparse.append((self._product(each, "local", rows), rows))
                continue
            rows, targets = self._summed.pop(each.number)
            if targets is None:
                dense.append((rows, each.weight))
            else:
                scattered.append((targets, _project(rows, each.weight)))

        out = None
        if dense:
            out, bias = project_sum([x for x, _ in dense], [w for _, w in dense], bias), None
        for product, rows in sparse:
            out, bias = product(rows, add_to=out, bias=bias), None
        if out is None:
            out = scattered[0][1].new_zeros(relations.nodes.counts[total.target], len(first.weight))
            out = out if bias is None else out.add_(bias)
        for targets, rows in scattered:
            out.index_add_(0, targets, rows)
        return out

    def complete(self, total: Total, out: Tensor, arrived: Mapping[Hashable, Tensor]) -> Tensor:
        """Adds the edges from other workers' nodes, in place."""
        for each in total.sums if self._relations.crosses_workers else []:
            if each.number in self._kept:
                rows = _project(self._kept[each.number], each.weight)
            else:
                rows = arrived["sum", each.number]
                rows = rows if _narrows(each) else _project(rows, each.weight)
            out = self._product(each, "remote", rows)(rows, add_to=out)
        return out

    def _sum_over(self, source: int, sums: list[Sum]) -> None:
        relations, x = self._relations, self._xs[source]
        is_constant = relations.is_constant(source, x)
        is_sparse = isinstance(_best_form(relations, source, x), Product)
        for each in sums if relations.crosses_workers else []:
            _ = relations[each.number].stages  # Planned in one order, before each worker chooses.
        first = tuple(
            _Summing(each.number, each.is_mean, may_skip_rows=each.weight is not None)
            for each in sums
            if self._sums_first(each, is_constant, is_sparse)
        )
        sent = sums if relations.crosses_workers and not is_constant else []
        plan = (source, first, tuple(each.number for each in sent), sum_dtype(x.dtype))
        stack = relations.cache.get(("stack", plan), [], partial(_Stack, relations, *plan))
        if is_constant:
            self._kept |= self._arrived_once(sums, x) if relations.crosses_workers else {}
            summed, asked, targets = relations.cache.get(("sums", plan), [x], partial(stack, x))
        else:
            summed, asked, targets = stack(x)
        if targets is not None:
            self._targets[source] = targets
        for each, rows in zip(sent, asked, strict=True):
            rows = _project(rows, each.weight) if _narrows(each) else rows
            self.parcels["sum", each.number] = Parcel(relations[each.number].stages.exchange, rows)
        for summing, rows, places in zip(first, summed, stack.targets, strict=True):
            self._summed[summing.number] = rows, places

    def _arrived_once(self, sums: list[Sum], x: Tensor) -> dict[int, Matrix]:
        """Collective: what other workers send of a constant x, by relation."""
        is_projected = {each.number: each.weight is not None for each in sums}

        def make() -> dict[int, Matrix]:
            stages = {number: self._relations[number].stages for number in is_projected}
            parcels: dict[Hashable, Parcel] = {
                number: Parcel(each.exchange, Product(LocalPlan(each.send), Terms())(x))
                for number, each in stages.items()
            }
            arrived = AsyncExchange(parcels).wait()
            return {n: _as_sparse(arrived[n]) if is_projected[n] else arrived[n] for n in stages}

        key = ("arrived", *is_projected.items(), compute_dtype(x))
        return self._relations.adjacency.cache.get(key, [x], make)

    def _sums_first(self, each: Sum, is_constant: bool, is_sparse: bool) -> bool:
        if each.weight is None or not self._relations.is_placed:  # A hop has fewer sums than rows.
            return True
        relation, (outputs, inputs) = self._relations[each.number], each.weight.shape
        per_column = ENTRY_COST * relation.num_edges
        summing = relation.num_targets * inputs * outputs + per_column * inputs * (not is_constant)
        projecting = len(relation.inputs) * inputs * outputs + per_column * outputs
        return summing <= projecting and not is_sparse

    def _product(self, each: Sum, stage: str, rows: Tensor) -> Product:
        """Over a relation's "local" or "remote" entries."""
        relation, dtype = self._relations[each.number], sum_dtype(rows.dtype)

        def make() -> Product:
            crosses = self._relations.crosses_workers
            csr = getattr(relation.stages, stage) if crosses else relation.halo.csr
            scale = _reciprocal(relation.in_degree, dtype) if each.is_mean else None
            return Product(LocalPlan(csr), Terms(row_scale=scale))

        return relation.cache.get((stage, each.is_mean, dtype), [], make)


class _Summing(NamedTuple):
    number: int
    is_mean: bool
    may_skip_rows: bool  # Those without edges.


class _Stack:
    """One product with a node set's rows, so that its backward pass writes their gradient once."""

    def __init__(
        self,
        relations: Relations,
        source: int,
        summing: Sequence[_Summing],
        sent: Sequence[int],
        dtype: torch.dtype,
    ) -> None:
        parts, divisors = list[Entries](), list[Tensor]()
        self.targets: list[Tensor | None] = []  # Of each sum, unless it has a row for every node.
        for each in summing:
            relation = relations[each.number]
            entries = relation.entries
            if relations.crosses_workers:
                entries = Entries.of(relation.stages.local)
            degree, targets = relation.in_degree, _few_targets(relation, each.may_skip_rows)
            if targets is not None:
                entries, degree = (
                    replace(entries, lengths=entries.lengths[targets]),
                    degree[targets],
                )
            parts.append(entries)
            divisors.append(degree if each.is_mean else torch.ones_like(degree))
            self.targets.append(targets)
        parts += [Entries.of(relations[number].stages.send) for number in sent]
        nodes, inputs = relations.nodes.counts[source], relations.inputs.counts[source]
        self._has_targets = 0 < nodes < inputs
        if self._has_targets:  # Autograd would pad their gradient with zeros, and add it.
            like = relations.adjacency.halo.csr.columns
            own = torch.arange(nodes, dtype=like.dtype, device=like.device)
            parts.append(Entries.picking(own, inputs))
        divisors += [torch.ones_like(part.lengths) for part in parts[len(summing) :]]
        self._heights, self._product = [len(part.lengths) for part in parts], None
        if parts:
            scale = _reciprocal(torch.cat(divisors), dtype)
            self._product = relations.product(Entries.stacked(parts), scale)

    def __call__(self, x: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
        """The local sums, what other workers asked for, and perhaps the rows of the set's nodes."""
        if self._product is None:
            return [], [], None
        out = self._product(x)
        parts = list(out.split(self._heights)) if len(self._heights) > 1 else [out]
        targets = parts.pop() if self._has_targets else None
        return parts[: len(self.targets)], parts[len(self.targets) :], targets


def _few_targets(relation: Relation, may_skip_rows: bool) -> Tensor | None:
    """The nodes that have edges, if they are the fewer."""
    if not may_skip_rows or 2 * relation.num_targets >= len(relation.in_degree):
        return None
    return (relation.in_degree == 0).argsort(stable=True)[: relation.num_targets]  # No read-back.


def _reciprocal(degree: Tensor, dtype: torch.dtype) -> Tensor:
    return degree.clamp(min=1).to(dtype).reciprocal()


def _narrows(each: Sum) -> bool:
    """Then its rows are projected before they travel."""
    return each.weight is not None and each.weight.size(0) < each.weight.size(1)


def _project(rows: Matrix, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    if isinstance(rows, Tensor):
        return rows if weight is None else project_sum([rows], [weight], bias)
    assert weight is not None
    return rows(weight.t(), bias=bias)


def _best_form(relations: Relations, number: int, x: Tensor) -> Matrix:
    if not (relations.is_constant(number, x) and may_be_sparse(x)):
        return x

    def make() -> Product | None:  # The cache must not keep x alive.
        return form if isinstance(form := _as_sparse(x), Product) else None

    return relations.cache.get(("sparse", number), [x], make) or x


def _as_sparse(x: Tensor) -> Matrix:
    is_sparse = may_be_sparse(x) and ENTRY_COST * int(x.count_nonzero()) < x.numel()
    return sparse_product(x) if is_sparse else x
