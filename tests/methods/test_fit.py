"""The fit check, the certainty of directions, and robust errors."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from benchmarks import misfits
from securefed.analysis.in_process import connect_tables
from securefed.methods.fit_check.statistics import FitSums
from tests.support import Deployment, at_once, findings, from_edges, simulated

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


def discover(tables, **options):
    return sf.fed_ishc(tables, "plaintext", **options)


def sites(make, rows=700):
    generator = np.random.default_rng(5)
    return [pd.DataFrame(make(lambda: generator.exponential(size=rows) - 1, site)) for site in range(3)]


def confounded(noise, site):
    hidden, a = noise(), noise()
    return {"a": a, "b": 0.6 * a + hidden + noise(), "c": hidden + noise(), "d": noise()}


def shared_spread(noise, site):
    spread = 1 + noise()
    return {"a": spread * np.sign(noise() + 0.3), "b": spread * np.sign(noise() + 0.3), "c": noise()}


def direction(found, cause, effect):
    return found.to_networkx().edges[cause, effect]["direction"]


def failures(scenario, runs):
    drawn = (misfits.draw(scenario, np.random.default_rng(2000 + run))[1] for run in range(runs))
    return sum(not discover(tables, method="tensor").fit.passed for tables in drawn)


@pytest.mark.parametrize("scenario", ["exponential", "uniform", "t3", "lognormal", "Gaussian", "sites' noise differs"])
def test_it_seldom_fires_where_the_model_holds(scenario):
    assert failures(scenario, 6) <= 1


@pytest.mark.parametrize("scenario", misfits.FAILS)
def test_it_fires_where_the_model_fails(scenario):
    assert failures(scenario, 4) == 4


@pytest.mark.parametrize("method", ["tensor", "entropy", "ishc", "hc"])
def test_the_pair_with_a_hidden_cause_is_named(method):
    found = discover(sites(confounded), method=method)
    assert (found.fit.passed, set(found.fit.pairs[0])) == (False, {"b", "c"})
    assert all("d" not in pair for pair in found.fit.pairs)
    assert any("hidden common cause" in warning and "'b'" in warning for warning in found.warnings)
    assert "found" not in set(found.directions["direction"])
    assert any("also allows for outliers" in warning for warning in found.warnings)


@pytest.mark.parametrize("options", [{}, {"method": "entropy"}, {"check_fit": False}])
def test_a_true_edge_that_is_forbidden_is_named(options):
    tables = from_edges("ab bc", noise="uniform")
    wrong, right = (
        discover(tables, knowledge=sf.Knowledge(forbidden=[tuple(edge)]), **options) for edge in ("bc", "ac")
    )
    assert ("clearly show 'b → c'" in wrong.warnings[0], right.warnings) == (True, [])
    assert wrong.fit.pairs == [("b", "c")] * ("check_fit" not in options)
    assert direction(wrong, "a", "c") != "found"


def test_the_edge_on_which_sites_disagree_is_named():
    def make(noise, site):
        b = (0.5, 0.5, 0.8)[site] * (a := noise()) + noise()
        return {"a": a, "b": b, "c": 0.7 * b + noise()}

    found = discover(sites(make))
    assert (found.fit.passed, found.fit.disagreeing) == (False, [("a", "b")])
    assert any("sites disagree on the weight of 'a → b'" in warning for warning in found.warnings)


@settings(max_examples=10)
@given(st.integers(0, 2**32), st.integers(12, 1500))
def test_the_sums_are_those_of_the_rows(seed, rows):
    generator = np.random.default_rng(seed)
    tables = [pd.DataFrame(generator.standard_t(3, (rows, 3)) + site, columns=[*"abc"]) for site in range(3)]
    asked = FitSums((weights := generator.normal(size=(3, 3))).tolist(), [(2, 0)], [(1, 2)])
    with sf.open_session(tables, [FitSums], "plaintext", max_release_ratio=None) as session:
        sums = session.sum(asked).value
    across, squared = 0, 0
    for table in tables:
        r = weights @ (table - table.mean()).T.to_numpy()
        later, earlier = ([2 * np.tanh(own / 2), np.tanh(own), np.exp(-(own**2) / 2)] for own in r[[0, 2]])
        across, squared = across + np.cov(earlier, later)[:3, 3:] * (rows - 1), squared + ((r[1] * r[2]) ** 2).sum()
    assert sums["across"][0] == pytest.approx(across, abs=1e-7)
    assert sums["squared scores"][0] == pytest.approx(squared)


def test_no_feature_differs_from_its_residual_in_the_far_rows_alone():
    """Or else its sums, less the covariance, would be those rows."""
    tables = from_edges("ab", noise="uniform")
    standardised = np.diag(1 / pd.concat(tables).std()).tolist()
    with sf.open_session(tables, [FitSums], "plaintext") as session:
        sums = session.sum(FitSums(standardised, [(0, 1)], [])).value
    linear = sum(((table - table.mean()) ** 2).sum() for table in tables) / pd.concat(tables).var()
    assert (linear.to_numpy()[:, None] - sums["with residual"] > 100).all()


@pytest.mark.parametrize(
    "params",
    [
        {"weights": [[1, 0]], "pairs": [], "slopes": []},
        {"weights": [[1, 0, 0]], "pairs": [(0, 1)], "slopes": []},
        {"weights": [[1, 0, float("nan")]], "pairs": [], "slopes": []},
    ],
)
def test_malformed_combinations_are_refused(params):
    with pytest.raises((sf.SecureFedError, ValueError), match=r"combination|parameters"):
        sf.ask(connect_tables(from_edges("ab bc"), "plaintext"), FitSums(**params))


def test_clear_directions_are_sure_and_nothing_is_warned_of():
    found = discover(from_edges("ab bc", noise="uniform"))
    assert (found.fit.passed, found.fit.pairs, found.fit.tested, found.warnings) == (True, [], 3, [])
    assert list(found.edges) == ["from", "to", "weight", "std_error"]
    assert (found.directions["certainty"] > 0.99).all()


@pytest.mark.parametrize("check_fit", [True, False])
def test_a_nearly_exact_relation_has_a_weak_direction(check_fit):
    found = discover(sites(lambda noise, _: {"a": (a := noise()), "b": 400 * a + noise()}), check_fit=check_fit)
    assert list(found.directions["direction"]) == ["weak"]
    assert any("hardly tell the direction" in warning for warning in found.warnings)


@pytest.mark.slow
def test_directions_that_are_called_found_are_right_as_often_as_they_claim():
    """The noise is only a little skewed, so that many directions are near the limit."""
    judged = []
    for seed in range(60):
        generator = np.random.default_rng(seed)
        noise = generator.gamma(generator.uniform(5, 60), size=(3, 2, 300))
        tables = [pd.DataFrame({"a": a, "b": 0.5 * a + b}) for a, b in noise]
        judged.append(discover(tables).directions.iloc[0])
    is_wrong, is_found = pd.DataFrame(judged)["from"] == "b", pd.DataFrame(judged)["direction"] == "found"
    assert 10 < is_found.sum() < 50
    assert (is_wrong & is_found).sum() <= 1


def test_gaussian_noise_whose_spread_differs_by_site_seldom_gives_a_direction():
    """Stacked, such noise has heavy tails, though no site's has."""
    judged = []
    for seed in range(20):
        noise = np.random.default_rng(seed).normal(size=(4, 2, 2000)) * np.array([0.4, 1, 2.5, 1])[:, None, None]
        judged += (
            discover([pd.DataFrame({"a": a, "b": 0.7 * a + b}) for a, b in noise]).directions["direction"].tolist()
        )
    assert judged.count("found") <= 4


