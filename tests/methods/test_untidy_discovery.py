"""Discovery on outliers, binary columns and categories, and by entropies."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import chi2

import securefed as sf
from benchmarks import misfits
from securefed.analysis.outliers import outliers
from securefed.tables.table import Table
from tests.support import EXACT, Deployment, at_once, findings, from_edges, simulated

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


def discover(tables, **options):
    return sf.fed_ishc(tables, "plaintext", **options)


def directions(found):
    return {(cause, effect): how for cause, effect, how in found.to_networkx().edges(data="direction")}


def clinic(rows=800):
    """The ward shifts a and c, which would join them, and sex shifts b."""
    generator, tables = np.random.default_rng(0), []
    for site in range(3):
        ward, sex = generator.integers(0, 3 + (site > 0), rows), generator.integers(0, 2, rows)
        noise, shift = generator.uniform(-1, 1, (3, rows)), np.array([0, 2, -1, 1])[ward]
        a = shift + noise[0] + 5 * site
        b = 0.7 * a + sex + noise[1]
        columns = {"ward": np.array([*"wxyz"])[ward], "a": a, "sex": np.array(["F", "M"])[sex], "b": b}
        tables.append(pd.DataFrame(columns | {"c": noise[2] - shift}))
    return tables


def test_entropy_is_exact_on_every_backend_and_takes_a_sum_for_each_source(backend):
    model, tables = simulated(size=4, rows=300)
    reference, found = (sf.fed_ishc(tables, chosen, "entropy") for chosen in ("plaintext", backend))
    assert (findings(found), set(directions(found))) == (findings(reference), model.edges)
    assert [release.numbers for release in found.disclosure.released if "entropies" in release.what] == [32, 18, 8]


@pytest.mark.peers
@pytest.mark.parametrize("scenario", ["Gaussian", "t3", "nonlinear", "1% outlying cells"])
def test_entropy_gives_lingams_order_even_where_that_is_arbitrary(scenario):
    lingam = pytest.importorskip("lingam")
    for seed in range(3):
        tables = misfits.draw(scenario, np.random.default_rng(seed), rows=150)[1]
        theirs = lingam.DirectLiNGAM().fit(pd.concat([table - table.mean() for table in tables])).causal_order_
        shifted = [(table + 50 * site) * 10.0 ** np.arange(6) for site, table in enumerate(tables)]
        assert discover(shifted, method="entropy").causal_order == [f"x{node}" for node in theirs]


def test_entropy_on_netsim(shared):
    table, truth = (pd.read_csv(shared / f"data/netsim/netsim6{part}.csv") for part in ("", "_edges"))
    found = set(directions(discover([table[site::3] for site in range(3)], method="entropy")))
    assert 2 * len(found & set(truth.itertuples(index=False, name=None))) / (len(found) + len(truth)) >= 0.9


def test_entropy_honours_knowledge_and_spends_no_sum_on_it():
    found = discover(from_edges("ab bc", noise="uniform"), method="entropy", knowledge=sf.Knowledge(tiers=[*"cba"]))
    assert (found.causal_order, "entropies" in str(found.disclosure)) == ([*"cba"], False)


def test_entropy_warns_of_gaussian_noise_without_the_check():
    found = discover(from_edges("ab"), method="entropy", check_fit=False)
    assert (set(directions(found).values()), "too close to Gaussian" in found.warnings[0]) == ({"weak"}, True)


def test_entropy_leaves_out_a_site_that_lacks_a_column():
    *whole, last = from_edges("ab bc", sites=4, noise="uniform")
    found = discover([*whole, last[["a", "b"]]], method="entropy")
    assert (found.rows, found.fit.passed, "lacks 'c'" in found.warnings[0]) == (3000, True, True)
    assert found.adjacency_matrix == pytest.approx(discover(whole, method="entropy").adjacency_matrix)


def test_entropy_is_refused_before_it_starts_if_it_could_not_finish(tmp_path):
    with pytest.raises(sf.InputError, match=r"entropy method cannot run.*released numbers"):
        discover(simulated(size=15, rows=60)[1], method="entropy")
    federation = Deployment(tmp_path, "plaintext", max_sums=3)
    with pytest.raises(sf.InputError, match=r"entropy method cannot run.*budget"):
        at_once(federation, lambda sites: sf.fed_ishc(sites, method="entropy"))
    assert at_once(federation, sf.fed_ishc).rows == 600


@pytest.mark.parametrize("scenario", ["1% outlying rows", "1% outlying cells", "exponential"])
def test_trimming_finds_the_graph_and_counts_its_rows(scenario):
    truth, tables = misfits.draw(scenario, np.random.default_rng(3))
    tables[0].iloc[:4, 0] = np.nan
    found = discover(tables, outliers="trim")
    assert (set(directions(found)), found.fit.passed) == (truth, True)
    assert (found.dropped, found.rows + found.trimmed) == (4, 1996)
    assert f"set {found.trimmed} outlying rows aside" in found.notes[0]
    assert discover(tables, outliers="keep").trimmed is None


def marked(values):
    names = tuple(map(str, range(values.shape[1])))
    return outliers(Table(names, values), sf.Schema(), names, np.ones(len(values), bool))


def test_an_outlier_is_far_by_mahalanobis_distance_though_not_in_any_column():
    values = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.99], [0.99, 1]], 5000)
    values[:3] = [[1, -1], [-1, 0.5], [0.2, 0]]
    distances = cdist(values, [values[2:].mean(axis=0)], "mahalanobis", VI=np.linalg.inv(np.cov(values[2:].T)))[:, 0]
    assert list(np.flatnonzero(marked(values))) == list(np.flatnonzero(distances**2 > chi2.isf(1e-6, 2))) == [0, 1]


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.integers(12, 200), st.integers(1, 5))
def test_a_gross_typo_is_found_whatever_the_units_order_and_flags(seed, rows, size):
    generator = np.random.default_rng(seed)
    values = generator.normal(size=(rows, size))
    values[0, 0], order = 1e6, generator.permutation(rows)
    rare_flag, constant = np.arange(rows) == 1, np.ones(rows)
    changed = np.column_stack([values * 10 ** generator.uniform(-9, 9, size), rare_flag, constant])[order]
    assert marked(values)[0]
    assert np.array_equal(marked(changed), marked(values)[order])


def with_an_outlier(size):
    tables = from_edges("xy yz", 400, noise="uniform")
    tables[0].loc[7, "z"] = size
    return tables


def trimmed(sites):
    return sf.fed_ishc(sites, outliers="trim")


def test_a_trimmed_answer_does_not_let_a_typo_through_later(tmp_path):
    federation = Deployment(tmp_path, "plaintext", tables=with_an_outlier(1000))
    first = at_once(federation, trimmed)
    assert (first.method, first.trimmed, first.rows, first.left_out) == ("tensor", 1, 1199, 1)
    with pytest.raises(sf.InputError, match=r"extreme values.*'z'"):
        at_once(federation, sf.fed_ishc)
    assert at_once(federation, lambda sites: sf.fed_ece(sites, "x", "y", adjustment_set=[])).rows == 1200
    assert findings(at_once(federation, trimmed)) == findings(first)


def test_an_effect_after_trimming_uses_every_row_and_says_so(tmp_path):
    federation = Deployment(tmp_path, "plaintext", tables=with_an_outlier(3.5))
    first = at_once(federation, trimmed)
    effects = at_once(federation, lambda sites: sf.fed_ece(sites, "y", "z", graph=first))
    assert (first.rows, effects.rows) == (1199, 1200)
    assert "effects use every row" in effects.warnings[0]


def test_a_typo_that_is_refused_can_then_be_trimmed(tmp_path):
    federation = Deployment(tmp_path, "plaintext", tables=with_an_outlier(1000))
    with pytest.raises(sf.SecureFedError, match=r"extreme values.*trim"):
        at_once(federation, sf.fed_ishc)
    found = at_once(federation, trimmed)
    assert (set(directions(found)), found.fit.passed) == ({("x", "y"), ("y", "z")}, True)


def test_a_study_refuses_a_method_that_it_never_agreed_to(tmp_path):
    federation = Deployment(tmp_path, "plaintext", methods=["ishc"])
    with pytest.raises(sf.StudyError, match="entropies"):
        at_once(federation, lambda sites: sf.fed_ishc(sites, method="entropy"))
    assert federation.ledger("a").read().budget.spent == 0


@pytest.mark.parametrize("coding", [(0, 1), (1, 2), ("no", "yes")])
@pytest.mark.parametrize("method", ["tensor", "entropy", "ishc"])
def test_no_direction_at_a_binary_column_is_called_found(tmp_path, coding, method):
    tables = [t.assign(c=np.take(coding, 1 * (t["c"] > 18))) for t in from_edges("ab bc", noise="exponential")]
    found = discover(tables, method=method)
    assert {how for edge, how in directions(found).items() if "c" in edge} == {"open"}
    assert found.unplaced == ["c"]
    assert any("binary" in warning and "'c'" in warning for warning in found.warnings)
    found.save(tmp_path / "graph.csv")
    exported = set(pd.read_csv(tmp_path / "graph.csv")[["from", "to"]].itertuples(index=False, name=None))
    assert {("b", "c"), ("c", "b")} <= exported
    stated = discover(tables, knowledge=sf.Knowledge(tiers=[["a", "b"], "c"]))
    assert (directions(stated)["a", "b"], directions(stated)["b", "c"], stated.warnings) == ("found", "stated", [])


@pytest.mark.parametrize(
    "coarsen",
    [
        lambda column: pd.qcut(column, 4, labels=False),
        lambda column: np.random.default_rng(0).poisson(column / column.mean()),
        lambda column: column.clip(column.quantile(0.3)),
    ],
    ids=["grade", "count", "floor"],
)
def test_no_direction_at_a_heaped_column_is_called_found(coarsen):
    found = discover([table.assign(c=coarsen(table["c"])) for table in from_edges("ab bc", noise="exponential")])
    assert ({how for edge, how in directions(found).items() if "c" in edge}, found.unplaced) == ({"open"}, ["c"])


@pytest.mark.parametrize("form", [lambda found: found, sf.Discovery.to_networkx])
def test_effects_warn_of_a_given_graphs_open_directions(form):
    tables = [table.assign(c=1 * (table["c"] > 18)) for table in from_edges("ab bc", noise="exponential")]
    effects = sf.fed_ece(tables, "a", "c", "plaintext", graph=form(discover(tables)))
    assert any("did not settle the direction" in warning for warning in effects.warnings)


@pytest.mark.parametrize("method", ["tensor", "entropy"])
def test_a_category_is_one_node_and_the_weights_are_given_it(tmp_path, method):
    tables = clinic()
    found = discover(tables, method=method, given=["ward", "sex"], min_contributors=2)
    stated = dict.fromkeys([("ward", "a"), ("ward", "c"), ("sex", "b")], "stated")
    assert (directions(found), found.fit.passed, found.warnings) == (stated | {("a", "b"): "found"}, True, [])
    stacked = pd.concat(tables, keys=range(3), names=["site"]).reset_index()
    reference = sm.formula.ols("b ~ a + sex + ward + C(site)", stacked).fit(cov_type="HC1")
    edge = found.to_networkx().edges["a", "b"]
    assert (edge["weight"], edge["std_error"]) == pytest.approx((reference.params["a"], reference.bse["a"]), rel=1e-8)
    totals = found.total_effects
    assert (totals.loc["b", "a"], np.isnan(totals.loc["b", "ward"]), totals.loc["c", "a"]) == (edge["weight"], True, 0)
    found.save(tmp_path / "graph.json")
    assert sf.load_result(tmp_path / "graph.json").to_dict() == found.to_dict()


def test_a_category_that_is_only_named_gets_open_edges_and_one_that_is_not_gets_advice():
    named = discover(clinic(), categorical=["ward", "sex"], given="sex", min_contributors=2)
    assert (directions(named)["ward", "a"], named.unplaced) == ("open", ["ward"])
    assert any("'ward'" in warning and "given=" in warning for warning in named.warnings)
    unnamed = discover(clinic(), schema={"ward": sf.Column("category", [*"wxyz"])})
    assert ("ward" in unnamed.variables, "name it in given=" in unnamed.notes[0]) == (False, True)


def test_a_deployment_holds_a_category_fixed_as_a_rehearsal_does(tmp_path):
    levels = {"ward": [*"wxyz"], "sex": ["F", "M"]}
    federation = Deployment(
        tmp_path, "plaintext", tables=clinic(200), columns=list(clinic(9)[0]), categorical=levels, rules=EXACT
    )
    found = at_once(federation, lambda sites: sf.fed_ishc(sites, given=["ward", "sex"]))
    assert found.edges.equals(discover(federation.tables, given=["ward", "sex"]).edges)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": "wart"}, "'wart'"),
        ({"given": ["ward", "a", "b"]}, "at least two numeric columns"),
        ({"given": "ward", "knowledge": sf.Knowledge(tiers=["a", "ward"])}, "'ward' can be held fixed only as coming"),
        ({"given": "ward", "knowledge": sf.Knowledge(required=[("a", "ward")])}, "'ward' can be held fixed only as"),
        ({"given": "ward", "method": "hc"}, "cannot hold the category 'ward'"),
        ({"outliers": "drop"}, "'keep', 'trim'"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message):
    with pytest.raises(sf.InputError, match=message):
        discover(clinic(50), **options)
