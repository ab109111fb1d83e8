"""Linked tables in one process, against the joined table."""

import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed.analysis.column_selection import ColumnSelection
from securefed.analysis.linked.plan import Opening
from securefed.analysis.opening import open_analysis
from securefed.cli import main
from securefed.multiplication.inner_products import Multiplier
from securefed.protocol.watching import Finished, watching
from tests.linked.support import POOLED, cut, joined, linked_model, linked_trial, with_identifiers

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


def assert_same_graph(found, pooled):
    order = [found.variables.index(name) for name in pooled.variables]
    assert found.adjacency_matrix[np.ix_(order, order)] == pytest.approx(pooled.adjacency_matrix, rel=1e-6, nan_ok=True)
    assert found.errors == pooled.errors
    assert found.std_errors[np.ix_(order, order)] == pytest.approx(pooled.std_errors, rel=1e-6, nan_ok=True)


@settings(max_examples=25)
@given(st.integers(2, 4), st.integers(16, 40), st.booleans(), st.booleans(), st.data())
def test_every_moment_is_pythons_integer_up_to_the_bound(sites, rows, is_full, is_wide, data):
    """Whole numbers with a mean of 0 are rounded without loss. The first column's norm is just below the bound."""
    half = st.lists(st.integers(-50, 50), min_size=rows // 2 - 2, max_size=rows // 2 - 2)
    columns = [[861, -861, 1, -1, *[0] * (rows // 2 * 2 - 4)]]  # 2 × 861⁴ is just under 1024⁴
    for _ in range(sites):
        values = [7, 11, *data.draw(half)]
        columns.append(data.draw(st.permutations([*values, *(-value for value in values)])))
    everyone = with_identifiers(pd.DataFrame({f"x{k}": column for k, column in enumerate(columns)}))
    tables = cut(everyone, {f"site{k}": list(everyone.columns[:-1][k::sites]) for k in range(sites)}, share=1)
    options = {"link": "mrn", "max_release_ratio": None, "min_differing": 0}
    options["max_traffic"] = math.inf if is_full else 0

    events = []
    with (
        watching(events.append),
        open_analysis(tables, [], None, options, ColumnSelection(), None, allows_link=True) as analysis,
    ):
        session = analysis.session
        session.match()
        plan = session.plan(4, allows_combinations=is_wide)
        session.multiply(plan)
        try:
            session.open(Opening("full", "full"))
        except sf.InputError as error:
            assert "collinear" in str(error)  # noqa: PT017
    total = [event for event in events if isinstance(event, Finished)][-1].total.value
    factors = [np.full(len(everyone), 1, object)]
    for name, _ in plan.terms:
        factors.append(everyone[name].to_numpy(object) * (plan.norm >> session.findings[name].exponent))
    expected = [sum(math.prod(factors[factor] for factor in cell)) for cell in plan.cells]
    assert plan.is_full == is_full
    assert plan.ring.to_ints(plan.ring.reduced(total.astype(np.int64))).tolist() == expected
    assert max(expected) > 0.999 * plan.norm**4


@pytest.mark.parametrize(("seed", "sites", "noise"), [(0, 2, "exponential"), (1, 3, "uniform"), (2, 4, "exponential")])
def test_the_graph_its_weights_and_robust_errors_are_the_pooled_ones(seed, sites, noise):
    tables = linked_model(seed, 8, sites, 3000, noise)
    found = sf.fed_ishc(tables, link="mrn")
    assert_same_graph(found, sf.fed_ishc([joined(tables)], method="tensor", **POOLED))
    assert found.errors == "robust"
    assert (found.rows, found.matched, found.sites) == (len(joined(tables)), len(joined(tables)), sites)
    assert found.fit.passed is None
    assert "more than moments" in found.fit.reason
    assert set(found.directions["direction"]) <= {"unchecked", "weak"}


def test_categories_and_flags_are_held_fixed_as_in_the_joined_table():
    tables = linked_trial(3000)
    asked = {"given": ["ward", "sex", "arm"], "exclude": ["died"]}
    pooled = sf.fed_ishc([joined(tables)], method="tensor", **asked, **POOLED)
    assert_same_graph(sf.fed_ishc(tables, link="mrn", **asked), pooled)


def test_every_backend_that_keeps_its_totals_from_the_dealer_gives_the_same_graph(backend):
    tables = linked_model(size=4, sites=2, rows=400)
    if backend.name == "paillier":
        with pytest.raises(sf.StudyError, match="shows its totals to the coordinator and the key holder"):
            sf.fed_ishc(tables, backend, link="mrn")
        return
    found = sf.fed_ishc(tables, backend, link="mrn")
    assert np.array_equal(found.adjacency_matrix, sf.fed_ishc(tables, link="mrn").adjacency_matrix)


def test_too_much_traffic_steps_down_to_pairs():
    tables = linked_model(density=0.3, rows=4000)
    found = sf.fed_ishc(tables, link="mrn", max_traffic=1e6)
    assert any("pairwise third moments and pairwise fourth" in note and "max_traffic" in note for note in found.notes)
    assert found.errors == "classical"
    assert set(found.to_networkx().edges) == set(sf.fed_ishc(tables, link="mrn").to_networkx().edges)

    effect = sf.fed_ece(tables, "x0", "x1", adjustment_set=["x2"], link="mrn", max_traffic=0)
    expected = smf.ols("x1 ~ x0 + x2", joined(tables)).fit()
    assert effect.details.errors == "classical"
    assert effect.effects.loc[0, ["effect", "std_error"]].tolist() == pytest.approx(
        [expected.params["x0"], expected.bse["x0"]], rel=1e-6
    )


def test_few_rows_step_down_by_the_rule_of_released_numbers():
    found = sf.fed_ishc(linked_model(size=10, rows=170), link="mrn")
    assert any("Stepped down" in note and "released numbers" in note for note in found.notes)


@pytest.mark.parametrize(
    ("treatment", "outcome", "formula", "options"),
    [
        ("drug", "bp", "bp ~ drug + age + sex + ward", {}),
        ("dose", "died", "died ~ dose + age + sex + ward", {}),
        ("drug", "died", "I(1 - died) ~ drug + age + sex + ward", {"event": 0}),
        ("arm", "bp", "bp ~ arm + age + sex + ward", {}),
        ("drug", "arm", "I(1 * (arm == 'low')) ~ drug + age + sex + ward", {"event": "low"}),
        ("drug", "bp", "bp ~ drug + age + sex + ward", {"errors": "classical"}),
    ],
)
def test_coefficients_and_errors_are_those_of_statsmodels(treatment, outcome, formula, options):
    tables = linked_trial()
    found = sf.fed_ece(tables, treatment, outcome, adjustment_set=["age", "sex", "ward"], link="mrn", **options)
    expected = smf.ols(formula, joined(tables)).fit(cov_type="nonrobust" if "errors" in options else "HC1")
    rows = found.coefficients.sort_values("estimate")
    order = expected.params.drop("Intercept").sort_values().index
    assert rows["estimate"].tolist() == pytest.approx(expected.params[order].tolist(), rel=1e-6)
    assert rows["std_error"].tolist() == pytest.approx(expected.bse[order].tolist(), rel=1e-6)


@pytest.mark.parametrize(
    "asked",
    [
        {},
        {"categorical": ["ward", "arm"]},
        {"method": "pc"},
        {"graph": [("age", "drug"), ("ward", "drug"), ("age", "bp"), ("ward", "bp"), ("drug", "bp"), ("arm", "bp")]},
        {"adjustment_set": []},
    ],
)
def test_effects_from_a_graph_are_the_pooled_ones(asked):
    tables = linked_trial()
    found = sf.fed_ece(tables, "drug", "bp", link="mrn", **asked)
    pooled = sf.fed_ece([joined(tables)], "drug", "bp", **asked, **POOLED)
    pd.testing.assert_frame_equal(found.effects, pooled.effects, rtol=1e-6)
    assert (set(found.directed), set(found.undirected)) == (set(pooled.directed), set(pooled.undirected))


def test_several_effects_events_and_arms_are_the_pooled_ones():
    tables = linked_trial()
    asked = {"adjustment_set": ["age", "ward"]}
    found = sf.fed_ece(tables, ["drug", "dose"], ["bp", "died"], link="mrn", **asked)
    pooled = sf.fed_ece([joined(tables)], ["drug", "dose"], ["bp", "died"], **asked, **POOLED)
    numbers = ["effect", "std_error", "ci_low", "robustness_value"]
    pd.testing.assert_frame_equal(found.effects[numbers], pooled.effects[numbers], rtol=1e-6)

    found, table = sf.fed_ece(tables, "arm", "died", link="mrn", **asked), joined(tables)
    assert found.events == table["died"].sum()
    assert found.arms[["patients", "events"]].to_numpy().tolist() == (
        table.groupby("arm")["died"].agg(["size", "sum"]).to_numpy().tolist()
    )


@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e15, 0), (1, 1e8)])
def test_units_do_not_matter(scale, offset):
    tables = linked_trial(500)
    plain = sf.fed_ece(tables, "dose", "bp", adjustment_set=["drug"], link="mrn").effects.iloc[0]
    tables["lab"]["dose"] = tables["lab"]["dose"] * scale + offset
    tables["hospital"]["drug"] = tables["hospital"]["drug"] * 325 + 75
    found = sf.fed_ece(tables, "dose", "bp", adjustment_set=["drug"], link="mrn").effects.iloc[0]
    assert [found.effect * scale, found.std_error * scale] == pytest.approx([plain.effect, plain.std_error], rel=1e-6)


def test_a_level_that_no_matched_patient_has_is_no_term():
    tables = linked_trial()
    in_ward_a = tables["lab"].loc[tables["lab"]["ward"] == "a", "mrn"]
    tables["registry"] = tables["registry"][~tables["registry"]["mrn"].isin(in_ward_a)]
    found = sf.fed_ece(tables, "drug", "bp", adjustment_set=["ward"], link="mrn").effects.iloc[0]
    assert found.effect == pytest.approx(smf.ols("bp ~ drug + ward", joined(tables)).fit().params["drug"], rel=1e-6)
    with pytest.raises(sf.InputError, match="reference level of 'ward'"):
        sf.fed_ece(tables, "ward", "bp", adjustment_set=[], link="mrn")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"model": "logistic"}, "logistic"),
        ({"model": "aipw"}, "aipw"),
        ({"model": "cox", "time": "dose"}, "cox"),
        ({"by": "sex"}, "by="),
        ({"method": "vote"}, "vote"),
        ({"one_sum": True}, "one_sum"),
        ({"where": "age > 50"}, "where="),
        ({"adjustment_set": ["spline(age)"]}, r"spline\(age\)"),
        ({"privacy": sf.Privacy(1, 1e-6)}, "cannot be private"),
        ({"patient": "age"}, "patient="),
        ({"max_traffic": "much"}, "max_traffic"),
    ],
)
def test_effects_that_cannot_be_linked_are_refused_by_name(options, named):
    with pytest.raises(sf.InputError, match=named):
        sf.fed_ece(linked_trial(200), "drug", "died", link="mrn", **{"adjustment_set": ["age"]} | options)


