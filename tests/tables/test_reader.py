import csv
import datetime
import gzip
import io
import re
import zipfile
from contextlib import suppress

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from tests.tables.support import read

NAMES = ["größe", "dose, mg", "smoker"]
VALUES = [[1234.5, -0.25, 1], [7, 1.125, 0], [2_000_000, 3e-7, 1], [950, 12, 0]]


@pytest.mark.slow
@settings(max_examples=400)
@given(
    delimiter=st.sampled_from(",;\t|"),
    marks=st.sampled_from([(".", ""), (".", ","), (".", "'"), (",", ""), (",", "."), (",", " "), (",", "\u00a0")]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    truth=st.sampled_from([("0", "1"), ("no", "Yes"), ("FALSE", "TRUE")]),
    missing=st.sampled_from(["", "NA", "?", ".", "n/a", "#N/A"]),
    extras=st.sets(st.sampled_from(["title", "blank", "trailing", "index", "quoted", "footer", "padded"])),
)
def test_every_way_of_saving_gives_the_same_table(
    read_text, delimiter, marks, encoding, line_end, truth, missing, extras
):
    def spell(number):
        return f"{number:,}".translate({ord("."): marks[0], ord(","): marks[1]})

    rows = [NAMES, *([spell(a), spell(b), truth[c]] for a, b, c in VALUES), ["1", missing, truth[0]]]
    if "padded" in extras:
        rows = [[f" {cell} " for cell in row] for row in rows]
    if "index" in extras:
        rows = [[str(number - 1) if number else "", *row] for number, row in enumerate(rows)]
    if "trailing" in extras:
        rows = [[*row, "", ""] for row in rows]
    if "blank" in extras:
        rows[3:3] = [[], [""] * 3]
    rows = [["Ward 7, export of 2024"], []] * ("title" in extras) + rows + [["Source: lab"]] * ("footer" in extras)
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=line_end, quoting=int("quoted" in extras)).writerows(rows)
    table = read_text(text.getvalue(), encoding)
    assert (list(table.columns), table.values.tolist()) == (NAMES, VALUES)
    assert "1 of 5 rows were dropped for missing values in 'dose, mg'" in table.warnings


@settings(max_examples=300)
@given(st.binary(max_size=60) | st.text('ab1.,;"\n\r -e#', max_size=60).map(str.encode))
def test_any_bytes_give_a_table_or_a_clear_error(read_text, data):
    with suppress(sf.InputError):
        assert np.isfinite(read_text(data).values).all()


@given(st.lists(st.floats(-1e30, 1e30), min_size=2, max_size=5))
def test_floats_are_read_exactly(read_text, numbers):
    assert read_text("a,b\n" + "".join(f"{number!r},0.5\n" for number in numbers)).values[:, 0].tolist() == numbers


def test_excel_parquet_frames_and_arrays(tmp_path):
    frame = pd.DataFrame(VALUES, columns=NAMES).astype({"smoker": bool})
    frame.to_parquet(tmp_path / "site.parquet")
    book = openpyxl.Workbook()
    book.active.append(["Notes on this workbook"])
    sheet = book.create_sheet("data")
    for row in [["Export"], [], [None, *NAMES, "seen"], *([None, *row, datetime.date(2024, 1, 2)] for row in VALUES)]:
        sheet.append(row)
    sheet["C5"] = "1.125"
    book.save(tmp_path / "site.xlsx")
    for source in (frame, frame.astype(str), frame.convert_dtypes(), tmp_path / "site.parquet", tmp_path / "site.xlsx"):
        assert (list(read(source).columns), read(source).values.tolist()) == (NAMES, VALUES)
    assert read(np.array(VALUES)).columns == ("x0", "x1", "x2")
    book.copy_worksheet(sheet)
    book.save(tmp_path / "site.xlsx")
    with pytest.raises(sf.InputError, match="'data', 'data Copy' all hold tables"):
        read(tmp_path / "site.xlsx")
    assert read(tmp_path / "site.xlsx", sheet="data").values.tolist() == VALUES


