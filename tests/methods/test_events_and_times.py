"""Which value is the event, and what is a length of time. The references are from tables that are coded plainly."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import securefed as sf
from securefed.methods.regression.statistics import Steps
from securefed.tables.calendar_numbers import look_like_dates
from tests.support import Deployment, at_once, trial

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

TABLES = [table[["age", "drug", "died", "days"]] for table in trial(200, 3)]
COX = {"model": "cox", "time": "days"}
EFFECT = partial(sf.fed_ece, treatment="drug", adjustment_set=["age"])


def coded(no_event, event, name="status"):
    return [table.drop(columns="died").assign(**{name: np.where(table.died, event, no_event)}) for table in TABLES]


def numbers(result):
    return [*result.effects.iloc[0][["effect", "std_error"]], result.events]


def plainly(**model):
    return pytest.approx(numbers(EFFECT(TABLES, outcome="died", **model)))


@pytest.mark.quick_cases(12)
@pytest.mark.parametrize("model", [COX, {"model": "poisson", "time": "days"}])
@pytest.mark.parametrize(
    ("name", "no_event", "event"),
    [
        ("status", "living", "deceased"),
        ("status", "alive", "dead"),
        ("status", "b", "a"),
        ("status", 1, 2),
        ("status", 2, 1),
        ("CNSR", 1, 0),
        ("is_censored", True, False),
        ("censor", "yes", "no"),
        ("alive_at_end", 1, 0),
        ("event free", 1, 0),
    ],
)
def test_an_event_that_is_not_plain_must_be_named(model, name, no_event, event):
    tables = coded(no_event, event, name)
    with pytest.raises(sf.InputError, match=f"'{name}'.* event="):
        EFFECT(tables, outcome=name, **model)
    result = EFFECT(tables, outcome=name, event=event, **model)
    assert numbers(result) == plainly(**model)
    assert f"{name} being {event}" in result.conclusions[0].text
    assert not any(" is 1 for " in note for note in result.notes)


@pytest.mark.parametrize(
    ("name", "no_event", "event", "levels"),
    [
        ("status", "no", "yes", None),
        ("progression_free_survival_event", False, True, None),
        ("status", "living", "deceased", ["living", "deceased"]),
        ("status", 2, 1, [2, 1]),
        ("CNSR", 1, 0, [1, 0]),
    ],
)
def test_a_plain_flag_or_declared_levels_need_no_event(name, no_event, event, levels):
    declared = {name: levels} if levels else ()
    assert numbers(EFFECT(coded(no_event, event, name), outcome=name, categorical=declared, **COX)) == plainly(**COX)


def test_drafted_levels_that_are_the_wrong_way_round_are_refused():
    tables = coded("living", "deceased")
    with pytest.raises(sf.InputError, match="not plain which is the event"):
        EFFECT(tables, outcome="status", schema=sf.draft_schema(tables), **COX)


@pytest.mark.parametrize("model", ["linear", "logistic", "poisson", "aipw"])
def test_every_model_takes_an_event(model):
    found = EFFECT(coded("well", "ill"), outcome="status", event="ILL", model=model)
    assert numbers(found) == plainly(model=model)


@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_the_interval_over_learned_graphs_follows_the_event(model):
    learn = partial(sf.fed_ece, treatment="drug", model=model, resamples=40, columns=["age", "drug", "died"])
    tiers = sf.Knowledge(tiers=["age", "drug", "died"])
    one, zero = (learn(TABLES, outcome="died", event=event, knowledge=tiers).effects.iloc[0] for event in (1, 0))
    assert [zero.overall_low, zero.overall_high] == pytest.approx([-one.overall_high, -one.overall_low])


@pytest.mark.parametrize("codes", [[0, 1, 2], ["censored", "relapse", "transplant"]])
def test_competing_events_count_as_censoring(codes):
    tables = [table.assign(died=np.take(codes, np.where(table.died, 1, 2 * (table.index % 2)))) for table in TABLES]
    with pytest.raises(sf.InputError, match="event="):
        EFFECT(tables, outcome="died", **COX)
    assert numbers(EFFECT(tables, outcome="died", event=codes[1], **COX)) == plainly(**COX)
    with pytest.raises(sf.InputError, match="has no level 'death'"):
        EFFECT(tables, outcome="died", event="death", **COX)


@pytest.mark.parametrize("sites", [1, 3])
def test_ones_and_twos_are_no_count_unless_the_schema_says_so(sites):
    tables = [*coded(1, 2, "died")[:sites], *TABLES[sites:]]
    with pytest.raises(sf.InputError, match="'died' is only ever 1 or 2"):
        EFFECT(tables, outcome="died", model="poisson")
    as_counts = EFFECT(tables, outcome="died", model="poisson", schema={"died": {"bounds": [0, 9]}})
    assert as_counts.events == pd.concat(tables).died.sum()


@pytest.mark.parametrize(("no_event", "event", "levels"), [(1, 2, None), (1, 0, None), ("b", "a", ["a", "b"])])
def test_a_deployment_takes_an_event_without_a_new_study(tmp_path, no_event, event, levels):
    tables, declared = coded(no_event, event), {"status": levels} if levels else None
    federation = Deployment(tmp_path, "plaintext", tables=tables, columns=list(tables[0]), categorical=declared)
    effect, error, events = numbers(at_once(federation, partial(EFFECT, outcome="status", event=event, **COX)))
    pooled_effect, _, pooled_events = numbers(EFFECT(TABLES, outcome="died", **COX))
    assert abs(effect - pooled_effect) < 0.1 * error
    assert events == pooled_events


@pytest.mark.parametrize("values", [{"event": 87}, {"event": 1, "no_event": 2}])
def test_a_site_does_not_make_one_value_of_a_measurement_the_event(values):
    model = {"family": "linear", "outcome": "age", "treatment": "drug", **values}
    refused = pytest.raises(sf.RefusalError, match="an event needs an outcome with declared levels")
    with sf.open_session(TABLES, [Steps], columns=["age", "drug"]) as session, refused:
        session.sum(Steps([0, 0], [model]))


def as_dates(table):
    return pd.Timestamp("2003-01-01") + pd.to_timedelta(table.days * 97 + table.age, unit="D")


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("sites", [1, 3])
@pytest.mark.parametrize(
    "write",
    [
        *(lambda dates, form=form: dates.dt.strftime(form).astype(int) for form in ("%Y%m%d", "%y%m%d", "%d%m%Y")),
        lambda dates: (dates - pd.Timestamp("1899-12-30")).dt.days,
        lambda dates: (dates - pd.Timestamp("1960-01-01")).dt.days,
        lambda dates: (dates - pd.Timestamp("1970-01-01")).dt.total_seconds(),
        lambda dates: dates.dt.year + dates.dt.dayofyear / 365,
        lambda dates: dates,
    ],
)
def test_dates_are_no_time(write, sites):
    tables = [*(table.assign(days=write(as_dates(table))) for table in TABLES[:sites]), *TABLES[sites:]]
    with pytest.raises(sf.InputError, match=r"'days'.* dates"):
        EFFECT(tables, outcome="died", **COX)


def test_a_declared_unit_says_that_large_times_are_no_dates():
    tables = [table.assign(days=table.days * 100 + 9000) for table in TABLES]
    assert numbers(EFFECT(tables, outcome="died", schema={"days": {"unit": "seconds"}}, **COX)) == plainly(**COX)


@given(st.integers(0, 999), st.integers(30, 500), st.floats(1, 1e8))
def test_follow_up_times_do_not_look_like_dates(seed, patients, scale):
    assert not look_like_dates(np.ceil(np.random.default_rng(seed).exponential(scale, patients)))


@pytest.mark.parametrize("name", ["OSCENS", "zensiert", "no_event"])
def test_other_spellings_of_a_censoring_flag_need_the_event(name):
    with pytest.raises(sf.InputError, match=f"'{name}'.* event="):
        EFFECT(coded(1, 0, name), outcome=name, **COX)


def test_no_is_not_the_event_merely_because_it_is_declared_last():
    with pytest.raises(sf.InputError, match="event="):
        EFFECT(coded("no", "yes", "died"), outcome="died", categorical={"died": ["yes", "no"]}, **COX)


def test_sites_may_not_spell_the_event_differently():
    tables = [*coded("living", "deceased")[:2], coded("living", "dead")[2]]
    with pytest.raises(sf.InputError, match="code the outcome differently"):
        EFFECT(tables, outcome="status", event="deceased", **COX)


@pytest.mark.parametrize("placeholder", [0, -1, 9999])
def test_a_placeholder_does_not_hide_dates(placeholder):
    assert look_like_dates(np.r_[np.arange(42_000.0, 43_000), [placeholder] * 80])
