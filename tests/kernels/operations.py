"""Every operation, found by importing the files of `kernels/ops`."""

import pkgutil
from importlib import import_module

from halograph.kernels import ops
from halograph.kernels.registry import Operation


def _operations():
    for file in pkgutil.iter_modules(ops.__path__):
        for value in vars(import_module(f"{ops.__name__}.{file.name}")).values():
            if isinstance(value, Operation) and value.name == file.name:
                yield value


OPERATIONS = list(_operations())
CASES = [(operation, flags) for operation in OPERATIONS for flags in operation.cases]
