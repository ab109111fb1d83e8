import json
import math
from itertools import combinations

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import securefed as sf
from tests.support import findings, from_edges, simulated

METHODS = ["score", "pc", "vote"]
lenient = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


def skeleton(result):
    return set(map(frozenset, result.directed + result.undirected))


def least_squares(table, outcome, predictors):
    design = np.column_stack([table[predictors], np.ones(len(table))])
    weights, (squares,), *_ = np.linalg.lstsq(design, table[outcome])
    return weights[0], math.sqrt(np.linalg.inv(design.T @ design)[0, 0] * squares / (len(table) - len(weights)))


@pytest.mark.slow
@lenient
@pytest.mark.parametrize("number", ["01", "02", "03", "05", "06", "08", "11", "12"])
def test_against_pcalg(shared, number):
    case = json.loads(next((shared / "oracle").glob(f"case{number}*.json")).read_text())
    table = pd.read_csv(shared / "oracle" / case["data"])
    sites, names, truth = [table[site::3] for site in range(3)], list(table), case["true_cpdag"]
    learned = sf.fed_ece(sites, names[0], names[1], method="pc", center="pooled")
    assert skeleton(learned) == set(map(frozenset, case["pc_skeleton"]["undirected"]))
    assert sf.fed_ece(sites, names, names, method="vote").rows == case["n"]

    graph = nx.DiGraph([*truth["directed"], *truth["undirected"], *(edge[::-1] for edge in truth["undirected"])])
    graph.add_nodes_from(names)
    for estimator in ("global", "local", "optimal"):
        effects = sf.fed_ece(sites, names, names, estimator=estimator, graph=graph, center="pooled").effects
        for query in (query for query in case["ida"] if query[estimator] is not None):
            rows = effects[(effects["treatment"] == query["x"]) & (effects["outcome"] == query["y"])]
            multiset = rows["effect"].repeat(rows["multiplicity"]).to_numpy()
            assert multiset == pytest.approx(np.atleast_1d(query[estimator]), abs=1e-8)


def test_ihdp_with_a_stated_adjustment_set(shared):
    table = pd.read_csv(shared / "data/ihdp/ihdp_npci_1.csv")
    covariates, sites = [f"x{k}" for k in range(1, 26)], [table[site::5] for site in range(5)]
    result = sf.fed_ece(sites, "treatment", "y_factual", adjustment_set=covariates, center="pooled")
    assert result.effects["effect"].item() == pytest.approx(3.92867, abs=5e-6)
    assert "mu1" not in result.variables


@pytest.mark.parametrize("center", ["site", "pooled"])
def test_estimates_errors_and_intervals_are_those_of_least_squares(center):
    tables = [table[: 100 * k] * [1e-6, 1, 1e9] + [1, k, 1e15] for k, table in enumerate(from_edges("ab ac bc"), 1)]
    row = sf.fed_ece(
        tables, "b", "c", adjustment_set="a", center=center, confidence=0.9, errors="classical"
    ).effects.iloc[0]
    stacked = pd.concat([table.assign(s=site == 1, t=site == 2) for site, table in enumerate(tables)]).astype(float)
    stacked = (stacked - stacked.mean()) * [1e6, 1, 1, 1, 1]
    predictors = ["b", "a", "s", "t"] if center == "site" else ["b", "a"]
    effect, error = least_squares(stacked, "c", predictors)
    interval = stats.t.interval(0.9, 600 - len(predictors) - 1, effect, error)
    assert [row.effect, row.std_error, row.ci_low, row.ci_high] == pytest.approx([effect, error, *interval], rel=1e-8)


@pytest.mark.parametrize("site_weights", ["equal", "rows"])
def test_voting_averages_the_sites_own_estimates(site_weights):
    tables = [table[:rows] for table, rows in zip(from_edges("ab ac bc"), (50, 200, 1000), strict=True)]
    row = sf.fed_ece(tables, "b", "c", method="vote", adjustment_set="a", site_weights=site_weights).effects.iloc[0]
    effects, errors = np.transpose([least_squares(table, "c", ["b", "a"]) for table in tables])
    shares = np.array([50, 200, 1000]) / 1250 if site_weights == "rows" else np.full(3, 1 / 3)
    assert [row.effect, row.std_error] == pytest.approx([shares @ effects, np.linalg.norm(shares * errors)], rel=1e-10)


