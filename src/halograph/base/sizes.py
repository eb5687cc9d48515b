"""Sizes and rates as people write them, such as 16G."""

import math
import re
from numbers import Real

from halograph.base.errors import HalographError

_AMOUNT = r"([0-9]{1,15}(?:\.[0-9]{1,15})?) ?([kKmMgGtT]?)"


def read_bytes(amount: str | float, option: str) -> int:
    """1G is 2^30."""
    text = f"{amount:.0f}" if isinstance(amount, Real) else str(amount)
    return int(_read(text, "(?:i?B)?", 1024, f"{option} must be bytes, as in 512M or 16G"))


def describe_bytes(size: float) -> str:
    power = min(int(math.log2(max(size, 1))) // 10, 4)
    unit = ("B", "KiB", "MiB", "GiB", "TiB")[power]
    return f"{size / 1024**power:,.{min(power, 1)}f} {unit}"


def read_rate(text: str, option: str) -> float:
    """Bits a second. 1G is 10^9."""
    return _read(text, "(?:bit|bit/s|bps)?", 1000, f"{option} must be bits a second, as in 10G")


def _read(text: str, unit: str, base: int, rule: str) -> float:
    found = re.fullmatch(_AMOUNT + unit, text.strip())
    if not found or not float(found[1]):
        raise HalographError(f"{rule}, and above 0, not {text!r}.")
    return float(found[1]) * float(base ** ["", *"KMGT"].index(found[2].upper()))
