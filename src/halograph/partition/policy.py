"""When to move, where to, and whether to go back."""

import math
from typing import NamedTuple

import numpy as np

from halograph.partition.costs import Costs, Load
from halograph.partition.fitting import Fit, Observation
from halograph.partition.placement import Placer
from halograph.partition.trend import LEAST_STEPS, Level, Trend
from halograph.partition.work import NODE

_LEAST_GAIN = 0.004  # Of a step.
_USUAL_STEPS = 200  # That are left, where nobody says.
_LEAST_HORIZON = 10  # Steps that a disturbance is expected to last.
_CALM = 64  # Steps without a move, after which caution is halved.
_MOST_CAUTION = 32
_GUESSED_MOVE = 2.0  # In steps, until a move has been timed.
_PATIENCE = 1.5  # After a look that found nothing, so many times the steps until the next.
_LOST = 0.06  # Of a move's time, before one is made.
_WELL_KNOWN = 24  # Steps, after which the costs are good enough to judge a wholly new placement.
_TRIAL = 24  # Steps for which a move may be undone.
_DRIFTS = 5.0  # How many steps' drift of the whole machine a move is not blamed for.


class _Trial(NamedTuple):
    """What held before the last move."""

    owner: np.ndarray
    level: Level
    growth: np.ndarray  # [workers]: of each one's time, as predicted
    turnover: np.ndarray  # [workers]: the nodes that came or went, as a share of its own


