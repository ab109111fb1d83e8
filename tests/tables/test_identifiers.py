"""Which column identifies the patients, and which rows are then the same patient's."""

import numpy as np
import pandas as pd
import pytest

import securefed as sf
from tests.tables.support import read

ROWS = 240
MEASURED = pd.DataFrame(np.random.default_rng(0).normal(50, 9, (ROWS, 2)).round(1), columns=["age", "bp"])
PAIRS, EACH = np.arange(ROWS) // 2, np.arange(ROWS)


def patients_in(tmp_path, columns, **options):
    """Count the patients in a frame, and check that its CSV file has as many."""
    frame = pd.concat([pd.DataFrame(columns), MEASURED], axis=1)
    frame.to_csv(tmp_path / "site.csv", index=False)
    of_frame, of_file = (read(source, **options) for source in (frame, tmp_path / "site.csv"))
    (count,) = {
        ROWS if table.patient_labels is None else len(set(table.patient_labels)) for table in (of_frame, of_file)
    }
    return count


@pytest.mark.parametrize(
    "name",
    ["id", "MRN", "PatientID", "patient no", "Patient #", "USUBJID", "subject", "record_id", "pat_nr", "id_person"],
)
def test_a_patients_identifier_groups_the_rows_and_is_no_variable(tmp_path, name):
    assert patients_in(tmp_path, {name: PAIRS}) == ROWS / 2
    assert read(MEASURED.assign(**{name: PAIRS})).columns == ("age", "bp")


@pytest.mark.parametrize(
    "columns",
    [
        {"hospital_id": EACH % 7},
        {"patient": EACH % 2},
        {"study_id": ["A-1"] * ROWS},
        {"pt": PAIRS % 9 + 11},
        {"doctor_id": PAIRS, "patient_id": EACH},
        {"mrn": EACH + 10**17},
        {"mrn": [None] * ROWS},
    ],
)
def test_other_columns_that_repeat_group_nothing(tmp_path, columns):
    assert patients_in(tmp_path, columns) == ROWS


@pytest.mark.parametrize(
    "columns",
    [
        {"id": EACH, "visit_id": EACH, "subject": PAIRS},
        {"mrn": PAIRS + 5000, "patient_id": [f"P{number}" for number in PAIRS]},
        {"mrn": [f" p{row // 2}" if row % 2 else f"P{row // 2}" for row in EACH]},
        {"mrn": pd.Series([str(row // 2) if row % 2 else row // 2 for row in range(ROWS)], dtype=object)},
        {"mrn": PAIRS + 10**17},
    ],
)
def test_the_patients_identifier_is_found_among_others_however_it_is_spelled(tmp_path, columns):
    assert patients_in(tmp_path, columns) == ROWS / 2


@pytest.mark.parametrize(
    ("columns", "cause", "named"),
    [
        ({"donor_id": PAIRS}, "'donor_id' repeats", "donor_id"),
        ({"SUBJID": EACH % 60, "USUBJID": PAIRS}, "group the rows differently", "usubjid"),
    ],
)
def test_an_ambiguous_identifier_must_be_named(tmp_path, columns, cause, named):
    with pytest.raises(sf.InputError, match=f"{cause}.* patient="):
        patients_in(tmp_path, columns)
    assert patients_in(tmp_path, columns, patient=named) == ROWS / 2
    assert patients_in(tmp_path, columns, patient="") == ROWS


@pytest.mark.parametrize("name", ["id", "sample no", ""])
def test_a_row_without_the_identifier_of_the_others_is_refused(tmp_path, name):
    frame = pd.concat([pd.Series(EACH, name=name).mask(EACH == 100), MEASURED], axis=1)
    frame.to_csv(tmp_path / "site.csv", index=False)
    with pytest.raises(sf.InputError, match="line 102 has no value in"):
        read(tmp_path / "site.csv")
    assert len(read(tmp_path / "site.csv", patient="").values) == ROWS


def test_an_identifier_in_only_each_patients_first_row_is_refused(tmp_path):
    with pytest.raises(sf.InputError, match=r"no value in 'mrn'.* nor have 119 more"):
        patients_in(tmp_path, {"mrn": np.where(EACH % 2, np.nan, PAIRS)})


def test_a_row_with_only_another_identifier_is_a_patient_of_its_own(tmp_path):
    assert patients_in(tmp_path, {"id": EACH, "mrn": np.where(EACH < 40, np.nan, PAIRS)}) == 140


def test_a_misspelt_identifier_is_refused():
    with pytest.raises(sf.InputError, match=r"'tokn'.*'token'"):
        read(MEASURED.assign(token=PAIRS), patient="tokn")


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"study_id": EACH % 4}, "has only 4 values"),
        ({"patient_id": EACH % 80, "centre": EACH // 80}, "start again in each 'centre'"),
        ({"id": EACH, "donor_id": PAIRS}, "'donor_id' repeats"),
        ({"mrn": [f"P{row}" if row > 9 else "unknown" for row in EACH]}, "no value in 'mrn'"),
    ],
)
def test_rows_that_may_be_of_different_patients_are_not_merged(tmp_path, columns, cause):
    with pytest.raises(sf.InputError, match=cause):
        patients_in(tmp_path, columns)


def test_identifiers_that_are_equal_only_as_numbers_stay_apart(tmp_path):
    assert patients_in(tmp_path, {"mrn": [f"{row // 20}.{row % 20 + 1}" for row in EACH]}) == ROWS


def test_a_renamed_identifier_still_groups_the_rows(tmp_path):
    assert patients_in(tmp_path, {"mrn": PAIRS}, rename={"mrn": "token"}) == ROWS / 2
