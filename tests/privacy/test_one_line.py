"""Under privacy, one more line of a text or row of a workbook causes no error and changes no other row."""

import csv
import io

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from securefed.tables.reader import open_source
from securefed.tables.reading import Reading
from tests.tables.sheet_writers import ENDINGS, Shown, write_workbook

NAMES = ["PAR1", "died", "note"]
ROWS = [[61.5, 0, "well"], [47, 1, "tall, pale"], [80, 0, None]]
PIECES = [b'"', b'""', b",", b";", b"\t", b" ", b"5", b"a", b"\0", b"\xff", b"\xc3", b"\x1a", b"\xef\xbb\xbf", b"died"]
line = st.lists(st.sampled_from([*PIECES, b"1,0,", b"SPSS PORT FILE"]), max_size=7).map(b"".join)
cell = (
    st.none()
    | st.sampled_from([*NAMES, "#DIV/0!", "=1+1", "x" * 30_000, True, 5])
    | st.builds(Shown, st.sampled_from([0.5, -1e20, 99_999_999]), st.sampled_from(["0%", "yyyy-mm-dd", "[h]:mm"]))
)


def opened(path):
    return open_source(path, Reading(columns=NAMES), is_private=True)


def rows_of(path):
    """Return each row's cells, under its line's number."""
    table = opened(path)
    assert [column.name for column in table.columns] == NAMES
    return {
        number: [(column.text_at(row), str(column.numbers(".")[row])) for column in table.columns]
        for row, number in enumerate(table.lines)
    }


def assert_same_except_for(added, before, after):
    after.pop(added, None)
    assert list(after.values()) == list(before.values())


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(line, max_size=4), line, st.integers(1, 8), st.sampled_from([b"\n", b"\r\n", b"\r"]))
@example([b'1,0,70"'], b'1,0,"dizzy', 1, b"\n")
@example([], b"1,0," + b"x" * 140_000, 1, b"\n")
@example([], b"x" * (2**24 + 9) + b",0,a", 1, b"\n")
@example([], b"1," * 20_000, 1, b"\n")
def test_one_more_line(tmp_path_factory, others, added, place, end):
    path = tmp_path_factory.getbasetemp() / "one_line.csv"
    lines = [b"PAR1,died,note", b"61.5,0,well", *others, b'47,1,"tall, pale"', "80,0,é".encode()]
    place = min(place, len(lines))
    path.write_bytes(end.join(lines))
    before = rows_of(path)
    assert len(before) >= 3
    path.write_bytes(end.join([*lines[:place], added, *lines[place:]]))
    assert_same_except_for(place + 1, before, rows_of(path))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(*[st.text('a5, "', max_size=6)] * 2, st.integers(0, 2))
def test_a_note_of_two_lines_is_never_two_patients(tmp_path_factory, first, second, column):
    cells = ["5", "1"]
    cells.insert(column, f"{first}\n{second}")
    csv.writer(text := io.StringIO()).writerows([NAMES, cells])
    (path := tmp_path_factory.getbasetemp() / "note.csv").write_bytes(text.getvalue().encode())
    assert len(rows_of(path)) <= 1


def test_the_site_is_told_which_lines_were_not_read_in_full(tmp_path):
    (path := tmp_path / "a.csv").write_text('PAR1,died,note\n50,0,"dizzy,\npale\nthen well"\n60,1,ok,,\n70,1,a,b\n')
    table = opened(path)
    assert (table.lines.tolist(), table.columns[0].numbers(".").tolist()) == ([2, 5], [50, 60])
    assert "a quote is not closed on line 2," in table.warnings[0]
    assert table.warnings[1].startswith("line 3 and 2 more had a stray quote, or too few or too many cells")


def test_a_row_may_lack_its_last_separators(tmp_path):
    (path := tmp_path / "a.csv").write_text("PAR1,died,note\n50,0\n60,1,ok\n")
    assert opened(path).columns[1].numbers(".").tolist() == [0, 1]


@pytest.mark.parametrize("ending", ENDINGS)
@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.lists(cell, max_size=4), st.integers(1, 4), st.sampled_from([0, 200]), st.booleans())
def test_one_more_row_of_a_workbook(tmp_path_factory, ending, added, place, gap, is_merged):
    path, rows = tmp_path_factory.getbasetemp() / f"one_row.{ending}", [NAMES, *ROWS]
    before = rows_of(write_workbook(path, rows))
    rows.insert(place, added[:-1] + [None] * gap + added[-1:])
    write_workbook(path, rows, [["Reason"], ["died"]], merged=[f"A{place + 1}:B{place + 1}"] * is_merged)
    assert_same_except_for(place + 1, before, rows_of(path))
