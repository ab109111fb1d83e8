"""Terms, filters and the coefficient table in every analysis, against statsmodels on the stacked rows."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import securefed as sf
from tests.support import EXACT, Deployment, at_once, from_edges, trial, visits

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

TABLES = trial()
LEVELS = {"sex": ["F", "M"], "ward": ["a", "b", "c"], "arm": ["placebo", "low", "high"]}
TERMS = ["log(dose)", "age^2", "cut(age, 55, 65)", "merge(ward, b + c)", "sex:age"]
FORMULA = (
    "drug + np.log(dose) + I(age**2) + I(1.0 * ((age >= 55) & (age < 65))) + I(1.0 * (age >= 65))"
    " + I(1.0 * (ward != 'a')) + I((sex == 'M') * age)"
)
WHERE = "dose > 1 and (arm != 'high' or age >= 50)"


def stacked(tables):
    return pd.concat([table.assign(site=site) for site, table in enumerate(tables)], ignore_index=True)


def effect(sites, outcome="bp", treatment="drug", terms=("age",), backend="plaintext", **options):
    return sf.fed_ece(sites, treatment, outcome, backend, adjustment_set=list(terms), **options)


def references(rows):
    with_sites = f"{FORMULA} + C(site)"
    return {
        "linear": lambda: smf.ols(f"bp ~ {with_sites}", rows).fit(cov_type="HC1", use_t=True),
        "logistic": lambda: smf.logit(f"died ~ {with_sites}", rows).fit(disp=0, tol=1e-12),
        "poisson": lambda: smf.glm(
            f"visits ~ {with_sites}", rows, family=sm.families.Poisson(), exposure=rows.days
        ).fit(cov_type="HC0", tol=1e-13),
        "cox": lambda: smf.phreg(f"days ~ {FORMULA}", rows, status="died", strata="site", ties="efron").fit(),
    }


@pytest.mark.parametrize(
    ("model", "outcome", "time"),
    [("linear", "bp", None), ("logistic", "died", None), ("poisson", "visits", "days"), ("cox", "died", "days")],
)
def test_every_coefficient_equals_the_pooled_one(model, outcome, time):
    rows = stacked(TABLES).query(WHERE)
    result = effect(TABLES, outcome, terms=TERMS, model=model, time=time, where=WHERE)
    pooled, table = references(rows)[model](), result.coefficients
    theirs = np.column_stack([pooled.params, pooled.bse, np.asarray(pooled.conf_int()), pooled.pvalues])[-7:]
    assert table.iloc[:, 1:6].to_numpy() == pytest.approx(theirs, abs=1e-6)
    terms = ["drug", "log(dose)", "age^2", "age 55 to under 65", "age 65 or over", "ward = b or c", "sex:age"]
    assert table["term"].tolist() == terms
    assert result.effects["adjustment_set"][0] == tuple(TERMS)
    assert (result.rows, result.excluded, result.dropped, result.left_out) == (len(rows), 1200 - len(rows), 0, 0)
    assert result.arms["patients"].tolist() == rows.groupby("drug").size().tolist()
    if model != "linear":
        assert result.arms["events"].tolist() == rows.groupby("drug")[outcome].sum().tolist()


@pytest.mark.parametrize(
    ("options", "formula", "fit"),
    [
        ({}, "+ C(site)", {"cov_type": "HC1"}),
        ({"errors": "classical"}, "+ C(site)", {}),
        ({"center": "pooled"}, "", {"cov_type": "HC1"}),
    ],
)
def test_a_linear_model_of_numbers_has_every_coefficient(options, formula, fit):
    table = effect(TABLES, "log(bp)", terms=["age", "sqrt(dose)"], **options).coefficients
    pooled = smf.ols(f"np.log(bp) ~ drug + age + np.sqrt(dose) {formula}", stacked(TABLES)).fit(**fit)
    assert table[["estimate", "std_error"]].to_numpy() == pytest.approx(np.c_[pooled.params, pooled.bse][-3:], rel=1e-6)


def test_clustered_errors_cover_every_coefficient():
    rows = stacked(tables := visits())
    pooled = smf.ols("bp ~ drug + age + C(site)", rows).fit(
        cov_type="cluster", cov_kwds={"groups": rows.groupby(["site", "patient_id"]).ngroup()}
    )
    result = effect(tables)
    assert result.coefficients["std_error"].tolist() == pytest.approx(pooled.bse[-2:].tolist(), rel=1e-6)
    assert (
        result.arms["patients"].tolist() == rows.drop_duplicates(["site", "patient_id"]).groupby("drug").size().tolist()
    )


def test_a_spline_equals_patsys_and_its_knots_can_come_from_the_data():
    rows = stacked(TABLES)
    basis = "cr(age, knots=[55, 62], lower_bound=20, upper_bound=100, constraints='center')"
    pooled = smf.ols(f"bp ~ drug + {basis} + C(site)", rows).fit(cov_type="HC1")
    stated = effect(TABLES, terms=["spline(age, 20, 55, 62, 100)"]).coefficients.iloc[0]
    assert [stated.estimate, stated.std_error] == pytest.approx([pooled.params["drug"], pooled.bse["drug"]], abs=1e-6)
    knots = (
        effect(TABLES, terms=["spline(age, 3)"]).coefficients["term"].str.extractall(r"(\d+\.?\d*)")[0].astype(float)
    )
    assert sorted(set(knots)) == pytest.approx(rows["age"].quantile([0.1, 0.5, 0.9]).tolist(), abs=1)


def test_a_term_can_be_the_treatment_and_the_subgroups():
    rows = stacked(TABLES)
    result = effect(TABLES, treatment="cut(dose, 10, 30)", terms=["drug"], by="cut(age, 60)")
    pooled = smf.ols(
        "bp ~ I(1.0 * (dose >= 30)) + I(1.0 * (dose >= 10) * (dose < 30)) + drug + C(site)", rows.query("age >= 60")
    )
    last = result.effects.iloc[-1]
    assert (last.in_words, last.effect) == (
        "dose 30 or over, age 60 or over",
        pytest.approx(pooled.fit().params.iloc[-3]),
    )


def test_a_missing_value_in_the_filter_drops_the_row_and_one_elsewhere_counts_only_if_selected():
    tables = [table.assign(bp=table["bp"].where(table["sex"] == "F")) for table in TABLES]
    tables[0].loc[:6, "sex"] = None
    rows, result = stacked(tables), effect(tables, where="sex == 'F'", max_dropped=0.1)
    assert (result.rows, result.excluded, result.dropped) == (sum(rows.sex == "F"), sum(rows.sex == "M"), 7)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"terms": ["log(visits)"]}, r"'log\(visits\)' has no value for some patients.*log\(x \+ 1\)"),
        ({"terms": ["log(bp)"]}, "'bp' is the outcome and also to be adjusted for"),
        ({"terms": ["days:age"], "model": "cox", "time": "days", "outcome": "died"}, "'days' is the time"),
        ({"terms": ["drug:age"], "model": "aipw"}, "reads the treatment"),
        ({"treatment": "spline(dose, 5, 20, 50)"}, "as 'treatment' it must be one"),
        ({"where": "agee > 3"}, "did you mean 'age'"),
        ({"where": "age > 200"}, "no complete row that meets the filter"),
        ({"by": "dose"}, r"cut\(dose, "),
    ],
)
def test_a_question_that_would_mislead_is_refused(options, cause):
    with pytest.raises(sf.InputError, match=cause):
        effect(TABLES, **options)


def test_a_product_with_the_treatment_is_not_called_the_effect():
    result = effect(TABLES, terms=["age", "drug:age"])
    assert not result.conclusions[0].identified
    assert "not the whole effect" in result.warnings[0]


def test_a_graph_takes_a_filter_and_bands_but_no_other_term():
    graph = [("age", "drug"), ("age", "bp"), ("drug", "bp")]
    options = {"where": "ward != 'a'", "by": "cut(dose, 15)"}
    by_graph = sf.fed_ece(TABLES, "drug", "bp", "plaintext", graph=graph, **options)
    assert by_graph.effects["effect"].tolist() == pytest.approx(effect(TABLES, **options).effects["effect"].tolist())
    with pytest.raises(sf.InputError, match="cannot be a term where a graph is learned"):
        sf.fed_ece(TABLES, "drug", "log(bp)", "plaintext")


def test_discovery_takes_terms_and_a_filter_on_a_column_that_it_does_not_analyse():
    tables = [
        table.assign(z=np.exp(table["z"] / 5), group=np.arange(len(table)) % 3)
        for table in from_edges("xy yz", noise="uniform")
    ]
    found = sf.fed_ishc(tables, "plaintext", columns=["x", "y", "log(z)"], where="group != 0")
    by_hand = sf.fed_ishc([table.assign(z=np.log(table["z"])).query("group != 0")[list("xyz")] for table in tables])
    assert found.causal_order == ["x", "y", "log(z)"]
    assert found.adjacency_matrix == pytest.approx(by_hand.adjacency_matrix)
    assert sf.fed_ishc(tables, "plaintext", exclude=["group", "z"], where="group != 0").variables == ["x", "y"]


def test_a_column_named_like_a_term_is_read_as_it_is():
    tables = [table.rename(columns={"dose": "age^2", "bp": "Pressure (mm Hg)"}) for table in TABLES]
    named = effect(tables, "pressure (mm hg)", terms=["age^2"], where="`Pressure (mm Hg)` > 115")
    assert named.effects["effect"][0] == pytest.approx(
        effect(TABLES, terms=["dose"], where="bp > 115").effects["effect"][0]
    )


def test_a_baseline_table_of_visits_describes_the_selected_visit():
    tables = [table.assign(visit=table.groupby("patient_id").cumcount() + 1) for table in visits()]
    table = sf.fed_describe(tables, "drug", columns=["bp"], where="visit == 2").to_frame()
    second = stacked(tables).query("visit == 2")
    assert table["mean"].tolist() == pytest.approx([*second.groupby("drug")["bp"].mean(), second["bp"].mean()])


def test_privacy_takes_terms_and_a_filter():
    tables = trial(rows=20_000)
    privacy = sf.Privacy(8, 1e-6, bounds={"age": (10, 110), "bp": (90, 150), "drug": (0, 1)})
    options = {
        "terms": ["log(age)", "ward"],
        "where": "sex == 'F'",
        "categorical": {"sex": ["F", "M"], "ward": list("abc")},
    }
    private, exact = (
        effect(tables, backend="shamir", privacy=privacy, **options).effects.iloc[0],
        effect(tables, **options).effects.iloc[0],
    )
    assert abs(private.effect - exact.effect) < 4 * private.std_error < 0.5
    assert private.rows == pytest.approx(exact.rows, rel=0.02)
    bands = sf.fed_describe(tables, columns=["cut(age, 60)"], privacy=privacy).to_frame()
    assert bands["percent"].tolist() == pytest.approx([48, 52], abs=1)


@pytest.mark.parametrize("rules", [sf.Rules(), EXACT], ids=["blurred", "exact"])
def test_sites_answer_terms_and_filters_under_the_study_that_they_approved(tmp_path, rules):
    federation = Deployment(
        tmp_path, "plaintext", "abcd", TABLES, columns=list(TABLES[0]), categorical=LEVELS, rules=rules
    )
    ask = partial(
        effect, outcome="died", terms=["spline(age)", "merge(ward, b + c)"], model="logistic", where="dose > 3"
    )
    deployed, pooled = federation.run(ask), ask(TABLES)
    assert (deployed.rows, deployed.events, deployed.excluded) == (pooled.rows, pooled.events, pooled.excluded)
    assert deployed.arms.equals(pooled.arms)
    assert deployed.effects["effect"][0] == pytest.approx(pooled.effects["effect"][0], abs=0.01)
    left = deployed.disclosure.budget.left
    assert at_once(federation, ask).disclosure.budget.left == left


def test_a_result_with_all_its_tables_opens_again(tmp_path):
    result = effect(TABLES, "died", terms=["age", "ward"], model="cox", time="days", by="sex", where="age > 40")
    result.save(tmp_path / "result.json")
    loaded = sf.load_result(tmp_path / "result.json")
    for table in ("coefficients", "arms", "proportional_hazards", "effects"):
        pd.testing.assert_frame_equal(getattr(loaded, table), getattr(result, table))
    assert (loaded.where, loaded.excluded) == ("age > 40", result.excluded)
