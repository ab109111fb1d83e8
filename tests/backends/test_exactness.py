"""Every backend against Python's rational arithmetic, bit for bit."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed.backends.ckks import Limbs
from tests.support import exact_total, quick, slow


def assert_exact(total, expected):
    assert list(total.exact) == expected
    assert total.value.tobytes() == np.array([float(value) for value in expected]).tobytes()


@pytest.mark.parametrize("most_sites", [12, *slow([100])])
@settings(max_examples=12)
@given(
    data=st.data(),
    length=st.integers(0, 20),
    grid=st.sampled_from([(1e15, 2.0**-64), (2.0**20, 2.0**-32), (100.0, 1.0), (2.0**200, 2.0**-100)]),
    weighted=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_random_sums(backend, most_sites, data, length, grid, weighted, seed):
    sites = data.draw(st.integers(3, most_sites))
    (bound, step), generator = grid, np.random.default_rng(seed)
    weights = generator.uniform(0, 1, sites).tolist() if weighted else None
    rows = generator.uniform(-bound, bound, (sites, length)) * 2.0 ** -generator.integers(0, 90, (sites, length))
    total = sf.secure_sum(rows, backend, weights, bound=bound, resolution=step)
    assert_exact(total, exact_total(rows.tolist(), weights, Fraction(step)))


@pytest.mark.parametrize("sites", [3, 4, 16, *slow([64], [100])])
def test_every_value_at_the_bound(backend, sites):
    aggregator = sf.SecureAggregator(range(sites), backend)
    for value in (1e15, -1e15):
        assert_exact(aggregator.sum(np.full((sites, 33), value)), [sites * Fraction(value)] * 33)


@pytest.mark.parametrize("name", ["plaintext", *slow(["paillier"], ["ckks"])])
def test_headroom_for_a_thousand_sites(name):
    total = sf.secure_sum(np.tile([1e15, -1e15, 1e-9], (1000, 1)), quick(name))
    assert_exact(total, exact_total([[1e15, -1e15, 1e-9]] * 1000))


@pytest.mark.parametrize("name", ["paillier", "ckks"])
def test_lengths_around_a_ciphertexts_capacity(name):
    aggregator = sf.SecureAggregator(range(3), quick(name))
    job = aggregator.study.job(sf.Encoding(), 0)
    capacity = 4096 // Limbs.of(job).count if name == "ckks" else (2048 - 32) // job.bits
    for length in (capacity - 1, capacity, capacity + 1, 2 * capacity, 2 * capacity + 1):
        rows = np.random.default_rng(length).choice([-1e15, 1e15, 0.1], (3, length))
        assert_exact(aggregator.sum(rows), exact_total(rows.tolist()))


def test_cases_that_the_libraries_get_wrong_on_their_own(backend):
    aggregator = sf.SecureAggregator(range(3), backend)
    assert aggregator.sum([593, 0.1641340916202469, 0]).value == 593 + 0.1641340916202469
    assert aggregator.sum([np.zeros(3, np.int64)] * 3).value.tobytes() == bytes(24)
    heavy = aggregator.sum([9.5, 100.25, 4000.0], weights=[250_000] * 3)
    assert (heavy.value, heavy.weight, heavy.mean) == (1_027_437_500, 750_000, 4109.75 / 3)
    mixed = aggregator.sum([[1e9, 1e-6]] * 3)
    assert mixed.value[0] == 3e9
    assert abs(mixed.value[1] - 3e-6) <= mixed.error_bound + math.ulp(3e-6)
    assert aggregator.sum([np.empty((0, 4))] * 3).value.shape == (0, 4)


def test_the_whole_range_of_float64(backend):
    total = sf.secure_sum([1e300, 1e-290, -1e300], backend, bound=1e300, resolution=1e-300)
    assert total.value == pytest.approx(1e-290, rel=1e-9, abs=0)
