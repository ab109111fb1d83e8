"""Codes, labels, durations, dates and percentages mean the same in one process, in a deployment and under privacy."""

import datetime
import struct

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest

import securefed as sf
from securefed.tables.formats.grid import Percentage
from securefed.tables.private_reader import read_for_private_study
from securefed.tables.reading import Reading
from securefed.tables.sites import SiteTables, open_sites, read_own_table

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")
NAN = np.nan


def table_of(cells, name="c"):
    cells = pd.Series(cells, dtype=object) if isinstance(cells, list) else pd.Series(cells)
    return pd.DataFrame({"x": np.sqrt(cells.index + 2), name: cells})


def source_of(cells):
    return cells if isinstance(cells, pd.DataFrame) or hasattr(cells, "suffix") else table_of(cells)


def together(*sites, name="c", **options):
    """Return each site's column as one process reads it."""
    read = SiteTables(list(map(source_of, sites)), Reading(**options), needed=[name])
    return [table.column(name).tolist() for table in read.tables.values()]


def deployed(cells, name="c", **options):
    return read_own_table("a", source_of(cells), Reading(["x", name], **options)).column(name).tolist()


def private(cells, **options):
    reading = Reading(**options)
    ((_, label, table),) = open_sites([source_of(cells)], reading, None, {"x", "c"}, is_private=True)
    return read_for_private_study(label, table, ["x", "c"], reading).column("c").tolist()


def assert_read_everywhere(cells, expected, declared, **options):
    options["schema"] = {"c": declared}
    for found in (together(cells, **options)[0], deployed(cells, **options), private(cells, **options)):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def saved(cells, path, **options):
    table_of(cells).to_csv(path, index=False, **options)
    return path


def cut_off(number, length):
    return struct.unpack(">d", struct.pack(">d", number)[:length].ljust(8, b"\0"))[0]


@pytest.mark.parametrize(
    "stored",
    [float(np.float32(99.9)), "99.90000153", "99.900002", "99,9000015", *(cut_off(99.9, size) for size in (3, 4, 6))],
)
def test_a_code_matches_whatever_the_width(stored):
    neighbours = [99.875, 99.89999, 99.90001, float(np.nextafter(np.float32(99.9), np.float32(100)))]
    assert_read_everywhere([stored, *neighbours], [NAN, *neighbours], {"bounds": [0, 120]}, missing=[99.9])


@pytest.mark.parametrize(("dtype", "code"), [("float16", 99.9), ("float32", 99_999_999), ("Float32", 99_999_999)])
def test_a_narrow_type_says_what_became_of_a_code(tmp_path, dtype, code):
    table = table_of(pd.Series([code, 2.5], dtype=float).astype(dtype))
    table.to_parquet(tmp_path / "a.parquet")
    assert_read_everywhere(tmp_path / "a.parquet", [NAN, 2.5], {"bounds": [0, 1e9]}, missing=[code])
    assert not np.isnan(together(table.astype(float), missing=[code])).any()


def test_levels_and_bounds_match_whatever_the_width():
    narrow = pd.Series([0.1, 0.3, 0.1], dtype="float32")
    assert_read_everywhere(narrow, [0, 1, 0], {"kind": "binary", "levels": ["0.1", "0.3"]})
    assert_read_everywhere(narrow, [0.1, 0.3, 0.1], {"bounds": [0.1, 0.3]})
    assert together(narrow, [0.3, 0.1], categorical=["c"]) == [[0, 1, 0], [1, 0]]


def labelled(path, values, labels):
    pyreadstat.write_sav(table_of(np.array(values, float)), path, variable_value_labels={"c": labels})
    return path


AGES = [31, 45, 52, 67, 88]


