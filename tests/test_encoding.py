import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from securefed import Encoding, InputError, StudyError

GRIDS = [
    Encoding(),
    Encoding(2**20, 2**-32),
    Encoding(100, 1),
    Encoding(2**61, 1),
    Encoding(1e3, 1e-3),
    Encoding(1e60, 1e-40),
    Encoding(1e300, 1e-300),
]
finite = st.floats(allow_nan=False, allow_infinity=False)


def steps(encoding, values, weight=1):
    return encoding.encode([np.asarray(values)], encoding.bits(1), Fraction(weight)).to_ints()


def assert_rounded_once_or_refused(encoding, value, weight):
    product = Fraction(value) * Fraction(weight)
    if abs(product) > encoding.bound:
        with pytest.raises(InputError, match="bound"):
            steps(encoding, [value], weight)
    else:
        assert steps(encoding, [value], weight) == [round(product / encoding.step)]


@settings(max_examples=2000)
@given(
    st.sampled_from(GRIDS),
    finite | st.floats(-100, 100) | st.integers(-800, 800).map(lambda k: k / 8),
    st.just(1) | finite.map(abs) | st.floats(0, 3) | st.integers(0, 2**70),
)
def test_a_value_is_the_exact_product_rounded_once(encoding, value, weight):
    assert_rounded_once_or_refused(encoding, value, weight)


@given(st.sampled_from(GRIDS), st.integers(-(2**63), 2**64 - 1), st.integers(0, 2**70) | st.floats(0, 3))
def test_integers_too_long_for_a_float_keep_every_digit(encoding, value, weight):
    assert_rounded_once_or_refused(encoding, value, weight)


@pytest.mark.parametrize("weight", [0.1, 1 / 3, 3, 250_000, 7e-5])
def test_products_that_round_to_a_tie_in_float64(weight):
    values = (np.arange(-2000, 2000) + 0.5) / weight
    assert steps(Encoding(1e6, 1), values, weight) == [round(Fraction(x) * Fraction(weight)) for x in values]


def test_the_default_mixes_huge_and_tiny_values():
    encoding, values = Encoding(), [1e15, -1e15, 1e-9, 123456.789e-14]
    for value, count in zip(values, steps(encoding, values), strict=True):
        assert abs(count * encoding.step - Fraction(value)) <= encoding.error_bound(1) <= 1e-15


def test_the_bound_applies_to_the_exact_product():
    assert 0.1 * 10.0 == 1.0 < Fraction(0.1) * 10
    with pytest.raises(InputError, match="bound"):
        steps(Encoding(1), [0.1], 10)
    with pytest.raises(InputError, match="bound"):
        steps(Encoding(), [math.nextafter(1e15, math.inf)])


def test_numbers_that_float64_cannot_hold_stay_exact():
    wide = Encoding(10**30, 2**-70)
    assert steps(wide, np.array([2**64 - 1], np.uint64)) == [(2**64 - 1) << 70]
    assert steps(wide, np.array([-(2**63), 2**53 + 1])) == [-(2**133), (2**53 + 1) << 70]
    assert steps(wide, [10**30, Fraction(1, 4), Decimal("0.5")]) == [10**30 << 70, 2**68, 2**69]
    long = np.longdouble(1) + np.finfo(np.longdouble).eps
    assert steps(wide, [long]) == [round(Fraction(*long.as_integer_ratio()) * 2**70)]


def test_blocks_join_up():
    values = np.arange(50_000.0)
    assert Encoding(1e6, 1).encode([values[:7], values[7:]], 30).to_ints() == list(range(50_000))


@pytest.mark.parametrize("weight", [0, 1, 0.3])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, Decimal("NaN")])
def test_values_that_are_not_finite_are_refused(value, weight):
    with pytest.raises(InputError, match="NaN or infinite"):
        steps(Encoding(), [1.0, value], weight)


@pytest.mark.parametrize("setting", ["bound", "resolution"])
@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf, "1", None, 10**400])
def test_impossible_settings_are_refused(setting, value):
    with pytest.raises(StudyError, match=setting):
        Encoding(**{setting: value})


@given(st.sampled_from(GRIDS), st.integers(1, 1000))
def test_the_width_holds_every_site_at_the_bound(encoding, sites):
    assert sites * steps(encoding, [encoding.bound])[0] < 2 ** (encoding.bits(sites) - 1)
