"""Under privacy each cell is read by itself, so that no row can change another or cause an error."""

import csv
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed import deploy
from securefed.deploy.table_participant import _open_privately
from tests.privacy.support import DELTA
from tests.support import Parties

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

SCHEMA = {
    "age": {"bounds": [0, 100]},
    "died": {"kind": "binary"},
    "ward": {"kind": "category", "levels": ["a", "b", "3"]},
}
ODD = [
    "",
    " ",
    "NA",
    "?",
    "1,5",
    "1.500",
    "1,500",
    "12%",
    "<5",
    "1e999",
    "-999",
    "yes",
    "0",
    "1",
    "3.0",
    "A",
    "total",
    "é",
]
cell = (
    st.sampled_from([*ODD, "2020-01-31", "=1+1", "age", "age, died, ward"])
    | st.floats().map(str)
    | st.text('0123456789.,-e "\n;', max_size=6)
)
# Two separators beside a line break look like swallowed rows, and are refused.
row = st.tuples(*[cell.filter(lambda text: "\n" not in text or max(map(text.count, ",;")) < 2)] * 3)
CLEAN = [("61.5", "0", "a"), ("47", "1", "b"), ("80", "0", "3")] * 3


@pytest.fixture(scope="module")
def study():
    parties = Parties().study
    return deploy.causal_study(
        parties.sites, parties.coordinator, columns=list(SCHEMA), schema=SCHEMA, privacy=sf.Privacy(1, DELTA)
    )


def read(study, source, **options):
    return _open_privately(study, "a", source, options).table.values


def saved(path, rows, delimiter=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([SCHEMA, *rows])
    return path


def assert_one_row_more_at_most(before, after, place):
    kept = [after] if len(after) == len(before) else [np.delete(after, at, axis=0) for at in range(place + 1)[::-1]]
    assert any(np.array_equal(before, own, equal_nan=True) for own in kept)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(row, max_size=4), row, st.integers(0, 9), st.sampled_from(",;\t"))
@example(others=[], added=("9e307", "", ""), place=0, delimiter=",")
@example(others=[], added=("", "", "checked, age, died, ward"), place=4, delimiter=";")
def test_one_more_line_of_a_file_changes_no_other(study, tmp_path_factory, others, added, place, delimiter):
    rows, path = [*others, *CLEAN], tmp_path_factory.getbasetemp() / "neighbour.csv"
    before = read(study, saved(path, rows, delimiter))
    assert_one_row_more_at_most(
        before, read(study, saved(path, [*rows[:place], added, *rows[place:]], delimiter)), place
    )


anything = cell | st.floats() | st.integers() | st.booleans() | st.none() | st.dates()


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.floats(0, 100), st.booleans() | st.just(1), st.just(3)), max_size=3),
    st.tuples(*[anything] * 3),
)
def test_one_more_row_of_a_frame_changes_no_other(study, rows, added):
    before, after = (read(study, pd.DataFrame(own, columns=list(SCHEMA))) for own in (rows, [added, *rows]))
    assert_one_row_more_at_most(before, after, 0)


@pytest.mark.parametrize(
    "rows", [[], [("old", "yes", "a")], [("old", "yes", "a"), *CLEAN], [("years", "x", "y"), *CLEAN]]
)
def test_every_line_below_the_header_is_a_row(study, tmp_path, rows):
    assert len(read(study, saved(tmp_path / "a.csv", rows))) == len(rows)


@settings(max_examples=60)
@given(st.text('a5,; "', max_size=12), st.integers(0, 9), st.sampled_from(",;"), st.sampled_from(["\n", "\r\n", "\r"]))
@example(typed='5,5,"a', place=0, delimiter=",", end="\n")
def test_a_line_typed_by_hand_changes_no_other_or_stops_the_site(study, tmp_path_factory, typed, place, delimiter, end):
    header, *lines = (delimiter.join(cells) for cells in [SCHEMA, *CLEAN, ("30", "1", 'height 70"')])
    path = tmp_path_factory.getbasetemp() / "typed.csv"
    path.write_text(end.join([header, *lines]), newline="")
    before = read(study, path)
    path.write_text(end.join([header, *lines[:place], typed, *lines[place:]]), newline="")
    with suppress(sf.InputError):
        assert_one_row_more_at_most(before, read(study, path), place)


def test_a_note_may_have_several_lines_and_counts_once(study, tmp_path):
    (path := tmp_path / "a.csv").write_text('age,died,ward,note\n50,0,a,"dizzy,\nthen well"\n60,1,b,\n')
    assert read(study, path).tolist() == [[50, 0, 0], [60, 1, 1]]
    path.write_text('age,died,ward,note\n50,0,a,"dizzy\n60,1,b,height 70"\n')
    with pytest.warns(sf.SecureFedWarning, match="line 3 had a stray quote"):
        assert read(study, path).tolist() == [[50, 0, 0]]


