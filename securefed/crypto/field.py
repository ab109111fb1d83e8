"""Arithmetic on vectors modulo primes, for Shamir's secret sharing.

Totals can be hundreds of bits wide, but NumPy is fast only on 64-bit words. So each integer is held as its remainders
modulo several primes below 2**32, which is called a residue number system. Each prime's row is shared and added
separately, and the Chinese remainder theorem gives the integer back.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.integers import Buffer, Integers
from securefed.crypto.stream import draw_below
from securefed.errors import ProtocolError

Residues = NDArray[np.uint32]  # indexed [prime, value]

# A coefficient of size under 2**31 times a 16-bit number is under 2**47, so float64 can add 64 such terms exactly.
_EXACT_TERMS = 64
_BLOCK_CELLS = 1 << 15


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
        sums = np.zeros((len(self.primes), length), np.uint64)
        step = max(_BLOCK_CELLS // (length or 1), 1)  # short vectors are handled many at a time
        for start in range(0, len(seeds), step):
            drawn = self.random_each(seeds[start : start + step], length)
            sums += drawn[0] if len(drawn) == 1 else drawn.sum(axis=0, dtype=np.uint64)
        for start in range(0, len(shares), step):
            given = self.parse_each(shares[start : start + step], length)
            sums += given[0] if len(given) == 1 else given.sum(axis=0, dtype=np.uint64)
        return self.reduce(sums)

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

    def reduce(self, sums: NDArray[np.uint64]) -> Residues:
        return _mod(sums, self._moduli).astype(np.uint32)

    def from_integers(self, values: Integers) -> Residues:
        """Return the integers' remainders modulo each prime, by Horner's rule on their 32-bit digits."""
        # The top word carries the sign.
        residues = _mod(values.words[-1].view(np.int64), self._moduli.view(np.int64)).view(np.uint64)
        for word in values.words[-2::-1]:
            for digit in (word >> 32, word & 0xFFFFFFFF):
                residues <<= 32
                residues |= digit
                residues = _mod(residues, self._moduli)
        return residues.astype(np.uint32)

    def to_integers(self, residues: Residues, bits: int) -> Integers:
        """Recover signed integers of this width from their remainders, by Garner's algorithm."""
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

        The result is indexed [point, prime, value]. No wanted point may be a known one.
        """
        # Interpolation is a matrix product. Splitting each value into 16-bit halves keeps the product exact in float64,
        # so that BLAS can do it.
        is_small = len(known) * len(wanted) * len(self.primes) <= _BLOCK_CELLS
        find_coefficients = _cached_coefficients if is_small else Field._coefficients
        coefficients = find_coefficients(self, tuple(known), tuple(wanted))
        moduli = self._moduli[:, :, None].astype(np.float64)
        rows, length = len(known), values[0].shape[1]
        result = np.empty((len(wanted), len(self.primes), length), np.uint32)
        step = max(512, _BLOCK_CELLS // (rows * len(self.primes)))
        for start in range(0, length, step):
            halves = np.empty((len(self.primes), 2 * rows, min(step, length - start)), np.uint32)
            for index, row in enumerate(values):
                halves[:, index] = row[:, start : start + step]
            np.right_shift(halves[:, :rows], 16, out=halves[:, rows:])
            halves[:, :rows] &= 0xFFFF
            digits = halves.view(np.int32).astype(np.float64)
            first, *rest = (
                _float_mod(
                    coefficients[:, :, term : term + _EXACT_TERMS] @ digits[:, term : term + _EXACT_TERMS], moduli
                )
                for term in range(0, 2 * rows, _EXACT_TERMS)
            )
            sums = _float_mod(sum(rest, first), moduli) if rest else first
            result[:, :, start : start + step] = sums.swapaxes(0, 1)
        return result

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

    def _coefficients(self, known: tuple[int, ...], wanted: tuple[int, ...]) -> NDArray[np.float64]:
        """Return the matrix that `interpolate` applies to the values' low 16 bits and then to their high 16 bits.

        Each entry is the representative that is nearest to 0, which keeps the products small enough for float64.
        """
        basis, primes = self._lagrange_basis(known, wanted), self._moduli[:, :, None]
        coefficients = np.concatenate([basis, (basis << 16) % primes], axis=2).astype(np.float64)
        return np.asarray(coefficients - primes * (coefficients > primes / 2))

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


def _float_mod(values: NDArray[np.float64], moduli: NDArray[np.float64]) -> NDArray[np.float64]:
    """Reduce whole floats modulo the primes, in place.

    This is exact, because the quotient of two integers below 2**53 never rounds up to a whole number.
    """
    multiples = values / moduli
    np.floor(multiples, out=multiples)
    multiples *= moduli
    values -= multiples
    return values


def _products(factors: NDArray[np.uint64], primes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Multiply along the last axis, modulo each prime."""
    product = np.ones(factors.shape[:2], np.uint64)
    for column in factors.transpose(2, 0, 1):
        product = product * column % primes
    return product


@lru_cache(maxsize=64)
def _inverses(primes: tuple[int, ...], span: int) -> NDArray[np.uint64]:
    """Tabulate 1/x modulo each prime, for x from -span to span. The entry for 0 is 1, so that a product skips it."""
    return np.array([[pow(x, -1, prime) if x else 1 for x in range(-span, span + 1)] for prime in primes], np.uint64)
