"""Own rows turning into spread tensors on entering a parallelized module, and back on leaving."""

import copy
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.sharded.edge_index import ShardEdges
from halograph.sharded.model_call import ModelCall, current_call
from halograph.spread.edges import SpreadEdges
from halograph.spread.layout import Layout
from halograph.spread.operands import local_rows
from halograph.spread.own_numbers import NumSeeds
from halograph.spread.own_rows import (
    OwnEdges,
    OwnRows,
    Tagged,
    is_ordered,
    own_rows,
)
from halograph.spread.own_rows import whole_face as whole_face
from halograph.spread.plain_rows import AllSeeds, JoinedBatchNorm, is_plain
from halograph.spread.shard import Shard
from halograph.spread.tensor import Spread, spread_in

_AS_THEY_ARE = {Tensor, Spread, SpreadEdges, ShardEdges, type(None), bool, int, float, str}


def on_whole_rows(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], *, training: bool
) -> Any:
    """Collective: `function(*args, **kwargs)`, which sees whole tensors in place of own rows."""
    if current_call() is not None:
        if not all(type(value) in _AS_THEY_ARE for value in (*args, *kwargs.values())):
            args, kwargs = _to_whole((args, kwargs), is_outermost=False)
        return function(*args, **kwargs)
    with (call := ModelCall()).entered(), ExitStack() as stack:
        if training:
            args, kwargs = _of_latest_shard((args, kwargs))
        args, kwargs = _to_whole((args, kwargs), is_outermost=True)
        for context in _contexts(_leaves((args, kwargs)), call) if group.num_workers() > 1 else ():
            stack.enter_context(context)
        result = function(*args, **kwargs)
    return _mapped(result, lambda x: _turned_back(x, call)) if call.layouts else result


def _contexts(given: list[Any], call: ModelCall) -> Iterator[AbstractContextManager[object]]:
    """Collective: what a model on several workers needs for these arguments."""
    if call.layouts:
        yield _drawing_alike()
        yield _explaining_shapes()
        yield from (AllSeeds(x) for x in given if isinstance(x, NumSeeds))
    if _may_hold_plain_rows(given, call):
        yield JoinedBatchNorm()


@contextmanager
def _explaining_shapes() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if type(error) is RuntimeError:
            error.add_note(
                "Within a parallelized model, tensors have the rows of all workers. If it keeps a "
                "tensor or a size of this worker's rows, pass that as an argument, or use "
                "hg.distribute."
            )
        raise


def _may_hold_plain_rows(given: list[Any], call: ModelCall) -> bool:
    if any(isinstance(x, ShardEdges) for x in given):
        return False
    if call.layouts:
        return any(map(is_plain, given))
    typed = [x.to_dict() for x in given if isinstance(x, HeteroData)]
    return not (any(isinstance(x, Spread) for x in given) or (typed and spread_in(typed)))


def _of_latest_shard(tree: Any) -> Any:
    """Collective. If all tensors are plain and fit that shard, dropout can know their rows."""
    latest = current_worker().latest_shard
    leaves = _leaves(tree) if latest else []
    given: list[Any] = [x for x in leaves if isinstance(x, Tensor | Shard)]
    if latest is None or not given or not all(map(is_plain, given)):
        return tree
    shard = latest()  # Some workers may have freed it before others.
    layouts = [shard._nodes.layout, shard._edges.layout] if shard else []
    fitting = {id(x): [rows for rows in layouts if rows.count == len(x)] for x in given}
    misfits = [rows not in each for each in fitting.values() for rows in layouts or (None, None)]
    fits = ~group.all_gather(misfits).any(1).reshape(-1, 2)
    if not fits.any(1).all():
        return tree
    turned: dict[int, Tensor] = {}
    for x, fit in zip(given, fits, strict=True):
        rows = _likeliest(x, list(compress(layouts, fit)))
        if group.num_workers() == 1:
            turned[id(x)] = Spread(local_rows(x, rows), rows)
        else:
            current_worker().gradients.mark_sharded(x)
            turned[id(x)] = own_rows(x, rows)
    return _mapped(tree, lambda value: turned.get(id(value), value))


@contextmanager
def _drawing_alike() -> Iterator[None]:
    """Collective. A plain tensor in a model must be the same on all workers, whose generators
    part once they draw for their own rows."""
    gpus = [] if group.device().type == "cpu" else [group.device()]
    states = torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])
    if len(set(group.all_gather([zlib.crc32(states.numpy().data)])[0])) == 1:
        yield
        return
    seed = int(group.broadcast(torch.randint(2**62, (1,), device="cpu")))
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


def to_own(tree: Any) -> Any:
    """Its spread tensors as own rows, without communication."""
    return _mapped(
        tree, lambda x: own_rows(x.local, x.rows, x.axis) if isinstance(x, Spread) else x
    )


