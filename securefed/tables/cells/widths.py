"""Matches a number that a person typed, such as 99.9, with what a float of fewer than eight bytes made of it."""

from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from securefed.array_types import Flags

_UNLIKELY_DIGITS = 8
"""A value with so many significant digits is not one that was measured and happens to lie beside a code."""
_SAS_BYTES = range(3, 8)


def is_among(values: NDArray[np.float64], numbers: Iterable[float], width: int = 8) -> Flags:
    """Mark the values that stand for one of the numbers.

    Args:
        width: The bytes of the column's floats, if its type tells. Two bytes make 99.875 of 99.9, but in a wider
            column 99.875 is a value of its own.
    """
    forms = [form for number in numbers for form in (number, _narrowed(number, width), *_widened_forms(number))]
    return np.isin(values, forms)


def as_typed(value: float) -> float:
    """Return the short number that a value such as 0.10000000149 stands for, or else the value itself."""
    for digits in (3, 5, 6):
        short = float(f"{value:.{digits}g}")
        if value in _widened_forms(short):
            return short
    return value


@lru_cache(maxsize=4096)
def _widened_forms(number: float) -> frozenset[float]:
    """Collect what the number looks like after it was stored narrowly, and then widened or written as text."""
    single = _narrowed(number, 4)
    forms = {_narrowed(number, 2), *(float(f"{single:.{digits}g}") for digits in range(_UNLIKELY_DIGITS, 18))}
    # SAS saves space by cutting off a double's last bytes.
    forms.update(_cut_off(number, length) for length in _SAS_BYTES)
    fewest_digits = max(_UNLIKELY_DIGITS, _digits(number) + 1)
    return frozenset(form for form in forms if _digits(form) >= fewest_digits)


def _narrowed(number: float, width: int) -> float:
    with np.errstate(over="ignore", under="ignore"):
        narrow = float(np.array(number, f"f{width}"))
    return narrow if 0 < abs(narrow) < np.inf else number


def _cut_off(number: float, length: int) -> float:
    return float(np.frombuffer(np.array(number, ">f8").tobytes()[:length].ljust(8, b"\0"), ">f8")[0])


def _digits(number: float) -> int:
    return len(Decimal(repr(float(number))).normalize().as_tuple().digits)
