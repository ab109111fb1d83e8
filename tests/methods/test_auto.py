"""The default method of discovery: when it goes on to a later stage, and what those stages find."""

import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from patsy import dmatrix
from scipy import stats

import securefed as sf
from benchmarks import misfits
from benchmarks.deployed import Deployed
from securefed.methods.ishc.additive import entropy
from securefed.methods.ishc.additive.splines import safe_spline
from securefed.methods.ishc.additive.statistics import BIN_EDGES, EntropyMoments
from securefed.methods.linear.splines import Spline
from tests.support import EXACT, findings, from_edges

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

CHAIN = {("x", "y"), ("y", "z")}


def discover(tables, **options):
    return sf.fed_ishc(tables, "plaintext", **options)


def directions(found):
    return {(cause, effect): how for cause, effect, how in found.to_networkx().edges(data="direction")}


def methods(found):
    return [stage.method for stage in found.stages]


def curved_chain(rows=700, shifts=(0, 0, 0), seed=0):
    """y is the square of x, and z is straight in y. A site's shift moves its patients along the same curve."""
    generator, tables = np.random.default_rng(seed), []
    for site, shift in enumerate(shifts):
        x, noise, more = generator.uniform(-1, 1, (3, rows))
        x = 2 * x + shift
        y = x**2 + noise
        tables.append(pd.DataFrame({"z": 0.7 * y + more + site, "y": y, "x": 50 + 10 * x}))
    return tables


def with_outliers(count=7, seed=0):
    generator, tables = np.random.default_rng(seed), from_edges("xy yz", 700, noise="uniform", seed=seed)
    for table in tables:
        table.loc[: count - 1, "y"] += 8 * generator.choice([-1, 1], count)
    return tables


def test_where_the_model_holds_it_is_the_tensor_method_with_the_same_sums():
    tables = from_edges("xy yz", noise="exponential")
    found, by_tensors = discover(tables), discover(tables, method="tensor")
    assert found.disclosure.released == by_tensors.disclosure.released
    assert found.directions.equals(by_tensors.directions)
    assert [(stage.method, stage.outcome) for stage in found.stages] == [("tensor", "passed the fit check")]
    assert (found.method, found.notes, by_tensors.stages) == ("tensor", [], [])


@pytest.mark.parametrize("blur", [False, True])
def test_outliers_are_set_aside_and_counted(blur):
    found = discover(with_outliers(), blur=blur)
    assert (found.method, directions(found)) == ("resistant", dict.fromkeys(CHAIN, "found"))
    assert (found.trimmed, found.left_out, found.rows, found.fit.passed) == (21, 21, 2079, True)
    assert found.notes[0].startswith("The graph is from stage 2. Stage 1 (cumulants) failed the fit check")
    assert not any("does not fit" in warning for warning in found.warnings)


def test_the_second_stage_gives_the_pooled_fit_to_the_other_rows():
    tables = with_outliers()
    pooled = pd.concat([table[7:] - table[7:].mean() for table in tables])
    fit = sm.OLS(pooled["z"], pooled["y"]).fit(cov_type="HC1")
    edge = discover(tables).edges.set_index(["from", "to"]).loc["y", "z"]
    assert edge["weight"] == pytest.approx(fit.params["y"], rel=1e-9)
    assert edge["std_error"] == pytest.approx(fit.bse["y"], rel=2e-3)


@pytest.mark.parametrize("blur", [False, True])
@pytest.mark.parametrize("shifts", [(0, 0, 0), (-1, 0, 1)])
def test_a_curved_edge_has_a_curve_in_place_of_a_weight(blur, shifts):
    found = discover(curved_chain(shifts=shifts), blur=blur)
    assert (methods(found), directions(found)) == (["tensor", "resistant", "curved"], dict.fromkeys(CHAIN, "found"))
    edges = found.edges.set_index("from")
    assert edges.loc["x", ["weight", "std_error"]].isna().all()
    assert edges.loc["y", "weight"] == pytest.approx(0.7, abs=0.04)
    assert math.isnan(found.total_effects.loc["z", "x"])
    curve = found.curves
    assert set(zip(curve["from"], curve["to"], strict=True)) == {("x", "y")}
    truth = ((curve["value"] - 50) / 10) ** 2 - ((curve["reference"] - 50) / 10) ** 2
    assert ((curve["change"] - truth).abs() < 0.15 + 4 * curve["std_error"]).all()


