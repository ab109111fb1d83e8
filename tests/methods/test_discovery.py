import numpy as np
import pandas as pd
import pytest
from scipy.stats import permutation_test

import securefed as sf
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.graphs.simulation import LinearModel, random_holdings
from securefed.methods.ishc import paper_methods
from tests.support import findings, from_edges, simulated

METHODS = ["tensor", "ishc", "hc"]
lenient = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


def edges(found):
    return set(found.to_networkx().edges)


def f1(found, truth):
    return 2 * len(found & truth) / (len(found) + len(truth))


def mean_f1(size, density, sites, rows, share, noise, method="tensor", units=3):
    scores = []
    for seed in range(100, 110):
        generator = np.random.default_rng(seed)
        model = LinearModel.random(generator, size, density)
        factors = 10 ** generator.uniform(-units, units, size)
        held = random_holdings(generator, sites, size, share)
        tables = [(model.sample(generator, rows, noise) * factors).loc[:, columns] for columns in held]
        found = sf.fed_ishc(tables, "plaintext", method, min_contributors=3 if share == 1 else 1)
        scores.append(f1(edges(found), model.edges))
    return np.mean(scores)


@pytest.mark.slow
@lenient
@pytest.mark.parametrize(
    ("setting", "least"),
    [
        ((20, 1.0, 10, 100, 1, "exponential"), 0.96),
        ((20, 0.3, 6, 500, 1, "exponential"), 0.98),
        ((50, 1.0, 10, 100, 1, "exponential"), 0.95),
        ((20, 0.5, 6, 1000, 1, "uniform"), 0.97),
        ((20, 0.5, 6, 1000, 1, "laplace"), 0.97),
        ((10, 0.5, 5, 1000, 0.8, "exponential"), 0.96),
        ((20, 0.3, 10, 1000, 0.8, "exponential"), 0.96),
        ((20, 1.0, 10, 100, 1, "exponential", "ishc", 0), 0.80),
        ((20, 0.3, 6, 500, 1, "exponential", "ishc", 0), 0.80),
    ],
)
def test_accuracy(setting, least):
    assert mean_f1(*setting) >= least


@pytest.mark.parametrize("seed", range(10))
def test_the_papers_solver_is_exact_on_population_cumulants(seed):
    generator = np.random.default_rng(seed)
    model = LinearModel.random(generator, 10, 0.5)
    mixing, skews = model.mixing, generator.uniform(0.5, 3, 10) * generator.choice([-1, 1], 10)
    solution = paper_methods.solve(((mixing**2 * skews) @ mixing.T)[None], Constraints.none(10))
    assert np.abs(solution.weights - model.weights).max() < 1e-8
    assert np.abs(solution.mixing - mixing).max() < 1e-8


def test_the_test_for_zero_is_scipys_sign_flip_test():
    replicates = np.random.default_rng(0).normal(0.6, 1, (9, 5))
    stack = np.vstack([replicates.mean(axis=0), (replicates.sum(axis=0) - replicates) / 8])
    reference = permutation_test([replicates], np.mean, permutation_type="samples", n_resamples=np.inf)
    assert paper_methods.p_values(stack) == pytest.approx(reference.pvalue)


def test_sibling_sources_come_first_and_do_not_affect_each_other():
    found = sf.fed_ishc(from_edges("ac bc cd", 5000, noise="exponential"), method="ishc")
    assert (set(found.causal_order[:2]), found.causal_order[2:]) == ({"a", "b"}, ["c", "d"])
    # A test at 5% decides whether they do, and errs as often.
    samples = (from_edges("ac bc cd", 5000, noise="exponential", seed=seed) for seed in range(10))
    mixings = [sf.fed_ishc(tables, "plaintext", "ishc").mixing_matrix for tables in samples]
    assert sum(mixing[0, 1] == mixing[1, 0] == 0 for mixing in mixings) >= 8
    assert found.mixing_matrix[3, 0] == pytest.approx(0.64, abs=0.06)