def test_a_site_that_cannot_fit_abstains():
    tables = from_edges("ab", sites=4)
    tables[0]["a"] = 1.0
    with pytest.warns(sf.SecureFedWarning, match="throughout|abstained") as caught:
        effect = sf.fed_ece(tables, "a", "b", method="vote", graph=[("a", "b")]).effects["effect"].item()
    assert "'a → b' and abstained" in str(caught[-1].message)
    assert effect == pytest.approx(np.mean([least_squares(table, "b", ["a"])[0] for table in tables[1:]]))
    with pytest.warns(sf.SecureFedWarning):
        result = sf.fed_ece(tables[:3], "a", "b", method="vote", graph=[("a", "b")])
    assert result.to_dict()["effects"][0]["effect"] is None
    assert "withheld" in str(result.disclosure)


def test_beta_is_how_many_sites_must_keep_an_edge():
    tables = from_edges("ab", sites=5)
    for site in (2, 3, 4):
        tables[site]["b"] -= 0.8 * tables[site]["a"]
    kept = [bool(skeleton(sf.fed_ece(tables, "a", "b", method="vote", beta=beta))) for beta in (0.3, 2, 3, 0.41, 1.0)]
    assert kept == [True, True, False, False, False]


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("estimator", ["optimal", "local", "global"])
def test_identified_and_bounded_effects(method, estimator):
    result = sf.fed_ece(from_edges("ab bd cd de"), ["a", "d"], ["d", "e"], method=method, estimator=estimator)
    assert (set(result.directed), result.undirected) == ({("b", "d"), ("c", "d"), ("d", "e")}, [("a", "b")])
    bounded, _, identified = result.conclusions
    assert (bounded.identified, bounded.undirected_edges, identified.identified) == (False, (("a", "b"),), True)
    assert "only bounded" in bounded.text
    assert "a – b" in bounded.text
    assert result.effects["effect"].tolist() == pytest.approx([0, 0.64, 0, 0.512, 0.8], abs=0.08)
    # Screening, then the covariance, residuals and fit; or three layers, one sum to orient, and one for all effects.
    assert len(result.disclosure.released) == (6 if method == "vote" else 4)


@pytest.mark.quick_cases(2)
@lenient
@pytest.mark.parametrize("method", METHODS)
def test_every_backend_gives_the_same_bits(backend, method):
    tables = from_edges("ac bc cd", 200)
    reference, found = (sf.fed_ece(tables, "a", ["c", "d"], chosen, method) for chosen in ("plaintext", backend))
    assert findings(found) == findings(reference)


@pytest.mark.quick_cases(4)
@lenient
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(4))
def test_column_order_and_units_change_nothing(method, seed):
    tables = simulated(seed, 12, 0.3, rows=150, noise="gaussian")[1]
    changed = [(table * np.logspace(-6, 9, 12)).sample(frac=1, axis=1, random_state=seed) for table in tables[::-1]]
    before, after = (sf.fed_ece(given, "x0", "x1", "plaintext", method, resamples=0) for given in (tables, changed))
    assert set(before.to_networkx().edges) == set(after.to_networkx().edges)
    assert nx.is_directed_acyclic_graph(nx.DiGraph(before.directed))


def test_tests_that_give_no_valid_cpdag_bring_a_warning():
    hidden_cause = [table.drop(columns="h") for table in from_edges("ab hb hc dc")]
    with pytest.warns(sf.SecureFedWarning, match="no valid CPDAG at '[bc]'"):
        assert len(skeleton(sf.fed_ece(hidden_cause, "a", "d", method="pc"))) == 3


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("method", METHODS)
def test_knowledge(method):
    def graph(edges, **knowledge):
        result = sf.fed_ece(from_edges(edges), "x", "z", method=method, knowledge=sf.Knowledge(**knowledge))
        return set(map("".join, result.directed)), set(map("".join, result.undirected))

    assert graph("xy yz", forbidden=[("x", "z"), ("z", "x")]) == (set(), {"xy", "yz"})
    assert graph("xy yz", forbidden=[("x", "z")]) == (set(), {"xy", "yz"})
    assert graph("xy yz", forbidden=[("y", "x")]) == ({"xy", "yz"}, set())
    assert graph("xy yz", tiers=["z", "y", "x"]) == ({"zy", "yx"}, set())
    assert "xz" in graph("xy yz", required=[("x", "z")])[0]


def test_no_effect_reaches_an_earlier_tier_through_a_variable_in_none():
    result = sf.fed_ece(from_edges("xy yz"), "z", "x", knowledge=sf.Knowledge(tiers=["x", "z"]))
    assert result.effects["effect"].tolist() == [0]


@pytest.mark.parametrize("method", ["score", "pc"])
def test_sites_with_different_columns(method):
    tables = from_edges("ac bc cd", 3000, sites=4)
    tables = [table.drop(columns=name) for table, name in zip(tables, "abcd", strict=True)]
    result = sf.fed_ece(tables, "c", "d", method=method, min_contributors=2)
    assert set(result.directed) == {("a", "c"), ("b", "c"), ("c", "d")}
    assert result.effects["effect"].item() == pytest.approx(0.8, abs=0.04)
    with pytest.raises(sf.InputError, match="same columns at every site"):
        sf.fed_ece(tables, "c", "d", method="vote", min_contributors=2)


