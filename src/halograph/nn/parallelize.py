"""Running an unchanged PyG model on a shard.

Each module gets an `Entry` in place of its forward, on the instance, so that classes, parameters
and state_dict keys stay as they are. The outermost call opens a `Pass`. A graph layer that is
given a shard's `edge_index` runs its sharded forward, and otherwise its own.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch_geometric.nn import MessagePassing

from halograph.cluster import group
from halograph.errors import HalographError
from halograph.nn.layers import check_row_wise, check_unaltered, sharded_forward
from halograph.nn.passes import Draws, Pass, current_pass
from halograph.sharded import gradients
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.edge_index import ShardEdges
from halograph.sharded.rows import is_marked
from halograph.sharded.shard import latest_shard

Model = TypeVar("Model", bound=nn.Module)


def parallelize(model: Model) -> Model:
    """Collective: make `model` run on shards, in place, and return it.

    It moves to this worker's device and takes worker 0's state. After each `backward()`, its
    gradients are those of the whole graph. A module that cannot be exact is refused by name.
    """
    if not isinstance(model, nn.Module):
        raise HalographError(f"hg.parallelize takes a torch.nn.Module, not {type(model).__name__}.")
    forwards = [(module, sharded_forward(name, module)) for name, module in _modules(model)]
    _check_same_model(model)
    model.to(group.device())
    _take_from_worker_0([*model.parameters(), *model.buffers()])
    gradients.watch_optimizers()

    draws = Draws(seed=int(group.broadcast(torch.randint(2**62, (1,)))))
    for module, sharded in forwards:
        for method in _methods(module):
            entry = Entry(module, method, draws, sharded if method == "forward" else None)
            setattr(module, method, entry)
    return model


class Entry:
    """A module's method, run within a pass. Unlike a closure, it survives `deepcopy`."""

    def __init__(
        self, module: nn.Module, method: str, draws: Draws, sharded: Callable[..., Any] | None
    ) -> None:
        self.module, self.method, self.draws, self.sharded = module, method, draws, sharded
        own = vars(module).get(method)  # The user may have replaced the method on the instance.
        self.own: Callable[..., Any] | None = own.own if isinstance(own, Entry) else own
        self.was_lazy = any(map(is_lazy, module.parameters(recurse=False)))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own method. `inspect.signature` follows this name."""
        return self.own or getattr(type(self.module), self.method).__get__(self.module)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_pass() is not None:
            return self._run(args, kwargs)
        inputs = [*args, *kwargs.values()]
        adjacency = _find_adjacency(inputs)
        if torch.is_grad_enabled():  # A copy of the model, or a new parameter, is not known yet.
            gradients.replicate(p for p in self.module.parameters() if not is_lazy(p))
        return Pass(self.draws, adjacency, inputs).run(lambda: self._run(args, kwargs))

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        current = current_pass()
        assert current is not None
        if self.was_lazy:  # A hook has just filled in its parameters.
            self.was_lazy = False
            _take_from_worker_0([*self.module.parameters(False), *self.module.buffers(False)])
            current.accept_draws()
        if self.sharded is None:
            check_row_wise(self.module, args)
            return self.__wrapped__(*args, **kwargs)
        if isinstance(self.module, MessagePassing):
            inputs = inspect.signature(self.__wrapped__).bind(*args, **kwargs).arguments
            if not isinstance(inputs["edge_index"], ShardEdges):
                _check_plain_graph(self.module, current.has_shard_rows or is_marked(inputs["x"]))
                return self.__wrapped__(*args, **kwargs)
            check_unaltered(self.module, replaced=self.own is not None)
            current.adjacency = inputs["edge_index"].adjacency
            _check_inputs(type(self.module).__name__, inputs["edge_index"].adjacency, inputs)
        return self.sharded(self.module, *args, **kwargs)


def _modules(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module but a graph layer's aggregation, which its sharded forward replaces."""
    yield name, model
    for part, child in model.named_children():
        if not (isinstance(model, MessagePassing) and part == "aggr_module"):
            yield from _modules(child, f"{name}.{part}" if name else part)


