"""Row sets that nearly agree, and the cohort guard."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import securefed as sf
from securefed import deploy
from securefed.federation.people.withholding import rows_to_use
from tests.support import Calls, Deployment, at_once, connect, findings, from_edges, with_data

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

effect = partial(sf.fed_ece, treatment="x", outcome="y", adjustment_set=[])
adjusted = partial(effect, adjustment_set=["z"])


def deployed(folder, sites="abc", **settings):
    federation = Deployment(folder, "plaintext", sites, **settings)
    federation.tables = dict(zip(sites, from_edges("xy yz", 200, len(sites), "exponential"), strict=True))
    return federation


def newcomers(count):
    return from_edges("xy yz", count, 1, "exponential", seed=count)[0]


@given(st.data(), st.integers(2, 6))
def test_no_split_leaves_a_small_group_and_no_harmless_row_is_withheld(data, least):
    rows = data.draw(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 1)), max_size=40))
    groups, versions = np.array(rows, np.uint64).reshape(-1, 2).T
    sizes = {group: max((groups == group).sum() + data.draw(st.integers(0, 8)), least) for group in (1, 2, 3)}

    def is_safe(used):
        parts = np.unique(2 * groups[used] + versions[used], return_counts=True)[1]
        return all(
            count == 0 or count >= least for count in [*parts, *(sizes[g] - (groups[used] == g).sum() for g in sizes)]
        )

    used = rows_to_use(groups, versions, np.array([0, *sizes.values()]), least, np.arange(len(rows), dtype=np.uint64))
    assert is_safe(used)
    assert used.all() or not is_safe(np.ones(len(rows), bool))


@pytest.mark.parametrize(("close_rows", "rows"), [("withhold", 590), ("allow", 599), ("refuse", None)])
def test_one_gap(tmp_path, close_rows, rows):
    federation = deployed(tmp_path, rules=sf.Rules(close_rows=close_rows))
    federation.tables["b"].loc[17, "z"] = np.nan
    assert at_once(federation, effect).rows == 600
    if rows is None:
        with pytest.raises(sf.RefusalError, match=r"site 'b' refused.*close_rows"):
            at_once(federation, adjusted)
        return
    first, again = at_once(federation, adjusted), at_once(federation, adjusted)
    assert (first.rows, any("Up to 10 complete rows were withheld" in note for note in first.notes)) == (
        rows,
        rows == 590,
    )
    assert (findings(again), again.disclosure.budget) == (findings(first), first.disclosure.budget)
    assert at_once(federation, effect).rows == 600


def test_new_patients_wait_until_there_are_ten(tmp_path):
    federation, found = deployed(tmp_path), []
    for count in (0, 1, 8, 3, 40):
        federation.tables["a"] = pd.concat([federation.tables["a"], newcomers(count)], ignore_index=True)
        found.append(at_once(federation, adjusted).rows)
    assert found == [600, 600, 600, 612, 652]


def test_a_real_turnover_loses_no_row(tmp_path):
    at_once(federation := deployed(tmp_path), adjusted)
    federation.tables["a"] = pd.concat([federation.tables["a"][60:], newcomers(80)]).sample(frac=1, random_state=0)
    assert at_once(federation, adjusted).rows == 620


@pytest.mark.parametrize(
    ("update", "rows"),
    [
        (lambda table: table.assign(z=table["z"] * 38.67), 600),
        (lambda table: table.assign(z=table["z"] + (table.index < 50), y=table["y"] + (table.index < 50)), 600),
        (lambda table: table.assign(z=table["z"] + (table.index < 50), y=table["y"] + (table.index == 70)), 590),
        (lambda table: table.map(lambda value: float(f"{value:.15g}")).assign(note="seen"), 600),
    ],
)
def test_one_new_patient_does_not_hide_behind_other_changes(tmp_path, update, rows):
    at_once(federation := deployed(tmp_path), adjusted)
    federation.tables["a"] = pd.concat([update(federation.tables["a"]), newcomers(1)], ignore_index=True)
    assert at_once(federation, adjusted).rows == rows


def test_a_correction_that_is_undone_for_all_but_one_is_noticed(tmp_path):
    at_once(federation := deployed(tmp_path), adjusted)
    original = federation.tables["a"]
    for shift, rows in ((original.index < 50, 600), (2 * (original.index == 3), 590)):
        federation.tables["a"] = original.assign(z=original["z"] + shift)
        assert at_once(federation, adjusted).rows == rows


def test_rows_that_a_stored_study_used_are_remembered_in_a_new_one(tmp_path):
    federation = deployed(tmp_path, first_edition=True, columns=["x", "y"])
    federation.tables["a"].loc[0, "z"] = np.nan
    assert at_once(federation, effect).rows == 600
    federation.tables["b"] = federation.tables["b"][1:]
    assert at_once(federation, effect).rows == 599
    federation.agree("abc", backend="plaintext")
    assert at_once(federation, adjusted).rows == 589


def test_the_ledger_shows_nothing_of_the_cells(tmp_path):
    federation = deployed(tmp_path)
    federation.tables["a"]["x"] = federation.tables["a"]["x"] > 1
    at_once(federation, adjusted)
    remembered = [people for entry in federation.ledger("a").read().entries for people in entry.people]
    assert remembered
    for sealed in remembered:
        with pytest.raises(sf.MessageError, match="sealed to another key"):
            federation.keys["b"].signer.open(sealed, b"securefed people")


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


def with_identifiers(table, start=0):
    return table.assign(patient_id=[f"p{number}" for number in range(start, start + len(table))])


@pytest.mark.parametrize(
    ("identify", "export"), [(pd.DataFrame, lambda t: t.astype("f4")), (with_identifiers, lambda t: t.round(1))]
)
def test_one_new_patient_does_not_hide_behind_fewer_digits(tmp_path, identify, export):
    federation = deployed(tmp_path)
    original, federation.tables["a"] = federation.tables["a"], identify(federation.tables["a"])
    at_once(federation, adjusted)
    federation.tables["a"] = identify(export(pd.concat([original, newcomers(1)], ignore_index=True)))
    assert 570 <= at_once(federation, adjusted).rows <= 600


@pytest.mark.parametrize(("change", "rows"), [("gap", [599, 600, 589]), ("newcomer", [601, 600, 590])])
def test_a_person_who_is_known_twice_by_other_columns_is_guarded_for_both(tmp_path, change, rows):
    federation = deployed(tmp_path, columns=["x", "y"])
    whole = federation.tables
    federation.tables = {site: table[["x", "y"]] for site, table in whole.items()}
    at_once(federation, effect)
    federation.tables = whole
    if change == "newcomer":
        federation.tables["a"] = pd.concat([federation.tables["a"], newcomers(1)], ignore_index=True)
    federation.tables, found = {site: table.assign(w=table["z"] ** 2) for site, table in federation.tables.items()}, []
    if change == "gap":
        federation.tables["a"].loc[17, "w"] = np.nan
    whole = federation.tables
    for columns in ("zw", "xy", "xyzw"):
        federation.tables = {site: table[list(columns)] for site, table in whole.items()}
        federation.agree("abc", backend="plaintext", columns=list(columns))
        found.append(at_once(federation, partial(sf.fed_ece, treatment=columns[0], outcome=columns[1])).rows)
    assert found == rows


def test_two_years_and_then_both_with_one_more_patient(tmp_path):
    federation, years = deployed(tmp_path), [newcomers(100), newcomers(120)]
    for rows, expected in ((years[:1], 500), (years[1:], 520), ([*years, newcomers(1)], 620)):
        federation.tables["a"] = pd.concat(rows, ignore_index=True)
        assert at_once(federation, adjusted).rows == expected


def test_identifiers_tell_strangers_with_the_same_few_values_apart(tmp_path):
    federation = deployed(tmp_path, "abcd")
    binary = {site: table > table.median() for site, table in federation.tables.items()}
    federation.tables = {site: with_identifiers(table[:80]) for site, table in binary.items()}
    at_once(federation, adjusted)
    federation.tables = {site: with_identifiers(table[80:], 80) for site, table in binary.items()}
    federation.agree("abc", backend="plaintext")
    assert at_once(federation, adjusted).rows == 360


def test_an_approved_cohort_stands_in_later_studies(tmp_path):
    at_once(federation := deployed(tmp_path, "abcd"), adjusted)
    federation.agree("abc", backend="plaintext")
    for site in "abc":
        federation.ledger(site).approve(federation.study, federation.keys[site], new_cohort=True)
    at_once(federation, adjusted)
    federation.agree("abc", backend="plaintext", max_sums=50)
    assert at_once(federation, adjusted).rows == 600


def test_a_patient_with_most_cells_corrected_does_not_pass_for_one_of_the_new(tmp_path):
    at_once(federation := deployed(tmp_path), adjusted)
    table = federation.tables["a"][50:].copy()
    table.loc[60, ["x", "y"]] += 1
    federation.tables["a"] = pd.concat([table, newcomers(30)])
    assert at_once(federation, adjusted).rows == 579
