"""Markdown tables."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def listed(numbers: Iterable[float], form: str) -> str:
    """A figure per worker, in one cell."""
    return " / ".join(format(number, form) for number in numbers)
