"""Making each worker's gradients those of the whole graph.

Every worker calls `backward` on the same loss, and the backward pass of each collective adds up
the workers' shares. What reaches a leaf is thus the gradient of (workers x loss). For a
replicated leaf it lies spread over the copies, which are averaged when the pass ends. A sharded
leaf has all of its own, and is divided by the number of workers.
"""

import gc
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.runtime import timeline
from halograph.sharded import lockstep

# Workers number their replicated leaves alike. They may collect dead ones at different times, so
# a number is never given out again.
_replicated: list[weakref.ref[Tensor]] = []
_optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, None] = weakref.WeakKeyDictionary()
_known = WeakIdKeyDictionary()
_touched: set[int] = set()
_scheduled_pass = -1
_joint_passes: set[int] = set()
_averagings = count(1)

_CARD_CHECK_EVERY = 64  # Comparing the copies makes the host wait for a card.


def replicate(leaves: Iterable[Tensor]) -> None:
    """Average these leaves' gradients over the workers after each backward pass."""
    for leaf in leaves:
        if not _adopt(leaf):
            continue
        number = len(_replicated)
        _replicated.append(weakref.ref(leaf))
        frozen = not leaf.requires_grad  # It may thaw later, and hooks need a trainable leaf.
        leaf.requires_grad_().register_post_accumulate_grad_hook(lambda _, n=number: _touch(n))
        leaf.requires_grad_(not frozen)


@contextmanager
def refusing(message: str) -> Iterator[None]:
    """Raise if a backward pass reaches a leaf that was replicated before this."""

    def refuse(_: Tensor) -> None:
        raise HalographError(message)

    with ExitStack() as hooks:
        for reference in _replicated:
            if (leaf := reference()) is not None and leaf.requires_grad:
                hooks.enter_context(leaf.register_hook(refuse))
        yield


def mark_sharded(rows: Tensor | None) -> None:
    """If this worker's `rows` are a trainable leaf, give them their true gradient."""
    if rows is None or backward_pass() is not None:  # A leaf met then is checkpointing's own.
        return
    if rows.is_leaf and rows.requires_grad and _adopt(rows):
        workers, _known[rows] = group.num_workers(), "sharded"
        rows.register_hook(lambda grad: grad / workers)


def is_sharded(leaf: Tensor) -> bool:
    """Whether `leaf` is known to hold one of several workers' rows."""
    return bool(_known.get(leaf) == "sharded")


def mark_settled(tensor: Tensor) -> None:
    """Note that, if `tensor` is a leaf, all workers will compute the same gradient for it."""
    if tensor.is_leaf and tensor.requires_grad:
        _adopt(tensor)


def backward_pass() -> int | None:
    """The number of the backward pass that is running, if any."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def note_joint_loss() -> None:
    """Called within a backward pass, by a collective that joins the workers' losses."""
    current = torch._C._current_graph_task_id()
    average_after_backward()
    if current in _joint_passes:
        return
    # Checkpointing runs passes within this one, which has their time already.
    is_outermost, start = not _joint_passes, timeline.mark(group.device())
    _joint_passes.add(current)

    def end() -> None:
        _joint_passes.discard(current)
        if is_outermost:
            timeline.record("pass", start, timeline.mark(group.device()))

    _after_backward(end)


def expect_joint_loss() -> None:
    if group.num_workers() > 1 and not _joint_passes:
        warnings.warn(
            "This backward pass starts from each worker's own rows, so it gives the gradient of "
            "the mean of the workers' losses, which depends on their number. Start it from "
            'hg.mean(loss_per_node) or hg.sum(...), with reduction="none".',
            stacklevel=1,
        )


def average_after_backward() -> None:
    """Called within a backward pass: join the averaging, even if no leaf here gets a gradient."""
    global _scheduled_pass
    current = torch._C._current_graph_task_id()
    if current != _scheduled_pass:
        _scheduled_pass = current
        if group.num_workers() > 1:
            _after_backward(_average)


@cache
def watch_optimizers() -> None:
    """From now on, refuse a step that would let the workers' copies of a parameter part."""
    register_optimizer_step_pre_hook(_check_step)


