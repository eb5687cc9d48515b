"""Copies that behave as views.

In torch, `x[:10]`, `x[3]` and `x.diagonal()` share the memory of `x`. Of a spread tensor they are
copies, since its rows lie in another order or on other workers. So each is tied to a `Mirror`,
which reads `x` again if that has changed, and writes back what changes in the copy.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from halograph.base.errors import HalographError
from halograph.spread.tensor import Function, Spread, named
from halograph.spread.versions import Version, data_of, version_of

# They give a view of a contiguous tensor, and a copy of most others.
RESHAPING = frozenset(named("contiguous reshape reshape_as flatten ravel"))
_SHOWING_THE_TYPE = frozenset(named("__repr__ __format__ __reduce_ex__ __deepcopy__", Tensor))
_DATA, _BASE = Tensor.data.__get__, Tensor._base.__get__  # type: ignore[attr-defined, union-attr]


class Mirror:
    """`copy` is `read(base)`, and `write(base, copy)` puts it back. Both may be collective.

    Versions say which of the two has changed, and they are the same on all workers.
    """

    # As they were when the two last agreed.
    _base_version: Version
    _copy_version: Version
    _grad_fn: object

    def __init__(
        self,
        base: Spread,
        read: Callable[[Spread], Tensor],
        write: Callable[[Spread, Tensor], object],
        *,
        gapped_size: int | None = None,
    ) -> None:
        """`gapped_size`: the view's elements, if in plain torch it would not be contiguous."""
        self._read, self._write, self.gapped_size = read, write, gapped_size
        self._has_history = torch.is_grad_enabled()
        with _recording(self._has_history):
            self.base = base.like(base.local[...])  # It keeps the memory, whatever `base` becomes.
            self.copy = read(self.base)
            if self.copy._is_view():
                self.copy = self.copy.clone()
        self._note_agreement()

    @property
    def has_changed(self) -> bool:
        return version_of(self.copy) != self._copy_version

    @property
    def is_stale(self) -> bool:
        return version_of(self.base.local) != self._base_version

    def refresh(self) -> None:
        self.write_back()
        if not self.is_stale:
            return
        is_by_data = self.base.local._version == self._base_version.own
        with _recording(self._has_history and not is_by_data):
            (data_of(self.copy) if is_by_data else self.copy.detach_()).copy_(self._read(self.base))
        self._note_agreement()

    def write_back(self) -> None:
        if not self.has_changed:
            return
        is_stale, is_by_data = self.is_stale, self.copy._version == self._copy_version.own
        # If the write fails, the base is right.
        self._base_version, self._copy_version = Version(-1, 0), version_of(self.copy)
        if is_stale:
            raise HalographError(
                "One call changed two views of the same spread tensor, and one change would undo "
                "the other. Change them one at a time, or clone() one of them."
            )
        with _recording(self.copy.grad_fn is not self._grad_fn):  # Not if a detached view changed.
            self._write(cast(Spread, self.base.data) if is_by_data else self.base, self.copy)
        self._note_agreement()

    def backs(self, tensor: Tensor) -> bool:
        """Whether a plain `tensor` lies in the copy's memory."""
        is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
        return tensor.layout == torch.strided and is_alias_of(tensor, self.copy)

    def _note_agreement(self) -> None:
        # If the base is itself a mirror's view, asking for its `local` passes a change on.
        self._base_version = version_of(self.base.local)
        self._copy_version, self._grad_fn = version_of(self.copy), self.copy.grad_fn


class SpreadView(Spread):
    """A spread tensor whose `local` lies in a mirror's copy."""

    mirror: Mirror

    @property
    def local(self) -> Tensor:
        self.mirror.refresh()
        return vars(self)["local"]

    @local.setter
    def local(self, local: Tensor) -> None:
        vars(self)["local"] = local

    def like(self, local: Tensor, axis: int | None = None) -> Spread:
        return tied(super().like(local, axis), [self.mirror])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        views = [x for x in tree_leaves((args, kwargs)) if isinstance(x, SpreadView)]
        result = super().__torch_function__(func, types, args, kwargs)
        return _settled(func, result, views)


class PlainView(Tensor):
    """A plain tensor that lies in a mirror's copy."""

    mirror: Mirror

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Spread) for kind in types):
            return NotImplemented  # What a rule then does with this tensor comes here again.
        views = [x for x in tree_leaves((args, kwargs)) if isinstance(x, PlainView)]
        for view in views:
            view.mirror.refresh()
        if func == Tensor.__array__:
            return np.asarray(args[0].numpy(), *args[1:], **(kwargs or {}))
        if func == Tensor.numpy:
            return array_of(args[0], _untied(args[0]).clone(), **(kwargs or {}))
        if func in _SHOWING_THE_TYPE or set(types) - {cls, Tensor}:
            args, kwargs = tree_map_only(PlainView, _untied, (args, kwargs))
            result = func(*args, **(kwargs or {}))
        else:
            with torch._C.DisableTorchFunctionSubclass():
                result = (data_of if func == _DATA else func)(*args, **(kwargs or {}))
        return result if func == _BASE else _settled(func, result, views)


def array_of(x: Spread | PlainView, whole: Tensor, *, force: bool = False) -> np.ndarray:
    """Collective: `x.numpy()`, made of `whole`, a plain copy of x.

    It may be on a GPU, since `hg.distribute` has moved what the script takes to be on the host.
    """
    whole = whole.cpu()
    array = whole.numpy(force=force)
    if force and not x.is_cpu:  # In plain torch, too, it is a copy.
        return array
    alias = base = cast(Spread, x.detach())
    while isinstance(base, SpreadView | PlainView):
        base = base.mirror.base
    return base.rows.gathers.arrays.issue(whole.detach(), base.local, alias.copy_)


def tied(value: Any, mirrors: Sequence[Mirror]) -> Any:
    """`value`, with each tensor in it that lies in one of these mirrors made a view of that."""

    def tie(tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, Spread):
            return tensor
        memory = tensor.local if isinstance(tensor, Spread) else tensor
        mirror = next((mirror for mirror in mirrors if mirror.backs(memory)), None)
        if mirror is None:
            return tensor
        view: SpreadView | PlainView
        if isinstance(tensor, Spread):
            own = memory[...] if memory is mirror.copy else memory
            view = SpreadView(own, tensor.rows, tensor.axis)  # type: ignore[assignment]
        else:
            view = tensor.as_subclass(PlainView)  # type: ignore[assignment]
        view.mirror = mirror
        return view

    return map_tensors(tie, value)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """For a torch function's result, which is mostly one tensor."""
    if isinstance(value, Tensor):
        return function(value)
    return value if isinstance(value, torch.Size) else tree_map_only(Tensor, function, value)


def _settled(func: Function, result: Any, views: Sequence[SpreadView | PlainView]) -> Any:
    """The `result` of a call on these views, once their changes have been passed on."""
    mirrors = [view.mirror for view in views]
    for mirror in mirrors:
        mirror.write_back()
    result = tied(result, mirrors)
    if func in RESHAPING and isinstance(result, SpreadView):
        return result.clone() if result.numel() == result.mirror.gapped_size else result
    return result


def _untied(view: Tensor) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return view[...]


@contextmanager
def _recording(history: bool) -> Iterator[None]:
    with torch.inference_mode(False), torch.set_grad_enabled(history):
        yield
