"""When to move: telling a lasting imbalance from noise, and whether a move would repay itself."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from halograph.partition.costs import Measured

_WINDOWS = (96, 64, 48, 32, 24, 16, 12, 8, 6, 4)
# Over n steps, the slowest worker must be (floor + noise / n) above the mean.
_FLOOR, _NOISE = 0.025, 0.6
# An imbalance is expected to last as long again as it has, and at least this many steps.
_LEAST_HORIZON = 10
_BUILT_IN = 4  # One that came with the placement is no passing disturbance, and lasts longer.
_CALM = 64  # Steps without a move, after which caution is halved.
_GUESSED_MOVE = 2.0  # In steps, until a move has been timed.


class Evidence(NamedTuple):
    measured: Measured  # The median over the steps that show the imbalance.
    least_gain: float  # The seconds per step that a move must save.


class Trend:
    """The steps since the last move. Given the same steps, every worker decides alike."""

    def __init__(self) -> None:
        self._steps: deque[np.ndarray] = deque(maxlen=_WINDOWS[0])
        self._settling: float | None = None  # The slowest time of the step that rebuilt the plans.
        self._moving: float | None = None  # The seconds that the last move took before that.
        self._age = 0  # Steps since the last move, or since the last search for one.
        self._caution = 1.0  # How many times over a move must repay itself.

    def add(self, step: Measured) -> None:
        self._age += 1
        if self._age % _CALM == 0:
            self._caution = max(1.0, self._caution / 2)
        if self._settling is None:
            self._settling = float(np.sum(step, axis=0).max())
        else:
            self._steps.append(np.stack(step))

    def moved(self, seconds: float) -> None:
        if self._moving is not None and self._age < _CALM:  # The last move did not last.
            self._caution *= 2
        self._steps.clear()
        self._settling, self._moving, self._age = None, seconds, 0

    def gave_up(self) -> None:
        """No placement was better by enough. Looking takes time too, so look more rarely."""
        self._steps.clear()
        self._caution, self._age = 2 * self._caution, 0

    def evidence(self, steps_left: float = math.inf) -> Evidence | None:
        """What was measured, if one worker has been the slowest long and far enough."""
        for window in (window for window in _WINDOWS if window <= len(self._steps)):
            steps = np.stack(list(self._steps)[-window:])  # [steps, kinds, workers]
            busy = steps.sum(1)
            mean = busy.mean(1, keepdims=True)
            if not mean.all():
                return None
            excess = busy / mean - 1
            slowest = excess[:, np.median(excess, axis=0).argmax()]
            typical, step_seconds = np.median(slowest), float(np.median(mean))
            lasted = self._age if window == _WINDOWS[0] else window
            is_built_in = window == len(self._steps) and window > _WINDOWS[-1]
            horizon: float = max(lasted * (_BUILT_IN if is_built_in else 1), _LEAST_HORIZON)
            horizon = min(horizon, steps_left)
            cost = self._caution * self._move_seconds(float(np.median(busy.max(1))))
            if (
                typical > _FLOOR + _NOISE / window
                and min(np.quantile(slowest, 0.25), np.median(slowest[-3:])) > typical / 2
                and typical * step_seconds * horizon > cost
            ):
                least_gain = max(cost / horizon / self._caution, _FLOOR * step_seconds)
                return Evidence(Measured(*np.median(steps, axis=0)), least_gain)
        return None

    def _move_seconds(self, step_seconds: float) -> float:
        if self._moving is None or self._settling is None:
            return _GUESSED_MOVE * step_seconds
        return self._moving + max(0.0, self._settling - step_seconds)