@pytest.mark.parametrize(
    ("kept", "codes", "labels", "bounds"),
    [
        (AGES, [999, -1], {999: "refused", -1: "not asked"}, [18, 110]),
        ([*AGES, 101], [99, -1], {99: "99. keine Angabe", -1: "nicht gefragt"}, [0, 110]),
        (AGES, [0], {0: "Not measured"}, [0, 110]),
        ([*AGES, 90], [999], {90: "90 or older", 999: "odmowa"}, [18, 90]),
        ([*AGES, 99], [], {99: "99+"}, [18, 99]),
        ([0, 3, 4, 20], [], {0: "none missing"}, [0, 60]),
        ([0, 3, 4, 10], [], {0: "no response", 10: "naive"}, [0, 10]),
        ([0, 3, 10], [-1], {0: "no pain", 10: "worst", -1: "nicht gefragt"}, [0, 12]),
        ([1, 2, 3, 4, 5], [9], {1: "poor", 5: "good", 9: "Don't know"}, [1, 5]),
        ([-3, 0, 1, 2, 3], [], {-3: "worse", 3: "better"}, [-3, 3]),
        ([0, 1], [9], {1: "died", 9: "unknown"}, [0, 1]),
        ([0, 1], [], {1: "declined"}, [0, 1]),
    ],
)
def test_a_labelled_code_is_no_measurement(tmp_path, kept, codes, labels, bounds):
    path, expected = labelled(tmp_path / "a.sav", kept + codes, labels), kept + [NAN] * len(codes)
    np.testing.assert_array_equal(together(path)[0], expected)
    assert_read_everywhere(path, expected, {"bounds": bounds})


@pytest.mark.parametrize(
    ("values", "labels"),
    [([*AGES, 0], {0: "nicht gemessen"}), ([1, 2, 3, 4, 5, 9], {1: "good", 5: "bad", 9: "weiß nicht"})],
)
def test_a_doubtful_label_needs_an_option(tmp_path, values, labels):
    path, bounded = labelled(tmp_path / "a.sav", values, labels), {"c": {"bounds": [0, max(values[:-1])]}}
    with pytest.raises(sf.InputError, match=r"row 6 has the label.*missing=.*keep_labelled=.*categorical="):
        together(path)
    assert SiteTables([path], Reading(["x"])).tables["a"].columns == ("x",)
    np.testing.assert_array_equal(together(path, missing=values[-1:])[0], [*values[:-1], NAN])
    np.testing.assert_array_equal(private(path, schema=bounded), [*values[:-1], NAN])
    assert_read_everywhere(path, values, {"bounds": [0, 100]}, keep_labelled=["c"])


@pytest.mark.parametrize("names", [("Heart", "Kidney", "Lung"), ("Ward 1", "Ward 2", "Ward 3")])
def test_a_category_may_have_a_code_without_a_label(tmp_path, names):
    labels = dict(enumerate(names, 1))
    paths = [labelled(tmp_path / f"{k}.sav", own * 4, labels) for k, own in enumerate([[1, 2], [4, 3, 1], [4, 4]])]
    assert sf.draft_schema(paths)["c"].levels == (*names, "4")
    assert_read_everywhere(paths[1], [3, 2, 0] * 4, {"kind": "category", "levels": [*names, "4"]})
    with pytest.raises(sf.InputError, match="holds the categories"):
        deployed(paths[1])


@pytest.mark.parametrize("labels", [{1: "Ward 1", 3: "Ward 3"}, {1: "Heart", 2: "Kidney", 8: "Lung"}])
def test_a_category_with_few_labels_is_not_taken_for_a_scale(tmp_path, labels):
    with pytest.raises(sf.InputError, match="categorical="):
        together(labelled(tmp_path / "a.sav", [*range(1, 9)] * 2, labels))


@pytest.mark.parametrize(("measure", "levels"), [("nominal", ("mild", "2", "3", "severe")), ("ordinal", ())])
def test_labels_at_the_ends_make_a_scale_unless_the_file_says_nominal(tmp_path, measure, levels):
    about = {"variable_value_labels": {"c": {1: "mild", 4: "severe"}}, "variable_measure": {"c": measure}}
    pyreadstat.write_sav(table_of(np.array([1.0, 2, 3, 4] * 4)), tmp_path / "a.sav", **about)
    assert sf.draft_schema(tmp_path / "a.sav")["c"].levels == levels