def test_a_curve_equals_the_pooled_spline_regression(monkeypatch):
    generator, asked = np.random.default_rng(1), []
    x, noise = generator.uniform(-3, 3, (2, 3000))
    table = pd.DataFrame({"x": x, "y": 4 * np.sin(2 * x) + noise / 3, "site": np.arange(3000) % 3})
    pieces = Spline.pieces
    monkeypatch.setattr(Spline, "pieces", lambda spline, values: asked.append(spline) or pieces(spline, values))
    curve = discover([own[["x", "y"]] for _, own in table.groupby("site")]).curves
    low, *inner, high = next(spline.knots for spline in reversed(asked) if spline.column == "x")

    def basis(values):
        return np.asarray(dmatrix(f"cr(v, knots={inner}, lower_bound={low}, upper_bound={high}) - 1", {"v": values}))

    fit = sm.OLS(table["y"], np.column_stack([basis(x), table["site"] == 1, table["site"] == 2])).fit()
    contrasts = np.pad(basis(curve["value"]) - basis(curve["reference"]), ((0, 0), (0, 2)))
    np.testing.assert_allclose(curve["change"], contrasts @ fit.params, atol=2e-3)
    errors = np.sqrt((contrasts @ fit.cov_params().to_numpy() * contrasts).sum(axis=1))
    assert np.allclose(curve["std_error"], errors, atol=1e-3)


def test_curves_are_stored_drawn_and_exported(tmp_path):
    found = discover(curved_chain())
    for ending in ("json", "csv", "dot", "svg", "html"):
        found.save(tmp_path / f"graph.{ending}")
    loaded = sf.load_result(tmp_path / "graph.json")
    assert (loaded.stages, loaded.curves.equals(found.curves)) == (found.stages, True)
    assert pd.read_csv(tmp_path / "graph.csv")["curved"].tolist() == [True, False]
    assert '"x" -> "y" [label="curved"' in (tmp_path / "graph.dot").read_text()
    assert "change in" in (tmp_path / "graph.svg").read_text()
    assert "<td>curved</td>" in (tmp_path / "graph.html").read_text()
    effects = sf.fed_ece(curved_chain(), "y", "z", "plaintext", graph=loaded)
    assert any("curved effects at 'x → y'" in warning for warning in effects.warnings)


def test_if_no_stage_fits_the_first_graph_stands_with_its_warnings():
    generator = np.random.default_rng(0)
    tables = [table * np.exp(generator.uniform(-1, 1, (1000, 1))) for table in from_edges("xy yz", noise="uniform")]
    found, first = discover(tables), discover(tables, method="tensor")
    assert (found.method, methods(found), found.fit) == ("tensor", ["tensor", "resistant", "curved"], first.fit)
    assert found.directions.equals(first.directions)
    assert (found.rows, found.trimmed, found.curves.empty) == (3000, None, True)
    assert any("does not fit" in warning for warning in found.warnings)
    assert any("splines" in release.what for release in found.disclosure.released)


def test_an_extreme_row_that_forbids_the_first_check_leads_to_the_second_stage():
    tables = from_edges("xy yz", 700, noise="uniform")
    tables[0].loc[0, "y"] = 20 * tables[0]["y"].std()
    found = discover(tables, blur=True)
    assert "extreme row" in found.stages[0].outcome
    assert (found.trimmed, directions(found)) == (1, dict.fromkeys(CHAIN, "found"))


@pytest.mark.slow
@pytest.mark.parametrize("blur", [False, True])
def test_only_blurring_keeps_the_stages_totals_from_isolating_one_outlier(blur):
    tables = curved_chain()
    tables[0].loc[0, "z"] += 5
    with sf.audit.record() as recording:
        assert sf.fed_ishc(tables, blur=blur).trimmed == 1
    assert recording.audit().passed == blur


