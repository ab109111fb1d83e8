import random
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from securefed import ProtocolError
from securefed.arithmetic.integers import Integers


def wrapped(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


@st.composite
def vectors(draw, count=1):
    bits = draw(st.sampled_from([2, 63, 64, 65, 128, 129]) | st.integers(2, 400))
    # Sums of a few powers of two give the long carries and the rounding ties that random bits never do.
    sparse = st.lists(st.tuples(st.sampled_from([-1, 1]), st.integers(0, bits)), max_size=3).map(
        lambda terms: sum(sign << power for sign, power in terms)
    )
    number = (sparse | st.integers(-(2**bits), 2**bits)).map(lambda value: wrapped(value, bits))
    length = draw(st.integers(0, 6))
    return bits, *(draw(st.lists(number, min_size=length, max_size=length)) for _ in range(count))


@given(vectors(2))
def test_arithmetic_is_pythons_modulo_the_width(case):
    bits, left, right = case
    a, b = Integers.from_ints(left, bits), Integers.from_ints(right, bits)
    assert (a + b).to_ints() == [wrapped(x + y, bits) for x, y in zip(left, right, strict=True)]
    assert (a - b).to_ints() == [wrapped(x - y, bits) for x, y in zip(left, right, strict=True)]
    assert Integers.from_bytes(a.to_bytes(), len(left), bits).to_ints() == left


@given(vectors(2), st.integers(1, 61))
def test_sums_of_digits_carry_to_the_sum(case, width):
    bits, left, right = case
    digits = Integers.from_ints(left, bits).digits(width) - Integers.from_ints(right, bits).digits(width)
    expected = [wrapped(x - y, bits) for x, y in zip(left, right, strict=True)]
    assert Integers.from_digits(list(digits), width, bits).to_ints() == expected


@given(vectors(), st.integers(-500, 500))
def test_floats_are_correctly_rounded(case, exponent):
    bits, values = case
    expected = [float(value * Fraction(2) ** exponent) for value in values]
    assert Integers.from_ints(values, bits).to_floats(exponent).tolist() == expected


@pytest.mark.parametrize("top", range(54, 260))
def test_a_far_lower_bit_breaks_a_rounding_tie(top):
    tie = 2**top + 2 ** (top - 53)
    values = [tie, tie + 1, tie - 1, -tie - 1, 2**top - 1]
    assert np.array_equal(Integers.from_ints(values, 262).to_floats(), [float(value) for value in values])


@pytest.mark.parametrize("bits", [57, 119, 300])
def test_stretches_join_up(bits, monkeypatch):
    monkeypatch.setattr("securefed.arithmetic.integers._BLOCK", 16)
    generator, half = random.Random(bits), 2 ** (bits - 1)
    rows = [[generator.randrange(-half, half) for _ in range(50)] for _ in range(3)]
    expected = [(sum(column) + half) % 2**bits - half for column in zip(*rows, strict=True)]
    total = Integers.total([Integers.from_ints(row, bits).to_buffer() for row in rows], 50, bits)
    assert (total.to_ints(), total.to_floats().tolist()) == (expected, list(map(float, expected)))


def test_bytes_of_the_wrong_size_are_refused():
    with pytest.raises(ProtocolError, match="16 bytes"):
        Integers.from_bytes(bytes(15), 2, 64)
