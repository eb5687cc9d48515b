"""Making each worker's gradients those of the whole graph.

Every worker calls `backward` on the same loss, and the backward pass of each collective adds up
the workers' shares. What reaches a leaf is thus the gradient of (workers x loss). For a
replicated leaf it lies spread over the copies, which are averaged when the pass ends. A sharded
leaf has all of its own, and is divided by the number of workers.
"""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from halograph.base.errors import HalographError
from halograph.cluster.averaging import HeldHook, OwnHook, Reached
from halograph.cluster.communicator import Communicator, host_tensor
from halograph.runtime.timeline import mark

_GPU_CHECK_EVERY = 64  # Comparing the copies makes the host wait for a GPU.


class GradientSync:
    """The trainable leaves and optimizers of a process, which may outlive a launch.

    Its hooks follow the current worker's `group`, and so change nothing between launches.
    """

    def __init__(self, group: Communicator) -> None:
        self.group = group
        # Workers number their replicated leaves alike. They may collect dead ones at different
        # times, so a number is never given out again.
        self._replicated: list[weakref.ref[Tensor]] = []
        self._is_sharded = WeakIdKeyDictionary()  # For each known leaf.
        self._hooks = WeakIdKeyDictionary()  # Ours, on each replicated leaf.
        self._optimizers = weakref.WeakKeyDictionary[torch.optim.Optimizer, None]()
        self._step_hook: RemovableHandle | None = None
        self._has_local_rows = False
        self._reached = Reached()
        self._joint_passes: dict[int, bool] = {}  # Whether each fills every `.grad`.
        self._scheduled_pass, self._averagings = -1, count(1)

    def replicate(self, leaves: Iterable[Tensor]) -> None:
        """Average these leaves' gradients over the workers after each backward pass."""
        for leaf in leaves:
            if self.is_replicated(leaf):
                continue
            self._adopt(leaf)
            if self._is_sharded.get(leaf, True):  # Or it needs no care.
                continue
            number = len(self._replicated)
            self._replicated.append(weakref.ref(leaf))
            frozen = not leaf.requires_grad  # It may thaw later, and hooks need a trainable leaf.
            self._hooks[leaf] = [
                leaf.requires_grad_().register_hook(OwnHook(self._ask, number)),
                leaf.register_post_accumulate_grad_hook(OwnHook(self._touch, number)),
            ]
            leaf.requires_grad_(not frozen)

    def release(self, leaves: Iterable[Tensor]) -> None:
        """Undo `replicate`."""
        for leaf in filter(self.is_replicated, leaves):
            del self._is_sharded[leaf]
            for hook in self._hooks.pop(leaf):
                hook.remove()

    @contextmanager
    def refusing(self, message: str) -> Iterator[None]:
        """Raise if a backward pass reaches a leaf that was replicated before this."""

        def refuse(_: Tensor) -> None:
            raise HalographError(message)

        with ExitStack() as hooks:
            for reference in self._replicated:
                if (leaf := reference()) is not None and leaf.requires_grad:
                    hooks.enter_context(leaf.register_hook(OwnHook(refuse)))
            yield

    def mark_sharded(self, rows: Tensor | None) -> None:
        """If this worker's `rows` are a trainable leaf, give them their true gradient."""
        if rows is None or backward_pass() is not None:  # A leaf met then is a checkpoint's.
            return
        if rows.is_leaf and rows.requires_grad and self._adopt(rows):
            self._is_sharded[rows] = True
            rows.register_hook(lambda grad: grad / self.group.num_workers)

    def is_sharded(self, leaf: Tensor) -> bool:
        """Whether `leaf` is known to hold one of several workers' rows."""
        return bool(self._is_sharded.get(leaf))

    def is_replicated(self, leaf: Tensor) -> bool:
        """Whether `leaf`'s gradient is averaged after each backward pass."""
        return leaf in self._hooks

    def mark_synchronized(self, tensor: Tensor) -> None:
        """Note that, if `tensor` is a leaf, all workers will compute the same gradient for it."""
        if tensor.is_leaf and tensor.requires_grad:
            self._adopt(tensor)

    def note_joint_loss(self) -> None:
        """Called within a backward pass, by a collective that joins the workers' losses."""
        current = torch._C._current_graph_task_id()
        self._average_after_backward()
        if current in self._joint_passes:
            return
        # Checkpointing runs passes within this one, which has their time already.
        is_outermost, start = not self._joint_passes, mark(self.group.device)
        self._joint_passes[current] = torch.autograd._is_checkpoint_valid()  # torch's name for it.
        if self.group.num_workers > 1 and not self.group.in_lockstep:
            self._hold_user_hooks()

        def end() -> None:
            self._joint_passes.pop(current, None)
            if is_outermost:
                self.group.timeline.record("pass", start, mark(self.group.device))

        _after_backward(end)

    def expect_joint_loss(self) -> None:
        if self.group.num_workers > 1 and not self._joint_passes:
            self.note_local_rows()
            warnings.warn(
                "This backward pass starts from each worker's own rows, so it gives the gradient "
                "of the mean of the workers' losses, which depends on their number. Start it from "
                'hg.mean(loss_per_node) or hg.sum(...), with reduction="none".',
                stacklevel=1,
            )

    def _average_after_backward(self) -> None:
        """Called within a backward pass: join the averaging, even without a gradient here."""
        current = torch._C._current_graph_task_id()
        if current != self._scheduled_pass:
            self._scheduled_pass = current
            if self.group.num_workers > 1:
                _after_backward(self._average)

    def note_local_rows(self) -> None:
        """The user holds a worker's rows as plain tensors. A parameter that meets those gets only
        this worker's share of its gradient, so from now on optimizers refuse unknown ones."""
        self._has_local_rows = True
        self.watch_optimizers()

    def watch_optimizers(self) -> None:
        if self._step_hook is None and self.group.num_workers > 1:
            self._step_hook = register_optimizer_step_pre_hook(self._check_step)

    def unwatch_optimizers(self) -> None:
        if self._step_hook is not None:
            self._step_hook.remove()
        self._step_hook, self._has_local_rows = None, False

    def find_optimizers(self) -> None:
        """Learn of those that have not stepped yet, which torch announces to nobody."""
        kinds = [torch.optim.Optimizer]
        for kind in kinds:
            kinds += kind.__subclasses__()
        # An object refers to its class. One whose constructor refused its options has no state.
        found = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
        found = [each for each in found if getattr(each, "state", None)]
        for optimizer in sorted(found, key=repr):  # Its class and options, as on all workers.
            self._optimizers.setdefault(optimizer)

    def optimizer_states(self, leaf: Tensor) -> list[dict[str, Any]]:
        """What the known optimizers keep for this leaf, in an order that all workers share."""
        states = [each.state[leaf] for each in self._optimizers if leaf in each.state]
        return list({id(state): state for state in states}.values())  # A wrapper shares its own.

    def forget_failed_passes(self) -> None:
        """Called outside any backward pass: one that raised never got to clear up."""
        self._joint_passes.clear()
        self._reached.asked.clear()
        self._reached.held.clear()

    def _adopt(self, leaf: Tensor) -> bool:
        """Whether `leaf` is new here and needs care."""
        trainable = leaf.is_floating_point() or leaf.is_complex()
        if self.group.num_workers == 1 or not trainable or leaf in self._is_sharded:
            return False
        self._is_sharded[leaf] = False
        return True

    def _touch(self, number: int, _: Tensor) -> None:
        if self.group.num_workers > 1:
            self._reached.touched.add(number)
            self._reached.asked.pop(number, None)  # As in `backward(inputs=...)`.
            self._average_after_backward()

    def _ask(self, number: int, grad: Tensor | None) -> Tensor | None:
        """`torch.autograd.grad` returns this copy, and it is averaged just before."""
        fills_grads = self._joint_passes.get(torch._C._current_graph_task_id(), True)
        if fills_grads or grad is None or self.group.num_workers == 1:
            return None
        self._reached.asked[number] = grad.clone()
        return self._reached.asked[number]

    def _hold_user_hooks(self) -> None:
        for number, reference in enumerate(self._replicated):
            if (leaf := reference()) is None:
                continue
            both: dict[bool, Any] = {
                False: leaf._backward_hooks,
                True: leaf._post_accumulate_grad_hooks,
            }
            for takes_leaf, hooks in both.items():
                for key, hook in list(hooks.items()) if hooks else []:
                    if not isinstance(hook, OwnHook):
                        hooks[key] = OwnHook(self._hold, hook, number, takes_leaf)

    def _hold(self, hook: Any, number: int, takes_leaf: bool, value: Tensor) -> Tensor | None:
        leaf: Any = self._replicated[number]()
        is_joint = bool(self._joint_passes)
        if not is_joint or self.group.num_workers == 1 or not self.is_replicated(leaf):
            return hook(value)
        before = None if takes_leaf or leaf.grad is None else leaf.grad.clone()
        self._reached.held.append(HeldHook(hook, number, takes_leaf, before))
        return None

    def _average(self) -> None:
        reached, self._reached = self._reached, Reached()
        leaves = [reference() for reference in self._replicated]
        compare = not self.group.in_lockstep and (
            self.group.device.type == "cpu" or next(self._averagings) % _GPU_CHECK_EVERY == 1
        )
        reached.average(self.group, leaves, self.check_copies_agree if compare else None)

    @torch.no_grad()
    def check_copies_agree(self, leaves: list[Tensor]) -> None:
        """Collective. The host waits for its GPU."""
        if self.group.num_workers == 1 or not leaves:
            return
        flat = torch.cat([leaf.flatten() for leaf in leaves]).real
        total, size = float(flat.sum(dtype=torch.float64)), float(flat.float().norm())
        mean = float(self.group.all_reduce(host_tensor([total]))) / self.group.num_workers
        if abs(total - mean) > 1e-3 * size:
            raise HalographError(
                "The workers' copies of the model differ. After anything that draws or loads its "
                "parameters anew, such as reset_parameters(), call hg.parallelize(model) again."
            )

    def _check_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._optimizers.pop(optimizer, None)
        self._optimizers[optimizer] = None  # In the order of their last steps, as on all workers.
        for parameters in optimizer.param_groups if self._has_local_rows else []:
            for parameter in parameters["params"]:
                if parameter.grad is not None and parameter not in self._is_sharded:
                    raise HalographError(
                        f"{type(optimizer).__name__} is about to update a parameter of shape "
                        f"{list(parameter.shape)} whose gradient covers only this worker's nodes, "
                        "so the workers' copies would drift apart. Pass the module that holds it "
                        "through hg.parallelize(). If it has a row per node, keep it in the shard "
                        'instead: shard["name"] = parameter.'
                    )


def backward_pass() -> int | None:
    """The number of the backward pass that is running, if any."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def _after_backward(function: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(function)
