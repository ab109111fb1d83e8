"""Filters and bands that differ by one person do not give that person away, and ordinary ones are answered."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed.analysis.screening import steps
from securefed.audit import record
from securefed.disclosure import chosen_groups
from securefed.disclosure.chosen_groups import MOST_CLOSE
from tests.disclosure.test_blurring import COLUMNS, admit, deployed, distance, effect, pooled
from tests.support import EXACT, at_once, trial

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

ROWS = pd.concat(trial(), ignore_index=True)
DOSES = ROWS["dose"].sort_values(ascending=False).tolist()


def baseline(where=None, columns=("age", "bp"), by=None):
    return partial(sf.fed_describe, by=by, columns=list(columns), where=where)


def sums(table):
    frame = table.to_frame()
    return (frame["count"] * frame["mean"]).to_numpy()


def test_two_filters_that_differ_by_one_person_hide_the_row(tmp_path):
    errors = []
    for seed in range(6):
        (tmp_path / str(seed)).mkdir()
        federation, rank = deployed(tmp_path / str(seed), seed=seed), 200 + 100 * seed
        with_person, without = (at_once(federation, baseline(f"dose {sign} {DOSES[rank]}")) for sign in (">=", ">"))
        assert with_person.rows - without.rows == 1
        person = ROWS[ROWS["dose"] == DOSES[rank]][["age", "bp"]].to_numpy()[0]
        errors.append((sums(with_person) - sums(without) - person) / ROWS[["age", "bp"]].std())
    assert np.sqrt(np.mean(np.square(errors))) > 2


def test_the_events_of_the_second_filter_are_blurred(tmp_path):
    federation = deployed(tmp_path)
    first, second = (
        at_once(federation, effect(model="logistic", where=f"dose {sign} {DOSES[700]}")) for sign in (">=", ">")
    )
    assert not any("Counts of events" in note for note in first.notes)
    assert any("Counts of events" in note for note in second.notes)


def is_blurred(result):
    """Whether the counts that a result shows, of rows or else of arms and events, have noise."""
    return any(words in note for note in result.notes for words in ("may be off by about 2", "are blurred too"))


def one_person(died):
    """Return a dose, near the middle, that only one patient has."""
    return ROWS.query(f"died == {died} and 10 < dose < 20")["dose"].iloc[0]


@pytest.mark.parametrize("died", [0, 1])
@pytest.mark.parametrize(
    "where",
    [
        "dose != {0} or died == 1",
        "dose == {0} and died == 1",
        "dose == {0} or (died == 0 and sex == 'F')",
        "(sex == 'F' and (dose >= {0} or dose < {0})) or (dose >= {0} and dose <= {0} and died == 1)",
        "(dose >= {0} or died == 0) and (dose <= {0} or died == 0)",
        "not (dose == {0} and died == 1)",
    ],
)
@pytest.mark.quick_cases(6)
def test_a_filter_cannot_ask_about_one_person_whatever_the_answer(tmp_path, where, died):
    with pytest.raises(sf.InputError, match="rule of chosen groups"):
        at_once(deployed(tmp_path), baseline(where.format(one_person(died))))


@pytest.mark.parametrize("died", [0, 1])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"where": "died == 1"}, {"where": "died == 1 and dose != {0}"}),
        ({"by": "died"}, {"where": "died == 1 and dose != {0}"}),
        ({"by": "died", "where": "dose >= {0}"}, {"where": "died == 1 and dose > {0}"}),
        ({"where": "died == 1 and dose > {0}"}, {"by": "died", "where": "dose >= {0}"}),
        ({"where": "died == 1 and dose < {0}"}, {"where": "died == 1 and dose > {0}"}),
        ({"by": "died", "where": "dose > {0}"}, {"by": "cut(dose, {0})", "where": "died == 1"}),
    ],
)
@pytest.mark.quick_cases(6)
def test_two_exact_counts_never_differ_by_a_chosen_person(tmp_path, first, second, died):
    federation = deployed(tmp_path)
    questions = [{name: text.format(one_person(died)) for name, text in one.items()} for one in (first, second)]
    assert [is_blurred(at_once(federation, baseline(**one))) for one in questions] == [False, True]


@pytest.mark.parametrize("died", [0, 1])
def test_the_one_patient_with_a_missing_value_is_not_counted_under_a_filter(tmp_path, died):
    tables = [table[COLUMNS].assign(bp=table["bp"].mask(table["dose"] == one_person(died))) for table in trial()]
    federation = deployed(tmp_path, tables)
    ask = effect("bp", where="died == 1")
    first = at_once(federation, ask)
    assert (first.rows, is_blurred(first)) == (pooled(federation, ask).rows, False)
    assert any("counts of excluded rows and of missing values are blurred" in note for note in first.notes)
    assert is_blurred(at_once(federation, effect("dose", where="died == 0")))


def test_the_count_of_dropped_rows_does_not_follow_the_one_patient_who_lacks_a_value():
    tables = [table[COLUMNS].assign(bp=table["bp"].mask(table["dose"] == one_person(1))) for table in trial()]
    errors = []
    for age in range(40, 70, 3):
        with record() as recording:
            effect("bp", where=f"age > {age}")(tables, backend="plaintext", blur=True)
        truth = len(ROWS.query(f"dose == {one_person(1)} and age > {age}"))
        errors.append(recording.sums[1].total.value["dropped"] - truth)
    assert np.std(errors) > 0.8


def test_after_one_death_a_filter_does_not_count_what_an_analysis_counted_before(tmp_path):
    federation = deployed(tmp_path)
    at_once(federation, effect(model="logistic", where="age >= 50"))
    table = federation.tables["a"]
    table.loc[table["died"].idxmin(), "died"] = 1
    assert is_blurred(at_once(federation, baseline("age >= 50 and drug == 1 and died == 1")))


def test_a_large_update_does_not_show_its_one_old_patient(tmp_path):
    federation, wheres = deployed(tmp_path), ("age >= 70", "age >= 70 and died == 1")
    assert [is_blurred(at_once(federation, baseline(where))) for where in wheres] == [False, False]
    admit(federation, "a", 40, age=[80, *range(30, 69)])
    assert [is_blurred(at_once(federation, baseline(where))) for where in wheres] == [False, True]
    admit(federation, "b", 41, age=range(50, 91))
    assert [is_blurred(at_once(federation, baseline(where))) for where in wheres] == [False, False]


def test_a_criterion_that_excludes_a_few_is_answered_on_everyone_else(tmp_path):
    federation, ask = deployed(tmp_path), effect("bp", where=f"dose < {DOSES[1]} and sex == 'F'")
    result, reference = at_once(federation, ask), pooled(federation, ask)
    assert abs(result.rows - reference.rows) < 6
    assert distance(result, reference) < 0.4


def test_one_question_cuts_a_column_in_one_way():
    with pytest.raises(sf.InputError, match="cut in two ways"):
        baseline(columns=["cut(dose, 10):cut(dose, 10.001)"])(trial())


def test_close_groups_run_out_and_exact_totals_allow_none(tmp_path):
    (tmp_path / "exact").mkdir()
    with pytest.raises(sf.InputError, match="exact totals would give"):
        at_once(deployed(tmp_path / "exact", rules=EXACT), baseline(f"dose < {DOSES[0]}"))
    federation = deployed(tmp_path)
    for dose in DOSES[100 : 100 + MOST_CLOSE]:
        at_once(federation, baseline(f"dose != {dose}"))
    with pytest.raises(sf.InputError, match=f"have had the {MOST_CLOSE} such filters"):
        at_once(federation, baseline(f"dose != {DOSES[0]}"))
    assert at_once(federation, baseline(f"dose != {DOSES[100]}")).rows == 1199
    assert at_once(federation, baseline("age >= 60")).rows == sum(ROWS["age"] >= 60)


def test_a_narrow_band_is_refused_and_a_close_one_gets_no_exact_number(tmp_path):
    federation = deployed(tmp_path)
    with pytest.raises(sf.InputError, match="choose other cut points"):
        at_once(federation, effect(adjustment_set=[f"cut(dose, {DOSES[501]}, {DOSES[500]}):died"], outcome="bp"))
    first, second = (at_once(federation, effect("bp", adjustment_set=[f"cut(dose, {DOSES[at]})"])) for at in (500, 501))
    assert any("after its correction" in note for note in first.notes)
    assert any("a second one could show who differs" in note for note in second.notes)


@pytest.mark.parametrize("where", ["dose < 1000", "age >= 50 and dose < 1000", "dose < 1000 or age < 63"])
def test_a_filter_cannot_tell_one_site_from_the_others(tmp_path, where):
    tables = [table[["age", "bp", "dose"]] for table in trial(sites=5)]
    tables[0]["dose"] += 1000
    with pytest.raises(sf.InputError, match="'dose < 1000' divides the patients within fewer than 3 sites"):
        at_once(deployed(tmp_path, tables), baseline(where))


@pytest.mark.parametrize("cheat", ["skips the check", "ignores the refusal"])
def test_the_sites_make_the_check_themselves(tmp_path, monkeypatch, cheat):
    federation = deployed(tmp_path)
    if cheat == "skips the check":
        monkeypatch.setattr(steps, "checks_groups", lambda *_: False)
    else:
        monkeypatch.setattr(
            steps, "GroupCounts", type("Lenient", (steps.GroupCounts,), {"read": lambda *_: ({}, None)})
        )
    with pytest.raises(sf.RefusalError) as refusal:
        at_once(federation, baseline(f"dose != {DOSES[9]} or died == 1"))
    assert refusal.value.code == ("unscreened" if cheat == "skips the check" else "few-chosen")


def test_a_refused_filter_costs_budget(tmp_path):
    federation = deployed(tmp_path, max_sums=2)
    for age, error in ((200, sf.InputError), (201, sf.InputError), (202, sf.RefusalError)):
        with pytest.raises(error):
            at_once(federation, baseline(f"age > {age}"))


def test_after_one_new_patient_no_total_counts_the_filter_exactly(tmp_path):
    errors = []
    for seed in range(8):
        (tmp_path / str(seed)).mkdir()
        federation, ask = deployed(tmp_path / str(seed), seed=seed), effect("bp", where="died == 1")
        assert at_once(federation, ask).rows == ROWS["died"].sum()
        admit(federation, "a", 1, died=1)
        with record() as recording:
            result, table = at_once(federation, ask), at_once(federation, baseline("died == 1"))
        reference = pooled(federation, ask)
        assert distance(result, reference) < 0.5
        assert result.rows + result.excluded == 1201
        assert any("Every patient who meets the filter" in note for note in result.notes)
        counts = [
            one.total.value["rows"] for one in recording.sums if "rows" in getattr(one.total.value, "keys", list)()
        ]
        assert set(np.hstack([*counts, table.to_frame()["count"], result.arms["patients"].sum()])) == {result.rows}
        errors.append(result.rows - reference.rows)
    assert 0.8 < np.sqrt(np.mean(np.square(errors))) < 3


def test_a_filters_count_stays_exact_after_a_large_update_or_one_elsewhere(tmp_path):
    federation, ask = deployed(tmp_path), effect("bp", where="age >= 50 and sex == 'F'")
    at_once(federation, ask)
    federation.tables["b"].loc[0, "bp"] += 1
    assert at_once(federation, ask).rows == pooled(federation, ask).rows
    admit(federation, "a", 30)
    assert at_once(federation, ask).rows == pooled(federation, ask).rows


CONDITIONS = [
    "age >= 18",
    "age >= 55",
    "age < 55",
    "sex == 'F'",
    "sex != 'F'",
    "arm != 'high'",
    "dose > 5",
    "drug == 1",
]


@settings(max_examples=5)
@given(st.lists(st.sets(st.sampled_from(CONDITIONS), min_size=1, max_size=2), min_size=6, max_size=6))
def test_ordinary_filters_are_answered_exactly_in_any_order(tmp_path_factory, history):
    federation = deployed(tmp_path_factory.mktemp("study"))
    for conditions in history:
        where = " and ".join(sorted(conditions))
        if expected := len(ROWS.query(where)):
            assert at_once(federation, baseline(where, ["bp"])).rows == expected


def test_the_audit_finds_what_two_exact_filters_give_away_and_passes_the_blurred_paper():
    tables = trial()
    with record() as recording:
        for sign in (">=", ">"):
            baseline(f"dose {sign} {DOSES[500]}")(tables, backend="plaintext")
        sf.fed_survival(tables, "days", "died", "drug", "plaintext")
    assert {"close-rows", "small-counts"} <= {
        finding.check for finding in recording.audit().findings if finding.status == "failed"
    }

    with record() as recording:
        for sign in (">=", ">"):
            baseline(f"dose {sign} {DOSES[500]}", by="drug")(tables, blur=True)
        sf.fed_survival(tables, "days", "died", "drug", where="age > 45", blur=True)
        effect(model="cox", time="days", adjustment_set=["spline(age)", "cut(dose, 10)"])(tables, blur=True)
        effect(model="aipw")(tables, blur=True)
    recording.audit().assert_passed()


def test_the_audit_finds_two_counts_that_should_have_been_blurred(monkeypatch):
    monkeypatch.setattr(chosen_groups, "few_people", lambda study: 0)
    dose = ROWS.query("died == 1")["dose"].iloc[0]
    with record() as recording:
        for where in ("died == 1", f"died == 1 and dose != {dose}"):
            baseline(where)(trial(), backend="plaintext", blur=True)
    (finding,) = (finding for finding in recording.audit().findings if finding.check == "small-counts")
    assert "exactly 1 row(s) differ" in finding.detail
