"""Survival curves, the log-rank test, late entry and proportional hazards, against statsmodels."""

from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import kstest, norm
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import SurvfuncRight, survdiff

import securefed as sf
from securefed.audit import record
from securefed.methods.survival import grids
from securefed.methods.survival.statistics import LifeTable
from tests.support import EXACT, Deployment, at_once

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

ARMS = ["a", "b", "c"]


def cohort(rows=300, seed=0, whole_days=True, shape=1.0):
    """Three sites. With a `shape` other than 1, the drug's hazard ratio changes over time."""
    generator, tables = np.random.default_rng(seed), []
    for site in range(3):
        age, drug, arm = generator.normal(60, 10, rows), *generator.integers(0, [[2], [3]], (2, rows))
        scale = 300 * np.exp(0.5 * drug - (age - 60) / 30 + 0.2 * site + 0.1 * arm)
        death, end = scale * generator.exponential(size=rows) ** (shape**drug), generator.uniform(100, 900, rows)
        days = np.ceil(np.minimum(death, end)) if whole_days else np.minimum(death, end)
        entry = np.where(generator.random(rows) < 0.5, 0, days * generator.random(rows))
        columns = {"age": age, "drug": drug, "arm": np.take(ARMS, arm), "days": days, "died": 1 * (death <= end)}
        tables.append(pd.DataFrame({"patient_id": range(rows), **columns, "entry": entry}))
    return tables


def stacked(tables):
    return pd.concat([table.assign(site=site) for site, table in enumerate(tables)], ignore_index=True)


def split_at(table, day):
    """Give each patient who is followed beyond this day two rows."""
    before = table.assign(entry=0.0, days=table["days"].clip(upper=day), died=table["died"] * (table["days"] <= day))
    return pd.concat([before, table[table["days"] > day].assign(entry=float(day))], ignore_index=True)


def kaplan_meier(rows, times, entry=None):
    curve = SurvfuncRight(rows["days"], rows["died"], entry=entry)
    steps = np.searchsorted(curve.surv_times, times, "right")
    return np.append(1, curve.surv_prob)[steps], np.append(0, curve.surv_prob_se)[steps]


curves = partial(sf.fed_survival, time="days", event="died", by="drug", backend="plaintext")
cox = partial(
    sf.fed_ece, treatment="drug", outcome="died", adjustment_set=["age"], model="cox", time="days", backend="plaintext"
)


def test_on_whole_days_the_curve_and_its_intervals_are_kaplan_and_meiers():
    rows, times = stacked(tables := cohort()), [1, 100, 365, 600.5]
    result = curves(tables, times=times)
    for (arm, ours), (_, own) in zip(result.to_frame().groupby("arm"), rows.groupby("drug"), strict=True):
        survival, errors = kaplan_meier(own, times)
        assert ours["survival"].tolist() == pytest.approx(survival, abs=1e-6)
        assert ours["at_risk"].tolist() == [sum(own["days"] >= time) for time in times]
        margin = norm.ppf(0.975) * errors[1:] / (survival[1:] * -np.log(survival[1:]))
        assert ours["ci_low"][1:].tolist() == pytest.approx(survival[1:] ** np.exp(margin), abs=1e-6)
        assert result.medians[arm] == SurvfuncRight(own["days"], own["died"]).quantile(0.5)
    assert result.arms["events"].tolist() == rows.groupby("drug")["died"].sum().tolist()


@settings(max_examples=12)
@given(st.integers(0, 99), st.sampled_from([1e-3, 1, 1440]), st.booleans())
def test_every_step_is_near_kaplan_and_meiers_in_any_unit(seed, unit, is_late):
    tables = [table.assign(days=table["days"] * unit, entry=table["entry"] * unit) for table in cohort(80, seed, False)]
    rows = stacked(tables)
    steps = curves(tables, by=None, start="entry" if is_late else None).to_frame()
    survival, _ = kaplan_meier(rows, steps["time"], rows["entry"] if is_late else None)
    assert steps["survival"].tolist() == pytest.approx(survival, abs=0.005)
    assert steps["time"].max() >= rows.query("died == 1")["days"].max()


@pytest.mark.parametrize("by", ["drug", "arm"])
def test_the_log_rank_test_is_stratified_by_site(by):
    rows = stacked(tables := cohort())
    test = curves(tables, by=by).logrank
    assert (test.statistic, test.p_value) == pytest.approx(
        survdiff(rows.days, rows.died, rows[by], strata=rows.site), abs=1e-6
    )