@pytest.mark.parametrize(
    ("text", "options", "first_column"),
    [
        ("a;b\n1.234;0,5\n2.000;1\n", {}, [1234, 2000]),
        ("a;b\n1.234;0.5\n2.000;1\n", {}, [1.234, 2]),
        ("a;b\n1,234;5\n2,000;1\n", {"decimal": ","}, [1.234, 2]),
        ("a,b\n1.234,5\n2.000,1\n", {}, [1.234, 2]),
        ('"a" "b"\n"1" 3.5 4\n"2" 4.5 5\n', {}, [3.5, 4.5]),
        ("sep=;\na;b\n−1;2\n3;4\na;b\n5;6\nTotal;12\n", {}, [-1, 3, 5]),
        ("a,b\n-999,1\n2,-999.0\n3,5\n4,6\n5,7\n", {"missing": -999}, [3, 4, 5]),
        ("a,b\n0,1\n2,0\n3,5\nunk,5\n4,6\n", {"missing": {"A": [0, "UNK"]}}, [2, 3, 4]),
        ("a,b\n\uff11\uff0e\uff15,2\n3,4\n", {}, [1.5, 3]),
        ("a,2020\n1.5,2\na,2020\n3,4\n", {}, [1.5, 3]),
        ("a b\n1.5\n3\n", {"columns": ["a b"]}, [1.5, 3]),
        ("a\t b\r1.5\t 2\r3\t 4\r\x1a", {}, [1.5, 3]),
        ("a,b\n" + "1.5,x\n" * 30 + "1.5,y\0z\n", {}, [1.5] * 31),
        ("#\n1.5\n3\n", {}, [1.5, 3]),
        ("81,7\n1.5,2.5\n2.5,3.5\n", {}, [1.5, 2.5]),
    ],
)
def test_particular_files(read_text, text, options, first_column):
    assert read_text(text, **options).values[:, 0].tolist() == first_column


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1,234;5\n2,000;1\n", "column 'a', '1,234' could have a decimal mark or.*decimal="),
        ("a;b\n1,5;5\n2.5;1\n", "column 'a'.*line 2 has another decimal mark"),
        ("a,b\n1,2\n<5,3\n4,5\n", "column 'a': '<5' on line 3 is not a number"),
        *(
            ("a,b\n" + f"{cell},2\n" * 9 + "0,3\n", f"column 'a': '{re.escape(cell)}' on line 2 is not a number")
            for cell in ("(1.5)", "1.5-", "$4")
        ),
        ("a,b\n1%,2\n0.05,3\n", "column 'a': the value on line 3 has no percent sign"),
        ("a,b\n1,2\n3+,3\n2,4\n", "column 'a': '3.' on line 3 is not a number.*categorical="),
        ("a,b\n" + "1,2\n" * 300 + "1,2,3,4,5\n", "line 302 has 5 cells"),
        ('a,b\n1,2\n"3,4\n5,6\n"7,8\n9,1\n', "line 3 has an unmatched quote"),
        ('a,b,c\n1,2,"two\nlines"\n3,4,\nx,5,\n', "'x' on line 5"),
        ("M,north\nF,south\nF,north\nM,south\nM,east\nF,east\nM,west\nF,west\n" * 2, "no (header|column of numbers)"),
        ("a,b\n" + "1,2\n" * 30 + "1\x005,2\n", "line 32"),
        ("a,b\n1,2\ninf,3\n4,5\n", "column 'a'.*line 3"),
        ("a,b\n1,2\n1e99,3\n", "column 'a': the value on line 3 is infinite or larger"),
        ("a,b\n1,2\n3,4\n1,5,3\n", "line 4 has 3 cells"),
        ("a,b\n1,2,5\n1,4,5\n", "one cell more than the header"),
        ('a,b\n1,2\n"3,4\n5,6\n', "line 3 has an unmatched quote"),
        ("a,A \n1,2\n", "'a', 'A' have the same name"),
        ("1.5,2.5\n3.5,4.5\n5.5,1\n", "no header"),
        ("a,b\n", "no rows"),
        ("", "no rows"),
        ("a,b\n1," + "9" * 131_073, "line 2 .* cell of over 131,072 characters"),
        ("a," * 10_001 + "\n" + "1," * 10_001, "limit of 10,000 columns"),
        ("x" * 3_000_000, "line 1 .* cell of over 131,072"),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\x03abcdefghij", "damaged gzip"),
        (b"%PDF-1.4\0\1\2", "not a table in any format"),
        (b"$FL2 broken", "cannot be read as a Stata, SPSS or SAS file"),
        (b"PK\x03\x04 broken", "damaged"),
        (b"PAR1\0 broken", "damaged Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_ambiguous_and_broken_files(read_text, text, message):
    with pytest.raises(sf.InputError, match=message):
        read_text(text)


def test_oversized_files_are_refused_unread(tmp_path, monkeypatch):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(sf.InputError, match="larger than the limit of 1,024 MiB"):
        read(tmp_path / "big.csv")
    with zipfile.ZipFile(tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", bytes(2**21))
    monkeypatch.setattr("securefed.tables.formats.workbooks.MAX_FILE_BYTES", 2**20)
    monkeypatch.setattr("securefed.tables.formats.opening.MAX_FILE_BYTES", 2**20)
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(b"1,2\n" * 2**19))
    with pytest.raises(sf.InputError, match="unpacks to more"):
        read(tmp_path / "bomb.gz")
    with pytest.raises(sf.InputError, match="unpacks to more"):
        read(tmp_path / "bomb.xlsx")


def test_identifiers_dates_and_text_are_left_out_aloud():
    rows = np.arange(12)
    frame = pd.DataFrame(
        {
            "PatientID": rows * 7 % 5,
            "record": rows**2,
            "line": rows + 100,
            "visit_date": 20240100 + rows**2 % 28,
            "seen": [f"2024-01-{day + 1:02}" for day in rows],
            "note": ["well", "see chart 2"] * 6,
            "sex": ["F"] * 12,
            "sex_too": ["F", "M"] * 6,
            "unused": np.nan,
            "lipid": rows % 3,
            "income": rows**3,
        }
    )
    table = read(frame)
    assert table.columns == ("lipid", "income")
    assert [name for name in frame if repr(name) in table.warnings] == list(frame)[:-2]
    assert read(frame, columns=["line", "lipid"]).columns == ("line", "lipid")
    with pytest.raises(sf.InputError, match="column 'seen': the column holds dates"):
        read(frame, columns=["seen"])
