"""How a child's job ended, in a form that crosses the pipe to its parent."""

import pickle
import re
import traceback
from contextlib import suppress
from dataclasses import dataclass

from halograph.base.errors import HalographError
from halograph.cluster import pickling

RING_CLOSED = "A worker of this machine has closed its end of the shared memory."
_LOST_PEER = re.compile(r"(?i)(gloo|nccl).*(closed|reset|refused|broken pipe|remote process)", re.S)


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
            return cls(pickling.dumps(value))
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
                pickles.append(pickling.dumps(form))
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