def test_fedhc_removes_no_source():
    tables = from_edges("ab bc", 20_000, noise="exponential")
    with_removal, without = (sf.fed_ishc(tables, method=method).mixing_matrix[2, 1] for method in ("ishc", "hc"))
    assert with_removal == pytest.approx(0.8, abs=0.05)
    # Without removal the slope of c on b is cum(b, b, c) / cum(b, b, b) of the original columns.
    b, c = (pd.concat([table - table.mean() for table in tables])[name] for name in "bc")
    assert without == pytest.approx((b * b * c).mean() / (b**3).mean(), rel=1e-6)
    assert without != with_removal


@pytest.mark.quick_cases(5)
@lenient
@pytest.mark.parametrize("method", METHODS)
def test_every_backend_gives_the_same_bits(backend, method):
    tables = simulated(size=4)[1]
    reference, found = (sf.fed_ishc(tables, chosen, method) for chosen in ("plaintext", backend))
    assert findings(found) == findings(reference)
    assert len(found.disclosure.released) == 3


@pytest.mark.parametrize("share", [1, 0.8])
def test_order_units_and_shifts_change_nothing(share):
    tables = simulated(3, size=8, sites=6)[1]
    generator = np.random.default_rng(0)
    tables = [table.loc[:, held] for table, held in zip(tables, random_holdings(generator, 6, 8, share), strict=True)]
    units = pd.Series(10 ** np.linspace(-6, 9, 8), [f"x{k}" for k in range(8)])
    changed = [
        ((table + 1e6 * table.std() * (site == 2)) * units[table.columns]).sample(frac=1, axis=1, random_state=site)
        for site, table in enumerate(tables)
    ]
    before, after = (sf.fed_ishc(given, min_contributors=1) for given in (tables, changed[::-1]))
    assert after.causal_order == before.causal_order
    assert edges(after) == edges(before)
    ratio = units[before.edges["to"]].to_numpy() / units[before.edges["from"]].to_numpy()
    assert after.edges["weight"].to_numpy() / ratio == pytest.approx(before.edges["weight"].to_numpy(), rel=1e-6)


def test_weights_and_errors_are_those_of_robust_least_squares_with_an_intercept_per_site():
    tables = [table + 7 * site for site, table in enumerate(from_edges("ac bc cd", noise="uniform"))]
    found, stacked = sf.fed_ishc(tables), pd.concat(tables)
    design = np.column_stack([stacked[["a", "b"]], np.repeat(np.eye(3), 1000, axis=0)])
    weights = np.linalg.lstsq(design, stacked["c"])[0]
    influence = np.linalg.pinv(design) * (stacked["c"].to_numpy() - design @ weights)
    errors = np.sqrt((influence**2).sum(axis=1) * 3000 / (3000 - 5))
    assert found.adjacency_matrix[2, :2] == pytest.approx(weights[:2], rel=1e-9)
    assert found.std_errors[2, :2] == pytest.approx(errors[:2], rel=1e-9)
    assert found.total_effects.loc["d", "a"] == pytest.approx(weights[0] * found.adjacency_matrix[3, 2])
    assert found.total_effects.loc["a", "d"] == 0


@pytest.mark.parametrize("method", ["tensor", "ishc"])
def test_sites_that_hold_only_pairs(method):
    first, second, third = from_edges("xy yz", 20_000, noise="exponential")
    tables = [first[["x", "y"]], second[["z", "x"]], third[["y", "z"]]]
    with pytest.raises(sf.InputError, match=r"contributors per cell.*'x'.*min_contributors=1"):
        sf.fed_ishc(tables, method=method)
    found = sf.fed_ishc(tables, method=method, min_contributors=1)
    assert edges(found) == {("x", "y"), ("y", "z")}
    assert "one site alone" in str(found.disclosure)
    assert method == "ishc" or "Stepped down to the covariance, pairwise third" in found.notes[0]


