"""What the steps under one placement show: each worker's level, and when it changes."""

from collections import deque
from typing import NamedTuple

import numpy as np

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
    first: float  # The workers' mean time, over the first few steps
    last: float  # Likewise over the last few
    drift: float  # The standard deviation of the logarithm of that mean, from step to step


class Trend:
    """The steps since the last move or change."""

    def __init__(self) -> None:
        # Logarithms of seconds: the middle worker's, and each worker's less that.
        self._shared: deque[float] = deque(maxlen=_MOST_STEPS)
        self._own: deque[np.ndarray] = deque(maxlen=_MOST_STEPS)
        self._jitters: deque[float] = deque(maxlen=32)  # The median, from one step to the next.
        self._drifts: deque[float] = deque(maxlen=32)  # Likewise of the middle worker's time.
        self._noise = _USUAL_NOISE  # The standard deviation of one worker's step.
        self._count = 0

    def __len__(self) -> int:
        return len(self._own)

    def keep_last(self, steps: int) -> None:
        while len(self) > steps:
            self._shared.popleft()
            self._own.popleft()

    def add(self, seconds: np.ndarray) -> Level | None:
        """If a worker's time has changed, this starts anew and returns the level before that."""
        step = np.log(np.maximum(seconds, 1e-3 * seconds.mean()))
        self._shared.append(shared := float(_median(step)))
        self._own.append(step - shared)
        self._count += 1
        if len(self) > 1:
            self._note_jitter(self._own[-1] - self._own[-2])
            self._drifts.append(abs(shared - self._shared[-2]))
        own = np.array(self._own)
        for window in _WINDOWS:
            if window + LEAST_STEPS > len(self) or self._count % (window // _WINDOWS[0]):
                continue
            shifts = own[-window:] - _median(own[:-window])
            shift = _median(shifts)
            error = self._noise * np.sqrt(np.pi / 2 * (1 / window + 1 / (len(self) - window)))
            for worker in np.flatnonzero(abs(shift) > max(_LEAST_CHANGE, _SIGNIFICANT * error)):
                if np.mean(shifts[:, worker] / shift[worker] > 0.5) > 0.8:  # It is no spike.
                    before = self.level(len(self) - window)
                    self.keep_last(window - window // 8)
                    return before
        return None

    def is_steady(self) -> bool:
        """Whether the last two steps are like the rest, and so no change is under way."""
        own = np.array(self._own)
        shifts, far = own[-2:] - _median(own), max(_LEAST_CHANGE, _SIGNIFICANT * self._noise)
        return not ((shifts > far).all(0) | (shifts < -far).all(0)).any()

    def level(self, first_steps: int | None = None) -> Level:
        own, shared = np.array(self._own)[:first_steps], np.array(self._shared)[:first_steps]
        cut = (len(own) + 1) // 4  # Spikes would sway a plain mean.
        times = np.exp(np.sort(own, axis=0)[cut : len(own) - cut].mean(0) + _median(shared))
        error = np.hypot(self._noise * np.sqrt(1.3 / len(own)), _LEAST_ERROR)
        means = np.exp(own + shared[:, None]).mean(1)
        first, last = (float(_median(each)) for each in (means[:LEAST_STEPS], means[-LEAST_STEPS:]))
        drift = 1.5 * float(_median(np.array(self._drifts)))
        return Level(times, float(error), first, last, drift)

    def _note_jitter(self, change: np.ndarray) -> None:
        # Of normal noise, the median difference of two draws is about one standard deviation.
        self._jitters.append(1.05 * float(_median(abs(change - _median(change)))))
        seen, jitter = len(self._jitters) * (len(change) - 1), _median(np.array(self._jitters))
        variance = seen * jitter**2 + _USUAL_WEIGHT * _USUAL_NOISE**2
        self._noise = float(np.sqrt(variance / (seen + _USUAL_WEIGHT)))


def _median(values: np.ndarray) -> np.ndarray:
    """Along the first axis. It runs at every step, and np.median takes ten times as long."""
    ordered = np.sort(values, axis=0)
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