def test_with_late_entry_the_log_rank_test_is_coxs_score_test():
    rows = stacked(tables := cohort(whole_days=False))
    model, at_zero = PHReg(rows.days, rows[["drug"]], rows.died, rows.entry, rows.site), np.zeros(1)
    expected = model.score(at_zero).item() ** 2 / -model.hessian(at_zero).item()
    assert curves(tables, start="entry").logrank.statistic == pytest.approx(expected)


def test_splitting_the_rows_changes_no_curve_and_no_fit():
    tables = cohort()
    split = [split_at(table, 200) for table in tables]
    whole, parts = curves(tables, times=[100, 200, 500]), curves(split, start="entry", times=[100, 200, 500])
    pd.testing.assert_frame_equal(parts.to_frame(), whole.to_frame())
    assert parts.logrank.statistic == pytest.approx(whole.logrank.statistic)
    for errors in (None, "classical", "robust"):
        whole, parts = cox(tables, errors=errors), cox(split, start="entry", errors=errors)
        pd.testing.assert_frame_equal(parts.coefficients, whole.coefficients, atol=1e-7)
    assert cox(split, start="entry").proportional_hazards["chi2"].tolist() == pytest.approx(
        cox(tables).proportional_hazards["chi2"].tolist(), rel=1e-4
    )


def test_late_entry_equals_statsmodels():
    rows = stacked(tables := cohort())
    pooled = PHReg(rows.days, rows[["drug", "age"]], rows.died, rows.entry, rows.site, ties="efron").fit()
    ours = cox(tables, start="entry").coefficients
    assert ours[["estimate", "std_error"]].to_numpy() == pytest.approx(np.c_[pooled.params, pooled.bse], abs=1e-6)
    rates = partial(cox, model="poisson")
    exposed = rates([table.assign(days=table["days"] - table["entry"]) for table in tables])
    assert rates(tables, start="entry").effects["effect"][0] == pytest.approx(exposed.effects["effect"][0])


def test_recurrent_events_get_clustered_errors_and_no_curve():
    tables = [
        pd.concat([table.assign(entry=0.0), table.assign(entry=1000.0, days=table["days"] + 1000)])
        for table in cohort()
    ]
    result = cox(tables, start="entry")
    assert (result.errors, len(result.proportional_hazards)) == ("clustered", 0)
    assert result.effects["std_error"][0] == pytest.approx(cox(cohort(), errors="robust").effects["std_error"][0])
    with pytest.raises(sf.InputError, match="classical errors would take each row"):
        cox(tables, start="entry", errors="classical")
    with pytest.raises(sf.InputError, match="again after an event"):
        curves(tables, start="entry")
    with pytest.raises(sf.InputError, match="give each row's start"):
        curves(tables)


def test_the_test_of_proportional_hazards_is_the_score_test_of_a_covariate_that_changes_with_time():
    rows = stacked(tables := cohort(30, whole_days=False))
    result, pieces = cox(tables), []
    for _, site in rows.groupby("site"):
        times = np.sort(site.query("died == 1")["days"])
        for rank, time in enumerate(times):
            at_risk, share = site[site["days"] >= time], (rank + 0.5) / len(times)
            changing = {f"{name} by time": at_risk[name] * share for name in ("drug", "age")}
            pieces.append(at_risk.assign(died=1 * (at_risk["days"] == time), days=1, risk_set=len(pieces), **changing))
    long = pd.concat(pieces)
    model = PHReg(long.days, long[["drug", "age", "drug by time", "age by time"]], long.died, strata=long.risk_set)
    slopes = np.append(result.coefficients["estimate"], [0, 0])
    score, information = model.score(slopes), -model.hessian(slopes)
    expected = [
        score[kept] @ np.linalg.solve(information[np.ix_(kept, kept)], score[kept])
        for kept in ([0, 1, 2], [0, 1, 3], [0, 1, 2, 3])
    ]
    assert result.proportional_hazards["chi2"].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("blur", [False, True])
def test_the_test_of_proportional_hazards_keeps_its_level(blur):
    p_values = [cox(cohort(150, seed), blur=blur).proportional_hazards["p_value"][0] for seed in range(150)]
    assert kstest(p_values, "uniform").pvalue > 0.01