@pytest.mark.parametrize(("top", "last"), [(5, NAN), (8, 9)])
def test_a_fully_labelled_scale_may_be_declared_a_number(tmp_path, top, last):
    values = [*range(1, top + 1), 9]
    path = labelled(tmp_path / "a.sav", values, dict(zip(values, "abcdefghi", strict=False)))
    np.testing.assert_array_equal(deployed(path, schema={"c": {}}), [*values[:-1], last])


def test_leading_zeros_make_codes(tmp_path):
    late = saved(["250", "486"] * 100 + ["031", "0031"], tmp_path / "late.csv")
    for read in (together, deployed):
        with pytest.raises(sf.InputError, match=r"'031' has a leading zero.*categorical=.*schema="):
            read(late)
    plain = table_of(np.array([250, 486] * 5))
    assert sf.draft_schema([plain, late])["c"].levels == ("0031", "031", "250", "486")
    assert together(plain, late, categorical=["c"])[1][-3:] == [3, 1, 0]
    assert_read_everywhere(["031", "0031", "00"], [31, 31, 0], {"bounds": [0, 99]})
    assert_read_everywhere(["031", "0031"], [1, 0], {"kind": "binary", "levels": ["0031", "031"]})


@pytest.mark.parametrize("codes", [["031", "250"] * 5, ["031", "V45"] * 5, [f"{k * 7:04}" for k in range(600)]])
def test_unnamed_codes_are_left_out_at_every_site(codes):
    assert list(SiteTables([table_of(np.array([250, 486] * 5)), table_of(codes)], Reading()).schema) == ["x"]


def test_a_zero_alone_is_a_number(tmp_path):
    path = saved(["0", "0.5", "-0.25", "10", "0", "0e1", "00"], tmp_path / "a.csv")
    np.testing.assert_array_equal(together(path, missing=["00"])[0], [NAN, 0.5, -0.25, 10, NAN, NAN, NAN])
    assert together(saved(["0", "10", "0.5", "0"], path)) == [[0, 10, 0.5, 0]]


@pytest.mark.parametrize(("written", "stored"), [("031", 31), ("45%", 0.45)])
def test_a_level_that_a_spreadsheet_may_have_changed_is_refused(written, stored):
    with pytest.raises(sf.InputError, match="may be one level"):
        together([written, "250"], [stored, 250], categorical=["c"])


MAN = "mężczyzna"
GARBLED = [MAN.encode("cp1250").decode("cp1252"), MAN.encode().decode("cp1252"), "m\ufffd\ufffdczyzna"]


@pytest.mark.parametrize("garbled", [*GARBLED, "M??czyzna", MAN.upper().encode("cp1250").decode("cp1252")])
def test_a_garbled_level_is_no_further_level(garbled):
    sites = [table_of([level, "kobieta"] * 4) for level in (MAN, garbled)]
    with pytest.raises(sf.InputError, match=r"one level in two encodings.*encoding="):
        sf.draft_schema(sites)
    assert list(SiteTables(sites, Reading()).schema) == ["x"]


def test_declared_levels_are_recognised_in_another_encoding(tmp_path):
    declared = {"kind": "binary", "levels": ["kobieta", MAN]}
    assert_read_everywhere(GARBLED, [1, 1, 1], declared)
    assert_read_everywhere(saved([MAN, "kobieta"], tmp_path / "a.csv", encoding="cp1250"), [1, 0], declared)
    with pytest.raises(sf.InputError, match="encoding="):
        deployed(["m??czyzna"], schema={"c": declared})


@pytest.mark.parametrize("levels", [["男", "女"], ["да", "не"], ["Zürich", "Zurich"], ["α", "β"], ["côte", "côté"]])
def test_levels_may_differ_in_letters_beyond_ascii(levels):
    assert set(sf.draft_schema([table_of([level] * 4) for level in levels])["c"].levels) == set(levels)


