"""The baseline table."""

from collections import defaultdict
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import securefed as sf
from securefed.audit import record
from securefed.methods.describe.exact import whole_numbers
from securefed.methods.describe.hiding import hidden_rows, stand_ins
from tests.support import Deployment, at_once, trial

COLUMNS = ["age", "sex", "ward", "drug", "died"]
LEVELS = {"sex": ["F", "M"], "ward": ["a", "b", "c"]}


@pytest.fixture
def tables():
    return [table[COLUMNS].assign(age=table.age.mask(table.index % 10 == 0) + 1e9) for table in trial()]


def test_it_is_the_table_of_the_stacked_rows(tables, tmp_path):
    result, whole = sf.fed_describe(tables, by="drug"), pd.concat(tables)
    frame = result.to_frame().fillna({"level": ""}).set_index(["variable", "level", "arm"])
    for arm, rows in [("0", whole[whole.drug == 0]), ("1", whole[whole.drug == 1]), ("all", whole)]:
        assert result.arms[arm] == len(rows)
        assert frame.loc[("age", "", arm), ["count", "mean"]].tolist() == pytest.approx(
            [rows.age.count(), rows.age.mean()], rel=1e-14
        )
        assert frame.loc[("age", "", arm), "std"] == pytest.approx((rows.age - 1e9).std(), rel=1e-12)
        assert frame.loc[("age", "(missing)", arm), "count"] == rows.age.isna().sum()
        for name in ("sex", "ward", "died"):
            for level, count in rows[name].value_counts().items():
                assert frame.loc[(name, str(level), arm), ["count", "percent"]].tolist() == [
                    count,
                    100 * count / len(rows),
                ]
    result.save(tmp_path / "table.json")
    assert sf.load_result(tmp_path / "table.json").to_dict() == result.to_dict()
    assert list(sf.fed_describe(tables).arms.items()) == [("all", 1200)]


def test_a_small_count_is_in_no_output(tables):
    tables[0].loc[:6, ["ward", "drug"]] = "d", 1
    result = sf.fed_describe(tables, by="drug", columns=["ward"])
    hidden = result.to_frame().query("count.isna()")
    assert (hidden["level"].nunique(), len(hidden), hidden["percent"].isna().all()) == (2, 6, True)
    assert all(cell["count"] != 7 for cell in result.to_dict()["cells"])


@pytest.mark.parametrize(("rows", "most"), [(2, 14), (3, 12), (4, 8)])
def test_a_reader_who_knows_the_rule_cannot_work_out_a_small_count(rows, most):
    """Go through every table up to a size, and group those that look alike."""
    alike, least = defaultdict(list), 3
    for cells in product(range(most + 1), repeat=rows):
        if least * 2 <= sum(cells) <= most:
            counts = np.array(cells)[:, None]
            secret = ((counts > 0) & (counts < least)).any(axis=1)
            hidden = hidden_rows(counts, secret, least)
            alike[sum(cells), *np.where(hidden, stand_ins(counts[:, 0], secret, hidden, least), counts[:, 0])].append(
                cells
            )
    for tables in alike.values():
        for values in np.transpose(tables):
            assert len(set(values)) > 1 or not 0 < values[0] < least


@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
def test_a_number_in_which_few_differ_has_no_mean(tables):
    tables = [table.assign(dose=np.where(table.index == 0, 7.5, 2.0)) for table in tables]
    with record() as recording:
        frame = sf.fed_describe(tables, by="drug", columns=["dose"]).to_frame()
    assert frame["mean"].isna().all()
    assert "baseline means" not in [observed.statistic for observed in recording.sums]


@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
def test_what_one_site_or_one_extreme_value_would_show_is_hidden(tables):
    tables = [
        table.assign(dose=table.age * (site == 0), ward=table.ward.replace("c", "a" if site else "c"))
        for site, table in enumerate(tables)
    ]
    tables[1].loc[3, "age"] = 1e12
    frame = sf.fed_describe(tables, by="drug", columns=["dose", "ward", "age"]).to_frame()
    assert frame.dropna(subset="mean")[["variable", "arm"]].to_numpy().tolist() == [["age", "all"]]
    assert frame.query("level == 'c'")["count"].isna().all()


def test_an_arm_must_be_neither_small_nor_a_number(tables):
    with pytest.raises(sf.InputError, match="'age' has other values than 0 and 1"):
        sf.fed_describe(tables, by="age")
    tables[0].loc[:3, "ward"] = "d"
    with record() as recording, pytest.raises(sf.InputError, match="ward = d, there are"):
        sf.fed_describe(tables, by="ward")
    assert [observed.statistic for observed in recording.sums] == ["flow", "counts"]


@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
def test_deployed_it_keeps_every_patient_and_its_numbers_add_up(tmp_path, tables):
    federation = Deployment(tmp_path, "masking", "abcd", tables, columns=COLUMNS, categorical=LEVELS)
    describe = partial(sf.fed_describe, by="drug")
    with record() as recording:
        at_once(federation, describe)
        # One more gap, among the rows that have an age. The two sums of ages differ by that patient's.
        tables[0].loc[1, "age"] = np.nan
        tables[0].to_csv(federation.tables["a"], index=False)
        blurred = at_once(federation, describe)
    recording.audit().assert_passed()
    ours, pooled = blurred.to_frame(), describe(tables).to_frame()
    assert blurred.arms == describe(tables).arms
    assert ours.groupby(["variable", "arm"])["count"].sum().tolist() == [*blurred.arms.values()] * 4
    assert ours["percent"].tolist() == pytest.approx(100 * ours["count"] / ours["arm"].map(blurred.arms))
    assert ours.query("level == '(missing)' and arm == 'all'")["count"].item() == 121
    assert 0 < (ours["count"] - pooled["count"]).abs().max() < 8
    assert 0 < ((ours["mean"] - pooled["mean"]) / pooled["std"] * np.sqrt(pooled["count"])).abs().max() < 0.5


def test_a_missing_value_is_counted_as_dropped_counts_it_and_costs_no_digit(tables):
    tables = [table.assign(age=table.age.fillna(1e9 + 50) - 1e9) for table in tables]
    tables[0].loc[0, "age"] = np.nan
    frame = sf.fed_describe(tables, columns=["age"]).to_frame()
    with pytest.warns(sf.SecureFedWarning, match="1 of 300 rows"):
        dropped = sf.fed_ece(tables, "drug", "age", adjustment_set=[]).dropped
    assert frame["count"].tolist() == [1199, dropped] == [1199, 1]
    assert frame["mean"][0] == pytest.approx(pd.concat(tables).age.mean(), rel=1e-14)


@given(st.lists(st.floats(-5, 500), min_size=1, max_size=8), st.integers(0, 2000))
def test_noisy_counts_become_whole_numbers_with_the_exact_total(noisy, total):
    counts = whole_numbers(np.array(noisy), total)
    assert (counts.sum(), counts.min() >= 0) == (total, True)
    assert whole_numbers(counts.astype(float), total).tolist() == counts.tolist()
