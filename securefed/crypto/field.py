"""Arithmetic on vectors modulo primes, for Shamir's secret sharing.

Totals can be hundreds of bits wide, but NumPy is fast only on 64-bit words. So each integer is held as its remainders
modulo several primes below 2**32, which is called a residue number system. Each prime's row is shared and added
separately, and the Chinese remainder theorem gives the integer back.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial, reduce
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed import threads
from securefed.arithmetic.encoding import Floats
from securefed.arithmetic.integers import Buffer, Integers, word_count
from securefed.crypto.stream import draw_below
from securefed.errors import ProtocolError
from securefed.forking import cached_property

Residues = NDArray[np.uint32]  # indexed [prime, value]

# A coefficient of size under 2**31 times a 16-bit number is under 2**47, so float64 can add 64 such terms exactly.
_EXACT_TERMS = 64
# Smaller blocks would fit the processor's cache better, but threads would then queue for the interpreter lock.
_BLOCK_CELLS = 1 << 16


@dataclass(frozen=True)
class Field:
    """The integers modulo a product of primes, as one prime field for each of them."""

    primes: tuple[int, ...]

    @staticmethod
    @cache
    def holding(bits: int) -> Field:
        """Return a field for integers of this width: the largest primes below 2**32, until their product suffices."""
        odd = np.arange(3, 1 << 16, 2)
        primes: list[int] = []
        candidate = 2**32 - 1
        while math.prod(primes) < 1 << bits:
            if (candidate % odd).all():
                primes.append(candidate)
            candidate -= 2
        return Field(tuple(primes))

    def random(self, seed: Buffer, length: int) -> Residues:
        """Expand a seed into a uniformly random vector."""
        return np.asarray(self.random_each([seed], length)[0])

    def random_each(self, seeds: Sequence[Buffer], length: int) -> Residues:
        """Expand each seed into a uniformly random vector. The result is indexed [seed, prime, value]."""
        return draw_below(seeds, self.primes, length)

    def total(self, seeds: Sequence[Buffer], shares: Sequence[Buffer], length: int) -> Residues:
        """Add up shares, of which some are given as seeds and the others as bytes."""
        cells = len(self.primes) * length
        step = max(_BLOCK_CELLS // (cells or 1), 1)  # short vectors are handled many at a time
        batches = [
            partial(read, items[start : start + step], length)
            for read, items in ((self.random_each, seeds), (self.parse_each, shares))
            for start in range(0, len(items), step)
        ]
        subtotals = []

        def add(span: slice) -> None:
            # Each vector is added as soon as it has been drawn or checked, while it is still in the cache.
            sums = np.zeros((len(self.primes), length), np.uint64)
            for read in batches[span]:
                vectors = read()
                sums += vectors[0] if len(vectors) == 1 else vectors.sum(axis=0, dtype=np.uint64)
            subtotals.append(sums)

        threads.over_positions(add, len(batches), 4 * cells)
        return _mod(reduce(np.add, subtotals), self._moduli).astype(np.uint32)

    def parse(self, data: Buffer, length: int) -> Residues:
        """Read one share of `length` values from its bytes."""
        return np.asarray(self.parse_each([data], length)[0])

    def parse_each(self, shares: Sequence[Buffer], length: int) -> Residues:
        """Read shares from their bytes, and check their size and range. The result is indexed [share, prime, value]."""
        size = 4 * len(self.primes) * length
        if wrong := [len(share) for share in shares if len(share) != size]:
            raise ProtocolError(f"a party sent damaged data: expected a share of {size} bytes, but got {wrong[0]}")
        data = shares[0] if len(shares) == 1 else b"".join(shares)
        residues = np.frombuffer(data, "<u4").reshape(len(shares), len(self.primes), length)
        if residues.max(initial=0) >= min(self.primes) and (residues >= self._moduli).any():
            raise ProtocolError("a share is damaged: it holds a number outside the field")
        return residues

    def from_integers(self, values: Integers) -> Residues:
        """Return the integers' remainders modulo each prime."""
        words = values.words.astype("<u8", copy=False)
        residues = np.empty((len(self.primes), len(values)), np.uint32)
        place_values = _place_values(self.primes, len(words))

        def convert(span: slice) -> None:
            for block in threads.blocks(span, max(_BLOCK_CELLS // len(self.primes), 1)):
                # An integer is the sum of its 16-bit digits times their place values. The top digit has the sign.
                by_word = np.ascontiguousarray(words[:, block]).view("<u2").reshape(len(words), -1, 4)
                digits = by_word.swapaxes(1, 2).astype(np.float64, order="C").reshape(4 * len(words), -1)
                digits[-1] = by_word[-1, :, -1].view("<i2")
                _multiply(place_values, digits, self._moduli.astype(np.float64), out=residues[:, block])

        threads.over_positions(convert, len(values), 32 * len(self.primes))
        return residues

    def to_integers(self, residues: Residues, bits: int) -> Integers:
        """Recover signed integers of this width from their remainders."""
        words = np.empty((word_count(bits), residues.shape[1]), np.uint64)

        def convert(span: slice) -> None:
            for block in threads.blocks(span, max(_BLOCK_CELLS // len(self.primes), 1)):
                words[:, block] = self._by_garners_algorithm(residues[:, block], bits).words

        threads.over_positions(convert, residues.shape[1], 64 * len(self.primes))
        return Integers(words, bits)

    def _by_garners_algorithm(self, residues: Residues, bits: int) -> Integers:
        offset = 1 << bits - 1  # makes every value non-negative
        # First find each value's digits in the mixed radix of the primes.
        digits = _mod(residues + self._residues_of(offset), self._moduli)
        for done, inverses in enumerate(self._radix_inverses, start=1):
            moduli = self._moduli[done:]
            digits[done:] = _mod(_mod(digits[done:] + 2 * moduli - digits[done - 1], moduli) * inverses, moduli)
        # Then multiply those out into 32-bit limbs.
        limbs: list[NDArray[Any]] = []
        for carry, radix in zip(digits[::-1], reversed(self.primes), strict=True):
            for place, limb in enumerate(limbs):
                carry = carry + limb * radix
                limbs[place], carry = carry & 0xFFFFFFFF, carry >> 32
            limbs.append(carry)
        if any((limbs[place] >> max(bits - 32 * place, 0)).any() for place in range(bits // 32, len(limbs))):
            raise ProtocolError(
                "the shares disagree: they give a total larger than any valid one, so a party sent a faulty share"
            )
        shifted = Integers.from_digits([limb.view(np.int64) for limb in limbs], 32, bits)
        return shifted - Integers.from_ints([offset], bits)

    def interpolate(self, known: Sequence[int], values: Sequence[Residues], wanted: Sequence[int]) -> Residues:
        """Evaluate at `wanted` the polynomials of least degree that take `values` at the points `known`.

        An item of `values` is one vector, or a group of vectors indexed [point, prime, value]. The result is such a
        group. No wanted point may be a known one.
        """
        # Interpolation is a matrix product. Splitting each value into 16-bit halves keeps the product exact in float64,
        # so that BLAS can do it.
        is_small = len(known) * len(wanted) * len(self.primes) <= _BLOCK_CELLS
        find_coefficients = _cached_coefficients if is_small else Field._coefficients
        coefficients = find_coefficients(self, tuple(known), tuple(wanted))
        moduli = self._moduli[:, :, None].astype(np.float64)
        groups = [item if item.ndim == 3 else item[None] for item in values]
        rows, length = len(known), groups[0].shape[2]
        result = np.empty((len(wanted), len(self.primes), length), np.uint32)

        def evaluate(span: slice) -> None:
            for primes, block in self._tiles(span, max(_BLOCK_CELLS // rows, 512)):
                halves = _halves([group[:, primes, block] for group in groups])
                _multiply(coefficients[primes], halves, moduli[primes], out=result[:, primes, block].swapaxes(0, 1))

        threads.over_positions(evaluate, length, 16 * len(self.primes) * (rows + len(wanted)))
        return result

    def _tiles(self, span: slice, cells: int) -> Iterator[tuple[slice, slice]]:
        """Cut a span of a vector into tiles of about so many cells. Yield each tile's primes and its positions.

        NumPy is fastest on a long row with one modulus, so a tile has several primes only if the span is short.
        """
        primes_at_once = max(cells // max(span.stop - span.start, 1), 1)
        return product(threads.blocks(slice(0, len(self.primes)), primes_at_once), threads.blocks(span, cells))

    @cached_property
    def _moduli(self) -> NDArray[np.uint64]:
        return np.array(self.primes, np.uint64)[:, None]

    @cached_property
    def _radix_inverses(self) -> list[NDArray[np.uint64]]:
        """For Garner's algorithm: the inverse of each prime, modulo each later prime."""
        return [
            np.array([[pow(radix, -1, prime)] for prime in self.primes[done:]], np.uint64)
            for done, radix in enumerate(self.primes[:-1], start=1)
        ]

    def _residues_of(self, number: int) -> NDArray[np.uint64]:
        return np.array([[number % prime] for prime in self.primes], np.uint64)

    def _coefficients(self, known: tuple[int, ...], wanted: tuple[int, ...]) -> Floats:
        """Return the matrix that `interpolate` applies to the values' low 16 bits and then to their high 16 bits."""
        basis, primes = self._lagrange_basis(known, wanted), self._moduli[:, :, None]
        return _nearest_to_zero(np.concatenate([basis, (basis << 16) % primes], axis=2), primes)

    def _lagrange_basis(self, known: Sequence[int], wanted: Sequence[int]) -> NDArray[np.uint64]:
        """Return the Lagrange coefficients, indexed [prime, w, k].

        Each is the product over j ≠ k of (wanted[w] - known[j]) / (known[k] - known[j]).
        """
        span, primes = max([*known, *wanted]) - min([*known, *wanted]), self._moduli
        inverse, gaps = _inverses(self.primes, span), np.subtract.outer(np.array(wanted, np.int64), known)
        weights = _products(inverse[:, np.subtract.outer(known, known) + span], primes)
        nodal = _products((gaps % primes.astype(np.int64)[:, :, None]).astype(np.uint64), primes)
        moduli = primes[:, :, None]
        return np.asarray(nodal[:, :, None] * weights[:, None, :] % moduli * inverse[:, gaps + span] % moduli)


# A site deals its shares to the same points in every sum.
_cached_coefficients = lru_cache(maxsize=256)(Field._coefficients)


def too_few_shares(found: int, needed: int) -> ProtocolError:
    return ProtocolError(f"the total cannot be opened: {found} shares are fewer than the threshold of {needed}")


def shares_disagree() -> ProtocolError:
    return ProtocolError(
        "the holders' shares disagree, so at least one holder sent a faulty reply; no total is released. Ask again, "
        "and check the holders' installations if it recurs"
    )


def _mod(values: NDArray[Any], moduli: NDArray[Any]) -> NDArray[Any]:
    # NumPy vectorises floor division by one number for each row, but not the remainder.
    multiples = values // moduli
    multiples *= moduli
    return np.subtract(values, multiples, out=multiples)  # type: ignore[no-any-return]


def _halves(groups: Sequence[Residues]) -> Floats:
    """Split groups of vectors into 16-bit halves. The result is indexed [prime, half, value], with low halves first."""
    rows = sum(map(len, groups))
    _, primes, length = groups[0].shape
    halves = np.empty((primes, 2 * rows, length))
    low, high = halves[:, :rows].swapaxes(0, 1), halves[:, rows:].swapaxes(0, 1)
    start = 0
    for group in groups:
        np.bitwise_and(group, 0xFFFF, out=low[start : start + len(group)])
        np.right_shift(group, 16, out=high[start : start + len(group)])
        start += len(group)
    return halves


def _multiply(coefficients: Floats, digits: Floats, moduli: Floats, out: Residues) -> None:
    """Write a matrix product modulo the primes into `out`. The coefficients have 31 bits, and the digits 16."""
    products = [
        coefficients[..., terms] @ digits[..., terms, :]
        for terms in threads.blocks(slice(0, coefficients.shape[-1]), _EXACT_TERMS)
    ]
    if len(products) == 1:
        _float_mod(products[0], moduli, out)
    else:
        _float_mod(np.sum([_float_mod(part, moduli, part) for part in products], axis=0), moduli, out)


@lru_cache(maxsize=64)
def _place_values(primes: tuple[int, ...], words: int) -> Floats:
    """Tabulate the powers of 2**16 modulo each prime, as coefficients for `_multiply`."""
    powers = np.array([[pow(2, 16 * place, prime) for place in range(4 * words)] for prime in primes], np.uint64)
    return _nearest_to_zero(powers, np.array(primes, np.uint64)[:, None])


def _nearest_to_zero(residues: NDArray[np.uint64], moduli: NDArray[np.uint64]) -> Floats:
    """Return each residue's representative that is nearest to 0, which keeps its products small enough for float64."""
    floats = residues.astype(np.float64)
    return np.asarray(floats - moduli * (floats > moduli / 2))


def _float_mod(values: Floats, moduli: Floats, out: NDArray[Any]) -> NDArray[Any]:
    """Reduce whole floats modulo the primes, and write the remainders into `out`.

    This is exact, because the quotient of two integers below 2**53 never rounds up to a whole number.
    """
    multiples = values / moduli
    np.floor(multiples, out=multiples)
    multiples *= moduli
    np.subtract(values, multiples, out=out, casting="unsafe")
    return out


def _products(factors: NDArray[np.uint64], primes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Multiply along the last axis, modulo each prime."""
    result = np.ones(factors.shape[:2], np.uint64)
    for column in factors.transpose(2, 0, 1):
        result = result * column % primes
    return result


@lru_cache(maxsize=64)
def _inverses(primes: tuple[int, ...], span: int) -> NDArray[np.uint64]:
    """Tabulate 1/x modulo each prime, for x from -span to span. The entry for 0 is 1, so that a product skips it."""
    return np.array([[pow(x, -1, prime) if x else 1 for x in range(-span, span + 1)] for prime in primes], np.uint64)