def test_a_garbled_name_is_no_further_column():
    sites = [table_of([1.5, 2.5], name) for name in (MAN, GARBLED[0])]
    for read in (lambda: together(*sites, name=MAN), lambda: deployed(sites[1], MAN), lambda: sf.draft_schema(sites)):
        with pytest.raises(sf.InputError, match=r"name in two encodings.*encoding="):
            read()
    assert together(*sites, name=MAN, rename={GARBLED[0]: MAN}) == [[1.5, 2.5]] * 2
    assert list(SiteTables(sites, Reading(["x"])).schema) == ["x"]


SPANS = pd.Series(pd.to_timedelta([120, 36, None, -6], unit="h"))


@pytest.mark.parametrize(
    "cells",
    [
        SPANS,
        SPANS.astype("timedelta64[s]"),
        SPANS.astype(pd.ArrowDtype(pa.duration("ms"))),
        SPANS.astype("category"),
        SPANS.astype("string"),
        [datetime.timedelta(5), np.timedelta64(36, "h"), None, datetime.timedelta(hours=-6)],
        ["5 days", "1 day, 12:00:00", "", "-1 day, 18:00:00"],
        ["P5D", "P1DT12H0M0S", "NA", "-PT6H"],
    ],
)
def test_durations_are_days_or_the_declared_unit(cells):
    days = np.array([5, 1.5, NAN, -0.25])
    np.testing.assert_array_equal([together(cells)[0], deployed(cells)], [days, days])
    assert_read_everywhere(cells, days * 24, {"unit": "hours", "bounds": [-6, 120]})
    assert_read_everywhere(cells, days / 365.25, {"unit": "years", "bounds": [-1, 1]})
    assert sf.draft_schema(table_of(cells))["c"] == sf.Column(unit="days")


@pytest.mark.parametrize("cell", ["P1M", "P1.5D", "P1Y"])
def test_a_duration_without_a_fixed_length_is_not_guessed(cell):
    with pytest.raises(sf.InputError, match="is not a number"):
        together(["P5D", cell])


def test_durations_meet_plain_numbers_only_in_a_known_unit():
    spans, plain = pd.Series(pd.to_timedelta([14, 70], unit="D")), np.array([2.0, 9])
    for sites in ([spans, plain], [[spans[0], 3]]):
        with pytest.raises(sf.InputError, match=r"plain number.*unit of time.*schema="):
            together(*sites)
    assert together(spans, plain, schema={"c": {"unit": "weeks"}}) == [[2, 10], [2, 9]]
    assert_read_everywhere([spans[0], 3], [2, 3], {"unit": "weeks", "bounds": [0, 9]})
    assert together(table_of(spans, "days"), table_of(plain * 7, "days"), name="days") == [[14, 70], [14, 63]]
    with pytest.raises(sf.InputError, match="unknown unit"):
        together(table_of(spans, "days"), table_of(plain, "days"), name="days")
    with pytest.raises(sf.InputError, match="other sites may have months"):
        deployed(table_of(spans, "os_months"), "os_months")
    with pytest.raises(sf.InputError, match="its unit is 'cycles'"):
        together(spans, schema={"c": {"unit": "cycles"}})


def test_a_few_lengths_of_treatment_are_levels():
    assert sf.draft_schema(table_of(["7 days", "14 days"] * 9))["c"].levels == ("14 days", "7 days")


DAYS = pd.Series(pd.to_datetime(["2020-01-05", "2021-03-15"] * 3))
FORMATS = ["%d%b%Y", "%b %d, %Y", "%d %B %Y", "%Y-%m", "%G-W%V", "%d-%b-%y", "%d%b%Y:%H:%M:%S", "%B %Y", "%m/%Y", "%c"]
FORMATS += ["%A, %d %B %Y", "%d. März %Y", "%Y年%m月%d日", "%d%m%Y", "%Y%m%dT%H%M", "%YQ1", "%d. %m. %Y", "%Y-%b-%d"]


