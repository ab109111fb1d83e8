"""The rules and the blurring count patients, so that many rows of one person hide that person no better than one."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import securefed as sf
from securefed.audit import record
from securefed.tables.grouping import Patients
from tests.support import Deployment, at_once, findings, trial, visits

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

COLUMNS = ["age", "drug", "bp", "died"]


def effect(*covariates, outcome="bp", **options):
    return partial(sf.fed_ece, treatment="drug", outcome=outcome, adjustment_set=list(covariates), **options)


def copied(table, times=20):
    return pd.concat([table.assign(mrn=table.index)] * times, ignore_index=True)


def for_one_patient(table):
    return 1.0 * (table.index == 7)


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(-9, 9)), min_size=1))
def test_grouping_agrees_with_pandas(rows):
    labels, values = np.array(rows).T
    patients, groups = Patients(len(rows), labels), pd.Series(values).groupby(labels, sort=False)
    assert patients.sum(values).tolist() == groups.sum().tolist()
    assert patients.spread(patients.first(values)).tolist() == groups.transform("first").tolist()
    assert patients.count(values > 0) == len(patients.among(values > 0)) == len(set(labels[values > 0]))
    assert [patients.rows_of(at).tolist() for at in range(len(patients))] == [[*own.index] for _, own in groups]


@pytest.mark.parametrize(
    ("added", "analysis", "rule"),
    [
        (for_one_patient, effect("z"), "rare values"),
        (lambda table: np.where(for_one_patient(table), "rare", table.ward), effect("z"), "rare values"),
        (lambda table: np.abs(table.died - for_one_patient(table)), effect("z", "died"), "differences"),
        (lambda table: table.age + for_one_patient(table), effect("z", "age"), "differences"),
        (lambda table: table.age + table.dose + for_one_patient(table), effect("z", "age", "dose"), "differences"),
        (lambda table: table.dose + 3000 * for_one_patient(table), effect("z"), "extreme values"),
    ],
)
def test_a_rule_refuses_although_the_one_patient_has_many_rows(added, analysis, rule):
    tables = [copied(table.assign(z=added(table))) for table in trial(150, 3)]
    if rule == "extreme values":
        tables[1:] = [table.assign(z=table.dose) for table in tables[1:]]
    with pytest.raises(sf.InputError, match=f"rule of {rule}"):
        analysis(tables, blur=True)
    assert analysis(tables, blur=True, patient="").rows == 9000  # counting rows would have let it pass


def test_a_site_is_small_if_it_has_few_patients():
    large, *others = trial(300, 3)
    with pytest.raises(sf.InputError, match="rule of small sites"):
        effect()([copied(large, 1), *(copied(table[:3]) for table in others)], min_contributors=2)


def test_someone_with_most_of_the_rows_is_extreme():
    tables = [copied(table, 1) for table in trial(100, 3)]
    tables[0] = pd.concat([tables[0], tables[0].loc[[tables[0].age.idxmax()] * 3000]])
    with pytest.raises(sf.InputError, match=r"rule of extreme values"):
        effect("age")(tables, blur=True)


def weights_of(tables):
    with record() as recording:
        effect("age")(tables, blur=True)
    return list(recording.sums[-1].rows.values())


def test_a_patient_has_one_weight_that_is_as_noisy_as_with_one_row():
    tables = trial(300, 3)
    for single, repeated in zip(weights_of(tables), weights_of([copied(table, 4) for table in tables]), strict=True):
        assert len(np.unique(repeated.weights)) <= len(repeated.patients) == 300
        assert repeated.blur.weights.variances.mean() == pytest.approx(single.blur.weights.variances.mean())


def test_the_order_of_the_rows_and_the_spelling_of_the_identifiers_change_nothing():
    tables = visits()
    respelled = [table.assign(patient_id="x" + table.patient_id.str[::-1])[::-1] for table in tables]
    assert findings(effect("age")(tables, blur=True)) == findings(effect("age")(respelled, blur=True))


@pytest.mark.parametrize(("patients", "is_exact"), [(1, False), (100, True)])
def test_the_correction_is_exact_again_only_if_many_patients_have_new_rows(tmp_path, patients, is_exact):
    tables = [table[["patient_id", *COLUMNS]] for table in visits()]
    federation = Deployment(tmp_path, "plaintext", columns=COLUMNS)
    federation.tables = dict(zip("abc", tables, strict=True))
    at_once(federation, effect("age", outcome="died"))
    new_rows = pd.concat([tables[0].drop_duplicates("patient_id")[:patients]] * max(30 // patients, 1))
    federation.tables["a"] = pd.concat([tables[0], new_rows])
    with record() as recording:
        at_once(federation, effect("age", outcome="died"))
    assert (recording.sums[-1].total.value[0]["remaining blur"] == 0) == is_exact


def test_the_noise_grows_with_the_square_of_the_most_rows():
    tables = [copied(table, 1) for table in trial(1000, 3)]
    with_heavy = [pd.concat([tables[0], tables[0].loc[[7] * 3]]), *tables[1:]]
    plain, heavy = (weights_of(given)[1].blur.weights.variances.mean() for given in (tables, with_heavy))
    assert heavy / plain == pytest.approx(4**2, rel=0.1)  # a lognormal variance grows a little faster
