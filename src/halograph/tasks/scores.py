"""A model's quality on one split, and how far to trust it."""

import math
from dataclasses import dataclass

_DEVIATIONS = 2
_CHI_SQUARED = 6  # Exceeded one time in twenty, with two degrees of freedom.


@dataclass(frozen=True)
class Scores:
    metric: float | None  # More is better. None if it is undefined there.
    loss: float
    details: dict[str, float]
    size: float | None = None  # The examples that its noise depends on, if fewer than the split's.

    def beats(self, other: "Scores") -> bool:
        if self.metric is None or other.metric is None:
            return self.loss < other.loss
        # A metric such as accuracy moves in steps, so the loss settles its many ties.
        return (self.metric, -self.loss) > (other.metric, -other.loss)


def noise(metric: str | None, score: float, baseline: float, size: float) -> float:
    """The lead over a baseline that chance alone may give on `size` test examples."""
    if metric == "r2":  # A slope and a level, both of which luck may fit to the test set.
        return _CHI_SQUARED * (1 - baseline) / size
    share = (score + baseline) / 2  # No mean of values in [0, 1] varies more than a share does.
    return _DEVIATIONS * math.sqrt(share * (1 - share) / size)