def _methods(module: nn.Module) -> set[str]:
    """`forward`, and the user's other ways in, such as `encode`."""
    return {"forward"} | {
        name
        for kind in type(module).mro()
        if kind.__module__.partition(".")[0] not in ("torch", "torch_geometric")
        for name in vars(kind)
        if inspect.isfunction(inspect.getattr_static(type(module), name))
        and not name.startswith(("_", "reset_"))
        and not hasattr(MessagePassing, name)
    }


def _find_adjacency(arguments: list[Any]) -> Adjacency | None:
    """The shard that a call is on. Its trainable inputs are that shard's rows."""
    issued = [getattr(a, "edge_index", a) for a in [*arguments, latest_shard()]]
    adjacency = next((edges.adjacency for edges in issued if isinstance(edges, ShardEdges)), None)
    if adjacency is not None:
        sizes = [(len(adjacency.nodes),), (adjacency.num_edges,)]
        for rows in [*arguments, adjacency.features]:
            if isinstance(rows, Tensor) and rows.shape[:1] in sizes:
                gradients.mark_sharded(rows)
    return adjacency


def _check_inputs(layer: str, adjacency: Adjacency, inputs: dict[str, Any]) -> None:
    if not adjacency.is_current:
        raise HalographError(
            f"{layer} got the edge_index of a shard whose nodes have moved since. Read shard.x, "
            "shard.edge_index and the rest afresh after each shard.rebalance()."
        )
    x, weight = inputs["x"], inputs.get("edge_weight")
    for rows in x if isinstance(x, tuple | list) else [x]:
        if rows is None:
            continue
        adjacency.nodes.check(rows, layer)
        if rows.dim() != 2 or rows.layout != torch.strided or not rows.is_floating_point():
            raise HalographError(
                f"{layer} takes a dense floating-point x of shape [nodes, features] on a shard, "
                f"not {rows.dtype} of shape {list(rows.shape)} and layout {rows.layout}."
            )
    if x is None:
        raise HalographError(f"{layer} got no x. Build the store with features, or pass your own.")
    if weight is not None and weight.shape != (adjacency.num_edges,):
        raise HalographError(
            f"{layer} takes an edge_weight of shape [{adjacency.num_edges}], one per edge of this "
            f"shard, but got {list(weight.shape)}. Pass shard.edge_weight, or weights[shard.e_id]."
        )
    gradients.mark_sharded(weight)


def _check_plain_graph(layer: nn.Module, has_shard_rows: bool) -> None:
    if group.num_workers() > 1 or has_shard_rows:
        raise HalographError(
            f"{type(layer).__name__} got an edge_index that no shard issued, so it does not "
            "match the shard's rows. Pass shard.edge_index as it is: not copied, cast or filtered."
        )


def _check_same_model(model: nn.Module) -> None:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    own = [f"{name} {'lazy' if is_lazy(t) else list(t.shape)} {t.dtype}" for name, t in tensors]
    first, *others = group.all_gather_json(own)
    for worker, other in enumerate(others, 1):
        if other != first:
            raise HalographError(
                f"Workers 0 and {worker} made different models, as in "
                f"{min(set(first) ^ set(other), default='their order')}. Size the model by the "
                "graph (graph.num_classes), and not by one worker's shard."
            )


@torch.no_grad()
def _take_from_worker_0(tensors: list[Tensor]) -> None:
    ready = [tensor for tensor in tensors if not is_lazy(tensor)]
    for tensor in ready if group.num_workers() > 1 else []:
        tensor.copy_(group.broadcast(tensor.clone(memory_format=torch.contiguous_format)))
    gradients.replicate(tensor for tensor in ready if isinstance(tensor, nn.Parameter))
