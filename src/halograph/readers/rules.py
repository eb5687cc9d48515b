"""A table of rules says what a column is. The first that holds decides."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from halograph.errors import HalographError
from halograph.readers.survey import Survey

AMBIGUOUS = "ambiguous"


@dataclass(frozen=True)
class Rule:
    """`why` is printed beside the outcome. For `AMBIGUOUS` it is the refusal."""

    outcome: str
    why: str | Callable[[Survey], str]
    holds: Callable[[Survey], object]


def decide(rules: Iterable[Rule], survey: Survey) -> tuple[str, str] | None:
    """The outcome and the reason of the first rule that holds."""
    for rule in rules:
        if rule.holds(survey):
            why = rule.why if isinstance(rule.why, str) else rule.why(survey)
            if rule.outcome == AMBIGUOUS:
                raise HalographError(why)
            return rule.outcome, why
    return None
