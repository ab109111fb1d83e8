"""Turns real numbers into integers on a fixed-point grid, and back.

Secure sums add integers. So each site rounds its values to whole multiples of one public step. That is the only
rounding before the total is read, and so every backend gives the same total, whatever the order of the sites.

Values are rounded in one of two ways, which give the same integers. Python's fractions are exact for any input, but
slow. NumPy's floats are fast, and are used with care wherever they can be exact too.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from itertools import groupby
from numbers import Rational
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed import threads
from securefed.arithmetic.integers import Integers, Words, word_count
from securefed.arithmetic.nested import sliced
from securefed.errors import InputError, StudyError
from securefed.forking import cached_property

Floats = NDArray[np.float64]

DEFAULT_BOUND = 1e15
DEFAULT_RESOLUTION = 2.0**-64

_BLOCK = 1 << 16  # values are encoded this many at a time, so that temporary arrays stay in the cache
_DIGIT_BITS = 60
_WIDEST_FLOAT_PATH = 900  # bits; beyond this, counting steps in float64 could overflow


@dataclass(frozen=True)
class Encoding:
    """A fixed-point grid: which values a sum accepts, and how finely they are rounded.

    A site multiplies each value by its weight exactly, and rounds the product once to the nearest step, with ties to
    even. A wider or finer grid needs more bits, and so costs more time and traffic.

    Args:
        bound: The largest size that a weighted value may have. A larger one is refused, and never clipped.
        resolution: The step of the grid is the largest power of two that is at most this.
    """

    bound: float = DEFAULT_BOUND
    resolution: float = DEFAULT_RESOLUTION

    def __post_init__(self) -> None:
        object.__setattr__(self, "bound", _checked_setting("bound", self.bound))
        object.__setattr__(self, "resolution", _checked_setting("resolution", self.resolution))
        if self.resolution > self.bound:
            raise StudyError(
                f"resolution {self.resolution:g} is coarser than the bound {self.bound:g}; "
                "lower resolution=, or raise bound="
            )

    @property
    def exponent(self) -> int:
        """The step is 2**exponent."""
        return math.frexp(self.resolution)[1] - 1

    @cached_property
    def step(self) -> Fraction:
        return Fraction(2) ** self.exponent

    @cached_property
    def _most_steps(self) -> int:
        return math.ceil(Fraction(self.bound) / self.step)

    def bits(self, sites: int) -> int:
        """Return the width of a signed integer that holds any total of this many sites."""
        return (sites * self._most_steps).bit_length() + 1

    def error_bound(self, sites: int) -> float:
        """Return the most by which the total of this many sites can differ from the true sum."""
        return float(sites * self.step / 2)

    def encode(self, arrays: Sequence[NDArray[Any]], bits: int, weight: Fraction = Fraction(1)) -> Integers:
        """Multiply the arrays' values by the weight, and round them onto the grid as one vector of integers."""
        words = np.empty((word_count(bits), sum(array.size for array in arrays)), np.uint64)
        flats = [array.reshape(-1) for array in arrays]
        in_floats = bits <= _WIDEST_FLOAT_PATH and _is_exact_float(weight)

        def encode_span(span: slice) -> None:
            end = span.start
            for block in _blocks(sliced(flats, span.start, span.stop)):
                if in_floats and _fits_float64(block):
                    _write_sum(self._round_floats(block, float(weight)), bits, words[:, end : end + block.size])
                else:
                    words[:, end : end + block.size] = self._encode_fractions(block, bits, weight).words
                end += block.size

        threads.over_positions(encode_span, words.shape[1], 8 * len(words))
        return Integers(words, bits)

    def decode(self, total: Integers) -> Floats:
        """Turn integers on the grid back into real numbers, each rounded to the nearest float64."""
        return total.to_floats(self.exponent)

    def _encode_fractions(self, values: NDArray[Any], bits: int, weight: Fraction) -> Integers:
        """Encode by the slow way, which is exact for any kind of number."""
        factor, limit = weight / self.step, Fraction(self.bound) / self.step
        if values.dtype.kind in "iu" and factor.denominator == 1:  # Integers multiply far faster than fractions.
            steps = [value * factor.numerator for value in values.tolist()]
        else:
            steps = [exact(value) * factor for value in values]
        if max(map(abs, steps), default=0) > limit:
            raise self._past_bound()
        return Integers.from_ints(map(round, steps), bits)

    def _round_floats(self, values: NDArray[Any], weight: float) -> list[Floats]:
        """Encode by the fast way. Return one or two vectors of whole floats, whose exact sum counts the steps.

        The product of a value and the weight may need more digits than a float64 has. The second vector then holds what
        the first has lost.
        """
        with np.errstate(invalid="ignore"):
            largest = max(float(values.max()), -float(values.min()))
        if not math.isfinite(largest):
            raise _not_finite()
        if weight == 0:
            return [np.zeros(values.size)]
        half_mantissa, power = math.frexp(weight)
        # Counted in steps, a weighted value is value * mantissa * 2**shift, with the mantissa from 1 to 2.
        mantissa = 2 * half_mantissa
        shift = power - 1 - self.exponent
        limit = math.ldexp(self.bound, -self.exponent)
        with np.errstate(over="ignore", under="ignore"):
            if np.ldexp(largest, shift) > limit:
                raise self._past_bound()
            # The product is exact in float64 if the weight is a power of two. It is also exact for float32 values
            # and a weight of up to 29 bits, such as a count of examples.
            is_product_exact = mantissa == 1 or (_fits_float32(values.dtype) and (mantissa * 2**28).is_integer())
            if is_product_exact and abs(shift) < 800:
                factor = math.ldexp(mantissa, shift)
                if largest * factor > limit:
                    raise self._past_bound()
                product = np.multiply(values, factor, dtype=np.float64)
                return [np.rint(product, out=product)]
            scaled = np.ldexp(values.astype(np.float64, copy=False), shift)
            product, error = _two_product(scaled, mantissa)
        size = np.abs(product)
        if size.max() >= limit and ((size > limit) | (size == limit) & _same_sign(product, error)).any():
            raise self._past_bound()
        rounded = np.rint(product)
        # A rounded product may lie exactly between two steps although the true one does not. Its error says which
        # step is nearer.
        rest = product - rounded
        past_tie = (np.abs(rest) == 0.5) & _same_sign(rest, error)
        return [rounded, np.rint(error) + past_tie * 2 * rest]

    def _past_bound(self) -> InputError:
        return InputError(
            f"a weighted value is past the bound of {self.bound:g}; raise bound= or rescale the values",
            "past-bound",
        )