def test_the_header_is_the_first_line_that_names_a_column(study, tmp_path):
    (path := tmp_path / "a.csv").write_text("Export of May\n\nage;died;ward\n50;0;a\n")
    assert read(study, path).tolist() == [[50, 0, 0]]
    path.write_text("age;;\nage;died;ward\n50;0;a\n")
    with pytest.warns(sf.SecureFedWarning, match="header is line 1.*line 2"), pytest.raises(sf.InputError):
        read(study, path)


def test_a_sheet_is_chosen_by_its_names_and_not_by_its_rows(study, tmp_path):
    def workbook(**sheets):
        with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
            for name, frame in sheets.items():
                frame.to_excel(book, sheet_name=name, index=False)
        return path

    patients, others = pd.DataFrame([(50, "no", "a")], columns=list(SCHEMA)), pd.DataFrame(np.ones((9, 3)))
    assert read(study, workbook(costs=others, patients=patients)).tolist() == [[50, 0, 0]]
    both = workbook(withdrawn=others.set_axis(list(SCHEMA), axis=1), patients=patients)
    with pytest.raises(sf.InputError, match="choose with"):
        read(study, both)
    assert read(study, both, sheet="patients").tolist() == [[50, 0, 0]]


@pytest.mark.parametrize("kind", [None, object, "category"])
@pytest.mark.parametrize(
    ("parse", "level", "odd"), [(pd.Timestamp, "2024-01-01", "2024-01-01 09:30"), (pd.Timedelta, "7 days", "7 days 2h")]
)
def test_one_time_of_day_changes_no_other_date(parse, level, odd, kind):
    frame = pd.DataFrame({"wave": pd.Series([parse(level)] * 50 + [parse(odd), pd.NaT], dtype=kind)})
    result = sf.fed_describe([frame] * 3, categorical={"wave": [level, "other"]}, privacy=sf.Privacy(1e9, DELTA))
    assert [cell.count for cell in result.cells] == [150, 0, 3]


@pytest.mark.parametrize("end", ["\n", "\r"])
def test_a_line_in_another_encoding_spoils_only_itself(tmp_path, end):
    for path in (paths := [tmp_path / f"{site}.csv" for site in "abc"]):
        path.write_bytes(end.join(["city", *["Genève"] * 900, ""]).encode() + f"Zürich{end}".encode("cp1252"))
    with pytest.warns(sf.SecureFedWarning, match=r"1 of the 901 cells.*encoding"):
        result = sf.fed_describe(paths, categorical={"city": ["Genève", "Bern"]}, privacy=sf.Privacy(1e9, DELTA))
    assert [cell.count for cell in result.cells] == [2700, 0, 3]


def test_spaces_do_not_separate_since_only_the_rows_could_say_what_two_of_them_mean(study, tmp_path):
    with pytest.raises(sf.InputError, match="commas, semicolons or tabs"):
        read(study, saved(tmp_path / "a.txt", CLEAN, " "))


def test_a_cell_that_cannot_be_read_is_a_gap_and_only_the_site_is_told(study, tmp_path):
    path = saved(tmp_path / "a.csv", [("6O", "Yes", " B"), ("-9", "no", "z"), ("70.5", "2", "3.0")])
    with pytest.warns(sf.SecureFedWarning, match=r"1 of the 3 cells of 'age'.*'6O' on line 2"):
        values = read(study, path, missing=["-9"])
    np.testing.assert_array_equal(values, [[np.nan, 1, 1], [np.nan, 0, np.nan], [70.5, np.nan, 2]])


@pytest.mark.parametrize("kind", ["csv", "semicolons", "xlsx", "parquet", "dta"])
def test_each_format_gives_the_same_values(study, tmp_path, kind):
    table, path = (
        pd.DataFrame({"Age": [61.5, None, 3], "died": [0, 1, 1], "ward": ["a", "3", "b"]}),
        tmp_path / f"a.{kind}",
    )
    {
        "csv": lambda: table.to_csv(path, index=False, encoding="utf-16"),
        "semicolons": lambda: table.to_csv(path, index=False, sep=";", decimal=","),
        "xlsx": lambda: table.to_excel(path, index=False),
        "parquet": lambda: table.to_parquet(path),
        "dta": lambda: table.to_stata(path, write_index=False),
    }[kind]()
    np.testing.assert_array_equal(read(study, path), [[61.5, 0, 0], [np.nan, 1, 2], [3, 1, 1]])
