"""Everything that a user can choose about a training run."""

from dataclasses import dataclass

from halograph.cluster.job import DEVICES
from halograph.errors import HalographError


@dataclass(frozen=True)
class BuiltInModel:
    pyg_class: str  # The class in torch_geometric.nn.models that loads its weights.
    takes_edge_weight: bool


MODELS = {"gcn": BuiltInModel("GCN", True), "sage": BuiltInModel("GraphSAGE", False)}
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

    def __post_init__(self) -> None:
        self._require("model", self.model in MODELS, f"one of {', '.join(MODELS)}")
        self._require("device", self.device in DEVICES, f"one of {', '.join(DEVICES)}")
        self._require("precision", self.precision in PRECISIONS, f"one of {', '.join(PRECISIONS)}")
        for name in ("layers", "hidden", "epochs", "eval_every", "workers", "threads"):
            count = getattr(self, name)
            self._require(name, count is None or 1 <= count < 2**31, "from 1 to 2**31 - 1")
        for name in ("dropout", "input_dropout"):
            self._require(name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")
        self._require("lr", 0 < self.lr <= 1e6, "above 0 and at most 1e6")
        self._require("weight_decay", 0 <= self.weight_decay <= 1e6, "from 0 to 1e6")
        self._require("patience", self.patience >= 0, "at least 0")
        self._require("seed", 0 <= self.seed < 2**63, "from 0 to 2**63 - 1")

    def _require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            option = name.replace("_", "-")
            raise HalographError(f"--{option} must be {rule}, not {getattr(self, name)!r}.")