def test_a_pair_that_no_site_holds_is_refused_before_any_message():
    from securefed.analysis.in_process import connect_tables

    first, second, third = from_edges("xy yz")
    connection = connect_tables([first[["x", "y"]], second[["y", "z"]], third[["y", "z"]]], "shamir")
    connection.transport.record = True
    with pytest.raises(sf.InputError, match=r"no site holds both of \('x', 'z'\)"):
        sf.fed_ishc(connection)
    assert connection.transport.transcript == []


@lenient
def test_it_steps_down_to_keep_the_release_small():
    found = sf.fed_ishc(simulated(size=20, density=0.2, rows=300)[1])
    assert "max_release_ratio" in found.notes[0]
    assert sum(release.numbers for release in found.disclosure.released) < 900 * 20 / 2


@lenient
@pytest.mark.parametrize("method", METHODS)
def test_knowledge_is_honoured_even_against_the_data(method):
    tables = from_edges("ab bc cd", noise="exponential")
    knowledge = sf.Knowledge(tiers=["c", ["b"]], forbidden=[("c", "d")], required=[("D", "a")])
    found = sf.fed_ishc(tables, method=method, knowledge=knowledge)
    assert ("d", "a") in edges(found)
    assert not {("c", "d"), ("b", "c")} & edges(found)
    assert found.total_effects.loc["c", "b"] == 0


@pytest.mark.parametrize(
    ("knowledge", "message"),
    [
        (sf.Knowledge(required=["ab"]), "pairs such as"),
        (sf.Knowledge(required=[("a", "a")]), "itself"),
        (sf.Knowledge(required=[("a", "b")], forbidden=[("a", "b")]), "both required and forbidden"),
        (sf.Knowledge(required=[("a", "b"), ("b", "c")], tiers=["c", "a"]), "cycle"),
        (sf.Knowledge(tiers=[["a"], ["b", "a"]]), "'a' is in two tiers"),
        (sf.Knowledge(tiers=["aa"]), "did you mean 'a'"),
        ({"tiers": []}, "securefed.Knowledge"),
    ],
)
def test_contradictory_knowledge_is_refused(knowledge, message):
    with pytest.raises(sf.InputError, match=message):
        sf.fed_ishc(from_edges("ab bc"), knowledge=knowledge)


@pytest.mark.parametrize("method", METHODS)
def test_gaussian_noise_brings_a_warning_with_names(method):
    with pytest.warns(sf.SecureFedWarning, match="'[ab]'.*too close to Gaussian") as caught:
        found = sf.fed_ishc(from_edges("ab"), method=method)
    assert (found.warnings, caught[0].filename) == ([str(caught[0].message)], __file__)


def test_sites_that_contradict_each_other_bring_a_warning():
    table = from_edges("ab", noise="exponential")[0].eval("b = a + 0.2 * b")
    tables = [table, table.set_axis(["b", "c"], axis=1), table.set_axis(["a", "c"], axis=1) * [1, -1]]
    with pytest.warns(sf.SecureFedWarning, match="not positive definite, mainly in 'a', 'b', 'c'"):
        assert np.isfinite(sf.fed_ishc(tables, min_contributors=1).adjacency_matrix).all()


@lenient
def test_on_sachs_it_matches_direct_lingam_on_the_stacked_rows(shared):
    table = pd.read_csv(shared / "data/sachs/sachs_all_7466.csv").sample(frac=1, random_state=0)
    truth = set(pd.read_csv(shared / "data/sachs/graph_18_edges.csv").itertuples(index=False, name=None))
    found = edges(sf.fed_ishc([table[site::5] for site in range(5)]))
    # DirectLiNGAM's scores, from benchmarks/discovery.py.
    assert f1(found, truth) >= 0.370
    assert f1(set(map(frozenset, found)), set(map(frozenset, truth))) >= 0.593


@pytest.mark.peers
def test_it_agrees_with_lingam():
    lingam = pytest.importorskip("lingam")
    tables = simulated(size=7, rows=3000)[1]
    theirs = lingam.DirectLiNGAM().fit(pd.concat(tables)).adjacency_matrix_
    assert sf.fed_ishc(tables).adjacency_matrix == pytest.approx(theirs, abs=0.005)
