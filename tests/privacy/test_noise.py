"""The accountant, the sampler and the size of the noise, each against an independent answer."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import securefed as sf
from securefed.crypto.stream import Stream
from securefed.privacy.accounting import cost_of, epsilon_of
from securefed.privacy.mechanism import Mechanism
from securefed.privacy.sampler import MOST_SCALE, discrete_gaussian
from tests.privacy.support import DELTA

ORDERS = 1 + np.geomspace(1e-2, 1e5, 3000)


@pytest.fixture(scope="module")
def reference():
    return pytest.importorskip("dp_accounting")


def drawn(scale, size):
    return discrete_gaussian(Stream(bytes(32)), scale, size)


@pytest.mark.parametrize("delta", [1e-3, 1e-6, 1e-10])
@pytest.mark.parametrize("epsilons", [[0.1], [1], [4], [20], [0.5] * 6, [0.2, 1, 3]])
def test_the_accountant_agrees_with_dp_accounting(reference, epsilons, delta):
    costs, accountant = [cost_of(epsilon, delta) for epsilon in epsilons], reference.rdp.RdpAccountant(ORDERS)
    for cost in costs:
        accountant.compose(reference.GaussianDpEvent((2 * cost) ** -0.5))
    assert epsilon_of(sum(costs), delta) == pytest.approx(accountant.get_epsilon(delta), rel=1e-5)


@given(st.floats(1e-3, 1e12), st.floats(1e-30, 1e-4))
def test_a_budget_never_comes_back_as_more_than_was_asked(epsilon, delta):
    assert epsilon * (1 - 1e-6) <= epsilon_of(cost_of(epsilon, delta), delta) <= epsilon


@pytest.mark.parametrize("epsilon", [0.1, 1, 4])
@pytest.mark.parametrize(("sites", "min_sites", "colluders", "honest"), [(10, 10, None, 6), (5, 4, 0, 4), (7, 5, 2, 3)])
def test_a_total_has_little_more_noise_than_a_curator_needs(reference, epsilon, sites, min_sites, colluders, honest):
    privacy = sf.Privacy(epsilon, DELTA, sensitivity=2.5, colluders=colluders)
    total = sf.secure_sum([np.zeros(5000)] * sites, privacy=privacy, min_sites=min_sites)
    least = 2.5 * reference.gaussian_mechanism.get_sigma_gaussian(epsilon, DELTA) * math.sqrt(sites / honest)
    assert least < total.noise_std < 1.12 * least
    assert total.value.std() == pytest.approx(total.noise_std, rel=0.04)


@given(st.floats(1e-100, 1e100), st.floats(1e-15, 1e11), st.integers(1, 1000), st.integers(1, 10**9))
def test_the_scale_pays_for_the_rounding_and_fits_the_sampler(sensitivity, cost, honest, length):
    mechanism = Mechanism(sensitivity, cost, honest, length)
    assert (sensitivity / mechanism.step + math.sqrt(length)) ** 2 / (2 * honest * mechanism.scale**2) <= cost
    assert 16 <= mechanism.scale <= MOST_SCALE


@pytest.mark.parametrize("scale", [1, 2, 3, 16])
def test_each_integer_is_drawn_as_often_as_it_should_be(scale):
    values, reach = np.arange(-40 * scale, 40 * scale + 1), 4 * scale
    chances = np.bincount(np.clip(values, -reach, reach) + reach, np.exp(-((values / scale) ** 2) / 2))
    counts = np.bincount(np.clip(drawn(scale, 400_000), -reach, reach) + reach)
    assert stats.chisquare(counts, chances / chances.sum() * counts.sum()).pvalue > 1e-3


@pytest.mark.parametrize("scale", [10**6 + 1, 3 * 2**40, MOST_SCALE])
def test_wide_noise_is_normal_down_to_its_last_bits(scale):
    noise = drawn(scale, 100_000)
    assert stats.kstest(noise / scale, "norm").pvalue > 1e-3
    assert stats.chisquare(np.bincount(noise % 64)).pvalue > 1e-3
    assert abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.015


@pytest.mark.peers
@pytest.mark.parametrize("scale", [1, 16, 2**24])
def test_the_sampler_agrees_with_opendp(scale):
    dp = pytest.importorskip("opendp.prelude")
    dp.enable_features("contrib")
    space = dp.vector_domain(dp.atom_domain(T="i64")), dp.l2_distance(T="i64")
    theirs = dp.m.make_gaussian(*space, float(scale))([0] * 100_000)
    counts = [np.bincount(np.clip(2 * np.array(own) // scale, -6, 6) + 6) for own in (theirs, drawn(scale, 100_000))]
    assert stats.chi2_contingency(np.compress(counts[0], counts, axis=1)).pvalue > 1e-6  # theirs takes no seed
