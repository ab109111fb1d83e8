"""Paillier encryption of packed integers, in the faster variant of Damgård, Jurik and Nielsen.

A plaintext m is encrypted as (1 + mn) · Hʳ mod n², where H is part of the public key and r is random. Multiplying two
ciphertexts adds their plaintexts.

From the library phe we use only prime generation and raw decryption. Its encoding of floats sends exponents
unencrypted.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterable, Sequence
from functools import lru_cache

import gmpy2
import phe
from phe.util import getprimeover

from securefed import threads
from securefed.errors import ProtocolError, StudyError
from securefed.forking import cached_property

_WINDOW = 8  # bits of exponent per table row: one byte


def generate_keys(bits: int) -> tuple[bytes, bytes]:
    """Return a new public key, which is n followed by H = hⁿ mod n², and its secret key, which is p followed by q."""
    primes: list[int] = []
    while True:
        p = getprimeover(bits // 2)
        # With p ≡ q ≡ 3 (mod 4) and gcd(p-1, q-1) = 2, the units of Jacobi symbol 1 form a cyclic group.
        if p % 4 != 3 or (p * p).bit_length() != bits:
            continue
        q = next((earlier for earlier in primes if math.gcd(p - 1, earlier - 1) == 2), None)
        if q is not None:
            break
        primes.append(p)
    n, size = p * q, bits // 8
    h = -(secrets.randbelow(n) ** 2) % n
    public = _join([n], size) + _join([gmpy2.powmod(h, n, n * n)], 2 * size)
    return public, _join([p, q], size // 2)


class PublicKey:
    """A key with which to encrypt and to add. Each ciphertext is stored as a big-endian number of fixed width."""

    def __init__(self, data: bytes, bits: int) -> None:
        self.size = bits // 8
        self.n = gmpy2.mpz.from_bytes(data[: self.size])
        self._modulus = self.n * self.n
        self._base = gmpy2.mpz.from_bytes(data[self.size :])
        # A base of ±1 would leave every ciphertext without randomness.
        is_sound = 1 < self._base < self._modulus - 1 and gmpy2.gcd(self._base, self.n) == 1
        if len(data) != 3 * self.size or self.n.bit_length() != bits or not is_sound:
            raise StudyError(
                f"the key holder's key is not a Paillier key of {bits} bits; check key_bits, or make a key with "
                "`securefed keygen NAME --key-holder paillier`"
            )

    @staticmethod
    @lru_cache(maxsize=2)
    def load(data: bytes, bits: int) -> PublicKey:
        """Return the key from a cache, because its table of powers is slow to build. The table is public."""
        return PublicKey(data, bits)

    def encrypt(self, plaintexts: Iterable[int]) -> bytes:
        return _join(map(self._encrypt, plaintexts), 2 * self.size)

    def add(self, left: Sequence[int], right: Sequence[int]) -> bytes:
        return _join((a * b % self._modulus for a, b in zip(left, right, strict=True)), 2 * self.size)

    def parse(self, data: bytes, count: int) -> list[int]:
        """Read `count` ciphertexts, and check their size and range."""
        if len(data) != 2 * self.size * count:
            raise ProtocolError(
                f"a Paillier ciphertext is damaged: expected {2 * self.size * count} bytes, but got {len(data)}"
            )
        ciphertexts = _split(data, 2 * self.size)
        if not all(0 < ciphertext < self._modulus for ciphertext in ciphertexts):
            raise ProtocolError("a Paillier ciphertext is damaged: it is outside the key's range")
        return ciphertexts

    def decrypt(self, ciphertexts: Iterable[int], secret: bytes) -> list[int]:
        """Decrypt with the key holder's secret key, on all cores.

        Each decryption takes milliseconds, so threads pay off. The steps of encryption are too short for that.
        """
        primes = [int(prime) for prime in _split(secret, self.size // 2)]
        if len(primes) != 2 or math.prod(primes) != self.n:
            raise ProtocolError(
                "the key holder's secret key does not belong to the study's public key; use the key file from which "
                "the study was made"
            )
        key = phe.PaillierPrivateKey(phe.PaillierPublicKey(int(self.n)), *primes)

        def decrypt_one(ciphertext: int) -> int:
            with gmpy2.context(allow_release_gil=True):
                return int(key.raw_decrypt(int(ciphertext)))

        return list(threads.in_order(decrypt_one, ciphertexts))

    def _encrypt(self, plaintext: int) -> int:
        """Return (1 + mn) · Hʳ mod n². The random r is half as long as n, and each byte of it picks one table entry."""
        entries = [row[byte] for row, byte in zip(self._powers, secrets.token_bytes(self.size // 2), strict=True)]
        factors, terms = zip(*entries, strict=True)
        product: int = 1 + sum(terms, plaintext) % self.n * self.n
        for first, second in zip(factors[::2], factors[1::2], strict=True):
            product = product * (first * second) % self._modulus
        return product

    @cached_property
    def _powers(self) -> list[list[tuple[int, int]]]:
        """A table of the powers of H: row i, column b holds H to the power b · 256ⁱ.

        Each power is stored as a pair (a, c), meaning a · (1 + cn) mod n², with a and c below n. Factors of the form 1
        + cn are multiplied by adding their c. So only the a need real multiplications, and they are half as long as the
        powers.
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
    """Put several signed integers into one plaintext: the sum of values[k] · 2**(k · width), modulo n.

    Adding such plaintexts adds the values slot by slot, with no offset that depends on how many were added.
    """
    half = 1 << width - 1
    return int((gmpy2.pack([value + half for value in values], width) - _halves(len(values), width)) % n)


def unpack(plaintext: int, count: int, width: int, n: int) -> list[int]:
    """Read `count` signed integers back from a plaintext, or a sum of plaintexts, that `pack` made."""
    shifted = (plaintext + _halves(count, width)) % n
    if shifted >> count * width:
        raise ProtocolError("a ciphertext decrypted to noise: it is damaged or was made under another key")
    half = 1 << width - 1
    # gmpy2 would drop leading slots that are 0, so a 1 is put above them.
    return [int(slot) - half for slot in gmpy2.unpack(shifted | 1 << count * width, width)[:count]]


def _halves(count: int, width: int) -> int:
    """Return the packed number that has 2**(width - 1) in each slot. Adding it makes every slot non-negative."""
    return ((1 << count * width) - 1) // ((1 << width) - 1) << width - 1


def _join(numbers: Iterable[int], size: int) -> bytes:
    return b"".join(number.to_bytes(size, "big") for number in numbers)


def _split(data: bytes, size: int) -> list[int]:
    return [gmpy2.mpz.from_bytes(data[start : start + size]) for start in range(0, len(data), size)]