def test_no_stage_trims_if_the_user_keeps_the_outliers():
    found = discover(with_outliers(), outliers="keep")
    assert (len(found.stages), found.rows, found.trimmed) == (3, 2100, None)


def test_gaussian_noise_leaves_every_direction_weak_and_every_patient_in():
    found = discover(from_edges("xy yz"))
    assert (methods(found), set(directions(found).values()), found.rows) == (["tensor", "resistant"], {"weak"}, 3000)


def test_a_later_stage_finds_no_direction_between_just_two_columns():
    found = discover([table[["x", "y"]] for table in curved_chain()])
    assert (found.method, directions(found)) == ("curved", {("x", "y"): "weak"})
    assert ["hidden common cause" in warning for warning in found.warnings] == [True]


@pytest.mark.parametrize("seed", [1000, 1013])
def test_a_curve_that_mimics_a_hidden_cause_is_not_called_found(seed):
    truth, tables = misfits.draw("hidden cause", np.random.default_rng(seed))
    found = discover(tables)
    assert found.method == "curved"
    assert {how for edge, how in directions(found).items() if edge not in truth} == {"weak"}


def test_the_later_stages_obey_knowledge_and_hold_categories_fixed():
    generator, tables = np.random.default_rng(0), []
    for table in curved_chain(1000):
        ward, sex = generator.integers(0, 3, 1000), generator.integers(0, 2, 1000)
        tables.append(table.assign(ward=np.take([*"uvw"], ward), sex=sex, z=table["z"] + 2 * (ward == 1) + sex))
    found = discover(tables, given=["ward", "sex"], knowledge=sf.Knowledge(required=[("x", "z")]))
    stated = {("ward", "z"), ("sex", "z"), ("x", "z")}
    assert (found.method, directions(found)) == (
        "curved",
        dict.fromkeys(CHAIN, "found") | dict.fromkeys(stated, "stated"),
    )
    reversed_ = discover(curved_chain(), knowledge=sf.Knowledge(tiers=["y", "x"]))
    assert ("x", "y") not in directions(reversed_)
    assert reversed_.fit.passed is False


def test_a_binary_outcome_does_not_mislead_the_later_stages():
    generator = np.random.default_rng(1)
    tables = [t.assign(died=1 * (generator.logistic(size=700) < t["z"] - t["z"].mean())) for t in curved_chain()]
    found = directions(discover(tables))
    assert {edge: how for edge, how in found.items() if "died" not in edge} == dict.fromkeys(CHAIN, "found")
    assert {how for edge, how in found.items() if "died" in edge} == {"open"}


@settings(max_examples=3, deadline=None, derandomize=True)
@given(st.permutations("xyz"), st.lists(st.floats(-6, 6), min_size=3, max_size=3))
def test_curves_do_not_depend_on_units_or_the_order_of_columns(names, exponents):
    factors = pd.Series(10.0 ** np.array(exponents), [*"xyz"])
    plain, scaled = discover(curved_chain()), discover([((t + 100) * factors)[names] for t in curved_chain()])
    assert directions(scaled) == directions(plain)
    assert np.allclose(scaled.curves["change"] / factors["y"], plain.curves["change"], atol=1e-4)


@pytest.mark.parametrize(
    ("study", "reason"),
    [
        ({"methods": ["tensor"]}, "the study does not list the method 'auto'"),
        ({"max_sums": 8}, "which the study's budget does not have"),
        ({"rules": sf.Rules(max_release_ratio=0.05)}, "released numbers"),
    ],
)
def test_it_stops_at_the_last_stage_that_the_study_allows(study, reason):
    deployed = Deployed(curved_chain(), **study)
    found = deployed.run(sf.fed_ishc)
    assert (found.method, methods(found), found.fit.passed) == ("tensor", ["tensor", "resistant"], False)
    assert reason in found.stages[1].outcome
    assert reason in found.notes[0]
    assert [seen.statistic for seen in deployed.seen][-2:] == ["cumulants", "fit check"]


