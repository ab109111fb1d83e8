"""A small file that stands for a huge table is refused for that reason, whatever its format."""

import gzip
import io
import struct
import zipfile
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from openpyxl.utils import coordinate_to_tuple

import securefed as sf
from securefed.tables.formats.opening import read_grid
from securefed.tables.formats.xlsx_survey import extent
from tests.tables.sheet_writers import write_workbook

FRAME = pd.DataFrame({"a": np.arange(600.0), "b": 1.5})


def assert_refused(path, cause):
    with pytest.raises(sf.InputError, match=cause):
        read_grid(path)


def with_part(path, name, change):
    """Rewrite one part of a workbook."""
    source = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for part in source.namelist():
            archive.writestr(part, change(source.read(part)) if part == name else source.read(part))
    return path


@pytest.fixture
def few_cells(monkeypatch):
    for module in ("grid", "package_files"):
        monkeypatch.setattr(f"securefed.tables.formats.{module}.MAX_CELLS", 1000)


@pytest.mark.usefixtures("few_cells")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("ends", [["\r"], ["\r\n"], ["\n", "\r", "\r\n"]])
@pytest.mark.parametrize("is_named", [None, "a".__eq__])
def test_lines_are_counted_whatever_ends_them(tmp_path, encoding, ends, is_named):
    def grid(lines):
        text = "".join(f"a,{line}{ends[line % len(ends)]}" for line in range(lines))
        (tmp_path / "a").write_bytes(gzip.compress(text.encode(encoding)))
        return read_grid(tmp_path / "a", is_named=is_named)

    assert len(grid(500).frame) == 500
    with pytest.raises(sf.InputError, match="limit of 1,000 cells"):
        grid(501)


@pytest.mark.parametrize(
    ("repeated", "times", "cause"),
    [
        (b"\n", 3_000_000, "only blank padding"),
        (b"9", 2**24 + 1, "line 302 is longer than the limit"),
        (b'1,"' + b"x\n" * 300_000, 1, "line 302 has an unmatched quote"),
        (b"1,", 10_001, "line 302: .*limit of 10,000 columns"),
    ],
    ids=["blank lines", "long line", "long cell", "wide row"],
)
def test_text_is_checked_past_its_first_lines(tmp_path, repeated, times, cause):
    (tmp_path / "a").write_bytes(b"a,b\n" + b"1,2\n" * 300 + repeated * times)
    assert_refused(tmp_path / "a", cause)


@pytest.mark.usefixtures("few_cells")
@pytest.mark.parametrize("package", ["dta", "sav", "xport", "por"])
def test_rows_are_counted_also_where_a_file_does_not_state_them(tmp_path, package):
    write, path = getattr(pyreadstat, f"write_{package}"), tmp_path / "a"
    if package == "xport":
        write = partial(write, file_format_version=5)
    write(FRAME[:400], path)
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert read_grid(path).frame.to_numpy().tolist() == FRAME[:400].to_numpy().tolist()
    write(FRAME[:501], path)
    assert_refused(path, "limit of 1,000 cells")


@pytest.mark.slow
def test_a_long_string_of_stata_counts_in_each_row(tmp_path):
    pd.DataFrame({"note": ["x" * 2**20] * 1100}, dtype=object).to_stata(tmp_path / "a", version=118)
    assert_refused(tmp_path / "a", "unpacks to more")


def test_a_repeated_text_of_parquet_counts_in_each_row(tmp_path):
    notes = pa.DictionaryArray.from_arrays(np.zeros(20_000, "int32"), ["x" * 60_000])
    pq.write_table(pa.table({"note": notes}), tmp_path / "a", store_schema=False)
    assert_refused(tmp_path / "a", "unpacks to more")


@pytest.mark.usefixtures("few_cells")
def test_the_values_in_lists_count_as_cells(tmp_path):
    pq.write_table(pa.table({"a": [1.5], "visits": [[0] * 9]}), tmp_path / "a")
    grid = read_grid(tmp_path / "a")
    assert (grid.frame.to_dict("list"), "'visits'" in grid.warnings[0]) == ({"a": [1.5]}, True)
    pq.write_table(pa.table({"a": [1.5], "visits": [[0] * 1000]}), tmp_path / "a")
    assert_refused(tmp_path / "a", "limit of 1,000 cells")


def test_an_archive_is_measured_and_not_believed(tmp_path, monkeypatch):
    monkeypatch.setattr("securefed.tables.formats.workbooks.MAX_FILE_BYTES", 2**20)
    with zipfile.ZipFile(path := tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", bytes(2**21))
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", 2**21), struct.pack("<I", 100)))
    assert_refused(path, "unpacks to more")


def test_repeats_in_an_ods_file_are_rows_up_to_a_limit(tmp_path):
    def repeated(rows):
        path = write_workbook(tmp_path / "a.ods", [[1.5]])
        row = b'<table:table-row table:number-rows-repeated="%d"><table:table-cell table:number-columns-repeated="90" '
        return with_part(
            path, "content.xml", lambda xml: xml.replace(b"<table:table-row><table:table-cell ", row % rows)
        )

    assert read_grid(repeated(3)).frame.to_numpy().tolist() == [[1.5] * 90] * 3
    assert_refused(repeated(10**6), "only blank padding or repeats")


@pytest.mark.parametrize("place", ["C2", "Z9", "AA100", "AZ4000", "BA1999", "ZZ20", "AAA7", "B1048576"])
def test_the_extent_of_a_sheet_holds_a_cell_that_is_out_of_order(place):
    cells = [f'<c r="{letter}{row}"><v>1</v></c>' for row in range(1, 1000) for letter in "AB"]
    cells[1500:1500] = [f'<c r="{place}"><v>1</v></c>', '<c r="XFD5" s="1"/>', '<c r="XFD6" s="1"></c>']
    reach = extent("".join(cells).encode())
    row, column = coordinate_to_tuple(place)
    assert (reach.is_known, reach.columns) == (True, column)
    assert max(row, 999) <= reach.rows <= 2 * max(row, 999)


def test_cells_on_a_diagonal_are_no_table(tmp_path):
    assert_refused(write_workbook(tmp_path / "a.xlsx", [[None] * row + [1] for row in range(1600)]), "blank padding")
