"""The audit's attacks on ordinary histories: each succeeds on exact totals, and fails on blurred ones."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

import securefed as sf
from securefed.audit import record
from tests.support import simulated, trial

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

COLUMNS = ["age", "dose", "bp", "days", "drug", "died"]


def sites():
    return [table[COLUMNS][:rows].astype(float) for table, rows in zip(trial(700, 3), (401, 683, 229), strict=True)]


def one_effect_on_two_flags():
    yield sf.fed_ece, sites(), {"treatment": "drug", "outcome": "died", "adjustment_set": ["age"]}


def tables_by_assigned_and_by_received():
    tables = [table.assign(received=table.drug) for table in sites()]
    tables[1].loc[0, "received"] = 1 - tables[1].loc[0, "drug"]
    for by in ("drug", "received"):
        yield sf.fed_describe, tables, {"by": by}


def a_covariance_with_both_of_those():
    _, tables, _ = next(tables_by_assigned_and_by_received())
    yield sf.fed_ece, tables, {"treatment": "received", "outcome": "bp", "resamples": 0}


def an_update_with_one_death():
    for new in (trial(0, 3), trial(15, 3, seed=1)):
        new = [rows[COLUMNS].assign(died=1.0 * (rows.index == 0) * (site == 1)) for site, rows in enumerate(new)]
        yield (
            sf.fed_describe,
            [pd.concat(pair, ignore_index=True) for pair in zip(sites(), new, strict=True)],
            {"by": "died"},
        )


def discovery_before_and_after_ten_new_patients():
    first, *others = simulated(size=12, density=0.2, rows=500, noise="uniform")[1]
    for rows in (490, 500):
        yield sf.fed_ishc, [first[:rows], *others], {}


def a_far_value_is_corrected():
    for age in (200, 64):
        tables = sites()
        tables[1].loc[5, "age"] = age
        yield sf.fed_ece, tables, {"treatment": "dose", "outcome": "bp", "adjustment_set": ["age", "days"]}


def a_flag_that_four_people_have():
    yield sf.fed_describe, [table.assign(hiv=1 * (table.index < 4) * (len(table) > 600)) for table in sites()], {}


def one_very_large_cost():
    tables = sites()
    tables[1].loc[5, "dose"] = 412_000
    yield sf.fed_describe, tables, {}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("blur", [False, True])
@pytest.mark.parametrize(
    ("history", "check"),
    [
        (one_effect_on_two_flags, "site-sizes"),
        (tables_by_assigned_and_by_received, "close-rows"),
        (a_covariance_with_both_of_those, "dominant-row"),
        (an_update_with_one_death, "close-rows"),
        (discovery_before_and_after_ten_new_patients, "close-rows"),
        (a_far_value_is_corrected, "close-rows"),
        (a_flag_that_four_people_have, "small-counts"),
        (one_very_large_cost, "dominant-row"),
    ],
)
def test_an_attack(history, check, blur):
    with record() as recording:
        for analysis, tables, options in history():
            with suppress(sf.InputError):
                analysis(tables, backend="masking", blur=blur, **options)
    report = recording.audit()
    assert report.passed if blur else report[check].status == "failed", str(report)


def test_weights_that_are_too_near_1_are_caught(monkeypatch):
    monkeypatch.setattr("securefed.disclosure.blurring._normal_values", lambda: np.linspace(-0.01, 0.01, 2**16))
    with record() as recording:
        for analysis, tables, options in tables_by_assigned_and_by_received():
            analysis(tables, blur=True, **options)
    assert recording.audit()["close-rows"].status == "failed"
