"""The same data are summed with one set of sites, under one weighting."""

from functools import partial

import pandas as pd
import pytest

import securefed as sf
from securefed import deploy
from tests.support import Calls, Deployment, at_once, connect, from_edges, with_data

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

effect = partial(sf.fed_ece, treatment="x", outcome="y", adjustment_set=[])
adjusted = partial(effect, adjustment_set=["z"])


def deployed(folder, sites="abc", **settings):
    federation = Deployment(folder, "plaintext", sites, **settings)
    federation.tables = dict(zip(sites, from_edges("xy yz", 200, len(sites), "exponential"), strict=True))
    return federation


def newcomers(count):
    return from_edges("xy yz", count, 1, "exponential", seed=count)[0]


@pytest.mark.parametrize(
    ("change", "columns"),
    [
        (lambda table: table, "xy"),
        (lambda table: table[["y", "x"]].sample(frac=1, random_state=0), "xy"),
        (lambda table: pd.concat([table, newcomers(30)]), "xyz"),
        (lambda table: table.set_axis(list("uvw"), axis=1), "uv"),
    ],
)
def test_another_cohort_needs_approval_whatever_else_changes(tmp_path, change, columns):
    at_once(federation := deployed(tmp_path, "abcd"), adjusted)
    federation.tables = {site: change(table) for site, table in federation.tables.items()}
    federation.agree("abc", backend="plaintext", columns=list(columns))
    with pytest.raises(sf.RefusalError, match=r"another cohort.*--new-cohort"):
        at_once(federation, sf.fed_ishc)
    for site in "abc":
        federation.ledger(site).approve(federation.study, federation.keys[site], new_cohort=True)
    assert at_once(federation, sf.fed_ishc).variables == list(columns)


def test_estimates_are_summed_under_one_weighting(tmp_path):
    at_once(federation := deployed(tmp_path), partial(effect, method="vote"))
    with pytest.raises(sf.RefusalError, match="another weight"):
        at_once(federation, partial(adjusted, method="vote", site_weights="rows"))


def test_offered_values_are_summed_under_one_weight(tmp_path):
    federation = Deployment(tmp_path, "plaintext", values=True)

    def total(values, weight, number):
        parties = with_data(federation, lambda _: deploy.Data(values=values, weight=weight))
        return connect(federation, Calls(parties)).sum(values, params={"round": number}, weighted=True).weight

    assert [total([1.5, 2], 4, 1), total([1.5, 2], 4.0, 2), total([2, 1.5], 5, 3)] == [12, 12, 15]
    assert [total([0.5], 4, 4), total([0.5], 5, 5), total([0, 0], 1, 6), total([0, 0], 2, 6)] == [12, 15, 3, 6]
    with pytest.raises(sf.RefusalError, match="another weight"):
        total([1.5, 2], 5, 7)


def test_arrays_are_recognised_without_one_of_their_columns(tmp_path):
    settings = {"values": True, "backend": "plaintext", "statistics": {"total": sf.Encoding()}}
    federation, rows = deployed(tmp_path, "abcd"), newcomers(50).to_numpy()

    def total(sites, rows):
        federation.agree(sites, **settings)
        federation.others = sites
        parties = with_data(federation, lambda _: deploy.Data({"total": lambda _: rows[:, 0].sum()}, [rows]))
        return connect(federation, Calls(parties)).sum(0, "total")

    total("abcd", rows)
    with pytest.raises(sf.RefusalError, match="another cohort"):
        total("abc", rows[::-1, :2])


def test_an_approved_cohort_stands_in_later_studies(tmp_path):
    at_once(federation := deployed(tmp_path, "abcd"), adjusted)
    federation.agree("abc", backend="plaintext")
    for site in "abc":
        federation.ledger(site).approve(federation.study, federation.keys[site], new_cohort=True)
    at_once(federation, adjusted)
    federation.agree("abc", backend="plaintext", max_sums=50)
    assert at_once(federation, adjusted).rows == 600


def test_a_site_cannot_be_subtracted_by_asking_with_and_without_a_column_that_it_lacks(tmp_path):
    federation = deployed(tmp_path, "abcd", columns=dict.fromkeys("abc", ("x", "y", "z")) | {"d": ["x", "y"]})
    result = at_once(federation, adjusted)
    assert (result.rows, result.left_out, result.sites) == (600, 200, 3)
    with pytest.raises(sf.RefusalError, match="another cohort"):
        at_once(federation, effect)
