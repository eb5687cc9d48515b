"""A table of rules says what a column is. The first that holds decides."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from halograph.base.errors import HalographError

AMBIGUOUS = "ambiguous"

S = TypeVar("S")  # What the rules look at: a column's `Survey`, or the like for several columns.


@dataclass(frozen=True)
class Rule(Generic[S]):
    """`why` is printed beside the outcome. For `AMBIGUOUS` it is the refusal."""

    outcome: str
    why: str | Callable[[S], str]
    holds: Callable[[S], object]


def decide(rules: Iterable[Rule[S]], survey: S) -> tuple[str, str] | None:
    """The outcome and the reason of the first rule that holds."""
    for rule in rules:
        if rule.holds(survey):
            why = rule.why if isinstance(rule.why, str) else rule.why(survey)
            if rule.outcome == AMBIGUOUS:
                raise HalographError(why)
            return rule.outcome, why
    return None
