"""FedCI and CausalRFF, the benchmarks' rivals that need PyTorch, recover an easy effect."""

import numpy as np
import pytest

pytest.importorskip("torch")

from benchmarks.causal_rff import causal_rff
from benchmarks.fed_ci import fed_ci


def draw_sites(seed, rows=60):
    """The first covariate confounds, which adds about 1.7 to the arms' difference. The second changes the effect."""
    generator, sites = np.random.default_rng(seed), []
    for _ in range(2):
        covariates = generator.normal(size=(rows, 2))
        treatment = 1 * (generator.logistic(size=rows) < covariates[:, 0])
        outcome = 2 * covariates[:, 0] + treatment * true_effects(covariates) + generator.normal(0, 0.3, rows)
        sites.append((covariates, treatment, outcome))
    return sites


def true_effects(covariates):
    return 3 + 2 * covariates[:, 1]


def assert_recovered(effects, sites, largest_bias):
    """One effect for everyone would have a root PEHE of 2."""
    errors = np.concatenate([own - true_effects(site[0]) for own, site in zip(effects, sites, strict=True)])
    assert abs(errors.mean()) < largest_bias
    assert np.sqrt(np.mean(errors**2)) < 1


def test_fed_ci_recovers_the_effects_on_new_rows_and_on_training_rows():
    training, (new, _) = draw_sites(0), draw_sites(1)
    assert_recovered(fed_ci(training, [new, None], seed=0, steps=100), [new, training[1]], largest_bias=0.4)


def test_causal_rff_recovers_the_effects_from_many_copies_of_the_covariates():
    # It takes covariates for noisy signs of a hidden confounder, and so adjusts only in part unless it has many.
    training = [(np.tile(covariates, 100), treatment, outcome) for covariates, treatment, outcome in draw_sites(0)]
    test = draw_sites(1, rows=15)
    effects = causal_rff(training, [np.tile(covariates, 100) for covariates, _, _ in test], seed=0, steps=200)
    assert_recovered(effects, test, largest_bias=0.7)
