"""Running an unchanged PyG model on a shard.

Each module gets a `WrappedMethod` in place of its forward, on the instance, so that classes,
parameters and state_dict keys stay as they are. The outermost call opens a `ForwardPass`. A graph
layer that is given a shard's `edge_index` runs on the kernels or by the general route, and
otherwise as ever.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch_geometric.nn import BatchNorm, MessagePassing

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.nn import dispatch, general, norms
from halograph.nn.forward_pass import Arguments, ForwardPass, Method, current_pass
from halograph.nn.recompute import saving_to_host
from halograph.sampling.hop import Hop
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.edge_index import ShardEdges
from halograph.spread.faces import on_whole_rows
from halograph.spread.keys import Draws, DropoutState
from halograph.spread.tensor import Spread

T = TypeVar("T")
Model = TypeVar("Model", bound=nn.Module)


def parallelize(model: Model) -> Model:
    """Collective: make `model` run on shards, in place, and return it.

    It moves to this worker's device and takes worker 0's state. After each `backward()`, its
    gradients are those of the whole graph.
    Call it with a shard's or a batch's `x` [nodes, features] and `edge_index` [2, edges].

    >>> from torch_geometric.nn import GCN
    >>> shard = hg.Shard(hg.build("graph", [[0, 1, 2], [1, 2, 3]], x=torch.randn(4, 8)))
    >>> model = hg.parallelize(GCN(8, 16, num_layers=2))
    >>> model(shard.x, shard.edge_index).shape
    torch.Size([4, 16])
    """
    if not isinstance(model, nn.Module):
        raise HalographError(f"hg.parallelize takes a torch.nn.Module, not {type(model).__name__}.")
    _check_same_model(model)
    model.to(group.device())
    _take_from_worker_0([*model.parameters(), *model.buffers()])
    current_worker().gradients.watch_optimizers()

    dropout_state = DropoutState(seed=int(group.broadcast(torch.randint(2**62, (1,)))))
    for module in model.modules():
        _wrap(module, _methods(module), dropout_state)
    return model


class WrappedMethod:
    """A module's method, run within a pass. Unlike a closure, it survives `deepcopy`."""

    def __init__(self, module: nn.Module, method: str, dropout_state: DropoutState) -> None:
        self.module, self.method, self.dropout_state = module, method, dropout_state
        own = vars(module).get(method)  # The user may have replaced the method on the instance.
        self.own: Method | None = own.own if isinstance(own, WrappedMethod) else own
        self.was_lazy = method == "forward" and any(map(is_lazy, module.parameters(recurse=False)))

    @property
    def __wrapped__(self) -> Method:
        """The module's own method. `inspect.signature` follows this name."""
        return self.own or getattr(type(self.module), self.method).__get__(self.module)

    @torch.compiler.disable
    def __call__(self, *args: object, **kwargs: object) -> object:
        return on_whole_rows(self._call, args, kwargs)

    def _call(self, *args: object, **kwargs: object) -> object:
        call = Arguments(args, kwargs)
        if current_pass() is not None:
            return self._run(call)
        return self.open_pass(partial(self._run, call), call.values)

    def open_pass(self, run: Callable[[], T], inputs: list[object]) -> T:
        adjacency, module = _find_adjacency(inputs), self.module
        counter = adjacency.sample.hop_counter if isinstance(adjacency, Hop) else None
        if counter is not None:
            counter.begin(None if isinstance(module, MessagePassing) else module, inputs)
        if torch.is_grad_enabled():  # A copy of the model, or a new parameter, is not known yet.
            current_worker().gradients.replicate(p for p in module.parameters() if not is_lazy(p))
        with saving_to_host(adjacency):
            result = ForwardPass(
                Draws(self.dropout_state, by_ticket=adjacency is None and bool(inputs)),
                adjacency,
                inputs,
            ).run(run)
        if counter is not None and counter.layers:
            counter.end(result)
        return result

    def _run(self, call: Arguments) -> object:
        current, module, own = current_pass(), self.module, self.__wrapped__
        assert current is not None
        if self.was_lazy:  # A hook has just filled in its parameters.
            self.was_lazy = False
            _take_from_worker_0([*module.parameters(False), *module.buffers(False)])
        if self.method == "forward" and isinstance(module, MessagePassing):
            _wrap(module, general.METHODS, self.dropout_state)  # PyG resets them for an explainer.
            return dispatch.run_forward(module, own, current, call, replaced=self.own is not None)
        if self.method in general.METHODS and isinstance(module, MessagePassing):
            return dispatch.run_method(module, self.method, own, current, call)
        if self.method == "forward" and type(module) in norms.NORMS and not current.is_spread:
            # A batch norm is noted where it calls torch's.
            if type(module) is not BatchNorm and getattr(module, "mode", "graph") == "graph":
                current.note_norm()
            if group.num_workers() > 1:
                own = partial(norms.NORMS[type(module)], module)
        return own(*call.args, **call.kwargs)


def _wrap(module: nn.Module, methods: Iterable[str], dropout_state: DropoutState) -> None:
    for method in methods:
        if getattr(vars(module).get(method), "dropout_state", None) is not dropout_state:
            setattr(module, method, WrappedMethod(module, method, dropout_state))


def walk_modules(
    module: nn.Module, name: str = "", in_layer: bool = False
) -> Iterator[tuple[str, nn.Module, bool]]:
    """Each module, with its name and whether it is part of a graph layer."""
    yield name, module, in_layer
    in_layer = in_layer or isinstance(module, MessagePassing)
    for part, child in module.named_children():
        yield from walk_modules(child, f"{name}.{part}" if name else part, in_layer)


def _methods(module: nn.Module) -> set[str]:
    """`forward`, and the user's other ways in, such as `encode`."""
    passing = general.METHODS if isinstance(module, MessagePassing) else ()
    return {"forward", *passing} | {
        name
        for kind in type(module).mro()
        if kind.__module__.partition(".")[0] not in ("torch", "torch_geometric")
        or kind.__module__.startswith("torch_geometric.nn.models")
        for name in vars(kind)
        if inspect.isfunction(inspect.getattr_static(type(module), name))
        and not name.startswith(("_", "reset_"))
        and not hasattr(MessagePassing if passing else nn.Module, name)
    }


def _find_adjacency(arguments: list[object]) -> Adjacency | None:
    """The shard that a call is on. Its trainable inputs are that shard's rows."""
    if any(isinstance(getattr(a, "edge_index", a), Spread) for a in arguments):
        return None
    latest = current_worker().latest_shard
    issued = [getattr(a, "edge_index", a) for a in [*arguments, latest and latest()]]
    adjacency = next((edges.adjacency for edges in issued if isinstance(edges, ShardEdges)), None)
    if adjacency is not None:
        sizes = [(len(adjacency.inputs),), (adjacency.num_edges,)]
        for rows in [*arguments, adjacency.features]:
            if isinstance(rows, Tensor) and rows.shape[:1] in sizes:
                current_worker().gradients.mark_sharded(rows)
    return adjacency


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
    current_worker().gradients.replicate(t for t in ready if isinstance(t, nn.Parameter))