@pytest.mark.slow
def test_standard_errors_allow_for_cells_from_different_rows():
    rows = []
    for seed in range(120):
        tables = from_edges("ab ac bc", 500, seed=seed)
        pairs = [table[list(pair)] for table, pair in zip(tables, combinations("abc", 2), strict=True)]
        rows.append(sf.fed_ece(pairs, "b", "c", "plaintext", adjustment_set="a", min_contributors=1).effects)
    effects = pd.concat(rows)
    assert effects["std_error"].mean() == pytest.approx(effects["effect"].std(), rel=0.2)


def test_global_counts_twelve_factorial_dags():
    tables = simulated(size=12, noise="gaussian")[1]
    result = sf.fed_ece(tables, "x0", "x1", estimator="global", graph=nx.complete_graph(list(tables[0])))
    assert result.effects["multiplicity"].sum() == math.factorial(12)


def test_a_known_dag_is_not_widened_to_its_class():
    tables = from_edges("ab bc", noise="exponential")
    for graph in (nx.DiGraph(["ab", "bc"]), sf.fed_ishc(tables)):
        assert sf.fed_ece(tables, "a", "c", graph=graph).effects["effect"].item() == pytest.approx(0.64, abs=0.06)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"treatment": "aa"}, "unknown variable 'aa'; did you mean 'a'"),
        ({"treatment": "B"}, "'b' is both the treatment and the outcome"),
        ({"treatment": []}, "at least one treatment"),
        ({"graph": nx.DiGraph(["ab", "bc", "ca"])}, "cycle: 'a' → 'b' → 'c' → 'a'"),
        ({"graph": nx.DiGraph(["ab", "bb"])}, "cycle: 'b' → 'b'"),
        ({"graph": nx.cycle_graph("abcd")}, "no DAG or CPDAG"),
        ({"graph": [("a", "cc")]}, "'cc'; did you mean 'c'"),
        ({"graph": np.eye(2)}, "networkx DiGraph"),
        ({"graph": [("a", "b")], "knowledge": sf.Knowledge(tiers=["b", "a"])}, "contradicts.*'a' → 'b'"),
        ({"adjustment_set": ["c", "b"]}, "'b' is a treatment or outcome"),
        ({"adjustment_set": [], "graph": []}, "uses no graph"),
        ({"estimator": "best"}, "unknown estimator"),
        ({"alpha": 1}, "alpha"),
        ({"method": "vote", "beta": 4}, "beta"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(sf.SecureFedError, match=message):
        sf.fed_ece(from_edges("ab bc cd"), **({"treatment": "a", "outcome": "b"} | arguments))


def test_dense_graphs_meet_a_limit(monkeypatch):
    generator = np.random.default_rng(0)
    # One hidden cause of everything leaves no pair independent, given any set.
    tables = generator.normal(size=(3, 30_000, 40)) + generator.normal(size=(3, 30_000, 1))
    with pytest.raises(sf.InputError, match=r"too dense.*limit of 200,000.*max_depth=2"):
        sf.fed_ece(tables, "x0", "x1", method="pc")
    with pytest.raises(sf.InputError, match=r"too dense: 'x0'.*limit of 5,000"):
        sf.fed_ece(tables, "x0", "x1", graph=nx.complete_graph([f"x{k}" for k in range(40)]))
    monkeypatch.setattr("securefed.methods.graphs.order_search.MAX_WORK", 2000)
    with pytest.raises(sf.InputError, match="too dense for the score search"):
        sf.fed_ece(tables, "x0", "x1")


@lenient
@pytest.mark.peers
@pytest.mark.parametrize("seed", range(5))
def test_the_skeleton_is_causal_learns(seed):
    pc = pytest.importorskip("causallearn.search.ConstraintBased.PC").pc
    tables = simulated(seed, 15, 0.25, rows=200, noise="gaussian")[1]
    theirs = pc(pd.concat(tables).to_numpy(), 0.01, show_progress=False).G.graph
    ours = sf.fed_ece(tables, "x0", "x1", method="pc", center="pooled")
    assert skeleton(ours) == {frozenset((f"x{a}", f"x{b}")) for a, b in np.argwhere(theirs)}


def test_an_outcome_that_causes_the_treatment_brings_a_warning():
    with pytest.warns(sf.SecureFedWarning, match=r"outcome 'a' a cause of the treatment 'c'.*tiers"):
        assert sf.fed_ece(from_edges("ac bc"), "c", "a").effects["effect"].tolist() == [0]
