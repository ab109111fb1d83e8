"""Under privacy, no cell of a frame can stop a site, or change how another row is read."""

import datetime
from decimal import Decimal
from fractions import Fraction
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed.tables.formats.grid import Percentage
from securefed.tables.private_reader import read_for_private_study
from securefed.tables.reading import Reading
from securefed.tables.sites import open_sites
from tests.privacy.support import DELTA
from tests.support import Deployment, at_once

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


class Unprintable:
    def __str__(self):
        raise RuntimeError


ODD = [
    *([1, 2], {"a": 1}, {1}, (), np.ones(2), b"\xff", object(), Unprintable(), None, pd.NA, pd.NaT, True),
    *("\ud800", "a\0", "", "total", "coordinator", "x" * 9999, "031", "45%", "1e999%", "P1M", "99999 days", "1,5"),
    *(1j, 2 + 0j, 10**5000, 2**64, Decimal("sNaN"), Fraction(10**400), np.inf, -1e308, Percentage(1e308)),
    *(datetime.date.max, datetime.time(9), pd.Timestamp("2024-01-01 09:30"), pd.Period("2020-01")),
    *(datetime.timedelta.max, pd.Timedelta(1), np.timedelta64(1, "Y"), np.datetime64("NaT", "s")),
]
CELLS = [
    pd.Series([0.1, 99.9, 1.5], dtype="float32"),
    pd.Series([99.9, 1, 0], dtype="float16"),
    pd.Series([True, False, True]),
    pd.Series([3, 0, 1]),
    pd.Series([3, None, 1], dtype="Int64"),
    pd.Series(["a", "45%", "1.50"]),
    pd.Series(["a", "3", "031"], dtype="category"),
    pd.Series(pd.to_timedelta(["7 days", "1 days 02:03:04.5", None])),
    pd.Series(pd.to_datetime(["2024-01-01", None, "2024-01-02"])),
    pd.Series([Percentage(0.45), 45, datetime.timedelta(7)], dtype=object),
]
DECLARED = [
    {"bounds": [0, 100]},
    {"bounds": [0, 1]},
    {"bounds": [0, 2], "unit": "weeks"},
    {"kind": "binary"},
    {"kind": "category", "levels": ["a", "3", "0.1", "1.5", "True", "7 days", "2024-01-01"]},
]


def read(source, declared):
    reading = Reading(schema={"x": {"bounds": [0, 9]}, "c": declared}, missing={"c": 99.9})
    ((_, label, table),) = open_sites([source], reading, None, {"x", "c"}, is_private=True)
    return read_for_private_study(label, table, ["x", "c"], reading).values


@settings(max_examples=80, derandomize=True)
@given(
    st.sampled_from(CELLS), st.sampled_from(DECLARED), st.integers(0, len(ODD) - 1), st.sampled_from(["c", "", "note"])
)
def test_one_odd_cell_changes_no_other_row(cells, declared, odd, name):
    columns = {"x": pd.Series([1.5, 2.5, 4]), "c": cells, "": cells, "note": cells}
    more = {column: [*own.astype(object), own.iloc[0]] for column, own in columns.items()}
    more[name][-1] = ODD[odd]
    frame = pd.DataFrame({column: pd.Series(own, dtype=object) for column, own in more.items()})
    before = read(pd.DataFrame(columns), declared)
    for source in (frame, more):
        np.testing.assert_array_equal(read(source, declared)[:-1], before)


def test_no_odd_cell_stops_a_deployed_site(tmp_path):
    privacy = sf.Privacy(1e9, DELTA, bounds={"x": (0, 9), "y": (0, 9)})
    federation = Deployment(tmp_path, columns=["x", "y"], methods=["score"], privacy=privacy)
    odd = pd.Series(ODD, dtype=object)
    federation.tables = dict.fromkeys("abc", pd.DataFrame({"x": 1.5, "y": odd, "note": odd, "visit_id": odd}))
    assert at_once(federation, sf.fed_describe).rows == 3 * len(ODD)
    federation.tables = dict.fromkeys("abc", pd.DataFrame({"x": 1.5, "y": 2.5, "mrn": odd}))
    assert at_once(federation, partial(sf.fed_describe, columns=["x"])).rows > 2 * len(ODD)


@pytest.mark.parametrize("declared", DECLARED)
@pytest.mark.parametrize(("cells", "changed"), [([1.5, 3, 0], complex), ([1.5, 3, 0], str), ([True, False], str)])
def test_the_type_that_one_cell_forces_on_a_column_does_not_matter(cells, changed, declared):
    frame = pd.DataFrame({"x": 1.5, "c": cells})
    np.testing.assert_array_equal(read(frame.astype({"c": changed}), declared), read(frame, declared))


def test_a_row_that_names_no_site_is_left_out():
    sites = pd.Series([*"abc" * 50, None, "", "NA", "\ud800", "a\0", "x" * 9999, "coordinator"], dtype=object)
    privacy = sf.Privacy(1e9, DELTA, bounds={"x": (0, 9)})
    with pytest.warns(sf.SecureFedWarning, match="7 rows name no site in 'site'.*row 150"):
        assert sf.fed_describe(pd.DataFrame({"x": 1.5, "site": sites}), split_by="site", privacy=privacy).rows == 150