def test_hazards_that_cross_are_warned_of():
    assert "seems to change over time" in cox(cohort(shape=2)).warnings[0]


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({"entry": lambda table: table["days"]}, {"start": "entry"}, "not before the time.*where='entry < days'"),
        ({"days": lambda table: table["days"] - 5}, {}, "negative"),
        ({"days": lambda table: table["days"] + 44_000}, {}, "calendar dates"),
        ({"died": lambda table: table["died"] + 1}, {}, "event_level"),
        ({"died": lambda table: np.where(table["died"], "deceased", "living")}, {}, "not plain which is the event"),
        ({}, {"by": "age"}, r"cut\(age"),
        ({}, {"times": [-1]}, "numbers of at least 0"),
        ({}, {"privacy": sf.Privacy(1, 1e-6)}, "cannot be private"),
    ],
)
def test_what_would_give_a_wrong_curve_is_refused(change, options, cause):
    with pytest.raises(sf.InputError, match=cause):
        curves([table.assign(**change) for table in cohort()], **options)


@pytest.mark.parametrize(("codes", "level"), [(("living", "deceased"), "Deceased"), ((1, 2), 2), ((1, 0), 0)])
def test_the_event_can_be_named(codes, level):
    tables = cohort(100)
    named = curves([table.assign(died=np.take(codes, table["died"])) for table in tables], event_level=level)
    pd.testing.assert_frame_equal(named.to_frame(), curves(tables).to_frame())


@pytest.mark.parametrize("rules", [sf.Rules(), EXACT], ids=["blurred", "exact"])
def test_between_parties_every_step_holds_many_events_and_the_curve_stays_near(tmp_path, rules):
    rows = stacked(tables := cohort())
    federation = Deployment(tmp_path, "plaintext", tables=tables, columns=["drug", "days", "died"], rules=rules)
    result = at_once(federation, curves)
    for (_, steps), (_, own) in zip(result.to_frame().groupby("arm"), rows.groupby("drug"), strict=True):
        events = np.diff([0, *(own.query(f"days <= {time}")["died"].sum() for time in steps["time"])])
        assert events.min() >= (6 if rules.blur else 10)
        assert len(steps) > 8
        assert steps["survival"].tolist() == pytest.approx(
            kaplan_meier(own, steps["time"])[0], abs=0.03 if rules.blur else 0.01
        )
    pooled = curves(tables)
    assert result.logrank.statistic == pytest.approx(pooled.logrank.statistic, rel=0.03)
    assert result.arms.equals(pooled.arms)
    assert result.medians == pytest.approx(pooled.medians, rel=0.06)

    daily = at_once(federation, partial(curves, times=range(700))).to_frame()
    assert daily.groupby("arm")["survival"].nunique().max() < result.events / 2 / 8


def test_an_interval_always_gets_the_same_noise_and_its_edges_cannot_be_shifted(monkeypatch):
    rows, counted = stacked(tables := cohort(whole_days=False)), {}
    for times in ([100, 105], [95, 100.001, 104.999, 300], range(5, 105, 5)):
        with record() as recording:
            curves(tables, by=None, times=times, blur=True)
        for one in (one for one in recording.sums if isinstance(one.asked, LifeTable)):
            for span, events in zip(pairwise(one.asked.edges), one.total.value["events"][0], strict=False):
                assert counted.setdefault(span, events) == events
    noise = [events - rows.query(f"{low} < days <= {high}")["died"].sum() for (low, high), events in counted.items()]
    assert np.std(noise) == pytest.approx(1.5, rel=0.3)

    for edges in ([0, 100, 105.5], [0, 100, 100.001], [0, 100, 105, 115]):
        monkeypatch.setattr(grids, "coarse", lambda *_, edges=edges: edges)
        with pytest.raises(sf.RefusalError, match="must be round"):
            curves(tables, blur=True)


@given(st.floats(1e-4, 1e6), st.floats(0.01, 3), st.lists(st.floats(0, 4), max_size=5), st.floats(0.01, 10))
def test_every_grid_that_the_coordinator_makes_is_one_that_the_sites_accept(mean, ratio, times, wanted):
    least, first = grids.narrowest(mean, ratio * mean), grids.coarse(mean, ratio * mean)
    finer = grids.divided(first, np.arange(len(first)) / wanted, least)
    second = grids.in_round_intervals([*finer, *(mean * time for time in times)], least)
    assert first[-1] >= mean * (1 + 3 * ratio) * 0.999
    assert set(first) <= set(second)
    for low, high in (*pairwise(first), *pairwise(second)):
        assert grids.is_round(low, high)
        assert high - low >= least * 0.999


