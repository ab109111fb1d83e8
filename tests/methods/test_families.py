"""A new family of regression is one class. This one is added here, and is compared with statsmodels."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.optimize import brentq

import securefed as sf
from securefed.methods.regression.families import FAMILIES, EventFamily
from securefed.methods.regression.sample import Evaluation
from securefed.methods.regression.statistics import Steps
from tests.support import Deployment, at_once, trial


class ComplementaryLogLog(EventFamily):
    name = "cloglog"
    label = "complementary log-log"
    description = "Binomial regression with a complementary log-log link"

    def scale(self, has_time):
        return "hazard ratio"

    def has_finite_intercept(self, outcome):
        return bool(outcome.any() and not outcome.all())

    def at_best_intercept(self, sample, design, predictor):
        is_event = sample.outcome > 0

        def derivatives(intercept):
            hazard = np.exp(intercept + predictor)
            ratio = hazard * np.exp(-hazard) / -np.expm1(-hazard)
            return np.where(is_event, ratio, -hazard), np.where(is_event, ratio * (ratio + hazard - 1), hazard)

        intercept = brentq(lambda at: sample.weights @ derivatives(at)[0], -30, 30, xtol=1e-14)
        hazard = np.exp(intercept + predictor)
        likelihood = sample.weights @ np.where(is_event, np.log(-np.expm1(-hazard)), -hazard)
        return Evaluation.of_rows(sample, design, likelihood, *derivatives(intercept))


@pytest.fixture(autouse=True)
def _listed(monkeypatch):
    monkeypatch.setitem(FAMILIES, "cloglog", ComplementaryLogLog())


effect = partial(sf.fed_ece, treatment="drug", outcome="died", adjustment_set=["age"], model="cloglog")


def stacked(tables, cov_type="nonrobust"):
    table = pd.concat(tables, keys=range(len(tables)), names=["site"]).reset_index()
    design = pd.concat([table[["drug", "age"]], pd.get_dummies(table["site"])], axis=1).to_numpy(float)
    family = sm.families.Binomial(sm.families.links.CLogLog())
    fit = sm.GLM(table["died"].to_numpy(), design, family).fit(method="newton", tol=1e-13, cov_type=cov_type)
    return fit.params[0], fit.bse[0]


@pytest.mark.parametrize(("errors", "cov_type"), [("classical", "nonrobust"), ("robust", "HC0")])
def test_its_estimates_are_those_of_the_stacked_rows(errors, cov_type):
    row = effect(trial(), backend="plaintext", errors=errors).effects.iloc[0]
    assert (row["effect"], row["std_error"]) == pytest.approx(stacked(trial(), cov_type), rel=1e-6)
    assert row["ratio"] == pytest.approx(np.exp(row["effect"]))


def test_it_is_described_saved_and_checked_like_any_other(tmp_path):
    effect(trial(), backend="plaintext").save(tmp_path / "result.json")
    result = sf.load_result(tmp_path / "result.json")
    assert result.subtitle.endswith("complementary log-log model")
    assert "hazard ratio" in result.conclusions[0].text
    assert result.events == sum(table["died"].sum() for table in trial())
    with pytest.raises(sf.InputError, match="'bp' of a complementary log-log model must be 0 or 1"):
        effect(trial(), backend="plaintext", outcome="bp")


def test_it_runs_between_parties_on_blurred_totals(tmp_path):
    tables = [table[["drug", "died", "age"]] for table in trial(sites=3)]
    federation = Deployment(tmp_path, "plaintext", tables=tables, columns=["drug", "died", "age"])
    pooled, error = stacked(tables)
    assert at_once(federation, effect).effects["effect"][0] == pytest.approx(pooled, abs=0.05 * error)


def test_a_site_refuses_a_family_that_it_does_not_have():
    model = {"family": "probit", "outcome": "died", "treatment": "drug"}
    with pytest.raises(sf.InputError, match="unknown family 'probit'"):
        Steps.from_params({"exponents": [0, 0], "models": [model]})