@pytest.mark.parametrize("options", [{"method": "entropy"}, {"method": "ishc"}, {"outliers": "trim"}])
def test_discovery_that_needs_more_than_moments_is_refused_by_name(options):
    with pytest.raises(sf.InputError, match=f"{next(iter(options.values()))}.*more than moments"):
        sf.fed_ishc(linked_model(rows=200), link="mrn", **options)


def test_other_analyses_and_other_tables_are_refused():
    tables = linked_model(size=5, sites=5, rows=200)
    with pytest.raises(sf.InputError, match="not possible with link="):
        sf.fed_describe(tables, link="mrn")
    for count in (1, 5):
        with pytest.raises(sf.StudyError, match="2 to 4 sites"):
            sf.fed_ishc(list(tables.values())[:count], link="mrn")
    with pytest.raises(sf.StudyError, match="each have a column 'x0'"):
        sf.fed_ishc([tables["site0"], tables["site1"].assign(X0=tables["site2"]["x2"])], link="mrn")
    with pytest.raises(sf.InputError, match="collinear"):
        sf.fed_ishc([tables["site0"], tables["site0"].eval("copy = 3 * x0 + 1").drop(columns="x0")], link="mrn")
    with pytest.raises(sf.InputError, match="link="):
        sf.fed_ishc(list(tables.values())[:3])


