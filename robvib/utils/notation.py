"""Parses and formats norms, numbers and lists in command-line notation."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from robvib.utils.errors import RobvibError, build_unknown_name_error

NORMS = ("Linf", "L2", "L1")
# Without a budget, Linf distances below this are written as a fraction of 255.
MAX_FRACTIONAL_DISTANCE = 0.05


def parse_norm(text: str) -> str:
    for norm in NORMS:
        if str(text).lower() == norm.lower():
            return norm
    raise build_unknown_name_error("norm", str(text), NORMS)


def parse_number(text: str | float) -> float:
    """Parse a decimal such as `0.3` or a fraction such as `8/255`."""
    try:
        numerator, _, denominator = str(text).partition("/")
        return float(Fraction(float(numerator)) / Fraction(float(denominator or 1)))
    except ValueError, ZeroDivisionError, OverflowError:
        raise RobvibError(f"{text!r} is not a number such as 0.3 or 8/255") from None


def parse_epsilon(norm: str, eps: str | float) -> float:
    """Parse `eps`, on the pixel scale 0 to 1, and check that it is in range for `norm`."""
    try:
        # Rounded so that 8/255 and its printed decimal are the same epsilon.
        value = round(parse_number(eps), 12)
    except RobvibError as error:
        raise RobvibError(f"eps {error}") from None
    if value < 0:
        raise RobvibError(f"eps {eps} is negative")
    if parse_norm(norm) == "Linf" and value > 1:
        raise RobvibError(f"Linf eps {eps} exceeds the pixel range 0 to 1; try {eps}/255")
    return value


def format_epsilon(eps: float) -> str:
    """Return a decimal such as `0.3`, or a fraction such as `8/255` if only that is exact."""
    decimal, levels = f"{eps:.6g}", f"{255 * eps:.4g}"
    is_exact = abs(float(levels) - 255 * eps) < 1e-8
    return f"{levels}/255" if is_exact and abs(float(decimal) - eps) > 1e-11 else decimal


def select_denominator(norm: str, epsilons: Sequence[float], typical_distance: float = 1) -> int:
    """Return 255 if `format_epsilon` writes most `epsilons` like `8/255`, and otherwise 1.

    Without `epsilons`, it is 255 if `typical_distance` is small.
    """
    fraction_count = sum("/" in format_epsilon(eps) for eps in epsilons)
    is_small = not epsilons and typical_distance < MAX_FRACTIONAL_DISTANCE
    return 255 if norm == "Linf" and (is_small or 2 * fraction_count > len(epsilons)) else 1


def format_distance(distance: float, denominator: int = 1, digits: int = 3) -> str:
    """Return `0.00208`, or `0.531/255` if `denominator` (see `select_denominator`) is 255."""
    text = f"{distance * denominator:.{digits}g}"
    return f"{text}/{denominator}" if denominator != 1 and 0 < abs(distance) < math.inf else text


def as_list(value: Any, split: bool = True) -> list[Any]:
    """Convert None, a scalar or a sequence to a list. With `split`, split a string at commas."""
    if isinstance(value, str) and split:
        return [item.strip() for item in value.split(",") if item.strip()]
    if value is None:
        return []
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple | range) else [value]
