"""Everything that a user can choose about an embedding run."""

from dataclasses import dataclass
from typing import Any

from halograph.errors import HalographError
from halograph.tasks.settings import RunSettings

_TRIPLES: dict[str, Any] = {
    "dim": 256,
    "epochs": 150,
    "batch_size": 1024,
    "negatives": 512,
    "lr": 0.05,
}
_TRIPLES |= {"loss": "softmax", "regularization": 0.005, "eval_every": 5, "patience": 30}
_DISTANCES = _TRIPLES | {"lr": 0.1, "regularization": 0.0, "margin": 6.0}
_WALKS = {"dim": 128, "epochs": 10, "batch_size": 256, "negatives": 5, "lr": 0.3}
_WALKS |= {"walk_length": 40, "window": 5}

# Each model's options, and their defaults.
DEFAULTS: dict[str, dict[str, Any]] = {
    "transe": _DISTANCES,
    "distmult": _TRIPLES,
    "complex": _TRIPLES,
    "rotate": _DISTANCES,
    "deepwalk": _WALKS,
    "node2vec": _WALKS | {"p": 1.0, "q": 1.0},
}
LOSSES = ("softmax", "adversarial")
_OPTIONS = sorted({name for options in DEFAULTS.values() for name in options})
_UNSET: Any = None


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(RunSettings):
    """Each field is the option of `halograph embed` that has its name."""

    model: str = "complex"
    dim: int = _UNSET
    lr: float = _UNSET
    epochs: int = _UNSET
    eval_every: int = _UNSET
    patience: int = _UNSET
    batch_size: int = _UNSET
    negatives: int = _UNSET
    loss: str = _UNSET
    regularization: float = _UNSET
    margin: float = _UNSET
    walk_length: int = _UNSET
    window: int = _UNSET
    p: float = _UNSET
    q: float = _UNSET
    npy: bool = False

    def __post_init__(self) -> None:
        self._require("model", self.model in DEFAULTS, f"one of {', '.join(DEFAULTS)}")
        own = DEFAULTS[self.model]
        for name in _OPTIONS:
            if getattr(self, name) is None:
                unused = {"eval_every": 1, "patience": 0}.get(name)
                object.__setattr__(self, name, own.get(name, unused))
            elif name not in own:
                raise HalographError(f"--{name.replace('_', '-')} is no option of {self.model}.")
        super().__post_init__()
        self._require_counts("dim", "batch_size", "negatives", "window")
        self._require(
            "walk_length",
            self.walk_length is None or 2 <= self.walk_length <= 10**4,
            "from 2 to 10,000",
        )
        self._require("loss", self.loss in (None, *LOSSES), f"one of {', '.join(LOSSES)}")
        for name in ("regularization", "margin"):
            self._require(name, 0 <= (getattr(self, name) or 0) <= 1e6, "from 0 to 1e6")
        for name in ("p", "q"):
            value = getattr(self, name)
            self._require(name, value is None or 0.01 <= value <= 100, "from 0.01 to 100")
        is_complex = self.model in ("complex", "rotate")
        self._require("dim", not (is_complex and self.dim % 2), "even: a complex number takes two")

    @property
    def walks(self) -> bool:
        return "window" in DEFAULTS[self.model]