def exact(number: object) -> Fraction:
    """Return a finite real number, of any Python or NumPy type, as an exact fraction."""
    if isinstance(number, np.bool_):
        return Fraction(int(number))
    if isinstance(number, Rational) and not isinstance(number, np.timedelta64):
        # NumPy's integers, also inside a Fraction, would wrap at 64 bits.
        return Fraction(operator.index(number.numerator), operator.index(number.denominator))
    if isinstance(number, Decimal) and number.is_finite() and abs(number.adjusted()) > 10_000:
        raise InputError("a Decimal's exponent is past the bound of ±10,000; rescale the values", "past-bound")
    if not isinstance(number, float | np.floating | Decimal):
        raise InputError(f"a value is of type {type(number).__name__}, but only real numbers can be summed", "not-real")
    try:
        return Fraction(*number.as_integer_ratio())
    except (ValueError, OverflowError):
        raise _not_finite() from None


def _not_finite() -> InputError:
    return InputError("a value is NaN or infinite; drop or replace it first", "not-finite")


def _checked_setting(name: str, value: object) -> float:
    """Check `bound` or `resolution`, and return it as a float."""
    try:
        number = exact(value)
    except InputError:
        number = Fraction(0)
    if not 1e-300 <= number <= 1e300:
        shown = repr(value) if number <= 0 or isinstance(value, float) else "a number outside that range"
        raise StudyError(f"{name} must be a positive number from 1e-300 to 1e300, not {shown}")
    nearest = float(number)
    # A bound such as 10**30 is not exactly a float64. Round it up, so that a value equal to it is still accepted.
    if name == "bound":
        return math.nextafter(nearest, math.inf) if nearest < number else nearest
    return math.nextafter(nearest, 0) if nearest > number else nearest


def _blocks(arrays: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """Yield flat arrays in blocks. Long arrays are cut up, and short ones of the same dtype are joined."""
    for (_, is_short), alike in groupby(arrays, lambda array: (array.dtype, array.size <= _BLOCK)):
        flats = list(alike)
        if is_short:
            flats = [np.concatenate(flats)]
        for flat in flats:
            yield from (flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK))


def _is_exact_float(number: Fraction) -> bool:
    """Say whether a weight is exactly a float64, and small enough for `_two_product` not to overflow."""
    return number < 2**996 and float(number) == number


def _fits_float64(values: NDArray[Any]) -> bool:
    """Say whether every value can be converted to float64 without rounding."""
    if values.dtype.kind in "iu":
        return bool(values.min() >= -(2**53) and values.max() <= 2**53)
    return values.dtype.kind in "bf" and values.dtype.itemsize <= 8


def _fits_float32(dtype: np.dtype[Any]) -> bool:
    """Say whether values of this dtype have at most 24 significant bits, as a float32 has."""
    return dtype.itemsize <= (4 if dtype.kind == "f" else 2)


def _same_sign(left: Floats, right: Floats) -> NDArray[np.bool_]:
    same: NDArray[np.bool_] = (right != 0) & (np.signbit(left) == np.signbit(right))
    return same


def _two_product(values: Floats, factor: float) -> tuple[Floats, Floats]:
    """Return the rounded products and their exact rounding errors (Dekker's algorithm)."""

    def halves(number: Any) -> tuple[Any, Any]:
        spread = number * (2.0**27 + 1)
        high = spread - (spread - number)
        return high, number - high

    product = values * factor
    (high, low), (factor_high, factor_low) = halves(values), halves(factor)
    return product, high * factor_high - product + high * factor_low + low * factor_high + low * factor_low


def _write_sum(terms: Sequence[Floats], bits: int, words: Words) -> None:
    """Add vectors of whole floats exactly, and write the resulting integers into `words`."""
    if bits <= 64:
        total = words[0].view(np.int64)
        total[:] = terms[0]
        for term in terms[1:]:
            total += term.astype(np.int64)
        return
    digits = np.zeros((-(-bits // _DIGIT_BITS), terms[0].size), np.int64)
    for term in terms:
        for place in range(len(digits) - 1, 0, -1):
            unit = 2.0 ** (place * _DIGIT_BITS)
            digit = np.trunc(term / unit)
            term = term - digit * unit
            digits[place] += digit.astype(np.int64)
        digits[0] += term.astype(np.int64)
    words[:] = Integers.from_digits(list(digits), _DIGIT_BITS, bits).words