def test_a_deployed_repeat_is_free_and_gives_the_same_result():
    deployed = Deployed(curved_chain(), max_sums=25)
    first = deployed.run(sf.fed_ishc)
    spent = deployed.ledger("site0").read().budget.spent
    assert (first.method, set(directions(first))) == ("curved", CHAIN)
    assert findings(deployed.run(sf.fed_ishc)) == findings(first)
    assert deployed.ledger("site0").read().budget.spent == spent


def test_a_site_that_refuses_a_later_stage_leaves_the_first_graph_and_room_for_effects():
    """Each update of the data releases more numbers, until the sites refuse."""
    deployed, results = Deployed(curved_chain(400)), []
    while not results or results[-1].method == "curved":
        deployed.tables["site0"] = curved_chain(400, seed=len(results))[0]
        results.append(deployed.run(sf.fed_ishc))
    assert len(results) > 1
    assert "released numbers" in results[-1].stages[-1].outcome
    effect = deployed.run(sf.fed_ece, "y", "z", adjustment_set=["x"])
    assert (effect.errors, effect.effects["effect"][0]) == ("robust", pytest.approx(0.7, abs=0.05))


@pytest.mark.parametrize(("count", "are_set_aside"), [(1, False), (7, True)])
def test_exact_totals_between_parties_never_differ_by_a_few_outliers(count, are_set_aside):
    tables = curved_chain()
    for table in tables:
        table.loc[: count - 1, "z"] += 5
    deployed = Deployed(tables, rules=EXACT)
    assert deployed.run(sf.fed_ishc).method == "curved"
    without_outliers = {seen.statistic for seen in deployed.seen if seen.params.get("securefed.trimmed")}
    assert (without_outliers != {"flow"}) == are_set_aside


COLUMNS = {
    "Gaussian": lambda generator: generator.normal(size=2000),
    "exponential": lambda generator: generator.exponential(size=2000).clip(max=7),
    "one patient between two clusters": lambda generator: np.append(generator.normal([-5, 5] * 1000, 0.5), 0),
    "one half point in a score": lambda generator: np.append(generator.integers(0, 7, 2000), 0.5),
}


@pytest.mark.parametrize("column", COLUMNS)
@settings(max_examples=15, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32))
def test_no_spline_can_follow_one_patient(column, seed):
    generator = np.random.default_rng(seed)
    values = stats.zscore(COLUMNS[column](generator))
    counts = np.histogram(values, BIN_EDGES)[0] + generator.normal(0, 1.5, len(BIN_EDGES) - 1)
    spline = safe_spline("x", counts, 9)
    if "one " not in column:
        assert len(spline.knots) == 9
    if spline:
        design = sm.add_constant(np.vstack([values, spline.pieces(values)]).T)
        assert sm.OLS(values**3, design).fit().get_influence().hat_matrix_diag.max() < 0.6


@pytest.mark.parametrize("knots", [(0, 1, 2), (0, 1, 1, 2, 3), tuple(range(10)), (0, 1, 2, 3, math.nan)])
def test_a_site_refuses_knots_that_make_no_spline(knots):
    with pytest.raises(sf.InputError, match="not allowed"):
        EntropyMoments.from_params({"weights": [[1]], "splines": [{"column": "x", "knots": knots}]})


@pytest.mark.parametrize(
    ("noise", "least_share"), [(stats.norm, 0), (stats.laplace, 0.9), (stats.gamma(3), 0.9), (stats.expon, 0.85)]
)
def test_negentropies_are_near_the_exact_ones_and_never_above(noise, least_share):
    values = (noise.ppf((np.arange(20_000) + 0.5) / 20_000) - noise.mean()) / noise.std()
    (estimate,) = entropy.negentropies(entropy.moment_sums(values[None], np.full(20_000, 1 / 20_000)))
    exact = stats.norm(scale=noise.std()).entropy() - noise.entropy()
    assert least_share * exact - 1e-3 < estimate < exact + 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["1% outlying cells", "nonlinear", *misfits.BENT])
def test_direction_f1(scenario):
    scores = []
    for seed in range(5000, 5006):
        truth, tables = misfits.draw(scenario, np.random.default_rng(seed))
        found = set(directions(discover(tables)))
        scores.append(2 * len(found & truth) / (len(found) + len(truth)))
    assert np.mean(scores) >= 0.95
