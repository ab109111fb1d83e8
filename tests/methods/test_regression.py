"""Odds, rates, hazards and doubly robust effects, against statsmodels on the stacked rows."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.optimize import brentq
from scipy.special import expit

import securefed as sf
from securefed.audit import record
from tests.support import EXACT, Deployment, at_once, findings, trial
from tests.tables.support import heard

COVARIATES = ["age", "sex", "ward"]
OUTCOMES = {
    "linear": {"outcome": "bp"},
    "logistic": {"outcome": "died"},
    "poisson": {"outcome": "visits", "time": "days"},
    "cox": {"outcome": "died", "time": "days"},
    "aipw": {"outcome": "bp"},
}


def ask(sites, model="linear", treatment="drug", backend="plaintext", **options):
    arguments = {"adjustment_set": COVARIATES} | OUTCOMES[model] | options
    return sf.fed_ece(sites, treatment, backend=backend, model=model, **arguments)


def stacked(tables, model, errors, treatment="drug", covariates=COVARIATES, outcome=None, time="days"):
    """Return statsmodels' estimates and errors for the treatment's terms."""
    outcome = outcome or OUTCOMES[model]["outcome"]
    table = pd.concat([table.assign(site=str(number)) for number, table in enumerate(tables)], ignore_index=True)
    table = table.dropna(subset=[treatment, outcome, *covariates, *[time] * (model in ("cox", "poisson"))])
    terms = pd.get_dummies(table[[treatment, *covariates]], drop_first=True).astype(float)
    own = [name for name in terms if name.startswith(treatment)]
    design = pd.concat([terms[own], terms.drop(columns=own)], axis=1)
    if model == "cox":
        fit = sm.PHReg(table[time], design, table[outcome], strata=table["site"], ties="efron").fit(tol=1e-12)
    else:
        design = pd.concat([design, pd.get_dummies(table["site"]).astype(float)], axis=1)
        if model == "linear":
            fit = sm.OLS(table[outcome], design).fit(cov_type="HC1" if errors == "robust" else "nonrobust")
        else:
            family = (
                {"family": sm.families.Poisson(), "exposure": table[time]}
                if model == "poisson"
                else {"family": sm.families.Binomial()}
            )
            fit = sm.GLM(table[outcome], design, **family).fit(
                tol=1e-13, cov_type="HC0" if errors == "robust" else "nonrobust"
            )
    return np.column_stack([fit.params, fit.bse])[: len(own)]


def numbers(result):
    return result.effects[["effect", "std_error"]].to_numpy()


@pytest.mark.quick_cases(8)
@pytest.mark.parametrize("treatment", ["drug", "arm", "dose"])
@pytest.mark.parametrize(
    ("model", "errors"),
    [
        *((model, errors) for model in ("linear", "logistic", "poisson") for errors in ("robust", "classical")),
        ("cox", "classical"),
    ],
)
def test_each_model_is_that_of_the_stacked_rows(model, errors, treatment):
    tables = trial()
    result = ask(tables, model, treatment, errors=errors)
    assert numbers(result) == pytest.approx(stacked(tables, model, errors, treatment), rel=1e-6, abs=1e-9)
    assert result.effects["level"].tolist() == (["low", "placebo"] if treatment == "arm" else [None])
    assert (result.errors, result.rows, result.dropped) == (errors, 1200, 0)


def test_a_linear_model_of_numbers_has_robust_errors_too():
    tables = trial()
    assert numbers(ask(tables, adjustment_set=["age"])) == pytest.approx(
        stacked(tables, "linear", "robust", covariates=["age"])
    )
    whole = pd.concat(tables)
    fit = sm.OLS(whole["bp"], sm.add_constant(whole[["drug", "age"]])).fit(cov_type="HC1")
    assert numbers(ask(tables, adjustment_set=["age"], center="pooled"))[0] == pytest.approx(
        [fit.params["drug"], fit.bse["drug"]]
    )


def test_the_robust_error_of_a_cox_model_is_the_infinitesimal_jackknifes():
    tables = [table.assign(days=table.days + table.index / 100) for table in trial(rows=30)]
    site, (drug, died, days) = np.repeat(range(4), 30), pd.concat(tables)[["drug", "died", "days"]].to_numpy().T
    at_risk = np.equal.outer(site, site) & np.less_equal.outer(days, days)

    def estimate(weights):
        def score(slope):
            risks = weights * np.exp(slope * drug)
            return (weights * died) @ (drug - at_risk @ (risks * drug) / (at_risk @ risks))

        return brentq(score, -5, 5, xtol=1e-14)

    influence = [(estimate(1 + 1e-4 * one) - estimate(1 - 1e-4 * one)) / 2e-4 for one in np.eye(120)]
    found = numbers(ask(tables, "cox", errors="robust", adjustment_set=[]))[0]
    assert found == pytest.approx([estimate(np.ones(120)), np.linalg.norm(influence)], rel=1e-6)


@pytest.mark.quick_cases(1)
@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
@pytest.mark.parametrize(
    ("model", "outcome", "time"),
    [("linear", "DD6", None), ("logistic", "DD6", None), ("poisson", "ID14", None), ("cox", "DIED", "TD")],
)
def test_the_stroke_trial(shared, model, outcome, time):
    paths, covariates = sorted(shared.glob("data/ist/*.csv")), ["AGE", "RSBP", "SEX", "RCONSC", "STYPE"]
    result = ask(paths, model, "RXASP", outcome=outcome, time=time, adjustment_set=covariates)
    tables = [pd.read_csv(path).assign(one=1) for path in paths]
    assert numbers(result) == pytest.approx(
        stacked(tables, model, result.errors, "RXASP", covariates, outcome, time or "one"), rel=1e-6
    )
    assert len(result.disclosure.released[1:]) <= 6


@pytest.mark.slow
@pytest.mark.parametrize("model", OUTCOMES)
def test_every_backend_gives_the_same_bits(backend, model):
    tables = trial(rows=100)
    assert findings(ask(tables, model, backend=backend, adjustment_set=["age"])) == findings(
        ask(tables, model, adjustment_set=["age"])
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [*({"model": model} for model in OUTCOMES), {"by": "sex"}, {"one_sum": True}], ids=str
)
def test_an_exact_deployment_answers_as_the_rehearsal_does_and_a_repeat_is_free(tmp_path, options):
    tables, levels = trial(), {"sex": ["F", "M"], "ward": ["a", "b", "c"]}
    columns = list(tables[0].drop(columns="arm"))
    federation = Deployment(tmp_path, "plaintext", "abcd", tables, columns=columns, categorical=levels, rules=EXACT)
    first, again = (at_once(federation, partial(ask, **options)) for _ in range(2))
    assert findings(first) == findings(again) == findings(ask(federation.tables, **options))
    assert first.disclosure.budget == again.disclosure.budget
    assert sf.load_result((first.save(tmp_path / "r.json"), tmp_path / "r.json")[1]).to_dict() == first.to_dict()


def test_subgroups_are_fits_of_their_own_rows_with_a_test_between_them():
    tables = [table.assign(bp=table.bp + 3 * table.drug * (table.sex == "M")) for table in trial()]
    result = ask(tables, by="sex")
    parts = [[table[table.sex == sex] for table in tables] for sex in "FM"]
    (first,), (second,) = expected = [stacked(part, "linear", "robust", covariates=["age", "ward"]) for part in parts]
    assert numbers(result) == pytest.approx(np.vstack(expected))
    assert result.effects[["level", "rows"]].to_numpy().tolist() == [
        [sex, sum(map(len, part))] for sex, part in zip("FM", parts, strict=True)
    ]
    z = (first[0] - second[0]) / np.hypot(first[1], second[1])
    assert result.interaction.loc[0, ["chi2", "df", "p_value"]].tolist() == pytest.approx(
        [z**2, 1, 2 * stats.norm.sf(abs(z))]
    )


@pytest.mark.parametrize("model", ["linear", "logistic", "cox"])
def test_one_sum_weights_the_sites_own_fits_by_their_precision(model):
    tables, errors = trial(), "robust" if model == "linear" else "classical"
    effects, spreads = np.vstack([stacked([table], model, errors) for table in tables]).T
    result, weights = ask(tables, model, one_sum=True), spreads**-2.0
    mean = weights @ effects / weights.sum()
    assert numbers(result)[0] == pytest.approx([mean, weights.sum() ** -0.5], rel=1e-6)
    assert result.heterogeneity.loc[0, ["q", "df"]].tolist() == pytest.approx(
        [weights @ (effects - mean) ** 2, 3], rel=1e-5
    )
    assert len(result.disclosure.released) == 2


@pytest.mark.parametrize("model", OUTCOMES)
def test_a_site_with_reversed_coding_is_exposed(model):
    tables = trial(rows=600)
    assert ask(tables, model).heterogeneity.loc[0, "p_value"] > 0.01
    tables[0]["drug"] = 1 - tables[0]["drug"]
    result, said = heard(ask, tables, model)
    assert "the sites disagree on the effect of 'drug'" in said
    assert result.heterogeneity.loc[0, "i2"] > 0.8


@pytest.mark.slow
def test_aipw_is_the_textbook_estimator_and_its_error_the_jackknifes():
    def textbook(table):
        design = pd.get_dummies(table[["age", "site"]]).to_numpy(float)
        chance = sm.Logit(table["drug"].to_numpy(), design).fit(disp=0, tol=1e-12).predict()
        means = []
        for is_in, own in ((table["drug"].to_numpy() == 0, 1 - chance), (table["drug"].to_numpy() == 1, chance)):
            predicted = design @ np.linalg.lstsq(design[is_in], table["bp"][is_in])[0]
            means.append(np.mean(predicted + is_in * (table["bp"] - predicted) / own))
        return means[1] - means[0]

    # The outcome's model is wrong, so that fitting it matters to the error.
    tables = [table.assign(bp=table.bp + ((table.age - 60) / 5) ** 2) for table in trial(rows=120)]
    whole = pd.concat([table.assign(site=str(number)) for number, table in enumerate(tables)], ignore_index=True)
    result = ask(tables, "aipw", adjustment_set=["age"], splines=False)
    jackknife = np.std([textbook(whole.drop(index=row)) for row in whole.index]) * np.sqrt(len(whole) - 1)
    assert numbers(result)[0, 0] == pytest.approx(textbook(whole), rel=1e-7)
    assert numbers(result)[0, 1] == pytest.approx(jackknife, rel=0.06)
    (balance,) = result.balance.itertuples()
    assert abs(balance.difference_after) < 0.05 < 0.3 < balance.difference_before
    assert result.overlap["rows"].tolist() == whole["drug"].value_counts().sort_index().tolist()


def test_aipw_gives_a_row_for_each_level():
    result = ask(trial(rows=1000), "aipw", "arm", categorical={"arm": ["placebo", "low", "high"]})
    assert result.effects["level"].tolist() == ["low", "high"]
    assert result.effects["effect"].tolist() == pytest.approx([1, 2], abs=0.5)


def test_how_strong_a_hidden_confounder_must_be():
    tables = trial()
    (row,) = ask(tables, "poisson").effects.itertuples()
    assert row.e_value == pytest.approx(1 / row.ratio + np.sqrt(1 / row.ratio * (1 / row.ratio - 1)))
    assert 1 < row.e_value_ci < row.e_value
    (row,) = ask(tables, errors="classical").effects.itertuples()
    # A confounder of that strength has a bias of just the estimate.
    bias = row.std_error * np.sqrt((1200 - 4 - 5) * row.robustness_value**2 / (1 - row.robustness_value))
    assert bias == pytest.approx(abs(row.effect))


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        ("logistic", lambda table: {"died": table.died * (table.ward != "b")}, "separation.*'ward = b'"),
        ("logistic", lambda table: {"died": 1 * (table.age > 60)}, "separation.*'age'"),
        ("cox", lambda table: {"died": table.died * (1 - table.drug)}, "separation.*'drug'"),
        ("poisson", lambda table: {"visits": table.visits * table.drug}, "separation.*'drug'"),
        ("logistic", lambda table: {"died": 0}, "no events: 'died'"),
        ("logistic", lambda table: {"died": table.died + 1}, "'died' of a logistic model must be 0 or 1"),
        ("poisson", lambda table: {"visits": table.visits - 1}, "'visits'.*negative"),
        ("cox", lambda table: {"days": table.days - 5}, "time 'days' is negative"),
        ("poisson", lambda table: {"days": table.days - 1}, "time at risk 'days' is 0"),
        ("logistic", lambda table: {"drug": table.sex == "M"}, "no overlap.*'drug' is determined by.*'sex'"),
        ("aipw", lambda table: {"drug": table.age > 60}, "no overlap.*'drug', 'age' tells"),
        ("aipw", lambda table: {"drug": table.dose}, "'drug' has other values than 0 and 1"),
        ("logistic", lambda table: {"age": 2.5 * (table.sex == "M")}, "'sex' is determined by 'age'"),
    ],
)
@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
def test_a_model_that_cannot_be_fitted_names_the_column(model, change, message):
    with pytest.raises(sf.InputError, match=message):
        ask([table.assign(**change(table)) for table in trial()], model)


def test_a_fit_that_does_not_converge_says_where(monkeypatch):
    monkeypatch.setattr("securefed.methods.regression.newton._MOST_SUMS", 2)
    with pytest.raises(sf.InputError, match=r"logistic model of 'died' did not converge in 2 sums, mainly in '"):
        ask(trial(), "logistic")


@pytest.mark.parametrize("model", ["logistic", "poisson", "cox"])
@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
def test_a_site_without_events_or_a_level_is_fine(model):
    tables = trial()
    tables[0][["died", "visits"]] = 0
    tables[1]["ward"] = tables[1]["ward"].replace("a", "b")
    result = ask(tables, model, categorical={"ward": ["unused", "a", "b", "c"]})
    assert numbers(result) == pytest.approx(stacked(tables[1:], model, result.errors), rel=1e-6)


@pytest.mark.parametrize(
    "analysis",
    [
        partial(ask, adjustment_set=["age"]),
        partial(ask, model="logistic"),
        partial(sf.fed_ishc, columns=["age", "dose"]),
    ],
)
@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
def test_a_very_small_site_sits_out_and_is_counted(analysis):
    *tables, small = trial()
    result = analysis([*tables, small[:3]], small_sites="sit out")
    assert result.to_frame().select_dtypes(float).to_numpy() == pytest.approx(
        analysis(tables).to_frame().select_dtypes(float).to_numpy(), nan_ok=True
    )
    assert "1 of the 4 sites had fewer than 10 patients with complete rows, and sat out" in result.warnings
    assert (result.rows, result.left_out, result.sites) == (900, 3, 3)
    with pytest.raises(sf.RefusalError, match="site '3' has fewer than 10 patients with complete rows"):
        analysis([*tables, small[:3]], small_sites="refuse")
    with pytest.raises(sf.InputError, match="leaves fewer than 3 sites"):
        analysis([*tables[:2], small[:3]], small_sites="sit out")


def test_a_site_that_lacks_a_covariate_is_left_out_unless_cells_are_asked_for():
    first, *others = trial()
    for model in ("linear", "logistic"):
        result, said = heard(ask, [first.drop(columns="age"), *others], model, adjustment_set=["age"])
        assert "site '0' lacks 'age', and so added nothing" in said
        assert numbers(result) == pytest.approx(numbers(ask(others, model, adjustment_set=["age"])))
    assert ask([first.drop(columns="age"), *others], adjustment_set=["age"], pairwise=True).rows == 1200


def test_the_rule_of_rare_values_holds_in_each_subgroup(tmp_path):
    tables = [table[(table.sex == "F") | (table.drug == 0) | (table.index < 5)] for table in trial()]
    assert (
        "among those with sex = M, fewer than 10 people differ from the rest in 'drug'"
        in heard(ask, tables, by="sex")[1]
    )
    federation = Deployment(
        tmp_path, "plaintext", "abcd", tables, columns=["drug", "bp", "sex"], categorical={"sex": ["F", "M"]}
    )
    with pytest.raises(sf.InputError, match="among those with sex = M"):
        at_once(federation, partial(ask, by="sex", adjustment_set=[]))


def only_one_treated_woman(site, table):
    return table[(table.sex == "M") | (table.drug == 0) | (table.index == table.query("sex == 'F' and drug").index[0])]


def women_count_at_one_site(site, table):
    return table.assign(died=table.died * ((table.sex == "M") | (site == 0)))


def an_extreme_dose_in_each_subgroup(site, table):
    return table.assign(dose=table.dose.mask(~table.sex.duplicated() & (site == 0), 99999))


@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
@pytest.mark.parametrize(
    ("change", "options", "complaint", "check"),
    [
        (only_one_treated_woman, {"model": "aipw"}, "drug = 1, there are fewer than about 10", "contributors"),
        (women_count_at_one_site, {"model": "logistic"}, "both vary at fewer than 3", "contributors"),
        (an_extreme_dose_in_each_subgroup, {"adjustment_set": ["dose", "age"]}, "extreme values", "rare-column"),
    ],
)
def test_a_subgroup_that_would_give_someone_away_is_refused_on_counts_and_audited(
    tmp_path, change, options, complaint, check
):
    tables = [change(site, table) for site, table in enumerate(trial())]
    question = partial(ask, by="sex", **{"adjustment_set": []} | options)
    columns = ["drug", "bp", "died", "sex", "dose", "age"]
    federation = Deployment(tmp_path, "plaintext", "abcd", tables, columns=columns, categorical={"sex": ["F", "M"]})
    with record() as refused, pytest.raises(sf.InputError, match=complaint):
        at_once(federation, question)
    assert {observed.statistic for observed in refused.sums} <= {"flow", "counts", "tails", "screening"}
    for sites, status in ((tables, "failed"), (trial(), "passed")):
        with record() as recording:
            question(sites)
        assert recording.audit()[check].status == status


@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
def test_what_gives_no_estimate_is_refused_in_every_route():
    tables = trial()
    with pytest.raises(sf.InputError, match="only 0 sites could fit"):
        ask([table.assign(died=table.died * (table.arm != "low")) for table in tables], "logistic", "arm", one_sum=True)
    with pytest.raises(sf.InputError, match="no events or no overlap: among those with sex = F"):
        ask([table.assign(bp=table.died * (table.sex == "M")) for table in tables], by="sex")
    with pytest.raises(sf.InputError, match="no one has 'none', the reference level"):
        ask(tables, "aipw", "arm", categorical={"arm": ["none", "placebo", "low", "high"]})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
def test_the_steps_of_all_fits_count_as_equations(tmp_path):
    tables = [table.assign(dose=np.log(table.dose)) for table in trial(rows=30)]  # else one dose is too far out
    federation = Deployment(tmp_path, "plaintext", "abcd", tables, columns=["drug", "died", "age", "dose", "bp"])

    def fit_many():
        for treatment in ("drug", "age", "dose", "bp"):
            for covariate in {"drug", "age", "dose", "bp"} - {treatment}:
                for errors in ("classical", "robust"):
                    at_once(
                        federation,
                        partial(ask, model="logistic", treatment=treatment, adjustment_set=[covariate], errors=errors),
                    )

    with pytest.raises(sf.RefusalError, match="max_release_ratio"):
        fit_many()


def test_a_site_refuses_a_model_so_steep_that_it_singles_patients_out():
    from securefed.methods.regression.model import Model
    from securefed.methods.regression.statistics import Steps

    with pytest.raises(sf.RefusalError, match="so steep"):
        sf.ask(trial(), Steps([0, 0], [Model("logistic", "died", "dose")], [[500.0]]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
@pytest.mark.parametrize("wrong", ["noise", "outcome", "chance"])
def test_intervals_cover(wrong):
    def covers(seed):
        generator, tables = np.random.default_rng(seed), []
        for shift in range(3):
            x = generator.normal(size=400)
            treated = generator.random(400) < expit(-1 + 0.6 * x + 0.3 * (x**2 - 1) * (wrong == "chance"))
            noise = generator.normal(size=400) * (1 + 3 * treated * (wrong == "noise"))
            tables.append(
                pd.DataFrame({"x": x, "t": treated, "y": shift + treated + x + x**2 * (wrong == "outcome") + noise})
            )
        row = sf.fed_ece(
            tables, "t", "y", "plaintext", adjustment_set="x", model="linear" if wrong == "noise" else "aipw"
        ).effects.iloc[0]
        return row.ci_low <= 1 <= row.ci_high

    assert np.mean([covers(seed) for seed in range(200)]) >= 0.91
