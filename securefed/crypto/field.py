"""Vectorised arithmetic modulo a product of primes below 2**32: a residue number system."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.crypto.stream import Stream
from securefed.errors import ProtocolError
from securefed.integers import Integers

Residues = NDArray[np.uint32]  # indexed [prime, value]

# A coefficient below 2**31 in size times 16 bits is below 2**47, so float64 adds 64 such terms exactly.
_EXACT_TERMS = 64
_BLOCK_CELLS = 1 << 15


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
        stream = Stream(seed)
        residues = np.empty((len(self.primes), length), np.uint32)
        for row, prime in zip(residues, self.primes, strict=True):
            row[:] = stream.below(prime, length)
        return residues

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
        return np.array([_product(np.array([[x % p for x in places]]), rows, p)[0] for p in self.primes])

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
        result = np.empty((len(wanted), *values[0].shape), np.uint32)
        for index, prime in enumerate(self.primes):
            basis = _lagrange_basis(known, wanted, prime)
            result[:, index] = _product(basis, [value[index] for value in values], prime)
        return result


def _mod(values: NDArray[Any], prime: int) -> NDArray[Any]:
    # NumPy vectorises floor division by a scalar, but not the remainder.
    multiples = values // prime
    multiples *= prime
    return np.subtract(values, multiples, out=multiples)  # type: ignore[no-any-return]


def _product(matrix: NDArray[Any], rows: Sequence[Residues], prime: int) -> Residues:
    """Return matrix @ rows modulo the prime, exactly, through float64 BLAS."""
    low = matrix.astype(np.int64)
    halves = np.stack([low, (low << 16) % prime], axis=2).reshape(len(matrix), 2 * len(rows))
    coefficients = np.where(halves > prime // 2, halves - prime, halves).astype(np.float64)
    length = len(rows[0])
    result = np.empty((len(matrix), length), np.uint32)
    step = max(1024, _BLOCK_CELLS // len(rows))
    buffer = np.empty((2 * len(rows), min(step, length)))
    for start in range(0, length, step):
        digits = buffer[:, : min(step, length - start)]
        for row, low_half, high_half in zip(rows, digits[0::2], digits[1::2], strict=True):
            halfwords = row[start : start + step].view("<u2")
            low_half[:], high_half[:] = halfwords[0::2], halfwords[1::2]
        total, *rest = (
            (coefficients[:, first : first + _EXACT_TERMS] @ digits[first : first + _EXACT_TERMS]).astype(np.int64)
            for first in range(0, len(digits), _EXACT_TERMS)
        )
        result[:, start : start + step] = _mod(sum(rest, total), prime)
    return result


def _lagrange_basis(known: Sequence[int], wanted: Sequence[int], prime: int) -> NDArray[np.uint64]:
    """Return L[w, k], the product over j ≠ k of (wanted[w] - known[j]) / (known[k] - known[j])."""
    span = max([*known, *wanted]) - min([0, *known, *wanted])
    inverse = _inverses(prime, span)
    gaps = np.subtract.outer(np.array(wanted, np.int64), known)
    weights = _row_products(inverse[np.subtract.outer(known, known) + span], prime)
    nodal = _row_products((gaps % prime).astype(np.uint64), prime)
    basis: NDArray[np.uint64] = nodal[:, None] * weights % prime * inverse[gaps + span] % prime
    return basis


def _row_products(factors: NDArray[np.uint64], prime: int) -> NDArray[np.uint64]:
    product = np.ones(len(factors), np.uint64)
    for column in factors.T:
        product = product * column % prime
    return product


@cache
def _inverses(prime: int, span: int) -> NDArray[np.uint64]:
    """Tabulate 1/x for x from -span to span, with 1 at 0 so that products can run over the diagonal."""
    return np.array([pow(x, -1, prime) if x else 1 for x in range(-span, span + 1)], np.uint64)
