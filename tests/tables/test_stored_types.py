"""Dates, durations, widths of floats and encodings in Parquet, Stata, SPSS and SAS files."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from securefed.tables.formats.opening import read_grid
from tests.tables.support import read

DATE, DURATION = datetime.datetime(2024, 1, 15), datetime.timedelta(days=2, hours=12)
DAYS = {
    year: (DATE - datetime.datetime(*start)).days
    for year, start in {1960: (1960, 1, 1), 1970: (1970, 1, 1), 1582: (1582, 10, 14)}.items()
}


def assert_read_beside_an_impossible_one(path, expected):
    grid = read_grid(path)
    assert grid.frame.iat[0, 1] == expected
    assert pd.isna(grid.frame.iat[1, 1])
    assert "impossible dates or durations, which count as missing; the first is on row 2" in grid.warnings[0]
    assert read(path, columns=["age"]).values.tolist() == [[61.5], [47]]


@pytest.mark.parametrize(
    ("package", "shown_as", "stored", "expected"),
    [
        ("dta", "%td", DAYS[1960], DATE),
        ("dta", "%tdDD/NN/CCYY", DAYS[1960], DATE),
        ("dta", "%tc", DAYS[1960] * 86_400_000, DATE),
        ("sav", "EDATE10", DAYS[1582] * 86_400, DATE),
        ("sav", "DTIME12", 216_000, DURATION),
        ("sav", "TIME8", 216_000, DURATION),
        ("por", "DATE11", DAYS[1582] * 86_400, DATE),
        ("xport", "DATE9.", DAYS[1960], DATE),
        ("xport", "DATETIME20.", DAYS[1960] * 86_400, DATE),
        ("xport", "TIME8.", 216_000, DURATION),
    ],
)
def test_a_package_s_dates_and_durations(tmp_path, package, shown_as, stored, expected):
    frame = pd.DataFrame({"AGE": [61.5, 47], "SEEN": [stored, stored * 1e6]})
    getattr(pyreadstat, f"write_{package}")(frame, tmp_path / "a", variable_format={"SEEN": shown_as})
    assert_read_beside_an_impossible_one(tmp_path / "a", expected)


@pytest.mark.parametrize(
    ("kind", "stored", "expected"),
    [
        (pa.date32(), [DAYS[1970], 99_999_999], DATE),
        (pa.timestamp("ms"), [DAYS[1970] * 86_400_000, 2**62], DATE),
        (pa.timestamp("us", "UTC"), [DAYS[1970] * 86_400_000_000, -(2**62)], DATE.replace(tzinfo=datetime.UTC)),
        (pa.duration("s"), [216_000, 2**62], DURATION),
        (pa.time64("ns"), [3600 * 10**9 + 1, 2**62], datetime.time(1)),
    ],
)
def test_parquet_s_dates_and_durations(tmp_path, kind, stored, expected):
    seen = pa.array(stored, f"int{kind.bit_width}").view(kind)
    pq.write_table(pa.table({"age": [61.5, 47], "seen": seen}), tmp_path / "a")
    assert_read_beside_an_impossible_one(tmp_path / "a", expected)


@pytest.mark.parametrize("write", [pd.DataFrame.to_stata, pd.DataFrame.to_parquet])
def test_a_float_of_four_bytes_stays_one(tmp_path, write):
    write(pd.DataFrame({"narrow": np.float32([99.9, np.nan]), "wide": [99.9, 1]}), tmp_path / "a")
    assert read_grid(tmp_path / "a").frame.dtypes[["narrow", "wide"]].tolist() == [np.float32, np.float64]


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 21, reason="older versions cannot write it")
def test_a_string_view_is_text(tmp_path):
    pq.write_table(pa.table({"sex": pa.array(["F", "M", "F"], pa.string_view())}), tmp_path / "a")
    assert read(tmp_path / "a", columns=["sex"]).values[:, 0].tolist() == [0, 1, 0]


@pytest.mark.parametrize("encoding", ["latin-1", "latin1", "iso8859_15", "L1"])
def test_an_encoding_has_python_s_names_in_every_format(tmp_path, encoding):
    frame = pd.DataFrame({"town": ["Genève", "Bern"], "ward": pd.Categorical(["Süd", "Ost"])})
    frame.to_stata(tmp_path / "a", write_index=False, version=114)
    grid = read_grid(tmp_path / "a", encoding=encoding)
    assert (grid.frame["town"].tolist(), grid.value_labels) == (["Genève", "Bern"], {"ward": {0: "Ost", 1: "Süd"}})


@pytest.mark.parametrize("package", ["dta", "sav", "xport", "parquet"])
def test_under_privacy_a_byte_outside_the_encoding_spoils_only_its_cell(tmp_path, package):
    frame, path = pd.DataFrame({"town": ["Genève", "BQrn"]}), tmp_path / "a"
    if package == "parquet":
        frame.to_parquet(path, compression=None, write_statistics=False)
    else:
        getattr(pyreadstat, f"write_{package}")(frame, path)
    path.write_bytes(path.read_bytes().replace(b"BQrn", b"B\xffrn"))
    assert read_grid(path, is_named="town".__eq__).frame["town"].tolist() == ["Genève", "B\ufffdrn"]
