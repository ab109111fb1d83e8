"""The numbers beside the blurred totals: exact numbers in combination, counts of sites, and counts that are cut off."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import securefed as sf
from securefed.audit import record
from securefed.disclosure import sketches
from securefed.disclosure.blurring import SecretBlur
from tests.disclosure.test_blurring import deployed, effect
from tests.support import at_once

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


def patients(sizes=(400, 500, 300), seed=0):
    generator = np.random.default_rng(seed)
    return [
        pd.DataFrame(
            {name: generator.normal(size=rows) for name in ("age", "crp", "bp")}
            | {name: 1.0 * (generator.random(rows) < 0.4) for name in ("drug", "died", "smoker")}
        )
        for rows in sizes
    ]


def totals(tables, analysis, statistic):
    with record() as recording:
        analysis(tables, backend="plaintext", blur=True)
    return [one.total.value for one in recording.sums if one.statistic == statistic]


def has_exact_events(federation, analysis):
    with record() as recording:
        at_once(federation, analysis)
    return all(fit["events"] == round(fit["events"]) for fit in recording.sums[-1].total.value)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("lacking_both", "is_exact"), [(0, True), (1, False), (15, True)])
def test_four_models_do_not_isolate_the_patient_who_lacks_two_values(tmp_path, lacking_both, is_exact):
    tables = patients()
    for table in tables:
        table.loc[:9, "crp"], table.loc[20:36, "bp"] = np.nan, np.nan
    tables[1].loc[100 : 99 + lacking_both, ["crp", "bp"]] = np.nan
    tables[1].loc[200:214, "bp"] = np.nan
    federation = deployed(tmp_path, tables)
    found = [has_exact_events(federation, effect(adjustment_set=own)) for own in ([], ["crp"], ["bp"], ["crp", "bp"])]
    assert found == [True, True, True, is_exact]


@pytest.mark.parametrize(("smokers", "is_exact"), [(0, True), (1, False), (15, True)])
def test_a_large_update_does_not_isolate_one_new_patient_of_a_subgroup(tmp_path, smokers, is_exact):
    federation, new = deployed(tmp_path, patients()), patients([30], seed=1)[0]
    assert has_exact_events(federation, effect(by="smoker"))
    new["smoker"] = 1.0 * (new.index < smokers)
    federation.tables["b"] = pd.concat([federation.tables["b"], new], ignore_index=True)
    assert has_exact_events(federation, effect())
    assert has_exact_events(federation, effect(by="smoker")) == is_exact


def test_a_follow_up_of_everyone_does_not_isolate_one_death_in_a_subgroup(tmp_path):
    federation = deployed(tmp_path, patients())
    assert has_exact_events(federation, effect(by="smoker"))
    table = federation.tables["b"] = federation.tables["b"].assign(bp=lambda rows: rows.bp + 1)
    for smoker, deaths in ((0, 20), (1, 1)):
        table.loc[table.index[(table.smoker == smoker) & (table.died == 0)][:deaths], "died"] = 1
    assert not has_exact_events(federation, effect(by="smoker"))


def test_two_definitions_of_a_subgroup_do_not_isolate_the_patient_in_whom_they_differ(tmp_path):
    tables = [table.assign(tobacco=table.smoker) for table in patients()]
    tables[1].loc[0, "tobacco"] = 1 - tables[1].loc[0, "smoker"]
    federation = deployed(tmp_path, tables)
    assert [has_exact_events(federation, effect(by=by)) for by in ("smoker", "tobacco", "smoker")] == [1, 0, 1]


def test_questions_on_many_sets_of_rows_cannot_average_away_the_noise_of_an_effect(tmp_path, monkeypatch):
    tables = patients([2000, 500, 300])
    tables[0].loc[1998, "crp"], tables[0].loc[1999, "bp"] = np.nan, np.nan
    federation, weigh, noises = deployed(tmp_path, tables), SecretBlur.for_exact_number, {}
    assert has_exact_events(federation, effect())

    def note_the_first_sites_noise(blur, *columns):
        weights, used = weigh(blur, *columns), blur._rows.used
        if len(used) == 2000:
            noises[used.tobytes()] = pd.Series(np.log(weights.values), np.flatnonzero(used))
        return weights

    monkeypatch.setattr(SecretBlur, "for_exact_number", note_the_first_sites_noise)
    for covariate in ("crp", "bp"):
        assert not has_exact_events(federation, effect(adjustment_set=[covariate]))
    with_crp, with_bp = noises.values()
    assert with_crp.corr(with_bp) == pytest.approx(0.5, abs=0.1)


@given(st.integers(0, 2**32), st.integers(0, 3))
def test_sketches_count_the_people_in_both_of_two_groups(seed, in_both):
    people = np.random.default_rng(seed).integers(2**64, size=1000, dtype=np.uint64)
    first, second = np.arange(1000) < 100, np.abs(np.arange(1000) - (150 - in_both)) <= 50
    everyone, *without = (sketches.count_sketch(people[~gone]) for gone in (first & False, first, second))
    isolated = sketches.people_isolated(sketches.count_sketch(people[~(first | second)]), [everyone, *without])
    assert (isolated > 0) == (in_both > 0) or in_both == 2  # two people may cancel in one bucket
    assert isolated < 10


def test_the_sites_that_have_a_rare_flag_are_not_counted_nor_its_arm_shown():
    tables = [table.assign(hiv=0.0) for table in patients([100] * 8)]
    for table in tables[:3]:
        table.loc[table.index[table.drug == 1][0], "hiv"] = 1
    describe = partial(sf.fed_describe, by="drug", columns=["age", "hiv"])
    counts, (table,) = totals(tables, describe, "counts")[-1], totals(tables, describe, "baseline counts")
    assert table["columns"][1]["sites"].tolist() == [8, 0]
    assert table["columns"][1]["occurs"].all()
    assert counts["contributors"]["in parts"][:, :2].tolist() == [[8, 0], [8, 0]]
    assert not counts["rare values in parts"]["people"][1, :, 2].any()
    assert counts["rare values"]["people"][1, 1] not in range(9)


def test_a_site_of_one_patient_adds_to_no_count_of_sites_and_still_counts():
    tables = patients([400, 500, 300, 1])
    (table,) = totals(tables, sf.fed_describe, "baseline counts")
    assert [column["sites"].tolist() for column in table["columns"][3:]] == [[3, 3]] * 3
    assert (sf.fed_describe(tables, blur=True).rows, sf.fed_describe(tables, blur=True).sites) == (1201, 4)


def test_a_level_that_only_a_sites_one_patient_has_is_refused():
    tables = [table.assign(ward=np.resize(["a", "b"], len(table))) for table in patients([400, 500, 300, 1])]
    tables[3]["ward"] = "c"
    with pytest.raises(sf.InputError, match=r"rare values.*ward"):
        sf.fed_ece(tables, "drug", "bp", adjustment_set=["ward"], categorical={"ward": list("abc")}, blur=True)


def test_counts_that_are_cut_off_do_not_give_a_small_sites_size():
    sizes, means = range(2, 16), []
    for size in sizes:
        counts = totals(patients([60, 70, 80, size], seed=size), effect("bp", "age", adjustment_set=["crp"]), "counts")
        means.append(np.mean([*counts[-1]["rare values"]["people"][0], *counts[-1]["differences"]["pairs"][0, 0]]))
    assert np.std(np.subtract(means, sizes)) > 4


def test_the_rough_centre_does_not_give_the_values_that_it_leaves_out():
    errors = []
    for seed in range(8):
        tables = [table[["age"]] for table in patients([200, 200, 200, 1], seed)]
        (tails,), (means,) = (totals(tables, sf.fed_describe, name) for name in ("tails", "baseline means"))
        left_out = sum(table.age[(table.age - table.age.mean()).abs().idxmax()] for table in tables)
        errors.append(means["overall"][0, 0, 1] - tails["centres"][0, 0] - left_out)
    assert np.std(errors) > 3