def find_optimizers() -> None:
    """Learn of those that have not stepped yet, which torch announces to nobody."""
    kinds = [torch.optim.Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    # An object refers to its class. One whose constructor refused its options has no state.
    found = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
    found = [each for each in found if getattr(each, "state", None)]
    for optimizer in sorted(found, key=repr):  # Its class and options, which all workers share.
        _optimizers.setdefault(optimizer)


def optimizer_states(leaf: Tensor) -> list[dict[str, Any]]:
    """What the known optimizers keep for this leaf, in an order that all workers share."""
    states = [optimizer.state[leaf] for optimizer in _optimizers if leaf in optimizer.state]
    return list({id(state): state for state in states}.values())  # A wrapper shares its inner's.


def forget_failed_passes() -> None:
    """Called outside any backward pass: one that raised never got to clear up."""
    _joint_passes.clear()


def _after_backward(function: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(function)


def _adopt(leaf: Tensor) -> bool:
    """Whether `leaf` is new here and needs care."""
    trainable = leaf.is_floating_point() or leaf.is_complex()
    if group.num_workers() == 1 or not trainable or leaf in _known:
        return False
    _known[leaf] = True
    return True


def _touch(number: int) -> None:
    _touched.add(number)
    average_after_backward()


@torch.no_grad()
def _average() -> None:
    # A leaf that no worker used keeps its gradient of None, as it would in one process.
    used = group.host_numbers([int(number in _touched) for number in range(len(_replicated))])
    _touched.clear()
    buckets: dict[tuple[torch.dtype, torch.device], list[Tensor]] = defaultdict(list)
    for number in group.all_reduce(used).nonzero().flatten().tolist():
        if (leaf := _replicated[number]()) is not None:  # Dead only after a pass that failed.
            buckets[leaf.dtype, leaf.device].append(leaf)
    compare = not lockstep.is_assumed() and (
        group.device().type == "cpu" or next(_averagings) % _CARD_CHECK_EVERY == 1
    )
    for leaves in buckets.values():
        if compare:
            check_copies_agree(leaves)
        grads = [_gradient_of(leaf) for leaf in leaves]
        flat = group.all_reduce(torch.cat([grad.flatten() for grad in grads]))
        means = flat.div_(group.num_workers()).split([grad.numel() for grad in grads])
        for grad, mean in zip(grads, means, strict=True):
            grad.copy_(mean.view(grad.shape))


def _gradient_of(leaf: Tensor) -> Tensor:
    if leaf.grad is None:
        leaf.grad = torch.zeros_like(leaf)
    if leaf.grad.layout != torch.strided:
        raise HalographError(
            f"A parameter of shape {list(leaf.shape)} has a sparse gradient, which cannot be "
            "averaged over workers. Make its Embedding with sparse=False."
        )
    return leaf.grad


@torch.no_grad()
def check_copies_agree(leaves: list[Tensor]) -> None:
    """Collective. The host waits for its card."""
    if group.num_workers() == 1 or not leaves:
        return
    flat = torch.cat([leaf.flatten() for leaf in leaves]).real
    total, size = float(flat.sum(dtype=torch.float64)), float(flat.float().norm())
    mean = float(group.all_reduce(group.host_numbers([total]))) / group.num_workers()
    if abs(total - mean) > 1e-3 * size:
        raise HalographError(
            "The workers' copies of the model differ. After anything that draws or loads its "
            "parameters anew, such as reset_parameters(), call hg.parallelize(model) again."
        )


def _check_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if group.num_workers() == 1:
        return
    _optimizers.pop(optimizer, None)
    _optimizers[optimizer] = None  # In the order of their last steps, which all workers share.
    for parameters in optimizer.param_groups:
        for parameter in parameters["params"]:
            if parameter.grad is not None and parameter not in _known:
                raise HalographError(
                    f"{type(optimizer).__name__} is about to update a parameter of shape "
                    f"{list(parameter.shape)} whose gradient covers only this worker's nodes, so "
                    "the workers' copies would drift apart. Pass the module that holds it through "
                    "hg.parallelize(). If it has a row per node, keep it in the shard instead: "
                    'shard["name"] = parameter.'
                )
