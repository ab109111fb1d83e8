"""Exact arithmetic on arrays of integers that are too wide for a machine word.

An integer is held as its remainder modulo each of a few primes. Sums and products then work prime by prime, in NumPy's
own types, and the Chinese remainder theorem gives the integer back at the end. Only that final integer has to be
smaller than half the product of the primes. Whatever wraps around on the way does no harm.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.integers import Buffer
from securefed.crypto.stream import Stream
from securefed.errors import ProtocolError
from securefed.forking import cached_property

PRIMES = 16777213, 16777199, 16777183, 16777153, 16777141, 16777139, 16777127
"""The largest primes below 2**24."""
RESIDUE_BYTES = 3
EXACT_TERMS = 128
"""A float64 holds the sum of this many products exactly, if each factor is at most 2**23 in size."""

Residues = NDArray[np.int32]
"""An array whose first axis runs over the primes. Up to 127 may be added with `+`, but `*` would overflow."""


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
        return np.zeros((self.size, *shape), np.int32)

    def of(self, whole_numbers: NDArray[Any]) -> Residues:
        """Return the residues of whole numbers. They may be floats of any size, or Python's integers."""
        return np.array([whole_numbers % prime for prime in self.primes]).astype(np.int32)

    def reduced(self, values: NDArray[Any]) -> Residues:
        """Bring sums or differences of residues back below their primes. The values are overwritten."""
        for of_prime, prime in zip(values, self.primes, strict=True):
            multiples = of_prime // prime  # NumPy divides by a scalar several times faster than it does `%`
            multiples *= prime
            of_prime -= multiples
        return values.astype(np.int32, copy=False)

    def times(self, left: Residues, right: Residues) -> Residues:
        return self.reduced(np.multiply(left, right, dtype=np.int64))

    def halved(self, values: Residues) -> Residues:
        """Return [prime, row]: the residues that give these when they are doubled."""
        return self.times(values, (np.array(self.primes, np.int32)[:, None] + 1) // 2)

    def inner_products(self, left: Residues, right: Residues) -> Residues:
        """Return [prime, a, b]: the inner product of the vector `left[prime, a]` with `right[prime, b]`."""
        products = np.zeros((self.size, left.shape[1], right.shape[1]), np.int64)
        for total, of_left, of_right, prime in zip(products, left, right, self.primes, strict=True):
            for number, start in enumerate(range(0, left.shape[2], EXACT_TERMS), start=1):
                terms = slice(start, start + EXACT_TERMS)
                left_floats = _nearest_to_zero(of_left[:, terms], prime)
                right_floats = left_floats if right is left else _nearest_to_zero(of_right[:, terms], prime)
                total += (left_floats @ right_floats.T).astype(np.int64)
                if number % 1000 == 0:  # an int64 has room for 1,023 numbers of 53 bits
                    total %= prime
        return self.reduced(products)

    def random(self, seed: bytes, *shape: int) -> Residues:
        """Expand a seed into uniformly random residues."""
        drawn = Stream(seed).below([prime << 8 for prime in self.primes], math.prod(shape))
        drawn >>= 8
        return drawn.view(np.int32).reshape(self.size, *shape)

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
        words = values.astype(np.uint32, order="C").reshape(-1)
        planes = np.empty((RESIDUE_BYTES, len(words)), np.uint8)
        for plane in planes:
            plane[:] = words  # keeps the lowest byte
            words >>= 8
        return planes.tobytes()

    def from_bytes(self, data: Buffer, *shape: int) -> Residues:
        if len(data) != self.bytes_for(*shape):
            raise ProtocolError(
                f"a party sent damaged data: expected {self.bytes_for(*shape):,} bytes, but got {len(data):,}"
            )
        low, middle, high = np.frombuffer(data, np.uint8).reshape(RESIDUE_BYTES, self.size, math.prod(shape))
        words = high.astype(np.int32)
        for plane in (middle, low):
            words <<= 8
            words |= plane
        if (words.max(axis=1, initial=0) >= self.primes).any():
            raise ProtocolError("a party sent damaged data: a residue is not below its prime")
        return words.reshape(self.size, *shape)


def _nearest_to_zero(residues: NDArray[np.int32], prime: int) -> NDArray[np.float64]:
    """Subtract the prime from each residue that has its highest bit set, so that none is over 2**23 in size."""
    nearest = residues >> 23
    nearest *= -prime
    nearest += residues
    return nearest.astype(float)
