"""Paillier encryption of packed integers, with the randomiser of Damgård, Jurik and Nielsen.

Only phe's keys and raw integer decryption are used: its float encoding sends exponents in clear.
"""

from __future__ import annotations

import math
import os
import secrets
from collections.abc import Iterable, Sequence
from concurrent import futures
from contextlib import suppress
from functools import cached_property, lru_cache

import gmpy2
import phe
from phe.util import getprimeover

from securefed.errors import ProtocolError, StudyError

_WINDOW = 8  # bits of exponent per table row: one byte


def generate_keys(bits: int) -> tuple[bytes, bytes]:
    """Return the public key n ‖ hⁿ mod n², and the secret key p ‖ q."""
    primes: list[int] = []
    while True:
        p = getprimeover(bits // 2)
        # With p ≡ q ≡ 3 (mod 4) and gcd(p-1, q-1) = 2, the units of Jacobi symbol 1 form a cyclic group.
        if p % 4 != 3 or (p * p).bit_length() != bits:
            continue
        if q := next((q for q in primes if math.gcd(p - 1, q - 1) == 2), None):
            break
        primes.append(p)
    n, size = p * q, bits // 8
    h = -(secrets.randbelow(n) ** 2) % n
    return _join([n], size) + _join([gmpy2.powmod(h, n, n * n)], 2 * size), _join([p, q], size // 2)


class PublicKey:
    """Encrypts and adds. A ciphertext is a big-endian number of fixed width."""

    def __init__(self, data: bytes, bits: int) -> None:
        self.size = bits // 8
        self.n = gmpy2.mpz.from_bytes(data[: self.size])
        self._modulus = self.n * self.n
        self._base = gmpy2.mpz.from_bytes(data[self.size :])
        # A base of ±1 would leave every ciphertext without randomness.
        sound = 1 < self._base < self._modulus - 1 and gmpy2.gcd(self._base, self.n) == 1
        if len(data) != 3 * self.size or self.n.bit_length() != bits or not sound:
            raise StudyError(f"the key holder's key is no Paillier key of {bits} bits; make it again")

    @staticmethod
    @lru_cache(maxsize=2)
    def load(data: bytes, bits: int) -> PublicKey:
        """Reuse the table of powers, which is public and slow to build."""
        return PublicKey(data, bits)

    def encrypt(self, plaintexts: Iterable[int]) -> bytes:
        return _join(map(self._encrypt, plaintexts), 2 * self.size)

    def add(self, left: Sequence[int], right: Sequence[int]) -> bytes:
        return _join((a * b % self._modulus for a, b in zip(left, right, strict=True)), 2 * self.size)

    def parse(self, data: bytes, count: int) -> list[int]:
        if len(data) != 2 * self.size * count:
            raise ProtocolError(f"expected {2 * self.size * count} bytes of ciphertext but got {len(data)}")
        ciphertexts = _split(data, 2 * self.size)
        if not all(0 < ciphertext < self._modulus for ciphertext in ciphertexts):
            raise ProtocolError("a ciphertext is outside the key's range")
        return ciphertexts

    def decrypt(self, ciphertexts: Iterable[int], secret: bytes) -> list[int]:
        """Use every core. These powers take milliseconds; the products of encryption are too short for threads."""
        primes = [int(prime) for prime in _split(secret, self.size // 2)]
        if len(primes) != 2 or math.prod(primes) != self.n:
            raise ProtocolError("the key holder's secret key does not belong to the study's public key")
        key = phe.PaillierPrivateKey(phe.PaillierPublicKey(int(self.n)), *primes)
        numbers = list(map(int, ciphertexts))
        # Python refuses a pool once the main thread has ended.
        with suppress(RuntimeError), futures.ThreadPoolExecutor(os.cpu_count(), initializer=_release_gil) as pool:
            return list(pool.map(key.raw_decrypt, numbers))
        return list(map(key.raw_decrypt, numbers))

    def _encrypt(self, plaintext: int) -> int:
        """Multiply 1 + mn by hⁿ to a random exponent half as long as n, with one table entry per byte of it."""
        entries = [row[byte] for row, byte in zip(self._powers, secrets.token_bytes(self.size // 2), strict=True)]
        factors, terms = zip(*entries, strict=True)
        product: int = 1 + sum(terms, plaintext) % self.n * self.n
        for first, second in zip(factors[::2], factors[1::2], strict=True):
            product = product * (first * second) % self._modulus
        return product

    @cached_property
    def _powers(self) -> list[list[tuple[int, int]]]:
        """Hold each power as (a, c), for a·(1 + cn) mod n² with a and c below n.

        Factors of the form 1 + cn multiply by adding their c. That leaves only a, which is half as long as the power.
        """
        n, rows = self.n, []
        carry, base = divmod(self._base, n)
        base_inverse = gmpy2.invert(base, n)
        base_term = carry * base_inverse % n
        for _ in range(self.size // 2):
            row, inverse = [], 1
            factor, term = gmpy2.mpz(1), gmpy2.mpz(0)
            for _ in range(1 << _WINDOW):
                row.append((factor, term))
                carry, factor = divmod(factor * base, n)
                inverse = inverse * base_inverse % n
                term = (term + base_term + carry * inverse) % n
            rows.append(row)
            base, base_inverse, base_term = factor, inverse, term
        return rows


def pack(values: Sequence[int], width: int, n: int) -> int:
    """Return the sum of values[k] * 2**(k * width), modulo n. Signed slots add with no offset to track."""
    half = 1 << width - 1
    return int((gmpy2.pack([value + half for value in values], width) - _halves(len(values), width)) % n)


def unpack(plaintext: int, count: int, width: int, n: int) -> list[int]:
    shifted = (plaintext + _halves(count, width)) % n
    if shifted >> count * width:
        raise ProtocolError("a ciphertext decrypted to noise: it is damaged or was made under another key")
    half = 1 << width - 1
    # The leading 1 keeps slots that are 0 from being dropped.
    return [int(slot) - half for slot in gmpy2.unpack(shifted | 1 << count * width, width)[:count]]


def _release_gil() -> None:
    gmpy2.get_context().allow_release_gil = True  # for this thread alone


def _halves(count: int, width: int) -> int:
    return ((1 << count * width) - 1) // ((1 << width) - 1) << width - 1


def _join(numbers: Iterable[int], size: int) -> bytes:
    return b"".join(number.to_bytes(size, "big") for number in numbers)


def _split(data: bytes, size: int) -> list[int]:
    return [gmpy2.mpz.from_bytes(data[start : start + size]) for start in range(0, len(data), size)]