def _mapped(tree: Any, turn: Callable[[Any], Any]) -> Any:
    """`turn` of all that lies in its containers. One that has no change stays the same object."""
    if isinstance(tree, tuple | list):
        new = [_mapped(value, turn) for value in tree]
        if all(a is b for a, b in zip(new, tree, strict=True)):
            return tree
        return type(tree)(*new) if hasattr(tree, "_fields") else type(tree)(new)
    if not isinstance(tree, dict | Data) or hasattr(type(tree), "whole_face"):
        return turn(tree)
    changes = {k: new for k, old in tree.items() if (new := _mapped(old, turn)) is not old}
    if not changes:
        return tree
    result = copy.copy(tree)
    for key, value in changes.items():
        result[key] = value
    if isinstance(result, Data) and "num_nodes" in result:
        tagged = next((x for x in changes.values() if isinstance(x, Spread | OwnRows)), None)
        if tagged is not None and (nodes := tagged.rows.nodes):
            result.num_nodes = nodes.total if isinstance(tagged, Spread) else nodes.count
    return result


def _leaves(tree: Any) -> list[Any]:
    found: dict[int, Any] = {}
    _mapped(tree, lambda value: found.setdefault(id(value), value))
    return list(found.values())


def _to_whole(tree: Any, *, is_outermost: bool) -> Any:
    given = _leaves(tree)
    turned = {id(x): x.whole_face() for x in given if _turns_alone(x)}
    loose = [x for x in given if isinstance(x, OwnRows) and not is_ordered(x.rows)]
    # Within a model a plain tensor is whole, unless the model held the edges that come with it.
    if is_outermost or any(isinstance(x, OwnEdges) for x in given):
        layouts = _layouts_beside(given, turned)
        plain = [x for x in given if is_plain(x)] if layouts or loose else []
    else:
        layouts, plain = _layouts_beside(given, turned) if loose else [], []
    if group.num_workers() == 1 and is_outermost:
        turned |= _in_users_order(given)
    if loose or plain:
        turned |= _paired([*loose, *plain], layouts)
    return _mapped(tree, lambda value: turned.get(id(value), value)) if turned else tree


def _turns_alone(value: object) -> bool:
    if isinstance(value, OwnRows) and not isinstance(value, OwnEdges):
        return is_ordered(value.rows)
    return hasattr(type(value), "whole_face")


def _layouts_beside(given: list[Any], turned: dict[int, Any]) -> list[Layout]:
    """Those that other arguments may have rows of: nodes first."""
    shards = [x.edge_index for x in given if isinstance(x, Shard) and group.num_workers() > 1]
    wholes = [getattr(x, "edge_index", x) for x in [*turned.values(), *shards]]
    layouts = [x.rows for x in wholes if isinstance(x, Spread)]
    return list(dict.fromkeys([rows.nodes.current for rows in layouts] + layouts))


def _paired(tensors: list[Tensor], layouts: list[Layout]) -> dict[int, Tensor]:
    """Collective. A tensor that has as many rows as a layout on every worker is taken for those.

    So are plain ones, which the user may make with a row for each own node or edge.
    """
    with torch._C.DisableTorchFunctionSubclass():
        lengths = [x.size(getattr(x, "axis", 0)) for x in tensors]
    everyones = group.all_gather([*lengths, *(rows.count for rows in layouts)]).tolist()
    known = list(zip(layouts, everyones[len(tensors) :], strict=True))
    turned: dict[int, Tensor] = {}
    for x, counts in zip(tensors, everyones, strict=False):
        fitting = [rows for rows, theirs in known if theirs == counts]
        if isinstance(x, OwnRows):
            turned[id(x)] = whole = x.whole_face(fitting[0] if fitting else None)
            known.append((whole.rows, counts))
        elif fitting:
            current_worker().gradients.mark_sharded(x)
            turned[id(x)] = Spread(x, _likeliest(x, fitting))
    return turned


def _likeliest(x: Tensor, layouts: list[Layout]) -> Layout:
    """If there are as many edges as nodes, a vector holds edge weights."""
    return layouts[-1] if x.dim() == 1 and x.is_floating_point() else layouts[0]


def _in_users_order(given: list[Any]) -> dict[int, Tensor]:
    """The only worker's shard issues spread tensors. Plain rows beside them draw as they do."""
    issued = [x.edge_index if isinstance(x, Shard) else x for x in given]
    layouts = [x.rows for x in issued if isinstance(x, Spread) and x.rows.of_shard]
    layouts = [rows.nodes for rows in layouts] + layouts
    turned: dict[int, Tensor] = {}
    for x in (x for x in given if layouts and is_plain(x) and x.is_floating_point()):
        if fitting := [rows for rows in layouts if rows.total == len(x)]:
            rows = _likeliest(x, fitting)
            turned[id(x)] = Spread(local_rows(x, rows), rows)
    return turned


def _turned_back(value: Any, call: ModelCall) -> Any:
    """Collective: in the order of the rows that went in, wherever the model has left them."""
    if not isinstance(value, Tensor) or isinstance(value, Tagged):
        return value
    if isinstance(value, Spread):
        axis, rows = value.axis, value.rows
        if rows not in call.layouts and rows.nodes.of_shard:
            rows = next((each for each in call.layouts if each.total == rows.total), rows)
    else:  # Rows that a function without a rule has gathered.
        gathered = (rows for rows, before in call.layouts.items() if rows.gathers.count > before)
        found = next((rows for rows in gathered if value.shape[:1] == (rows.total,)), None)
        if found is None or value.layout != torch.strided:
            value.left_a_model = True  # type: ignore[attr-defined]
            return value
        axis, rows = 0, found
    return own_rows(local_rows(value, rows.current, axis), rows.current, axis)
