import pandas as pd
import pytest

import securefed as sf
from securefed.tables.reading import Reading
from tests.tables.support import read_sites

FRAME = pd.DataFrame({"Größe": [1.5, 2, 4], "chol": [3.5, 1, 2]})


def test_names_match_across_case_spaces_and_unicode_form():
    tables = read_sites([FRAME, FRAME.set_axis(["CHOL", " gro\u0308ße "], axis=1)], Reading())
    assert [table.columns for table in tables.values()] == [("Größe", "chol"), ("chol", "Größe")]


def test_a_near_miss_is_reported_and_can_be_renamed():
    sites = [FRAME, FRAME.rename(columns={"chol": "cholest"})]
    with pytest.warns(sf.SecureFedWarning, match="'chol' and 'cholest'.*rename="):
        read_sites(sites, Reading())
    assert read_sites(sites, Reading(rename={"Cholest": "chol"}))["1"].columns == ("Größe", "chol")


@pytest.mark.parametrize("option", [{"columns": ["Größe", "chl"]}, {"exclude": "chl"}, {"missing": {"chl": 0}}])
def test_a_name_that_matches_nothing_is_an_error(option):
    with pytest.raises(sf.InputError, match="'chl'; did you mean 'chol'"):
        read_sites([FRAME], Reading(**option))


def test_one_table_splits_into_sites():
    stacked = pd.concat([FRAME.assign(Ward="b"), (FRAME * 2).assign(Ward="a")], ignore_index=True)
    tables = read_sites(stacked, Reading(), split_by="ward")
    assert {site: table.values[0].tolist() for site, table in tables.items()} == {"b": [1.5, 3.5], "a": [3, 7]}
    with pytest.raises(sf.InputError, match="split_by"):
        read_sites(stacked, Reading())
    stacked.loc[4, "Ward"] = None
    with pytest.raises(sf.InputError, match="row 4 has no value in 'ward'"):
        read_sites(stacked, Reading(), split_by="ward")


def test_files_name_their_sites(tmp_path):
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path in paths:
        FRAME.to_csv(path)
    assert list(read_sites(paths, Reading())) == ["a", "b"]
    with pytest.raises(sf.InputError, match="duplicate site"):
        read_sites([*paths, tmp_path / ".." / tmp_path.name / "a.csv"], Reading())
    with pytest.raises(sf.InputError, match=r"c\.csv: it cannot be read"):
        read_sites([*paths, tmp_path / "c.csv"], Reading())


def test_losing_most_rows_names_only_the_columns_responsible():
    frame = pd.DataFrame({"a": [0.5, None, 2, 3, 1], "b": [None, None, None, 1, 2], "c": [2.5, 1, 7, 3, 4]})
    frame = pd.concat([frame, frame * 1.7], ignore_index=True)
    with pytest.raises(sf.InputError, match=r"missing values in 'b' leave.*site '0': 4 of 10.*exclude="):
        read_sites([frame], Reading())
    with pytest.warns(sf.SecureFedWarning, match="6 of 10 rows were dropped"):
        assert len(read_sites([frame], Reading(max_dropped=1))["0"].values) == 4
