"""How an option is declared: once, as a field of a dataclass, with its default, help and rule.

`check` applies the rules, and `cli/flags.py` gives a command a flag for each field.
"""

from collections.abc import Callable, Iterable
from dataclasses import field, fields
from typing import Any, NamedTuple

from halograph.base.errors import HalographError


class Rule(NamedTuple):
    text: str  # It follows "--option must be".
    holds: Callable[[Any], bool]
    metavar: str | None = None


COUNT = Rule("from 1 to 2**31 - 1", lambda value: 1 <= value < 2**31)
FRACTION = Rule("at least 0 and below 1", lambda value: 0 <= value < 1)
NOT_NEGATIVE = Rule("at least 0", lambda value: value >= 0)
POSITIVE = Rule("above 0 and at most 1e6", lambda value: 0 < value <= 1e6)
WEIGHT = Rule("from 0 to 1e6", lambda value: 0 <= value <= 1e6)


def one_of(choices: Iterable[str]) -> Rule:
    names = tuple(choices)
    return Rule(f"one of {', '.join(names)}", names.__contains__, "|".join(names))


def option(
    heading: str, default: object, help: str, rule: Rule | None = None, metavar: str | None = None
) -> Any:
    """A field, which --help lists under `heading`. None, for "not given", passes every rule."""
    metavar = metavar or (rule.metavar if rule else None)
    about = {"heading": heading, "help": help, "rule": rule, "metavar": metavar}
    return field(default=default, metadata=about)


def check(options: Any) -> None:
    for each in fields(options):
        value, rule = getattr(options, each.name), each.metadata["rule"]
        if rule and value is not None:
            require(options, each.name, rule.holds(value), rule.text)


def require(options: object, name: str, holds: bool, rule: str) -> None:
    if not holds:
        raise HalographError(f"{flag(name)} must be {rule}, not {getattr(options, name)!r}.")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
