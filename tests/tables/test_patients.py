"""Rows that are no patient, and values that are no measurement."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from tests.tables.support import read


def patients(rows=60, seed=0):
    generator = np.random.default_rng(seed)
    columns = {
        "age": generator.integers(30, 90, rows),
        "dose": generator.exponential(20, rows).round(2),
        "bp": generator.normal(130, 15, rows).round(1),
        "chol": generator.normal(5, 1, rows).round(2),
        "died": generator.integers(0, 2, rows),
    }
    return pd.DataFrame(columns).astype(float)


def lines(*rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


@settings(max_examples=40)
@given(
    seed=st.integers(0, 999),
    rows=st.integers(30, 300),
    summaries=st.lists(st.sampled_from(["sum", "mean", "std", "median", "max", "count"]), min_size=1, unique=True),
    at_top=st.booleans(),
    label=st.sampled_from([None, "id", "age"]),
)
def test_summaries_at_either_end_are_left_out(read_text, seed, rows, summaries, at_top, label):
    clean = patients(rows, seed)
    block = clean.agg(summaries).round(2).astype(object)
    if label:
        block[label] = [f"合計{'甲乙丙丁戊己'[number]}" for number in range(len(block))]
    elif not {"sum", "mean", "std", "count"} & set(summaries):
        return  # a median or a maximum alone could be a patient
    shown = clean.assign(id=[f"P{row}" for row in clean.index]) if label == "id" else clean
    table = read_text(pd.concat([block, shown] if at_top else [shown, block]).to_csv(index=False))
    assert table.values.tolist() == clean.to_numpy().tolist()
    assert "no patient" in table.warnings


@pytest.mark.parametrize("summaries", [["sum"], ["mean"], ["std"], ["sum", "mean", "std"]])
def test_summaries_are_found_in_the_middle_of_a_frame(summaries):
    clean = patients()
    table = read(pd.concat([clean[:25], clean.agg(summaries).round(2), clean[25:]], ignore_index=True))
    assert table.values.tolist() == clean.to_numpy().tolist()
    assert "row 25 holds each column's" in table.warnings


@pytest.mark.parametrize(("label", "is_above"), [("", False), ("Zwischensumme", False), ("Somme", True)])
def test_subtotals_and_their_total(read_text, label, is_above):
    clean, rows = patients(), []
    for start in (0, 20, 40):
        group = [[f"P{row}", *cells] for row, cells in clean[start:][:20].iterrows()]
        subtotal = [[label, *clean[start:][:20].sum().round(2)]]
        rows += subtotal + group if is_above else group + subtotal
    table = read_text(lines(["patient", *clean], *rows, [label, *clean.sum().round(2)]))
    assert table.values.tolist() == clean.to_numpy().tolist()


def test_a_total_row_may_mix_summaries_and_leave_cells_blank(read_text):
    clean = patients()
    total = [round(clean.age.mean(), 1), round(clean.dose.sum(), 2), "", "", clean.died.sum()]
    for columns in (None, ["died"]):
        assert len(read_text(clean.to_csv(index=False) + lines(total), columns=columns).values) == 60


def test_a_total_row_may_hold_a_ratio_or_stand_twice(read_text):
    sums = patients().sum().round(2).tolist()
    names, *rows = patients().to_csv(index=False).splitlines(keepends=True)
    for top, bottom in (([], [[*sums[:4], 0.377]]), ([], [[61.5, sums[1] - 20, *sums[2:]]]), ([sums], [sums])):
        assert len(read_text(names + lines(*top) + "".join(rows) + lines(*bottom)).values) == 60


def test_a_patients_number_may_begin_with_a_number_sign(read_text):
    table = patients().assign(note="").rename(index="#A-{}".format)
    assert len(read_text(table.to_csv(index_label="patient") + "# checked\n").values) == 60


def test_a_row_of_units_is_never_the_header(read_text):
    assert read_text("age,Na,2020\nyears,mmol/l,mg/dl\n50,140,1.5\n61,138,2.5\n").columns == ("age", "Na", "2020")
    assert read_text("Study,ABC\nDate,today\n\nage,bp\n50,140\n61,138\n").columns == ("age", "bp")
    assert read_text("Study:,ABC trial\nage,bp\n50,140\n61,138\n").columns == ("age", "bp")


@given(st.integers(0, 10**6), st.integers(4, 200), st.integers(1, 8), st.sampled_from([2, 3, 10, 100]), st.booleans())
def test_ordinary_patients_are_never_left_out(seed, rows, columns, levels, is_sorted):
    generator = np.random.default_rng(seed)
    # Coarse columns that go together make many rows that are average, or extreme, in all of them.
    values = (levels * (generator.random((rows, 1)) + 0.2 * generator.random((rows, columns))) / 1.2).astype(int)
    values = values[values.sum(axis=1).argsort()] if is_sorted else values
    assert len(read(values, columns=[f"x{k}" for k in range(columns)]).values) == rows


def test_a_level_that_is_called_total_is_no_total(read_text):
    clean = patients().assign(resection=["partial", "total"] * 30)
    assert len(read_text(clean[["resection", "age", "bp"]].to_csv(index=False)).values) == 60


def test_a_word_in_place_of_a_patients_number_is_pointed_out(read_text):
    text = patients().rename(index="P{}".format).to_csv(index_label="patient") + lines(["Référence", 50, 10, 120, 5, 0])
    assert "line 62 is labelled 'Référence'" in read_text(text).warnings


@pytest.mark.parametrize(
    "top",
    [
        "age,dose,bp,chol,died\nyears,mg,mmHg,mmol/l,\n",
        "age,dose,bp,chol,died\n,mg/m2,,,\n",
        "age,dose,bp,chol,died\nAge at entry,Dose,Pressure,Cholesterol,Died\n(y),(mg),(mmHg),(mmol/l),(0/1)\n",
        "Patient,Drug,Tests,Tests,Outcome\nage,dose,bp,chol,died\n",
        "# exported 2024\n# age,dose,bp,chol,died\n",
        "#age,dose,bp,chol,died\n",
    ],
)
def test_units_labels_and_comment_marks_round_the_header(read_text, top):
    table = read_text(top + patients().to_csv(index=False, header=False))
    assert (list(table.columns), table.values.tolist()) == (list(patients()), patients().to_numpy().tolist())


def test_rows_between_an_unmatched_quote_and_an_inch_mark_are_not_lost_in_silence(read_text):
    text = 'age,bp,note\n40,120,"dizzy\n' + "50,130,ok\n" * 9 + '60,140,height 70"\n' + "55,125,ok\n" * 9
    assert "a quote on line 2 makes one cell" in read_text(text, columns=["age", "bp"]).warnings


def test_a_name_may_begin_with_a_number_sign(read_text):
    assert read_text("# of visits,age\n3,50\n1,60\n3,40\n").columns == ("# of visits", "age")
    assert read_text("# born,age\n3,50\n1,60\n3,40\n", columns=["# born"]).columns == ("# born",)


def test_the_rows_of_repeating_forms_are_not_patients_with_missing_values(read_text):
    clean = patients()
    visits = pd.DataFrame(
        {"record_id": np.repeat(clean.index, 3), "redcap_repeat_instance": [1, 2, 3] * 60, "visit_complete": 2}
    )
    export = pd.concat([clean.assign(record_id=clean.index), visits])
    assert read_text(export.to_csv(index=False)).values.tolist() == clean.to_numpy().tolist()
    export["pulse"] = export["redcap_repeat_instance"] + 70.5
    assert len(read_text(export.to_csv(index=False), columns=["age", "bp"]).values) == 60


@pytest.mark.parametrize("missing", ["#NULL!", ".a", ".Z", "._"])
def test_the_missing_values_of_statistics_packages(read_text, missing):
    assert read_text(f"a,b\n1.5,2\n{missing},3\n4,5\n").values.tolist() == [[1.5, 2], [4, 5]]


@pytest.mark.parametrize(
    ("column", "codes"),
    [
        ("dose", [-999]),
        ("bp", [9999]),
        ("bp", [888, 999]),
        ("dose", [-1]),
        ("died", [9]),
        ("chol", [99.9]),
        ("chol", [500]),
    ],
)
def test_a_likely_code_is_named(column, codes):
    table = patients()
    table.loc[: 3 * len(codes) - 1, column] = codes * 3
    assert all(f"{code} in 3 of its rows" in read(table).warnings for code in codes)
    assert "far from" not in read(table, missing={column: codes}).warnings


@pytest.mark.parametrize(
    "values", [range(60, 100), range(-5, 5), [-1, 0, 1], [0, 100, 150], [0, 0, 1, 2, 3, 5, 9], [*range(-3, 13)]]
)
def test_a_value_among_the_others_is_no_code(values):
    column = np.random.default_rng(0).permutation([*values] * 30)
    assert read(pd.DataFrame({"score": column})).warnings == ""


def test_another_unit_is_caught_by_the_schema(read_text):
    days = np.random.default_rng(0).integers(1, 1500, 50)
    schema = {"time": {"unit": "days", "bounds": [0, 1826]}}
    assert read(pd.DataFrame({"time": days}), schema=schema).warnings == ""
    assert "not recorded in a larger unit" in read(pd.DataFrame({"time": days / 30.4}), schema=schema).warnings
    with pytest.raises(sf.InputError, match="convert the column if its unit is not days"):
        read(pd.DataFrame({"time": days * 24}), schema=schema)
    with pytest.raises(sf.InputError, match="the table says 'months', but the schema says days"):
        read_text("time,age\nmonths,years\n" + lines(*zip(days, days % 70, strict=True)), schema=schema)
