"""Data that cannot be analysed, and the sites' disclosure rules, under every method."""

from functools import partial

import numpy as np
import pytest

import securefed as sf
from securefed.analysis.in_process import connect_tables
from securefed.audit import record
from tests.support import from_edges, simulated

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


@pytest.fixture(params=["tensor", "ishc", "hc", "score", "pc", "vote"])
def analyse(request):
    if request.param in ("tensor", "ishc", "hc"):
        return partial(sf.fed_ishc, method=request.param)
    return partial(sf.fed_ece, treatment="a", outcome="b", method=request.param)


@pytest.fixture
def tables():
    return from_edges("ab bc", 300, sites=4, noise="exponential")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("z = 0.1", "'z' is constant"),
        ("z = b", "'b', 'z' are duplicated or collinear"),
        ("z = 1e6 * a - c / 1000 + 1e9", "'a'.*'z' are duplicated or collinear"),
        ("z = 3 * a - c + 7", "'a', 'c', 'z' are duplicated or collinear"),
    ],
)
def test_degenerate_columns_are_named(analyse, tables, formula, message):
    with pytest.raises(sf.InputError, match=message):
        analyse([table.eval(formula) for table in tables])


def test_a_duplicate_is_found_when_sites_hold_different_columns(tables):
    tables = [table.eval("z = 2 * b") for table in tables]
    tables[0], tables[1] = tables[0].drop(columns="z"), tables[1].drop(columns="b")
    with pytest.raises(sf.InputError, match="'b', 'z' are duplicated"):
        sf.fed_ishc(tables, min_contributors=1)


def test_a_column_may_be_constant_at_one_site(analyse, tables):
    tables[0]["c"] = 0.1
    assert analyse(tables).to_networkx().to_undirected().has_edge("a", "b")


def test_fewer_rows_than_columns(analyse):
    tables = [table.rename(columns={"x0": "a", "x1": "b"}) for table in simulated(size=40, rows=12)[1]]
    with pytest.raises(sf.InputError, match="36 rows are too few for the 40 columns 'a', 'b'"):
        analyse(tables)


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("blur", [False, True])
@pytest.mark.parametrize("rows", [1, 2, 3, 4])
def test_a_small_site_takes_part(analyse, tables, rows, blur):
    tables[2] = tables[2][:rows]
    result = analyse(tables, blur=blur)
    # Under "vote" it cannot fit by itself, and is then counted as left out.
    assert result.rows + result.left_out == 900 + rows
    assert (result.left_out, result.sites) in ((0, 4), (rows, 3)) if result.method == "vote" else result.sites == 4


def test_rule_of_small_sites(analyse, tables):
    tables = [tables[0], *(table[:3] for table in tables[1:])]
    with pytest.raises(sf.InputError, match=r"small sites: beside the largest site, fewer than 10.*min_rows"):
        analyse(tables)
    assert analyse(tables, min_rows=9, min_contributors=1).sites


def test_rule_of_rare_values(analyse, tables):
    tables = [table.assign(rare=np.where(table.index < 2, 0, 1)) for table in tables]
    with pytest.raises(sf.InputError, match=r"rare values.*'rare'.*min_differing"):
        analyse(tables)
    assert "rare" in analyse(tables, min_differing=8).variables


@pytest.mark.quick_cases(2)
def test_rule_of_released_numbers(analyse):
    tables = [table.rename(columns={"x0": "a", "x1": "b"}) for table in simulated(size=25, density=0.05, rows=10)[1]]
    with pytest.raises(sf.InputError, match=r"released numbers.*max_release_ratio=\d"):
        analyse(tables)
    assert analyse(tables, max_release_ratio=None).rows == 30


def test_sites_refuse_thin_cells_whatever_the_coordinator_asks(tables):
    tables[0], tables[1] = tables[0][["a", "b"]], tables[1][["a", "b"]]
    params = {"survey": {}}
    with pytest.raises(sf.RefusalError, match="min_contributors"):
        connect_tables(tables, "shamir").sum(0, "flow", params)


@pytest.mark.parametrize("params", [{}, {"exponents": [0], "centre": None}, {"exponents": [0, 0, 999], "centre": None}])
def test_sites_refuse_malformed_parameters(tables, params):
    with record() as recording:
        sf.fed_ece(connection := connect_tables(tables, "shamir"), "a", "b")
    screened = {name: value for name, value in recording.sums[-1].params.items() if name.startswith("securefed.")}
    with pytest.raises(sf.RefusalError, match="parameters are not allowed"):
        connection.sum(0, "scatter", params | screened)


def test_bad_options_are_named(tables):
    with pytest.raises(sf.StudyError, match="did you mean 'min_contributors'"):
        sf.fed_ishc(tables, min_contributor=1)
    with pytest.raises(sf.InputError, match="unknown method 'lingam'"):
        sf.fed_ishc(tables, method="lingam")
    with pytest.raises(sf.StudyError, match="the study and the sites decide 'min_rows'"):
        sf.fed_ishc(connect_tables(tables, "shamir"), min_rows=5)
    with pytest.raises(sf.InputError, match="limit of 300"):
        sf.fed_ishc(np.random.default_rng(0).normal(size=(3, 20, 301)))