def test_a_direction_that_the_check_contradicts_is_warned_of():
    """The paper's method is misled by the units, and the rows are so few that the pair often passes."""
    contradicted = 0
    for seed in range(8):
        noise = np.random.default_rng(seed).exponential(size=(3, 2, 60))
        found = discover([pd.DataFrame({"a": 10 * a, "b": 0.3 * a + b}) for a, b in noise], method="hc")
        assert "found" not in set(found.directions.query("to == 'a'")["direction"])
        contradicted += any("'b → a', but the check favours the reverse" in warning for warning in found.warnings)
    assert contradicted >= 2


def test_a_faint_edge_is_as_sure_as_a_path_beside_it():
    def make(noise, site):
        b = (a := noise()) + noise()
        return {"a": a, "b": b, "c": b + 0.11 * a + np.random.default_rng(site).normal(size=700)}

    found = discover(sites(make))
    assert (direction(found, "a", "c"), found.warnings) == ("found", [])
    chances = found.directions.set_index(["from", "to"])["certainty"]
    assert chances["a", "c"] >= min(chances["a", "b"], chances["b", "c"])


@pytest.mark.parametrize(
    ("options", "within"), [({}, 1e-8), ({"method": "entropy"}, 1e-8), ({"check_fit": False}, 0.05)]
)
def test_errors_are_whites(options, within):
    def make(noise, site):
        b = 0.5 * (a := noise()) + noise()
        return {"a": 1e4 * a, "b": b + 9 * site, "c": a + b + (1 + a) * noise()}

    tables = sites(make)
    found, stacked = discover(tables, knowledge=sf.Knowledge(tiers=[*"abc"]), **options), pd.concat(tables)
    design = np.column_stack([stacked[["a", "b"]], np.repeat(np.eye(3), 700, axis=0)])
    reference = sm.OLS(stacked["c"].to_numpy(), design).fit()
    assert reference.HC1_se[0] > 1.5 * reference.bse[0]
    assert (found.errors, found.std_errors[2, :2]) == ("robust", pytest.approx(reference.HC1_se[:2], rel=within))