def test_curves_are_saved_and_opened(tmp_path):
    result = curves(cohort(), times=[100, 5000])
    for ending in ("json", "csv", "csv", "html"):
        result.save(tmp_path / f"curves.{ending}")
    loaded = sf.load_result(tmp_path / "curves.json")
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
    assert (loaded.medians, loaded.logrank) == (result.medians, result.logrank)
    assert pd.read_csv(tmp_path / "curves.csv")["survival"].isna().tolist() == [False, True] * 2


def between_parties(folder, tables, rules, **options):
    folder.mkdir(exist_ok=True)
    columns = ["drug", "days", "died", "entry"]
    federation = Deployment(folder, "plaintext", tables=tables, columns=columns, rules=rules)
    return at_once(federation, partial(curves, **options))


on_either_totals = pytest.mark.parametrize("rules", [sf.Rules(), EXACT], ids=["blurred", "exact"])


@on_either_totals
def test_events_on_visit_days_are_counted_on_those_days(tmp_path, rules):
    tables = [table.assign(days=91 * np.ceil(table["days"] / 91)) for table in cohort(600)]
    times = [90, 91, 181, 182, 364]
    result, pooled = between_parties(tmp_path, tables, rules, times=times), curves(tables, times=times)
    assert result.to_frame()["survival"].tolist() == pytest.approx(pooled.to_frame()["survival"].tolist(), abs=0.02)

    result = between_parties(tmp_path / "without times", tables, rules)
    assert result.medians["0"] == pooled.medians["0"]
    assert result.medians == pytest.approx(pooled.medians, rel=0.1)
    assert all(low <= pooled.medians[arm] <= high for arm, (low, high) in result.median_intervals.items())


@on_either_totals
@pytest.mark.parametrize("last_day", [365, 1826, 3652])
def test_the_curve_reaches_the_day_on_which_everyone_is_censored(tmp_path, rules, last_day):
    tables = [table.assign(days=np.ceil(table["days"] * last_day / 300)) for table in cohort()]
    tables = [
        table.assign(days=table["days"].clip(upper=last_day), died=table["died"] * (table["days"] < last_day))
        for table in tables
    ]
    ours, pooled = between_parties(tmp_path, tables, rules, times=last_day), curves(tables, times=last_day)
    assert ours.to_frame()["survival"].tolist() == pytest.approx(pooled.to_frame()["survival"].tolist(), abs=0.03)


@on_either_totals
def test_the_curve_does_not_fall_before_anyone_enters(tmp_path, rules):
    tables = [table.assign(entry=table["entry"] + 2000, days=table["days"] + 2000) for table in cohort()]
    result = between_parties(tmp_path, tables, rules, start="entry", times=[1000, 1900, 2200])
    assert result.to_frame().query("time < 2000")["survival"].tolist() == [1] * 4
    assert min(curve.drops[0] for curve in result.curves) > 2000


@on_either_totals
def test_an_arm_without_events_has_a_flat_curve(tmp_path, rules):
    tables = [table.assign(died=table["died"] * (1 - table["drug"])) for table in cohort()]
    result = between_parties(tmp_path, tables, rules, times=[100, 600])
    assert result.to_frame().query("arm == '1'")["survival"].tolist() == [1, 1]
    result.save(tmp_path / "curves.html")


def test_a_time_that_is_not_round_is_said_to_be_moved(tmp_path):
    assert "365.25 at 365" in between_parties(tmp_path, cohort(), sf.Rules(), times=[100, 365.25]).warnings[0]


def test_a_few_huge_times_do_not_coarsen_the_curve():
    tables = [table.assign(days=table["days"].mask(table.index == 0, 99_999)) for table in cohort()]
    expected = SurvfuncRight(stacked(tables)["days"], stacked(tables)["died"]).quantile(0.5)
    assert curves(tables, by=None).medians == {"all": expected}


@on_either_totals
@pytest.mark.parametrize("times", [[100, 250], [250, 600]])
def test_a_few_late_events_among_few_patients_do_not_lower_the_curve_earlier(tmp_path, rules, times):
    late = pd.DataFrame({"drug": [0, 1] * 8, "days": [500, 500, 550, 550] + [800] * 12, "died": [1] * 4 + [0] * 12})
    tables = [
        pd.concat([table[["drug", "days", "died"]].query("days <= 260"), late], ignore_index=True).assign(entry=0)
        for table in cohort(1500)
    ]
    ours, pooled = between_parties(tmp_path, tables, rules, times=times), curves(tables, times=times)
    at_250 = [result.to_frame().query("time == 250")["survival"].tolist() for result in (ours, pooled)]
    assert at_250[0] == pytest.approx(at_250[1], abs=0.02)
