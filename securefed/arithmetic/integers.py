"""Vectors of signed integers of any fixed width, held as rows of 64-bit words.

Exact totals often need more than 64 bits. Python's own integers would be too slow for millions of values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed import threads
from securefed.errors import ProtocolError

Buffer = bytes | memoryview
Words = NDArray[np.uint64]
Terms = Callable[[slice], Iterable[tuple[Words, bool]]]
"""For a block of positions, yields that block of each vector, together with whether to subtract it."""

_BLOCK = 1 << 16  # words that stay in the processor's cache


def word_count(bits: int) -> int:
    """Return how many 64-bit words hold an integer of this width."""
    return -(-bits // 64)


@dataclass(frozen=True, eq=False)
class Integers:
    """A vector of integers from -2**(bits-1) to 2**(bits-1) - 1. Adding and subtracting wrap modulo 2**bits.

    Masks rely on that wrapping. A real total never wraps, because the width is chosen to hold it.

    `words[k, i]` is word k of integer i, with the least significant word first. The integers are in two's complement,
    and the top word is sign-extended.
    """

    words: Words
    bits: int

    @classmethod
    def wrap(cls, words: Words, bits: int) -> Integers:
        """Make integers from these words, which are reduced modulo 2**bits in place."""
        if spare := -bits % 64:
            top = words[-1].view(np.int64)
            top <<= spare
            top >>= spare
        return cls(words, bits)

    @classmethod
    def from_ints(cls, values: Iterable[int], bits: int) -> Integers:
        count = word_count(bits)
        mask = (1 << 64 * count) - 1
        data = b"".join((int(value) & mask).to_bytes(8 * count, "little") for value in values)
        return cls.wrap(np.frombuffer(data, "<u8").reshape(-1, count).T.copy(), bits)

    def to_ints(self) -> list[int]:
        data, size = self.words.T.tobytes(), 8 * len(self.words)
        return [int.from_bytes(data[i : i + size], "little", signed=True) for i in range(0, len(data), size)]

    @classmethod
    def zeros(cls, length: int, bits: int) -> Integers:
        return cls(np.zeros((word_count(bits), length), np.uint64), bits)

    @classmethod
    def from_bytes(cls, data: Buffer, length: int, bits: int) -> Integers:
        """Read `length` integers that `to_bytes` wrote. Raise `ProtocolError` if the size is wrong."""
        return cls.total([data], length, bits)

    @classmethod
    def total(cls, vectors: Iterable[Buffer], length: int, bits: int) -> Integers:
        """Add up vectors that are each given as the bytes that `to_bytes` wrote."""
        first, *others = [words_of(data, length, bits) for data in vectors] or [cls.zeros(length, bits).words]

        def terms(block: slice) -> Iterator[tuple[Words, bool]]:
            return ((other[:, block], False) for other in others)

        return combined(first, bits, len(others), lambda start: terms)

    def to_bytes(self) -> bytes:
        """Write the integers at a fixed width, so that the number of bytes reveals nothing about their values."""
        return bytes(self.to_buffer())

    def to_buffer(self) -> memoryview:
        """Return the bytes of `to_bytes`, as a view and without a copy."""
        return buffer_of(self.words.astype("<u8", copy=False))

    @classmethod
    def from_digits(cls, digits: Sequence[NDArray[np.int64]], width: int, bits: int) -> Integers:
        """Return the sum of digits[k] * 2**(k * width). A digit may be negative or too large, and is then carried."""
        words = np.zeros((word_count(bits), len(digits[0])), np.uint64)
        carry = np.zeros(words.shape[1], np.int64)
        for place, offset in enumerate(range(0, bits, width)):
            if place < len(digits):
                carry += digits[place]
            digit = (carry & ((1 << width) - 1)).view(np.uint64)
            carry >>= width
            word, shift = divmod(offset, 64)
            words[word] |= digit << shift
            if shift + width > 64 and word + 1 < len(words):
                words[word + 1] |= digit >> (64 - shift)
        return cls.wrap(words, bits)

    def digits(self, width: int) -> NDArray[np.int64]:
        """Cut each integer, modulo 2**bits, into unsigned digits of `width` bits. Row 0 is the least significant."""
        rows = []
        for offset in range(0, self.bits, width):
            word, shift = divmod(offset, 64)
            digit = self.words[word] >> shift
            if shift + width > 64 and word + 1 < len(self.words):
                digit |= self.words[word + 1] << (64 - shift)
            rows.append(digit & ((1 << min(width, self.bits - offset)) - 1))
        return np.array(rows).view(np.int64)

    def to_floats(self, exponent: int = 0) -> NDArray[np.float64]:
        """Return each integer times 2**exponent, correctly rounded."""
        floats = np.empty(len(self))

        def convert(span: slice) -> None:
            for block in _blocks(self.words, span):
                floats[block] = Integers(self.words[:, block], self.bits)._rounded(exponent)

        threads.over_positions(convert, len(self), 8 if len(self.words) == 1 else 64 * len(self.words))
        return floats

    def _rounded(self, exponent: int) -> NDArray[np.float64]:
        if len(self.words) == 1:
            return np.asarray(np.multiply(self.words[0].view(np.int64), 2.0**exponent, dtype=np.float64))
        negative = self.is_negative()
        words = np.where(negative, add_words(np.zeros_like(self.words), self.words, subtract=True), self.words)
        # Keep the leading 63 or 64 bits, and set the last of them if any lower bit is set. That shorter number rounds
        # to the same float as the whole one.
        used = words != 0
        top = np.maximum((used * np.arange(len(words))[:, None]).max(axis=0), 1)
        column = np.arange(len(self))
        high, low = words[top, column], words[top - 1, column]
        length = np.minimum(np.frexp(high.astype(np.float64))[1], 64).astype(np.uint64)
        leading = (high << (64 - length)) | (low >> length)
        leading |= ((low << (64 - length)) != 0) | (used.any(axis=0) & (used.argmax(axis=0) < top - 1))
        power = 64 * (top - 1) + length.astype(np.int64) + exponent
        sizes = np.ldexp(leading.astype(np.float64), power.astype(np.int32))
        return np.asarray(np.where(negative, -sizes, sizes))

    def is_negative(self) -> NDArray[np.bool_]:
        negative: NDArray[np.bool_] = self.words[-1].view(np.int64) < 0
        return negative

    def __len__(self) -> int:
        return int(self.words.shape[1])

    def __add__(self, other: Integers) -> Integers:
        return Integers.wrap(add_words(self.words.copy(), other.words), self.bits)

    def __sub__(self, other: Integers) -> Integers:
        return Integers.wrap(add_words(self.words.copy(), other.words, subtract=True), self.bits)

    def __repr__(self) -> str:
        return f"<{len(self)} integers of {self.bits} bits>"


def add_words(total: Words, other: Words, subtract: bool = False) -> Words:
    """Add `other` to `total` in place, or subtract it, with carries from each word to the next."""
    operation = np.subtract if subtract else np.add
    carry = None
    for place, (word, operand) in enumerate(zip(total, other, strict=True)):
        overflows = []
        terms = [operand] if carry is None else [operand, carry]
        for term in terms:
            if place < len(total) - 1:
                overflows.append(word < term if subtract else ~word < term)
            operation(word, term, out=word)
        carry = np.logical_or.reduce(overflows) if overflows else None
    return total


def combined(words: Words, bits: int, count: int, terms_from: Callable[[int], Terms]) -> Integers:
    """Return `words` with `count` vectors added or subtracted.

    Each thread takes a span of the positions, and calls `terms_from` with the span's start. It then goes through the
    span block by block.
    """
    result = np.empty(words.shape, np.uint64)

    def combine(span: slice) -> None:
        terms = terms_from(span.start)
        for block in _blocks(words, span):
            total, so_far = result[:, block], words[:, block]
            for term, subtract in terms(block):
                if len(words) == 1:  # there are no carries, so one operation can both copy and add
                    operation = np.subtract if subtract else np.add
                    operation(so_far, term, out=total)
                else:
                    total[:] = so_far
                    add_words(total, term, subtract)
                so_far = total
            total[:] = so_far
            Integers.wrap(total, bits)

    threads.over_positions(combine, words.shape[1], 4 * len(words) * (count + 1))
    return Integers(result, bits)


def _blocks(words: Words, span: slice) -> Iterator[slice]:
    return threads.blocks(span, max(1, _BLOCK // len(words)))


def buffer_of(array: NDArray[Any]) -> memoryview:
    """Return an array's bytes, without a copy if the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def view_of(data: Buffer, length: int, bits: int) -> Integers:
    """Read integers like `Integers.from_bytes`, but without copying them or reducing them modulo 2**bits."""
    return Integers(words_of(data, length, bits), bits)


def words_of(data: Buffer, length: int, bits: int) -> Words:
    """Return the words in a vector's bytes, without copying them or reducing them modulo 2**bits."""
    count = word_count(bits)
    if len(data) != 8 * count * length:
        raise ProtocolError(
            f"a vector of integers is damaged: expected {8 * count * length} bytes, but got {len(data)}"
        )
    return np.frombuffer(data, "<u8").reshape(count, length)