def test_a_nearly_complete_graph_is_said_to_be():
    dense, sparse = (discover(simulated(density=density)[1]) for density in (1, 0.3))
    assert ("nearly complete, with 15 of 15" in " ".join(dense.notes), sparse.notes) == (True, [])


@pytest.mark.parametrize(
    ("tables", "options", "reason"),
    [
        (from_edges("ab bc"), {"check_fit": False}, "turned off"),
        ([*from_edges("ab bc"), from_edges("ab", seed=1)[0]], {}, "some sites lack one"),
        (from_edges("ab bc", rows=20), {}, "rule of released numbers"),
        ([table.assign(b=1 * (table["b"] > 0)) for table in from_edges("ab")], {}, "two continuous columns"),
    ],
)
def test_a_check_that_did_not_run_says_why(tables, options, reason):
    found = discover(tables, **options)
    assert (found.fit.passed, reason in found.fit.reason) == (None, True)
    assert any("fit was not checked" in note and reason in note for note in found.notes)
    assert "found" not in set(found.directions["direction"])


@pytest.mark.parametrize(
    ("settings", "reason"), [({"max_sums": 2}, "budget"), ({"methods": [], "statistics": ["cumulants"]}, "not allow")]
)
def test_a_study_without_room_for_the_check_still_gives_its_graph(tmp_path, settings, reason):
    federation = Deployment(tmp_path, "plaintext", seed=1, **settings)
    first, again = federation.run(), at_once(federation, sf.fed_ishc)
    assert (first.fit.passed, reason in first.fit.reason, len(first.edges)) == (None, True, 2)
    assert findings(first) == findings(again)


def test_the_mixed_fourth_cumulants_give_way_to_the_check():
    found = discover(simulated(size=12, density=0.2, rows=140)[1])
    assert (found.fit.tested, "pairwise fourth" in found.notes[0]) == (66, True)


@pytest.mark.parametrize("make", [confounded, shared_spread])
def test_every_export_marks_the_pairs(tmp_path, make):
    found = discover(sites(make))
    for ending in ("json", "csv", "dot", "graphml", "svg", "html"):
        found.save(tmp_path / f"graph.{ending}")
    loaded, text = sf.load_result(tmp_path / "graph.json"), lambda ending: (tmp_path / f"graph.{ending}").read_text()
    assert (loaded.fit, loaded.to_dict()) == (found.fit, found.to_dict())
    pd.testing.assert_frame_equal(loaded.directions, found.directions)
    marked = pd.read_csv(tmp_path / "graph.csv").query("misfit")[["from", "to"]] if len(found.edges) else None
    joined = [pair for pair in found.fit.pairs if found.to_networkx().has_edge(*pair)]
    assert not joined or sorted(marked.itertuples(index=False, name=None)) == sorted(joined)
    assert text("dot").count("color=red") == len(found.fit.pairs) > 0
    assert f'"{found.fit.pairs[0][1]}"' in nx.read_graphml(tmp_path / "graph.graphml").graph["misfits"]
    assert ("does not fit that pair" in text("svg"), "Fit check: failed" in text("html")) == (True, True)


@pytest.mark.parametrize("method", ["score", "pc"])
@pytest.mark.parametrize("noise", ["exponential", "gaussian"])
def test_a_graph_with_open_edges_passes_if_one_of_its_dags_does(method, noise):
    effects = sf.fed_ece(from_edges("cb ba bd", noise=noise), "b", "d", "plaintext", method, resamples=0)
    assert (len(effects.undirected), effects.fit.passed, effects.fit.tested) == (3, True, 3)


def test_effects_name_the_edge_that_does_not_fit(tmp_path):
    tables = sites(lambda noise, _: {"a": (a := noise()), "b": (b := a + noise()), "c": np.tanh(2 * b) + 0.2 * noise()})
    tables = [table.assign(ward=[*"xyz", "x"] * 175) for table in tables]
    effects = sf.fed_ece(tables, "a", "c", "plaintext", categorical=["ward"], resamples=0)
    assert (effects.fit.passed, set(effects.fit.pairs[0])) == (False, {"b", "c"})
    effects.save(tmp_path / "effects.json")
    assert sf.load_result(tmp_path / "effects.json").fit == effects.fit
    again = sf.fed_ece(tables, "a", "c", "plaintext", graph=effects, categorical=["ward"])
    assert (again.fit.passed, any("failed its fit check" in warning for warning in again.warnings)) == (None, True)


@pytest.mark.parametrize("options", [{"method": "vote"}, {"center": "pooled"}, {"check_fit": False}])
def test_effects_say_when_their_graph_was_not_checked(options):
    effects = sf.fed_ece(from_edges("ab bc"), "a", "c", "plaintext", resamples=0, **options)
    assert (effects.fit.passed, any("fit was not checked" in note for note in effects.notes)) == (None, True)