class Policy:
    """It is told each step's times, and answers with a placement when a move would pay."""

    def __init__(self, placer: Placer, costs: Costs, owner: np.ndarray) -> None:
        self._placer, self._fit, self._owner = placer, Fit(costs), owner
        self._trend, self._is_observed = Trend(), False  # Whether the fit has this stretch.
        self._age = self._moved_at = 0
        self._changed_at: int | None = None
        self._wait = self._next_look = LEAST_STEPS
        self._caution = 1.0  # How many times the least number of steps it watches before a move.
        self._moving: float | None = None  # The seconds that the last move took.
        self._settling: float | None = None  # Those of the step after it, which builds the plans.
        self._promised = math.inf  # The gain that the last move was predicted to bring.
        self._trial: _Trial | None = None
        self._settled = [owner]  # Placements to come back to, once a disturbance has passed.

    @property
    def costs(self) -> Costs:
        return self._fit.costs

    def step(
        self, seconds: np.ndarray, steps_left: float = math.inf, growth: np.ndarray | None = None
    ) -> np.ndarray | None:
        """`seconds` [workers] are without waiting, and `growth` is as `Placer.place` takes it."""
        self._age += 1
        if (self._age - self._moved_at) % _CALM == 0:
            self._caution = max(1.0, self._caution / 2)
        if self._settling is None:
            self._settling = float(seconds.max())
            return None
        if (before := self._trend.add(seconds)) is not None:
            self._observe(before)
            if self._changed_at is None or self._age - self._changed_at > _CALM:
                self._settled.append(self._owner)
                del self._settled[1:-2]  # The first one stays.
            self._begin()
            self._changed_at, self._trial = self._age, None
        is_due = self._age >= self._next_look
        is_due &= len(self._trend) >= LEAST_STEPS * min(self._caution, _MOST_CAUTION)
        if (
            len(self._trend) < LEAST_STEPS
            or not (is_due or self._trial)
            or not self._trend.is_steady()
        ):
            return None
        level = self._trend.level()
        if self._trial is not None and self._was_a_mistake(self._trial, level):
            owner, self._trial = self._trial.owner, None
            self._caution *= 4
            return owner
        return self._look(level, self._least_gain(level, steps_left), growth) if is_due else None

    def moved(self, owner: np.ndarray, seconds: float) -> None:
        """Also for a move that somebody else chose."""
        if self._trial is not None and self._trial.owner is not self._owner:
            self._trial = None
        self._owner, self._moved_at = owner, self._age
        self._moving, self._settling = seconds, None
        self._trend.keep_last(0)
        self._begin()

    def _begin(self) -> None:
        self._is_observed, self._wait, self._next_look = False, LEAST_STEPS, self._age

    def _look(
        self, level: Level, least_gain: float, growth: np.ndarray | None
    ) -> np.ndarray | None:
        def gain(before: np.ndarray, after: float) -> float:
            """Noise hides part of any imbalance, and that part stays."""
            hidden = _hidden(level)
            return math.hypot(before.max() / after - 1, hidden) - hidden

        if gain(level.times, level.times.mean()) < least_gain:
            self._next_look = self._age + len(self._trend) // 8
            return None
        self._wait = math.ceil(_PATIENCE * self._wait)
        self._next_look = self._age + self._wait // 2
        now = self._observe(level)
        if gain(now.times, self._placer.even_time(now, self.costs)) < least_gain:
            return None
        afresh = len(self._trend) >= _WELL_KNOWN
        found = self._placer.place(self.costs, now, growth, self._settled, afresh=afresh)
        if found.times.max() >= now.times.max() or gain(now.times, found.times.max()) < least_gain:
            self._wait *= 2  # A search takes time too.
            self._next_look += self._wait
            return None
        promised = float(now.times.max() / found.times.max() - 1)
        if self._age - self._moved_at < _CALM and promised > self._promised / 2:
            self._caution *= 2  # The last move did not last, or it would have left less to gain.
        self._promised = promised
        moved, workers = found.owner != now.owner, len(now.times)
        came_or_went = sum(
            np.bincount(each.owner[moved], minlength=workers) for each in (now, found)
        )
        turnover = came_or_went / np.maximum(now.counts[:, NODE], 1)
        self._trial = _Trial(self._owner, level, found.times / now.times, turnover)
        return found.owner

    def _observe(self, level: Level) -> Load:
        """Refit. Returns the present placement under the new costs."""
        load = self._placer.load(self._owner, self.costs)
        observation = Observation(load.counts, self.costs.shares(load), level)
        self._fit.add(observation, replaces_last=self._is_observed)
        self._is_observed = True
        return self._placer.load(self._owner, self.costs)

    def _least_gain(self, level: Level, steps_left: float) -> float:
        """As a share of a step. What came with the placement lasts, but a disturbance may pass."""
        horizon = steps_left if math.isfinite(steps_left) else max(_USUAL_STEPS, self._age)
        if self._changed_at is not None:
            horizon = min(horizon, max(_LEAST_HORIZON, 3 * (self._age - self._changed_at)))
        steps, step = _GUESSED_MOVE, float(level.times.max())
        if self._moving is not None and self._settling is not None:
            steps = (self._moving + max(0.0, self._settling - step)) / step
        # While little has been lost, waiting for better figures is cheaper than moving twice.
        return max(_LEAST_GAIN, steps / max(horizon, 1e-9), steps * _LOST / len(self._trend))

    def _was_a_mistake(self, trial: _Trial, level: Level) -> bool:
        """Speeds also change by themselves, so a move is blamed only for what it can explain."""
        if self._age - self._moved_at > _TRIAL:
            self._trial = None
            return False
        before = trial.level
        surprise = np.log(level.times / (before.times * trial.growth))
        surprise -= np.median(surprise)
        noise = _hidden(level) + 2 * math.hypot(level.error, before.error)
        surprise -= surprise.clip(-noise, noise)
        common = math.log(level.first / (before.last * trial.growth.mean()))
        common = max(0, common - _DRIFTS * level.drift)
        most = np.log1p(2 * trial.turnover)
        after = before.times * trial.growth * np.exp((surprise + common).clip(-most, most))
        if after.max() < before.times.max() * (1 + _LEAST_GAIN):
            return False
        now = self._observe(level)  # The costs can explain all but what slowed every worker.
        earlier = self._placer.load(trial.owner, self.costs)
        if earlier.times.max() < now.times.max() * math.exp(common):
            return True
        self._trial = None
        return False


def _hidden(level: Level) -> float:
    """How far noise alone would put the slowest worker above the mean."""
    return level.error * math.sqrt(2 * math.log(len(level.times)))