@pytest.mark.parametrize(
    "cells",
    [
        *(pytest.param([day.strftime(form) for day in DAYS], id=form) for form in FORMATS),
        DAYS.dt.date,
        DAYS.dt.to_period("M"),
        DAYS.dt.to_period("W").astype(object),
        DAYS.astype("category"),
        DAYS.astype(str).astype("category"),
        list(DAYS.to_numpy()),
    ],
)
def test_dates_are_called_dates(cells):
    with pytest.raises(sf.InputError, match=r"holds dates.*subtract"):
        together(cells)
    assert list(sf.draft_schema(table_of(cells))) == ["x"]


@pytest.mark.parametrize("levels", [["18-30", "31-45"], ["May", "June"], ["OCT4", "MARCH1"], ["1/2", "3/4"]])
def test_levels_are_not_called_dates(levels):
    assert sf.draft_schema(table_of(levels * 3))["c"].kind == "binary"


SIGNS, FORMATTED = ["45%", "7 %", "60%"], [Percentage(0.45), Percentage(0.07), Percentage(0.6)]
POINTS, FRACTIONS = [45, 7, 60], [0.45, 0.07, 0.6]


@pytest.mark.parametrize(
    ("sites", "expected"),
    [
        ([SIGNS, SIGNS], POINTS),
        ([FORMATTED, FORMATTED], FRACTIONS),
        ([FORMATTED, SIGNS], POINTS),
        ([FORMATTED, POINTS], POINTS),
        ([SIGNS, FORMATTED, FRACTIONS], FRACTIONS),
        ([[Percentage(0.45), "7%", 60]], POINTS),
    ],
)
def test_percentages_end_on_one_scale(sites, expected):
    assert together(*sites) == [expected] * len(sites)


@pytest.mark.parametrize(
    "sites",
    [[SIGNS, [4.5, 3, 6]], [FORMATTED, POINTS, FRACTIONS], [[Percentage(0.45), 0.5]], [["45%", 50, 0.4, 60]]],
)
def test_percentages_on_an_unclear_scale_are_refused(sites):
    with pytest.raises(sf.InputError, match=r"unit '%' or 'fraction'.*percent='points'"):
        together(*sites)


@pytest.mark.parametrize("cells", [SIGNS, FORMATTED])
def test_a_site_alone_needs_the_scale_declared(cells):
    with pytest.raises(sf.InputError, match="percent='points'"):
        deployed(cells)
    assert (deployed(cells, percent="points"), deployed(cells, percent="fraction")) == (POINTS, FRACTIONS)
    assert np.isnan(private(cells, schema={"c": {"bounds": [0, 2]}})).all()
    assert_read_everywhere([*cells, 50], [*POINTS, 50], {"bounds": [0, 100]})
    assert_read_everywhere([*cells, 0.5], [*FRACTIONS, 0.5], {"bounds": [0, 1]})
    assert_read_everywhere([*cells, 0.5], [*FRACTIONS, 0.5], {"unit": "fraction", "bounds": [0, 10]})
    assert_read_everywhere(cells, [45, NAN, 60], {"unit": "%", "bounds": [0, 100]}, missing=[7])


def test_plain_numbers_may_not_contradict_the_declared_scale():
    with pytest.raises(sf.InputError, match="another scale"):
        together(SIGNS, FRACTIONS, schema={"c": {"bounds": [0, 100]}})
    with pytest.raises(sf.InputError, match="declared to hold fractions, but 50"):
        together([*SIGNS, 50], percent="fraction")
    with pytest.raises(sf.InputError, match="seems to be a fraction"):
        together([*SIGNS, 0.5], percent="points")


def test_a_code_that_is_labelled_at_only_one_site_is_refused(tmp_path):
    ages = [*range(20, 70), 99]
    with pytest.raises(sf.InputError, match="99 is labelled as a missing value"):
        together(labelled(tmp_path / "a.sav", ages, {99: "refused"}), pd.Series(ages))


def test_under_privacy_the_names_alone_must_settle_the_identifier():
    with pytest.raises(sf.InputError, match=r"'donor_id'.* patient="):
        private(table_of([1.0, 2.0, 3.0]).assign(donor_id=[1, 2, 3]), schema={"c": {"bounds": [0, 9]}})
