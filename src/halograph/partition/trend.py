"""What the steps under one placement show: each worker's level, and when it changes."""

from collections import deque
from typing import NamedTuple

import numpy as np
import scipy.stats

LEAST_STEPS = 3
_MOST_STEPS = 128
_WINDOWS = (4, 8, 16, 32)  # The latest steps, which are compared with those before them.
_LEAST_CHANGE = 0.04
_SIGNIFICANT = 5.0  # Standard errors. Every worker is tested at every step.
_USUAL_NOISE, _USUAL_WEIGHT = 0.04, 3  # Assumed until more differences than this have been seen.
_LEAST_ERROR = 0.002  # What no number of steps averages out, such as luck with memory.


class Level(NamedTuple):
    times: np.ndarray  # [workers]: seconds
    error: float  # The standard error of each, as a share of it.
    quartiles: np.ndarray  # [2]: of the workers' mean time, over the steps


class Trend:
    """The steps since the last move or change."""

    def __init__(self) -> None:
        self._steps: deque[np.ndarray] = deque(maxlen=_MOST_STEPS)  # Logarithms of seconds.
        self._jitters: deque[np.ndarray] = deque(maxlen=32)  # From one step to the next.

    def __len__(self) -> int:
        return len(self._steps)

    def clear(self) -> None:
        self._steps.clear()

    def add(self, seconds: np.ndarray) -> Level | None:
        """If a worker's time has changed, this starts anew and returns the level before that."""
        self._steps.append(np.log(np.maximum(seconds, 1e-3 * seconds.mean())))
        if len(self) > 1:
            self._jitters.append(abs(_centred(self._steps[-1] - self._steps[-2])))
        steps = np.array(self._steps)
        own, noise = _centred(steps), self._noise()
        for window in (each for each in _WINDOWS if each + LEAST_STEPS <= len(self)):
            shifts = own[-window:] - np.median(own[:-window], axis=0)
            shift = np.median(shifts, axis=0)
            error = noise * np.sqrt(np.pi / 2 * (1 / window + 1 / (len(self) - window)))
            for worker in np.flatnonzero(abs(shift) > max(_LEAST_CHANGE, _SIGNIFICANT * error)):
                if np.mean(shifts[:, worker] / shift[worker] > 0.5) > 0.8:  # It is no spike.
                    self._steps = deque(steps[-window + window // 8 :], _MOST_STEPS)
                    return self._level(steps[:-window])
        return None

    def level(self) -> Level:
        return self._level(np.array(self._steps))

    def _level(self, steps: np.ndarray) -> Level:
        cut = 1 / 3 if len(steps) < 4 else 1 / 4
        own = scipy.stats.trim_mean(_centred(steps), cut + 1e-9, axis=0)
        times = np.exp(own + np.median(np.median(steps, axis=1)))
        error = np.hypot(self._noise() * np.sqrt(1.3 / len(steps)), _LEAST_ERROR)
        return Level(times, float(error), np.quantile(np.exp(steps).mean(1), [0.25, 0.75]))

    def _noise(self) -> float:
        """The standard deviation of one worker's step, beside the others'."""
        if not self._jitters:
            return _USUAL_NOISE
        # Of normal noise, the median difference of two draws is about one standard deviation.
        jitters = np.array(self._jitters)
        seen = jitters.size - len(jitters)
        variance = seen * (1.05 * np.median(jitters)) ** 2 + _USUAL_WEIGHT * _USUAL_NOISE**2
        return float(np.sqrt(variance / (seen + _USUAL_WEIGHT)))


def _centred(steps: np.ndarray) -> np.ndarray:
    """Without what all workers share in each step."""
    return steps - np.median(steps, axis=-1, keepdims=True)
