"""Everything that a user can choose about a training run."""

import re
from dataclasses import dataclass

from halograph.cluster.job import DEVICES
from halograph.errors import HalographError


@dataclass(frozen=True)
class BuiltInModel:
    pyg_class: str  # The class in torch_geometric.nn.models that loads its weights.
    takes_edge_weight: bool


MODELS = {"gcn": BuiltInModel("GCN", True), "sage": BuiltInModel("GraphSAGE", False)}
_RANGE = r"([0-9]{1,10})(?:-([0-9]{1,10}))?"
BALANCES = ("profile", "static")
PRECISIONS = ("full", "bf16")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the option of `halograph train` that has its name."""

    model: str = "gcn"
    layers: int = 2
    hidden: int = 64
    dropout: float = 0.5
    input_dropout: float = 0.0
    lr: float = 0.01
    weight_decay: float = 5e-4
    epochs: int = 200
    eval_every: int = 1
    patience: int = 100
    seed: int = 0
    workers: int | None = None
    threads: int | None = None
    device: str = "auto"
    precision: str = "full"
    balance: str = "profile"
    placement: str | None = None
    trace: str | None = None

    def __post_init__(self) -> None:
        self._require("model", self.model in MODELS, f"one of {', '.join(MODELS)}")
        self._require("device", self.device in DEVICES, f"one of {', '.join(DEVICES)}")
        self._require("precision", self.precision in PRECISIONS, f"one of {', '.join(PRECISIONS)}")
        self._require("balance", self.balance in BALANCES, f"one of {', '.join(BALANCES)}")
        for name in ("layers", "hidden", "epochs", "eval_every", "workers", "threads"):
            count = getattr(self, name)
            self._require(name, count is None or 1 <= count < 2**31, "from 1 to 2**31 - 1")
        for name in ("dropout", "input_dropout"):
            self._require(name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")
        self._require("lr", 0 < self.lr <= 1e6, "above 0 and at most 1e6")
        self._require("weight_decay", 0 <= self.weight_decay <= 1e6, "from 0 to 1e6")
        self._require("patience", self.patience >= 0, "at least 0")
        self._require("seed", 0 <= self.seed < 2**63, "from 0 to 2**63 - 1")
        if self.trace is not None:
            rule = f"epochs from 1 to {self.epochs}, as in 3 or 3,10-12"
            self._require("trace", bool(re.fullmatch(rf"{_RANGE}(,{_RANGE})*", self.trace)), rule)
            valid = all(1 <= first <= last <= self.epochs for first, last in self._traced())
            self._require("trace", valid, rule)

    def traces(self, epoch: int) -> bool:
        return any(first <= epoch <= last for first, last in self._traced())

    def _traced(self) -> list[tuple[int, int]]:
        return [
            (int(first), int(last or first)) for first, last in re.findall(_RANGE, self.trace or "")
        ]

    def _require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            option = name.replace("_", "-")
            raise HalographError(f"--{option} must be {rule}, not {getattr(self, name)!r}.")