def test_a_result_says_whom_it_trusts_and_keeps_that_in_its_file(tmp_path, capsys):
    for site, table in linked_model(rows=500).items():
        table.to_csv(tmp_path / f"{site}.csv", index=False)
    files = sorted(map(str, tmp_path.iterdir()))
    with pytest.raises(SystemExit, match="0"):
        main(["discover", *files, "--link", "MRN", "--max-traffic", "1e9", "--out", str(tmp_path / "r.json")])
    result = sf.load_result(tmp_path / "r.json")
    assert result.matched == result.rows == len(joined(linked_model(rows=500)))
    for words in ("which of its patients", "any one site it would learn every row", "must follow the protocol"):
        assert words in str(result.disclosure)
    assert "can learn only a total" not in str(result.disclosure)
    assert "not at every site" in capsys.readouterr().out


@pytest.mark.parametrize("blur", [False, True])
def test_independent_columns_have_no_edge(blur):
    assert sf.fed_ishc(linked_model(size=3, rows=500, density=0), link="mrn", blur=blur).edges.empty


def test_a_site_whose_masks_are_not_the_dealers_gives_an_error_and_no_result(monkeypatch):
    start = Multiplier.__init__

    def with_other_seed(self, plan, site, seed, *others):
        start(self, plan, site, bytes(32) if site == 1 else seed, *others)

    monkeypatch.setattr(Multiplier, "__init__", with_other_seed)
    with pytest.raises(sf.ProtocolError, match="some party has not followed the protocol"):
        sf.fed_ece(linked_trial(500), "drug", "bp", adjustment_set=["age", "ward"], link="mrn")
