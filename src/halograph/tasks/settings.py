"""Everything that a user can choose about a training run."""

import re
from dataclasses import dataclass
from typing import Any

from halograph.amounts import read_bytes
from halograph.cluster.job import DEVICES
from halograph.errors import HalographError, require_extra


@dataclass(frozen=True)
class BuiltInModel:
    edge_input: str | None = None  # The array of the edges that its layers take.
    pyg_class: str | None = None  # The class in torch_geometric.nn.models that loads its weights.
    attends: bool = False
    one_width: bool = False  # Its graph layers cannot change the width.
    layers: int = 2  # By default.


MODELS = {
    "gcn": BuiltInModel("edge_weight", "GCN"),
    "sage": BuiltInModel(None, "GraphSAGE"),
    "gat": BuiltInModel(attends=True),
    "gatv2": BuiltInModel(attends=True),
    "gin": BuiltInModel(),
    "appnp": BuiltInModel("edge_weight", one_width=True, layers=10),
    "gcn2": BuiltInModel("edge_weight", one_width=True, layers=8),
    "rgcn": BuiltInModel("edge_type"),
}
NORMS = ("none", "batch", "layer", "graph", "pair")
METRICS = ("accuracy", "roc_auc")
TASKS = ("node", "link")
DEFAULT_HEADS = 4
EMBED_DIM = 64  # For a graph without features.
BATCH_SIZE = 1024
LINKS_PER_EPOCH = 2**18  # On the whole graph, where an epoch is one step.
_FANOUT = r" *(-1|[0-9]{1,10}) *"
_RANGE = r"([0-9]{1,10})(?:-([0-9]{1,10}))?"
BALANCES = ("profile", "static")
PRECISIONS = ("full", "bf16")


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The options of every command that trains."""

    lr: float = 0.01
    epochs: int = 200
    eval_every: int = 1
    patience: int = 100
    seed: int = 0
    warm_start: str | None = None
    workers: int | None = None
    threads: int | None = None
    device: str = "auto"
    storage: str = "host"
    memory: str | None = None
    timeout: float | None = None
    resume: bool = False
    checkpoints: bool = True
    checkpoint_seconds: float | None = None
    tensorboard: bool = False

    def __post_init__(self) -> None:
        self._require("checkpoint_seconds", (self.checkpoint_seconds or 0) >= 0, "at least 0")
        if self.tensorboard:
            require_extra("tensorboard")
        self._require_counts("epochs", "eval_every", "workers", "threads")
        self._require("lr", 0 < self.lr <= 1e6, "above 0 and at most 1e6")
        self._require("patience", self.patience >= 0, "at least 0")
        self._require("seed", 0 <= self.seed < 2**63, "from 0 to 2**63 - 1")
        self._require("device", self.device in DEVICES, f"one of {', '.join(DEVICES)}")
        if self.memory is not None:
            read_bytes(self.memory, "--memory")

    @property
    def launching(self) -> dict[str, Any]:
        """The options of `launch`."""
        names = ("workers", "device", "seed", "threads", "memory", "timeout")
        return {name: getattr(self, name) for name in names}

    @property
    def rebalances(self) -> bool:
        return False

    def traces(self, epoch: int) -> bool:
        return False

    def _require_counts(self, *names: str) -> None:
        for name in names:
            count = getattr(self, name)
            self._require(name, count is None or 1 <= count < 2**31, "from 1 to 2**31 - 1")

    def _require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            option = name.replace("_", "-")
            raise HalographError(f"--{option} must be {rule}, not {getattr(self, name)!r}.")


@dataclass(frozen=True, kw_only=True)
class Settings(RunSettings):
    """Each field is the option of `halograph train` that has its name."""

    task: str = "node"
    model: str = "gcn"
    layers: int = None  # type: ignore[assignment]  # The model's own default.
    hidden: int = 64
    embed_dim: int | None = None
    heads: int = None  # type: ignore[assignment]
    norm: str = "none"
    residual: bool = False
    dropout: float = 0.5
    input_dropout: float = 0.0
    attention_dropout: float = 0.0
    metric: str | None = None
    weight_decay: float = None  # type: ignore[assignment]
    num_neighbors: str | None = None
    batch_size: int = None  # type: ignore[assignment]
    draw_by_weight: bool = False
    negatives: int = 1
    sampler: list[str] | None = None
    sampler_timeout: float = 60.0
    precision: str = "full"
    balance: str = "profile"
    placement: str | None = None
    trace: str | None = None

    def __post_init__(self) -> None:
        self._require("model", self.model in MODELS, f"one of {', '.join(MODELS)}")
        self._require("task", self.task in TASKS, f"one of {', '.join(TASKS)}")
        if self.weight_decay is None:  # Any would flatten the dot products that score links.
            object.__setattr__(self, "weight_decay", 0.0 if self.task == "link" else 5e-4)
        self._check_sampling()
        self._check_model()
        self._require("metric", self.metric in (None, *METRICS), f"one of {', '.join(METRICS)}")
        self._require("precision", self.precision in PRECISIONS, f"one of {', '.join(PRECISIONS)}")
        self._require("balance", self.balance in BALANCES, f"one of {', '.join(BALANCES)}")
        super().__post_init__()
        self._require_counts("layers", "hidden", "embed_dim", "batch_size", "negatives")
        for name in ("dropout", "input_dropout", "attention_dropout"):
            self._require(name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")
        self._require("weight_decay", 0 <= self.weight_decay <= 1e6, "from 0 to 1e6")
        if self.trace is not None:
            rule = f"epochs from 1 to {self.epochs}, as in 3 or 3,10-12"
            self._require("trace", bool(re.fullmatch(rf"{_RANGE}(,{_RANGE})*", self.trace)), rule)
            valid = all(1 <= first <= last <= self.epochs for first, last in self._traced())
            self._require("trace", valid, rule)

    @property
    def fanouts(self) -> list[int]:
        """The neighbours to draw for each layer. Empty for training on the whole graph."""
        given = [int(n) for n in self.num_neighbors.split(",")] if self.num_neighbors else []
        return given * (self.layers or 1) if len(given) == 1 else given

    def _check_sampling(self) -> None:
        is_sampled, is_link = self.num_neighbors is not None, self.task == "link"
        for name, needs, is_met in (
            ("sampler", "--num-neighbors", is_sampled),
            ("draw_by_weight", "--num-neighbors", is_sampled),
            ("batch_size", "--num-neighbors or --task link", is_sampled or is_link),
            ("negatives", "--task link", is_link),
            ("metric", "--task node", not is_link),
            ("placement", "training on the whole graph", not is_sampled),
        ):
            if not is_met and getattr(self, name) not in (getattr(Settings, name), []):
                raise HalographError(f"--{name.replace('_', '-')} needs {needs}.")
        if self.batch_size is None and (is_sampled or is_link):
            object.__setattr__(self, "batch_size", BATCH_SIZE if is_sampled else LINKS_PER_EPOCH)
        self._require("sampler_timeout", 0 < self.sampler_timeout <= 1e6, "above 0 and at most 1e6")
        if self.num_neighbors is None:
            return
        valid = bool(re.fullmatch(rf"{_FANOUT}(,{_FANOUT})*", self.num_neighbors))
        self._require("num_neighbors", valid, "a number for each layer, as in 15,10,5; -1 for all")
        if "," in self.num_neighbors:
            object.__setattr__(self, "layers", self.layers or len(self.fanouts))
            rule = f"one number, or one for each of the {self.layers} --layers"
            self._require("num_neighbors", len(self.fanouts) == self.layers, rule)
        self._require("layers", (self.layers or 1) <= 64, "at most 64 with --num-neighbors")
        rule = "none, layer or batch with --num-neighbors"
        self._require("norm", self.norm not in ("graph", "pair"), rule)

    def _check_model(self) -> None:
        kind = MODELS[self.model]
        for name, usual in ("layers", kind.layers), ("heads", DEFAULT_HEADS if kind.attends else 1):
            if getattr(self, name) is None:
                object.__setattr__(self, name, usual)
        self._require("norm", self.norm in NORMS, f"one of {', '.join(NORMS)}")
        divides = self.heads >= 1 and self.hidden % self.heads == 0
        self._require("heads", divides, f"a divisor of --hidden {self.hidden}")
        if not kind.attends and (self.heads > 1 or self.attention_dropout):
            raise HalographError("--heads and --attention-dropout need --model gat or gatv2.")
        if self.residual and self.model == "appnp":
            raise HalographError("appnp has no hidden layers to add up. Leave out --residual.")

    @property
    def rebalances(self) -> bool:
        return self.balance == "profile"

    def traces(self, epoch: int) -> bool:
        return any(first <= epoch <= last for first, last in self._traced())

    def _traced(self) -> list[tuple[int, int]]:
        return [
            (int(first), int(last or first)) for first, last in re.findall(_RANGE, self.trace or "")
        ]
