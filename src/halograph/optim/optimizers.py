"""Optimizers whose state lives with a table's rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.embedding.table import ShardedEmbedding
from halograph.kernels.ops import update
from halograph.kernels.ops.update import Rule

ParamGroup = dict[str, Any]  # As in torch.optim.
Tables = ShardedEmbedding | Iterable[ShardedEmbedding] | Iterable[ParamGroup]


class TableOptimizer(torch.optim.Optimizer, ABC):
    """Takes a table, several, or groups as in `[{"params": table, "lr": 0.1}]`.

    A step is collective. It sums the gradients of repeated ids, leaves other rows and their state
    as they are, and uses the gradient up.
    """

    def __init__(self, tables: Tables, **defaults: float | tuple[float, float]) -> None:
        self._tables: dict[Tensor, ShardedEmbedding] = {}
        self._arrays: dict[ShardedEmbedding, dict[str, Tensor]] = {}
        given: list[Any] = list(tables) if isinstance(tables, Iterable) else [tables]
        is_grouped = given and isinstance(given[0], dict)
        super().__init__(given if is_grouped else [{"params": given}], defaults)

    def add_param_group(self, param_group: ParamGroup) -> None:
        given = param_group["params"]
        tables = list(given) if isinstance(given, Iterable) else [given]
        if not tables or not all(isinstance(table, ShardedEmbedding) for table in tables):
            raise HalographError(
                f"hg.optim.{type(self).__name__} takes a ShardedEmbedding itself, or several. Give "
                "a model's parameters to an optimizer of torch.optim."
            )
        options = self.defaults | param_group
        if unknown := {"momentum", "weight_decay", "maximize"}.intersection(param_group):
            raise HalographError(f"An optimizer of tables has no {min(unknown)}. Leave it out.")
        if "betas" in self.defaults and np.shape(options["betas"]) != (2,):
            raise HalographError(f"betas must be two numbers, not {options['betas']!r}.")
        for name in self.defaults:
            values, most = (options[name], 1) if name == "betas" else ([options[name]], math.inf)
            if not all(0 <= value < most for value in values):
                below = " and below 1" * (most == 1)
                raise HalographError(f"{name} must be at least 0{below}, not {options[name]!r}.")
        super().add_param_group(param_group | {"params": [table._anchor for table in tables]})
        for table in tables:
            self._tables[table._anchor] = table
            self._arrays[table] = self._new_state(table, options)
            self.state[table._anchor]["step"] = 0

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for options in self.param_groups:
            for anchor in options["params"]:
                table = self._tables[anchor]
                if (gradient := table._gradient()) is not None:
                    self.state[anchor]["step"] += 1
                    rule = self._rule(options, self.state[anchor]["step"])
                    table._update(gradient, list(self._arrays[table].values()), rule)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in self._arrays:
            table.zero_grad()

    def state_dict(self) -> NoReturn:
        raise HalographError(
            "A table's optimizer state is spread over the workers, and may not fit in memory. Keep "
            "it with hg.save(path, table=table, optimizer=optimizer)."
        )

    def _new_state(self, table: ShardedEmbedding, options: ParamGroup) -> dict[str, Tensor]:
        return {}

    @abstractmethod
    def _rule(self, options: ParamGroup, step: int) -> Rule: ...


class SparseAdam(TableOptimizer):
    """As `torch.optim.SparseAdam`: a row's moments decay only in the steps that use it.

    >>> optimizer = hg.optim.SparseAdam(hg.ShardedEmbedding(1000, 16), lr=0.01)
    """

    def __init__(
        self,
        tables: Tables,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(tables, lr=lr, betas=betas, eps=eps)

    def _new_state(self, table: ShardedEmbedding, options: ParamGroup) -> dict[str, Tensor]:
        return {name: table._storage.new(table.embedding_dim) for name in ("exp_avg", "exp_avg_sq")}

    def _rule(self, options: ParamGroup, step: int) -> Rule:
        first, second = options["betas"]
        rate = float(options["lr"]) * math.sqrt(1 - second**step) / (1 - first**step)
        return Rule(update.ADAM, rate, options["eps"], 1 - first, 1 - second)


class Adagrad(TableOptimizer):
    """As `torch.optim.Adagrad` on sparse gradients. Its state is [rows, embedding_dim].

    >>> optimizer = hg.optim.Adagrad(hg.ShardedEmbedding(1000, 16), lr=0.1)
    """

    _kind = update.ADAGRAD

    def __init__(
        self,
        tables: Tables,
        lr: float = 1e-2,
        *,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None:
        start = {"initial_accumulator_value": initial_accumulator_value}
        super().__init__(tables, lr=lr, lr_decay=lr_decay, eps=eps, **start)

    def _new_state(self, table: ShardedEmbedding, options: ParamGroup) -> dict[str, Tensor]:
        width = 1 if self._kind == update.ROW_WISE else table.embedding_dim
        return {"sum": table._storage.new(width, options["initial_accumulator_value"])}

    def _rule(self, options: ParamGroup, step: int) -> Rule:
        rate = float(options["lr"]) / (1 + (step - 1) * options["lr_decay"])
        return Rule(self._kind, rate, options["eps"])


class RowWiseAdagrad(Adagrad):
    """Adagrad whose state is [rows, 1]: it sums the mean of each row's squared gradient.

    >>> optimizer = hg.optim.RowWiseAdagrad(hg.ShardedEmbedding(1000, 16), lr=0.1)
    """

    _kind = update.ROW_WISE


class SGD(TableOptimizer):
    """As `torch.optim.SGD` without momentum.

    >>> table = hg.ShardedEmbedding(3, 2, std=0)
    >>> optimizer = hg.optim.SGD(table, lr=0.5)
    >>> hg.sum(table([1])).backward()
    >>> optimizer.step()
    >>> table([1]).tolist()
    [[-0.5, -0.5]]
    """

    def __init__(self, tables: Tables, lr: float = 1e-3) -> None:
        super().__init__(tables, lr=lr)

    def _rule(self, options: ParamGroup, step: int) -> Rule:
        return Rule(update.SGD, float(options["lr"]))
