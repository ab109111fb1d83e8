"""The baseline table."""

from collections import defaultdict
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest

import securefed as sf
from securefed.audit import record
from securefed.methods.describe.hiding import hidden_rows, small_rows, stand_ins
from tests.support import Deployment, at_once, findings, trial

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
            secret = small_rows(counts := np.array(cells)[:, None], least)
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
    with record() as recording, pytest.raises(sf.InputError, match="fewer than 10 people are in the arm 'd'"):
        sf.fed_describe(tables, by="ward")
    assert [list(observed.total.value)[:2] for observed in recording.sums] == [["rows", "sites"]]


@pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
def test_deployed_it_is_the_same_and_comes_close_to_no_other_answer(tmp_path, tables):
    federation = Deployment(tmp_path, "plaintext", "abcd", tables, columns=COLUMNS, categorical=LEVELS)
    describe = partial(sf.fed_describe, by="drug")
    with record() as recording:
        first = at_once(federation, describe)
        # One more gap, among the rows that have an age. The two sums of ages would differ by that patient's.
        tables[0].assign(age=tables[0].age.mask(tables[0].index == 1)).to_csv(federation.tables["a"], index=False)
        second = at_once(federation, describe)
    assert findings(first) == findings(describe(tables))
    ages = [
        result.to_frame().query("variable == 'age' and level.isna() and arm == 'all'")["count"].item()
        for result in (first, second)
    ]
    assert ages[0] - ages[1] >= 10
    assert "withheld" in " ".join(second.notes + second.warnings)
    assert recording.audit()["close-rows"].status == "passed"
