"""Figures as text. Rounding never raises a lower bound, and never hides which of two figures is the larger."""

import math
from decimal import ROUND_FLOOR, Context, Decimal

# A float has no more.
_MOST_DIGITS = 17
_LEAST_P_VALUE = 1e-10
_TIME_UNITS = ((86_400, "days"), (3_600, "hours"), (60, "minutes"), (1, "s"))


def number(value: float | None, digits: int = 2) -> str:
    if value is None:
        return "–"
    return f"{value:.{digits + 1}g}" if _is_extreme(value, digits) else f"{value:.{digits}f}"


def duration(seconds: float) -> str:
    length, unit = next((length, unit) for length, unit in _TIME_UNITS if seconds >= 2 * length or length == 1)
    return f"{max(seconds / length, 1):,.0f} {unit}"


def floored(value: float | None, digits: int = 2) -> str:
    """For a lower bound."""
    if value is None:
        return "–"
    exact = Decimal(str(value))
    if _is_extreme(value, digits):
        return f"{float(Context(digits + 1, ROUND_FLOOR).plus(exact)):.{digits + 1}g}"
    return f"{exact.quantize(Decimal(10) ** -digits, ROUND_FLOOR):f}"


def digits_apart(lower: float | None, other: float | None) -> int:
    """The fewest digits with which a lower bound and another figure stand in their true order."""
    if lower is None or other is None or lower == other:
        return 2
    for digits in range(2, _MOST_DIGITS):
        shown, beside = float(floored(lower, digits)), float(number(other, digits))
        if shown != beside and (shown > beside) == (lower > other):
            return digits
    return _MOST_DIGITS


def apart(lower: float | None, other: float | None) -> tuple[str, str]:
    digits = digits_apart(lower, other)
    return floored(lower, digits), number(other, digits)


def interval_text(interval: tuple[float, float] | None, digits: int) -> str:
    """Of a rate, rounded outwards."""
    if interval is None:
        return ""
    scale = 10**digits
    return f"{math.floor(interval[0] * scale) / scale:.{digits}f}–{math.ceil(interval[1] * scale) / scale:.{digits}f}"


def percent(share: float) -> str:
    return f"{100 * share:.6g}%"


def share_text(lower: float, claimed: float) -> str:
    """How much of a claim is certified."""
    return f"{int(100 * lower / claimed)}%"


def rate_text(rate: float) -> str:
    return percent(float(f"{rate:.2g}")) if rate >= 1e-4 else f"{rate:.1e}".replace("e-0", "e-")


def p_text(p_value: float | None) -> str:
    return f"p < {_LEAST_P_VALUE:g}" if p_value is not None and p_value < _LEAST_P_VALUE else f"p = {p_value:.2g}"


def _is_extreme(value: float, digits: int) -> bool:
    return abs(value) >= 1e5 or 0 < abs(value) < 10**-digits
