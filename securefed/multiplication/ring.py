"""Exact arithmetic on arrays of integers that are too wide for a machine word.

An integer is held as its remainder modulo each of a few primes. Sums and products then work prime by prime, in NumPy's
own types, and the Chinese remainder theorem gives the integer back at the end. Only that final integer has to be
smaller than half the product of the primes. Whatever wraps around on the way does no harm.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.integers import Buffer
from securefed.crypto.stream import Stream
from securefed.errors import ProtocolError

PRIMES = 16777213, 16777199, 16777183, 16777153, 16777141, 16777139, 16777127
"""The largest primes below 2**24."""
RESIDUE_BYTES = 3
EXACT_TERMS = 128
"""A float64 holds the sum of this many products exactly, if each factor is at most 2**23 in size."""

Residues = NDArray[np.int64]
"""An array whose first axis runs over the primes."""


@dataclass(frozen=True)
class Ring:
    """The integers modulo the product of the first `size` primes."""

    size: int

    def __post_init__(self) -> None:
        if not 1 <= self.size <= len(PRIMES):
            raise ProtocolError(f"a ring has 1 to {len(PRIMES)} primes, not {self.size}")

    @property
    def primes(self) -> tuple[int, ...]:
        return PRIMES[: self.size]

    @cached_property
    def largest(self) -> int:
        """The largest size of an integer that `to_ints` can give back."""
        return math.prod(self.primes) // 2

    def zeros(self, *shape: int) -> Residues:
        return np.zeros((self.size, *shape), np.int64)

    def of(self, whole_numbers: NDArray[Any]) -> Residues:
        """Return the residues of whole numbers. They may be floats of any size, or Python's integers."""
        return np.array([whole_numbers % prime for prime in self.primes]).astype(np.int64)

    def reduced(self, values: Residues) -> Residues:
        """Bring sums, differences or products of residues back below their primes, in place."""
        for of_prime, prime in zip(values, self.primes, strict=True):
            of_prime -= of_prime // prime * prime  # NumPy divides by a scalar several times faster than it does `%`
        return values

    def inverse(self, values: Residues) -> Residues:
        """Return the multiplicative inverses, by Fermat's little theorem. No residue may be 0."""
        inverses = np.ones_like(values)
        for inverse, power, prime in zip(inverses, values.copy(), self.primes, strict=True):
            for bit in reversed(f"{prime - 2:b}"):
                if bit == "1":
                    inverse[...] = inverse * power % prime
                power[...] = power * power % prime
        return inverses

    def inner_products(self, left: Residues, right: Residues) -> Residues:
        """Return [prime, a, b]: the inner product of the vector `left[prime, a]` with `right[prime, b]`."""
        products = self.zeros(left.shape[1], right.shape[1])
        for total, of_left, of_right, prime in zip(products, left, right, self.primes, strict=True):
            left_floats, right_floats = _nearest_to_zero(of_left, prime), _nearest_to_zero(of_right, prime)
            for number, start in enumerate(range(0, left.shape[2], EXACT_TERMS), start=1):
                terms = slice(start, start + EXACT_TERMS)
                total += (left_floats[:, terms] @ right_floats[:, terms].T).astype(np.int64)
                if number % 1000 == 0:  # an int64 has room for 1,023 numbers of 53 bits
                    total %= prime
        return self.reduced(products)

    def random(self, seed: bytes, *shape: int) -> Residues:
        """Expand a seed into uniformly random residues."""
        drawn = Stream(seed).below([prime << 8 for prime in self.primes], math.prod(shape))
        return (drawn >> 8).astype(np.int64).reshape(self.size, *shape)

    def to_ints(self, values: Residues) -> NDArray[np.object_]:
        """Return the integers nearest to zero that have these residues, as Python's integers."""
        modulus = math.prod(self.primes)
        total = np.zeros(values.shape[1:], object)
        for of_prime, prime in zip(values, self.primes, strict=True):
            others = modulus // prime
            total += of_prime.astype(object) * (others * pow(others, -1, prime))
        return np.asarray((total + self.largest) % modulus - self.largest)

    def bytes_for(self, *shape: int) -> int:
        return RESIDUE_BYTES * self.size * math.prod(shape)

    def to_bytes(self, values: Residues) -> bytes:
        """Write all the low bytes, then all the middle bytes, and then all the high bytes."""
        return values.astype("<u4", order="C").view(np.uint8).reshape(-1, 4).T[:RESIDUE_BYTES].tobytes()

    def from_bytes(self, data: Buffer, *shape: int) -> Residues:
        if len(data) != self.bytes_for(*shape):
            raise ProtocolError(
                f"a party sent damaged data: expected {self.bytes_for(*shape):,} bytes, but got {len(data):,}"
            )
        low, middle, high = np.frombuffer(data, np.uint8).reshape(RESIDUE_BYTES, -1).astype(np.int32)
        return self.reduced((low | middle << 8 | high << 16).astype(np.int64).reshape(self.size, *shape))


def _nearest_to_zero(residues: NDArray[np.int64], prime: int) -> NDArray[np.float64]:
    return np.asarray(residues - float(prime) * (residues > prime // 2))
