"""Reads and writes sizes as people write them: 7e9, 7B, 1.4T, 1,300,000."""

import math
import re
from decimal import Decimal
from typing import SupportsFloat

from sl_tracker.errors import InputError

_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_POWERS |= {"thousand": 3, "million": 6, "bn": 9, "billion": 9, "trillion": 12}
_SIZE = re.compile(r"\+?(\d[\d.,_'’ ]*|\.\d+)(e[+-]?\d{1,3})? ?([a-z]*)")
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,_'’ ])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
_UNGROUPED = re.compile(r"(\d*)(?:[.,](\d*))?")
_LONGEST = 64
# Full-width forms and the minus sign become ASCII. Unicode's NFKC is not used, since it reads 10⁹ as 109.
_AS_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {ord("−"): ord("-")}


def parse_size(size: str | SupportsFloat) -> float:
    """Read a positive, finite number from a number or from text such as "124M"."""
    try:
        value = parse_number(size) if isinstance(size, str) else float(size)
    except (TypeError, OverflowError):
        value = math.nan
    if isinstance(size, bool) or not 0 < value < math.inf:
        raise InputError(f"a size must be a positive, finite number such as 7e9 or 7B, not {size!r}")
    return value


def parse_number(text: str, decimal: str = "") -> float:
    """Read any number, with optional digit groups and a suffix.

    `decimal` is the decimal mark, if the numbers around this one show it. Without it "1,300" is refused.
    """
    cleaned = " ".join(text.translate(_AS_ASCII).lower().split())
    sign, cleaned = ("-", cleaned[1:]) if cleaned.startswith("-") else ("", cleaned)
    match = _SIZE.fullmatch(cleaned) if len(cleaned) <= _LONGEST else None
    digits = _plain_digits(match[1].strip(), match[3].upper(), decimal, text) if match else None
    if match is None or digits is None or match[3] not in _POWERS:
        raise InputError(f"{text[:_LONGEST]!r} is not a number; write it like 7e9, 7B, 1.4T or 1,300,000")
    # Decimal keeps "1.1B" exactly equal to 1.1e9.
    return float(Decimal(sign + digits + (match[2] or "")).scaleb(_POWERS[match[3]]))


def _plain_digits(digits: str, suffix: str, decimal: str, text: str) -> str | None:
    grouped, ungrouped = _GROUPED.fullmatch(digits), _UNGROUPED.fullmatch(digits)
    if grouped and ungrouped:
        mark = grouped[2]
        # Even beside decimal commas, "1.125B" is as likely to have been typed in English.
        if (mark == "," and not decimal) or (mark == "." and decimal == "," and suffix):
            whole, fraction = digits.replace(mark, ""), digits.replace(mark, ".").rstrip("0").rstrip(".")
            raise InputError(
                f"{text!r} could mean {whole}{suffix} or {fraction}{suffix}; "
                "write it without the separator, or with another number of decimals"
            )
        if mark == (decimal or "."):
            grouped = None
    if grouped:
        return f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}"
    return f"{ungrouped[1] or 0}.{ungrouped[2] or 0}" if ungrouped else None


def format_size(value: float) -> str:
    """Show three significant digits, such as "124M" or "1.4T", which `parse_size` reads back.

    Infinity is the open end of an interval, and is shown as "no limit".
    """
    if value == math.inf:
        return "no limit"
    rounded = float(f"{value:.3g}")
    for suffix, unit in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if unit <= abs(rounded) < 1e15:
            return f"{rounded / unit:.3g}{suffix}"
    return f"{rounded:.3g}".replace("e+", "e")
