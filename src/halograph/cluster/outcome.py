"""Pickles for the private pipe between a parent and its child, and how the child's job ended."""

import io
import pickle
import re
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass

import cloudpickle

from halograph.base.errors import HalographError

RING_CLOSED = "A worker of this machine has closed its end of the shared memory."
_LOST_PEER = re.compile(r"(?i)(gloo|nccl).*(closed|reset|refused|broken pipe|remote process)", re.S)
# PyG gives a layer's class methods from modules that it generates. A class of the script itself
# travels by value, and no other process can import those.
_GENERATED = re.compile(r"__main___\w+_(propagate|edge_updater)")


def dumps(value: object) -> bytes:
    for name, module in list(sys.modules.items()):
        if _GENERATED.fullmatch(name):
            cloudpickle.register_pickle_by_value(module)
    with io.BytesIO() as file:
        _Pickler(file).dump(value)
        return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """A class may keep more of itself here than in the pickles that a user saves."""

    def reducer_override(self, value: object) -> object:
        reduce = getattr(type(value), "reduce_for_workers", None)
        return reduce(value) if reduce else super().reducer_override(value)


def has_lost_peer(message: str) -> bool:
    return RING_CLOSED in message or _LOST_PEER.search(message) is not None


class WorkerTraceback(Exception):
    """Carries a worker's traceback, as the cause of the exception that the parent raises."""


@dataclass(frozen=True)
class Returned:
    pickled: bytes

    @classmethod
    def of(cls, value: object) -> "Returned":
        try:
            return cls(dumps(value))
        except Exception as error:
            raise HalographError(
                f"The value that worker 0 returned cannot be sent back: {error}. "
                "Return tensors and plain data, such as model.state_dict()."
            ) from error


@dataclass(frozen=True)
class Raised:
    """An exception, as pickles from the most faithful to the least, and as text."""

    pickles: list[bytes]
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        pickles = []
        for form in (error, _Bare(error, vars(error)), _Bare(error, {}, (str(error),))):
            with suppress(Exception):
                pickles.append(dumps(form))
        return cls(pickles, _summarise(error), "".join(traceback.format_exception(error)))

    @property
    def lost_peer(self) -> bool:
        """Whether this only echoes the end of another worker."""
        return has_lost_peer(self.summary)

    def exception(self, rank: int) -> BaseException:
        """The exception again, with the worker's number and traceback attached."""
        error = self._rebuild()
        error.__cause__ = WorkerTraceback(f"on worker {rank}\n\n{self.traceback.rstrip()}")
        if not isinstance(error, HalographError):
            error.add_note(f"Raised on worker {rank}.")
        return error

    def _rebuild(self) -> BaseException:
        for pickled in self.pickles:
            with suppress(Exception):
                error = pickle.loads(pickled)
                # A constructor that formats its arguments garbles the message on the way.
                if _summarise(error) == self.summary:
                    return error
        return RuntimeError(self.summary)


def _summarise(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


@dataclass
class _Bare:
    """Unpickles as the exception without calling its constructor, whose arguments may differ."""

    error: BaseException
    attributes: dict[str, object]
    args: tuple[object, ...] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return _allocate, (type(self.error), self.args or self.error.args), self.attributes


def _allocate(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    return kind.__new__(kind, *args)
