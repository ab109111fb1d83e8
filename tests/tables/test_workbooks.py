"""Percent formats, dates, merged cells and stray cells mean the same in .xlsx, .xls and .ods."""

import datetime

import pytest

import securefed as sf
from securefed.tables.formats.grid import Percentage
from securefed.tables.formats.header import below_header
from securefed.tables.formats.opening import read_grid
from tests.tables.sheet_writers import ENDINGS, Shown, write_workbook
from tests.tables.support import read

HEADER = ["ward", "age", "bp"]
ROWS = [["north", 61, 120.5], [None, 47, 131], [None, 80, 118], ["south", 55, 142], [None, 39, 125]]
FILLED = [[ward, *row[1:]] for ward, row in zip(["north"] * 3 + ["south"] * 2, ROWS, strict=True)]


@pytest.fixture(params=ENDINGS)
def path(request, tmp_path):
    return tmp_path / f"site.{request.param}"


def body(path, is_private=False):
    grid = read_grid(path, is_named=HEADER.__contains__ if is_private else None)
    return below_header(grid, HEADER.__contains__, by_names=is_private)[0]


def test_only_a_format_that_multiplies_makes_a_percentage(path):
    codes = ["0%", "0.0%;[Red]-0.0%", '0"%"', "0\\%", "0_%", "General"]
    cells = read_grid(write_workbook(path, [[*(Shown(0.45, code) for code in codes), Shown("x", "0%")]])).frame.iloc[0]
    assert cells.tolist() == [0.45] * 6 + ["x"]
    assert list(map(type, cells)) == [Percentage] * 2 + [float] * 4 + [str]


def test_a_merged_percentage_is_one_in_each_row(path):
    write_workbook(path, [HEADER, [Shown(0.45, "0%"), 1, 2], [None, 3, 4]], merged=["A2:A3"])
    assert list(map(type, body(path).frame["ward"])) == [Percentage] * 2


@pytest.mark.parametrize("odd", [1, -1e20, 99_999_999])
def test_dates_and_durations_stay_those_beside_an_impossible_one(path, odd):
    rows = [[Shown(date, "yyyy-mm-dd"), Shown(days, "[h]:mm"), 1] for date, days in [(45_293, 2.5), (odd, odd)]]
    grid = read_grid(write_workbook(path, rows))
    assert (str(grid.frame.iat[0, 0])[:10], grid.frame.iat[0, 1]) == ("2024-01-02", datetime.timedelta(2.5))
    if odd != 1:
        assert grid.frame.iloc[1].tolist() == ["", "", 1]
        assert "impossible dates" in " ".join(grid.warnings)


@pytest.mark.parametrize("is_private", [False, True])
def test_a_value_merged_down_belongs_to_each_row(path, is_private):
    rows = [["Export of May"], [None, "At entry"], HEADER, *ROWS]
    write_workbook(path, rows, merged=["A1:C1", "B2:C2", "A4:A6", "A7:A60000"])
    assert body(path, is_private).frame.to_numpy().tolist() == FILLED


def test_a_name_may_be_merged_down_beside_a_group_heading(path):
    frame = body(
        write_workbook(path, [["ward", "At entry"], [None, "age", "bp"], *FILLED], merged=["A1:A2", "B1:C1"])
    ).frame
    assert (list(frame), frame.to_numpy().tolist()) == (HEADER, FILLED)


def test_a_patient_on_two_merged_rows_counts_once(path):
    write_workbook(path, [HEADER, FILLED[0], [], *FILLED[1:]], merged=["A2:A3", "B2:B3", "C2:C3"])
    assert body(path).frame.to_numpy().tolist() == FILLED


def test_merged_notes_and_totals_do_not_stop_the_read(path):
    rows = [HEADER, *FILLED[:3], ["Second week"], *FILLED[3:], ["Total", None, 636.5], ["Source: the ward's book"]]
    table = read(write_workbook(path, rows, merged=["A5:C5", "A8:B8", "A9:C9"]), columns=["age", "bp"])
    assert table.values.tolist() == [row[1:] for row in FILLED]
    assert "the merged cells A5:C5 and 1 more" in table.warnings


@pytest.mark.parametrize(
    ("rows", "merged"),
    [
        ([HEADER, *FILLED, ["north", 70]], "B7:C7"),
        ([HEADER, *FILLED, ["north", None, 120]], "A7:B7"),
        ([HEADER, *FILLED], "A4:A5"),
        ([HEADER, ROWS[1], *FILLED], "A1:A2"),
        ([["ward", "age"], *FILLED], "B1:C1"),
    ],
)
def test_an_ambiguous_merge_is_refused_by_name_except_under_privacy(path, rows, merged):
    write_workbook(path, rows, merged=[merged])
    with pytest.raises(sf.InputError, match=f"the merged cells {merged} .*unmerge"):
        body(path)
    assert len(body(path, is_private=True).frame) == len(rows) - 1


def test_a_far_cell_costs_one_row(path):
    last_row = 65_536 if path.suffix == ".xls" else 1_048_576
    write_workbook(path, dict(enumerate([HEADER, *FILLED], 1)) | {last_row: [None] * 25 + [1]})
    frame = read_grid(path).frame
    assert (frame.shape, frame.index[-1]) == ((7, 26), last_row)


@pytest.mark.parametrize("ending", ["xlsx", "ods"])
def test_the_last_column_stops_only_its_own_sheet_and_never_under_privacy(tmp_path, ending):
    table, far = dict(enumerate([HEADER, *FILLED], 1)), {1000: [None] * 16_383 + [1]}
    path = write_workbook(tmp_path / f"site.{ending}", {1: ["Notes"]} | far, table)
    assert body(path).frame.to_numpy().tolist() == FILLED
    write_workbook(path, table | far)
    with pytest.raises(sf.InputError, match=r"XFD1000: .*limit of 10,000 columns"):
        body(path)
    assert body(path, is_private=True).frame.to_numpy().tolist() == FILLED
