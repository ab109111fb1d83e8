"""Several rows of one patient: errors are clustered, and a method that cannot allow for repeats refuses."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import securefed as sf
from tests.support import Deployment, at_once, visits

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

TABLES = visits()
STACKED = pd.concat([table.assign(site=site) for site, table in enumerate(TABLES)], ignore_index=True)
CLUSTERED = {"cov_type": "cluster", "cov_kwds": {"groups": STACKED.groupby(["site", "patient_id"]).ngroup()}}


def effect(outcome="bp", **options):
    return partial(sf.fed_ece, treatment="drug", outcome=outcome, **{"adjustment_set": ["age"]} | options)


def regression(outcome, terms="age + C(site)", **model):
    formula = f"{outcome} ~ drug + {terms}"
    if not model:
        return smf.ols(formula, STACKED).fit(use_t=True, **CLUSTERED)
    return smf.glm(formula, STACKED, **model).fit(**CLUSTERED)


@pytest.mark.parametrize(
    ("analysis", "reference"),
    [
        (effect(), partial(regression, "bp")),
        (effect(center="pooled"), partial(regression, "bp", "age")),
        (effect(adjustment_set=["ward"]), partial(regression, "bp", "ward + C(site)")),
        (effect("died", model="logistic"), partial(regression, "died", family=sm.families.Binomial())),
        (
            effect("visits", model="poisson", time="days"),
            partial(regression, "visits", family=sm.families.Poisson(), exposure=STACKED.days),
        ),
    ],
)
def test_errors_and_intervals_equal_those_of_statsmodels_with_clusters(analysis, reference):
    result, fitted = analysis(TABLES), reference()
    found = result.effects.iloc[0][["effect", "std_error", "ci_low", "ci_high"]].tolist()
    assert found == pytest.approx([fitted.params["drug"], fitted.bse["drug"], *fitted.conf_int().loc["drug"]], rel=1e-6)
    assert (result.rows, result.patients, result.errors) == (len(STACKED), 450, "clustered")


def test_a_cox_model_has_the_clustered_error_of_lin_and_wei():
    fitted = sm.PHReg(STACKED.days, STACKED[["drug", "age"]], STACKED.died, strata=STACKED.site).fit()
    # Each row's score, straight from its definition. No two times are equal.
    design, scores = STACKED[["drug", "age"]].to_numpy(float), np.zeros((len(STACKED), 2))
    risks = np.exp(design @ fitted.params)
    for event in STACKED.query("died == 1").itertuples():
        shares = risks * ((STACKED.site == event.site) & (STACKED.days >= event.days)).to_numpy()
        shares /= shares.sum()
        deviations = design - shares @ design
        scores -= shares[:, None] * deviations
        scores[event.Index] += deviations[event.Index]
    influence = pd.DataFrame(scores @ fitted.cov_params()).groupby(CLUSTERED["cov_kwds"]["groups"]).sum()
    row = effect("died", model="cox", time="days")(TABLES).effects.iloc[0]
    assert [row.effect, row.std_error] == pytest.approx([fitted.params[0], np.linalg.norm(influence[0])], rel=1e-6)


@pytest.mark.parametrize("analysis", [effect(model="aipw"), effect(by="sex"), effect("died", model="aipw")])
def test_copies_of_every_row_make_nothing_more_certain(analysis):
    once = [table.drop_duplicates("patient_id") for table in TABLES]
    single, copied = analysis(once), analysis([pd.concat([table] * 4) for table in once])
    assert copied.effects.effect.tolist() == pytest.approx(single.effects.effect.tolist())
    assert copied.effects.std_error.tolist() == pytest.approx(single.effects.std_error.tolist(), rel=0.02)
    assert copied.heterogeneity.q.tolist() == pytest.approx(single.heterogeneity.q.tolist())
    assert (copied.rows, copied.patients) == (1800, 450)


def test_subgroups_that_share_patients_are_not_compared():
    tables = [table.assign(is_late=table.index % 2) for table in TABLES]
    assert len(effect(by="sex")(tables).interaction) == 1
    result = effect(by="is_late")(tables)
    assert result.interaction.empty
    assert "rows in several subgroups of 'is_late'" in " ".join(result.notes)


@pytest.mark.parametrize(
    "analysis",
    [
        *(partial(sf.fed_ishc, method=method, columns=["age", "dose", "bp"]) for method in ("tensor", "entropy")),
        effect(adjustment_set=None, columns=["age", "drug", "bp"]),
        effect(method="vote"),
        effect(one_sum=True),
        effect(errors="classical"),
        effect("died", model="logistic", errors="classical"),
        lambda tables: effect(pairwise=True)([*tables, tables[0].drop(columns="age")]),
    ],
)
def test_a_method_that_needs_independent_rows_refuses(analysis):
    with pytest.raises(sf.InputError, match=r"rows are of \d+ patients, and .* would take each row for another"):
        analysis(TABLES)


def test_the_identifier_can_be_named_or_switched_off():
    renamed = [table.rename(columns={"patient_id": "token"}) for table in TABLES]
    assert effect(patient="token")(renamed).effects.equals(effect()(TABLES).effects)
    unclustered = effect(patient="")(TABLES)
    assert unclustered.effects.equals(effect()(renamed).effects)
    assert (unclustered.patients, unclustered.errors) == (len(STACKED), "robust")


def test_a_baseline_table_counts_each_patient_once():
    describe = partial(sf.fed_describe, by="drug", columns=["age", "sex", "dose"])
    # A form that is filled in only once leaves the patient's other rows blank.
    tables = [table.assign(dose=table.dose.mask(table.duplicated("patient_id", keep="last"))) for table in TABLES]
    result = describe(tables)
    reference = describe([table.drop_duplicates("patient_id") for table in TABLES])
    pd.testing.assert_frame_equal(result.to_frame(), reference.to_frame())
    assert (result.rows, result.patients, result.left_out) == (len(STACKED), 450, 0)
    with pytest.raises(sf.InputError, match="'bp' differs between the rows of one patient"):
        sf.fed_describe(TABLES, columns=["age", "bp"])


def test_a_result_shows_and_keeps_both_counts(tmp_path):
    effect()(TABLES).save(tmp_path / "result.json")
    result = sf.load_result(tmp_path / "result.json")
    assert f"{len(STACKED):,} rows of 450 patients" in result.subtitle
    assert "errors clustered by patient" in " ".join(result.details.about)


@pytest.mark.parametrize("analysis", [effect(), effect("died", model="cox", time="days")])
def test_a_deployment_clusters_by_an_identifier_that_is_not_in_the_study(tmp_path, analysis):
    tables = [TABLES[0].drop_duplicates("patient_id").drop(columns="patient_id"), *TABLES[1:]]
    federation = Deployment(tmp_path, "plaintext", tables=tables, columns=["age", "drug", "bp", "died", "days"])
    result, pooled = at_once(federation, analysis), analysis(tables)
    ours, theirs = result.effects.iloc[0], pooled.effects.iloc[0]
    assert abs(ours.effect - theirs.effect) < 0.1 * theirs.std_error
    assert ours.std_error == pytest.approx(theirs.std_error, rel=0.08)
    assert (result.rows, result.patients) == (pooled.rows, 450)


def test_the_coordinator_can_check_the_identifier_but_not_choose_it(tmp_path):
    tables = [table.assign(visit=np.arange(len(table))) for table in TABLES]
    federation = Deployment(tmp_path, "plaintext", tables=tables, columns=["age", "drug", "bp"])
    assert at_once(federation, effect(patient="Patient_ID")).patients == 450
    for other in ("visit", ""):
        with pytest.raises(sf.RefusalError, match="does not identify its patients by the column"):
            at_once(federation, effect(patient=other))
