"""AIPW's splines, and its logistic model of a binary outcome."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import securefed as sf
from benchmarks.coverage import with_small_arms

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


def curved(rows, seed=0):
    """The square of x confounds t, whose effect on y is 1."""
    generator, tables = np.random.default_rng(seed), []
    for _ in range(3):
        x = generator.uniform(-2, 2, rows)
        t = 1 * (generator.logistic(size=rows) < x**2 - 1.3)
        event = 1 * (generator.logistic(size=rows) < t + x - 1)
        tables.append(pd.DataFrame({"x": x, "t": t, "y": t + x**2 + generator.normal(size=rows), "event": event}))
    return tables


def aipw(tables, outcome="y", **options):
    return sf.fed_ece(tables, "t", outcome, "plaintext", adjustment_set=["x"], model="aipw", **options)


@pytest.mark.parametrize("blur", [False, True])
def test_splines_remove_curved_confounding(blur):
    tables = curved(600)
    flexible = aipw(tables, blur=blur)
    assert flexible.effects["effect"][0] == pytest.approx(1, abs=0.15)
    assert "natural splines of x" in " ".join(flexible.notes)
    assert flexible.variables == ["x", "t", "y"]
    assert aipw(tables, splines=False, blur=blur).effects["effect"][0] > 2


def test_few_rows_get_no_splines():
    result = aipw(curved(20))
    assert "too few patients for splines" in " ".join(result.notes)
    assert result.effects["effect"][0] == aipw(curved(20), splines=False).effects["effect"][0]


def test_a_binary_outcome_gets_the_textbook_estimator_with_the_jackknifes_error():
    tables = curved(70)
    rows = pd.concat([table.assign(site=site) for site, table in enumerate(tables)], ignore_index=True)

    def textbook(rows):
        propensity = smf.logit("t ~ x + C(site)", rows).fit(disp=0).predict(rows)
        means = []
        for arm, chance in ((0, 1 - propensity), (1, propensity)):
            risk = smf.logit("event ~ x + C(site)", rows[rows.t == arm]).fit(disp=0).predict(rows)
            means.append(np.mean(risk + (rows.t == arm) * (rows.event - risk) / chance))
        return means[1] - means[0]

    ours = aipw(tables, "event", splines=False).effects.iloc[0]
    assert ours.effect == pytest.approx(textbook(rows), abs=1e-6)
    left_out = [textbook(rows.drop(rows.index[group::70])) for group in range(70)]
    assert ours.std_error == pytest.approx(np.sqrt(69 * np.var(left_out)), rel=0.15)


def test_an_outcome_that_a_covariate_separates_falls_back_to_a_linear_model():
    tables = [table.assign(event=1 * (table["x"] > 0.5 - table["t"])) for table in curved(300)]
    result = aipw(tables, "event", splines=False)
    assert "model of the outcome is linear, since a logistic one met this: separation" in " ".join(result.notes)


@pytest.mark.slow
def test_a_site_with_a_small_arm_is_neither_taken_as_certain_nor_as_different():
    found = pd.DataFrame([dict(with_small_arms(seed)) for seed in range(200)]).mean()
    assert found["aipw"] > 0.92
    assert found["Q does not reject"] > 0.9


def test_splines_that_would_single_a_patient_out_are_dropped_and_the_question_is_answered():
    tables = curved(200)
    tables[0].loc[0, "x"] = 5
    result = aipw(tables, blur=True)
    assert "With splines it met this: rule of extreme values" in " ".join(result.notes + result.warnings)
