"""Which code runs an operation.

An operation is its plain torch reference in ops/NAME.py, marked `@Operation`. Its faster forms are
functions of the same name and arguments in cpu/NAME.py and gpu/NAME.py, which are loaded on first
use. A form returns `NotImplemented` for arguments that are better left to the reference.

A GPU's form runs only if the operation has an `example`. On that it must first give the reference's
result, once for each variant that it meets.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from halograph.kernels.check import Sample, outcome, prefer_triton
from halograph.runtime.context import current_runtime

P = ParamSpec("P")
R = TypeVar("R")
Variant = tuple[Any, ...]  # The device, the type, the width, and then the operation's own flags.
Example = Callable[..., tuple[Any, ...]]


@cache
def find_form(name: str, device: torch.device) -> ModuleType | None:
    module = f"halograph.kernels.{'cpu' if device.type == 'cpu' else 'gpu'}.{name}"
    return import_module(module) if find_spec(module) else None


class Operation(Generic[P, R]):
    """Its first argument tells the device: a tensor, a list of them, or a `Csr`."""

    def __init__(self, reference: Callable[P, R]) -> None:
        self.reference, self.name = reference, reference.__module__.rpartition(".")[2]
        self._function = reference.__name__
        self.cases: Sequence[tuple[Hashable, ...]] = ()
        self._driver: Callable[P, R] | None = None
        self._takes_gpu: Callable[..., bool] = lambda *args, **kwargs: False

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result = self.choose(*args, **kwargs)(*args, **kwargs)
        return self.reference(*args, **kwargs) if result is NotImplemented else result

    def choose(self, *args: Any, **kwargs: Any) -> Callable[P, R]:
        """The code that these arguments get. Any check or race is over when it returns."""
        first = args[0][0] if isinstance(args[0], (list, tuple)) else args[0]
        if first.is_cpu:
            return self._on_cpu
        return self.kernel(first.device) if self._takes_gpu(*args, **kwargs) else self.reference

    def kernel(self, device: torch.device) -> Callable[P, R]:
        """The device's form, unchecked. Without one, the reference."""
        return self._driver or getattr(find_form(self.name, device), self._function, self.reference)

    def form(self, device: torch.device) -> ModuleType:
        """For a `driver`: the file with the device's kernels."""
        module = find_form(self.name, device)
        assert module is not None
        return module

    def has_kernel(self, *variant: Any) -> bool:
        verdicts, key = current_runtime().kernel_choices.verdicts, (self, variant)
        if key not in verdicts:
            verdicts[key] = variant[0].type == "cpu" or self._passes_check(*variant)
        return verdicts[key]

    def example(
        self, variant: Callable[..., Variant], cases: Sequence[tuple[Hashable, ...]] = ((),)
    ) -> Callable[[Example], None]:
        """Decorates `make(sample, *flags)`, which gives small arguments of any `variant`.

        The tests run and compile the forms with the flags of each of the `cases`.
        """

        def register(make: Example) -> None:
            self.make_example, self.cases = make, cases
            self._takes_gpu = lambda *args, **kwargs: self.has_kernel(*variant(*args, **kwargs))

        return register

    def driver(self, function: Callable[P, R]) -> Callable[P, R]:
        """Decorates one form for all devices, which calls `form` where they differ."""
        self._driver = function
        return function

    def race(self, takes_gpu: Callable[P, bool]) -> None:
        """Decorates what decides in place of the `example`, where the reference may be faster."""
        self._takes_gpu = takes_gpu

    @cached_property
    def _on_cpu(self) -> Callable[P, R]:
        return self.kernel(torch.device("cpu"))

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _passes_check(
        self, device: torch.device, dtype: torch.dtype, width: int, *flags: Hashable
    ) -> bool:
        arguments = self.make_example(Sample(device, dtype, width), *flags)
        return prefer_triton(
            self.name,
            device,
            lambda: outcome(self.kernel(device), arguments),
            lambda: outcome(self.reference, arguments, exact=True),
        )
