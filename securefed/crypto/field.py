"""Vectorised arithmetic modulo a product of primes below 2**32: a residue number system."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.crypto.stream import Stream
from securefed.errors import ProtocolError
from securefed.integers import Integers

Residues = NDArray[np.uint32]  # indexed [prime, value]

# A coefficient below 2**31 in size times 16 bits is below 2**47, so float64 adds 64 such terms exactly.
_EXACT_TERMS = 64
_BLOCK_CELLS = 1 << 16


@dataclass(frozen=True)
class Field:
    """One prime field for each prime. Together they hold one integer modulo the primes' product."""

    primes: tuple[int, ...]

    @staticmethod
    @cache
    def holding(bits: int) -> Field:
        """Take the largest primes below 2**32 until their product reaches 2**bits."""
        odd = np.arange(3, 1 << 16, 2)
        primes: list[int] = []
        candidate = 2**32 - 1
        while math.prod(primes) < 1 << bits:
            if (candidate % odd).all():
                primes.append(candidate)
            candidate -= 2
        return Field(tuple(primes))

    def random(self, seed: bytes, length: int) -> Residues:
        return Stream(seed).below(self.primes, length)

    def parse(self, data: bytes, length: int) -> Residues:
        size = 4 * len(self.primes) * length
        if len(data) != size:
            raise ProtocolError(f"expected a share of {size} bytes but got {len(data)}")
        residues = np.frombuffer(data, "<u4").reshape(len(self.primes), length)
        if (residues.max(axis=1, initial=0) >= self.primes).any():
            raise ProtocolError("a share holds a number outside the field")
        return residues

    def reduce(self, sums: NDArray[np.uint64]) -> Residues:
        return np.array([_mod(row, prime) for row, prime in zip(sums, self.primes, strict=True)], np.uint32)

    def from_integers(self, values: Integers) -> Residues:
        rows = [*values.digits(32).astype(np.uint32), values.is_negative().astype(np.uint32)]
        places = [*(1 << offset for offset in range(0, values.bits, 32)), -(1 << values.bits)]
        matrices = np.array([[[place % prime for place in places]] for prime in self.primes], np.uint64)
        return self._product(matrices, [row[None] for row in rows]).reshape(len(self.primes), len(values))

    def to_integers(self, residues: Residues, bits: int) -> Integers:
        """Invert `from_integers` by Garner's algorithm."""
        offset = 1 << bits - 1  # makes every value non-negative
        mixed_radix: list[NDArray[Any]] = []
        for row, prime in zip(residues, self.primes, strict=True):
            digit = _mod(row.astype(np.uint64) + offset % prime, prime)
            for lower, radix in zip(mixed_radix, self.primes, strict=False):
                digit = _mod(_mod(digit + 2 * prime - _mod(lower, prime), prime) * pow(radix, -1, prime), prime)
            mixed_radix.append(digit)
        limbs: list[NDArray[Any]] = []
        for carry, radix in zip(reversed(mixed_radix), reversed(self.primes), strict=True):
            for place, limb in enumerate(limbs):
                carry = carry + limb * radix
                limbs[place], carry = carry & 0xFFFFFFFF, carry >> 32
            limbs.append(carry)
        if any((limb >> max(bits - 32 * place, 0)).any() for place, limb in enumerate(limbs)):
            raise ProtocolError("the shares disagree: they add up to more than any total can be")
        shifted = Integers.from_digits([limb.view(np.int64) for limb in limbs], 32, bits)
        return shifted - Integers.from_ints([offset], bits)

    def interpolate(self, known: Sequence[int], values: Sequence[Residues], wanted: Sequence[int]) -> Residues:
        """Evaluate at `wanted` the polynomials of least degree that take `values` at the points `known`.

        The result is indexed [point, prime, value]. No wanted point may be a known one.
        """
        return self._product(self._lagrange_basis(known, wanted), values)

    def _product(self, matrices: NDArray[np.uint64], rows: Sequence[Residues]) -> Residues:
        """Return each prime's matrix times the rows, exactly, through float64 BLAS, as [output, prime, value].

        A row has residues for each prime, or one set for all.
        """
        low, primes = matrices.astype(np.int64), np.array(self.primes)[:, None, None]
        halves = np.stack([low, (low << 16) % primes], axis=3).reshape(*low.shape[:2], 2 * len(rows))
        coefficients = np.where(halves > primes // 2, halves - primes, halves).astype(np.float64)
        (sets, length), terms = rows[0].shape, range(0, 2 * len(rows), _EXACT_TERMS)
        result = np.empty((low.shape[1], len(self.primes), length), np.uint32)
        step = max(512, _BLOCK_CELLS // (len(rows) * len(self.primes)))
        buffer = np.empty((sets, 2 * len(rows), min(step, length)))
        for start in range(0, length, step):
            digits = buffer[:, :, : min(step, length - start)]
            for index, row in enumerate(rows):
                halfwords = row[:, start : start + step].view("<u2")
                digits[:, 2 * index], digits[:, 2 * index + 1] = halfwords[:, 0::2], halfwords[:, 1::2]
            first, *rest = (
                (coefficients[:, :, term : term + _EXACT_TERMS] @ digits[:, term : term + _EXACT_TERMS]).astype(
                    np.int64
                )
                for term in terms
            )
            for index, (sums, prime) in enumerate(zip(sum(rest, first), self.primes, strict=True)):
                result[:, index, start : start + step] = _mod(sums, prime)
        return result

    def _lagrange_basis(self, known: Sequence[int], wanted: Sequence[int]) -> NDArray[np.uint64]:
        """Return [prime, w, k]: the product over j ≠ k of (wanted[w] - known[j]) / (known[k] - known[j])."""
        span, primes = max([*known, *wanted]) - min([*known, *wanted]), np.array(self.primes, np.uint64)[:, None]
        inverse, gaps = _inverses(self.primes, span), np.subtract.outer(np.array(wanted, np.int64), known)
        weights = _products(inverse[:, np.subtract.outer(known, known) + span], primes)
        nodal = _products((gaps % primes.astype(np.int64)[:, :, None]).astype(np.uint64), primes)
        moduli = primes[:, :, None]
        return np.asarray(nodal[:, :, None] * weights[:, None, :] % moduli * inverse[:, gaps + span] % moduli)


def _mod(values: NDArray[Any], prime: int) -> NDArray[Any]:
    # NumPy vectorises floor division by a scalar, but not the remainder.
    multiples = values // prime
    multiples *= prime
    return np.subtract(values, multiples, out=multiples)  # type: ignore[no-any-return]


def _products(factors: NDArray[np.uint64], primes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Multiply along the last axis."""
    product = np.ones(factors.shape[:2], np.uint64)
    for column in np.moveaxis(factors, 2, 0):
        product = product * column % primes
    return product


@lru_cache(maxsize=64)
def _inverses(primes: tuple[int, ...], span: int) -> NDArray[np.uint64]:
    """Tabulate 1/x for x from -span to span, with 1 at 0 so that products can run over the diagonal."""
    return np.array([[pow(x, -1, prime) if x else 1 for x in range(-span, span + 1)] for prime in primes], np.uint64)
