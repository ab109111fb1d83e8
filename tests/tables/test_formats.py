"""Every format gives the table that the clean frame does."""

import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
import xlwt

import securefed as sf
from tests.tables.support import heard, read

GENERATOR = np.random.default_rng(0)
CLEAN = pd.DataFrame(GENERATOR.normal(50, 10, (40, 3)).round(2), columns=["age", "dose", "bp"])
CODED = CLEAN.assign(ward=[3.0, 1, 2, 1] * 10, pain=[0.0, 4, 10, 7] * 10)
LABELS = {"ward": {1: "north", 2: "east", 3: "west"}, "pain": {0: "none", 10: "worst"}}


def as_xls(path):
    sheet = (book := xlwt.Workbook()).add_sheet("data")
    for row, cells in enumerate([CLEAN.columns, *CLEAN.to_numpy().tolist()]):
        for column, cell in enumerate(cells):
            sheet.write(row, column, cell)
    book.save(path)


WRITERS = {
    "csv.gz": lambda path: CLEAN.to_csv(path, index=False),
    "xls": as_xls,
    "ods": lambda path: CLEAN.to_excel(path, index=False),
    "xlsx": lambda path: CLEAN.to_excel(path, startrow=3, startcol=2, index=False),
    "old.dta": lambda path: CLEAN.to_stata(path, write_index=False, version=114),
    "dta": lambda path: CLEAN.to_stata(path, write_index=False, version=118),
    "sav": lambda path: pyreadstat.write_sav(CLEAN, path),
    "zsav": lambda path: pyreadstat.write_sav(CLEAN, path, compress=True),
    "xpt": lambda path: pyreadstat.write_xport(CLEAN, path),
    "parquet": lambda path: CLEAN.set_index(["age", "dose"]).to_parquet(path),
    **{
        f"{name}.txt": lambda path, mark=mark: np.savetxt(path, CLEAN, delimiter=mark, header=mark.join(CLEAN))
        for name, mark in [("spaces", " "), ("commas", ","), ("tabs", "\t")]
    },
    "remarks.txt": lambda path: np.savetxt(path, CLEAN, header="Export of site A\nage dose bp", footer="the end 1"),
    "por": lambda path: pyreadstat.write_por(CLEAN, path),
    "aligned.txt": lambda path: path.write_text(CLEAN.to_string(index=False)),
}


@pytest.mark.parametrize("ending", WRITERS)
def test_a_file_is_known_by_its_contents(tmp_path, ending):
    WRITERS[ending](path := tmp_path / f"site.{ending}")
    table = read(path.rename(tmp_path / "misnamed.csv"))
    assert ([name.lower() for name in table.columns], table.warnings) == (["age", "dose", "bp"], "")
    assert table.values == pytest.approx(CLEAN.to_numpy(), rel=1e-14)


def test_a_named_index_is_a_column():
    assert read(CLEAN.set_index("age")).values.tolist() == CLEAN.to_numpy().tolist()
    assert read(CLEAN.set_axis(CLEAN.index**2).rename_axis("usubjid")).columns == ("age", "dose", "bp")
    assert read(CLEAN.set_index("age", drop=False)).columns == ("age", "dose", "bp")


@pytest.mark.parametrize("package", ["sav", "dta"])
def test_value_labels_are_levels_and_declared_codes_are_missing(tmp_path, package):
    path, frame = tmp_path / f"site.{package}", CODED.astype({"dose": float if package == "sav" else object})
    frame.loc[:2, "dose"] = -9 if package == "sav" else "a"
    missing = {"missing_ranges": {"dose": [-9]}} if package == "sav" else {"missing_user_values": {"dose": ["a"]}}
    getattr(pyreadstat, f"write_{package}")(frame, path, variable_value_labels=LABELS, **missing)
    schema = sf.draft_schema(path)
    assert (schema["ward"].levels, schema["pain"].kind) == (("north", "east", "west"), "number")
    assert (
        read(path, columns=["dose", "ward"]).values.tolist() == (CODED[["dose", "ward"]][3:] - [0, 1]).values.tolist()
    )
    for declared, first in [({"kind": "number"}, 3), ({"kind": "category", "levels": [3, 2, 1]}, 0)]:
        assert read(path, columns=["ward"], schema={"ward": declared}).values[0, 0] == first


def test_labels_that_overrule_the_codes_are_not_mixed_with_bare_codes(tmp_path):
    frame = CLEAN.assign(smoker=[0.0, 1] * 20, sex=["M", "F"] * 20)
    labels = {"smoker": {0: "yes", 1: "no"}, "sex": {"M": "male", "F": "female"}}
    pyreadstat.write_sav(frame, path := tmp_path / "site.sav", variable_value_labels=labels)
    assert sf.draft_schema(path)["sex"].levels == ("female", "male")
    assert read(path, columns=["smoker"]).values[:2, 0].tolist() == [1, 0]
    assert read(path, columns=["smoker"], schema={"smoker": {"kind": "binary"}}).values[:2, 0].tolist() == [0, 1]
    with pytest.raises(sf.InputError, match="code it alike"):
        sf.draft_schema([path, frame])


def test_an_empty_cell_between_single_spaces_shifts_nothing(read_text):
    text = CLEAN.assign(dose=CLEAN.dose.mask(CLEAN.index == 3)).to_csv(sep=" ", index=False)
    assert read_text(text, columns=["dose"]).values[:, 0].tolist() == CLEAN.dose.drop(3).tolist()


@pytest.mark.parametrize(("saved_as", "names"), [("gbk", ["年龄", "剂量"]), ("cp1251", ["возраст", "доза"])])
def test_another_encoding_is_never_garbled_in_silence(read_text, saved_as, names):
    text = ",".join(names) + "\n1.5,2\n3,4.5\n"
    assert "encoding was taken to be Windows-1252" in read_text(text, saved_as).warnings
    assert list(read_text(text, saved_as, encoding=saved_as).columns) == names
    with pytest.raises(sf.InputError, match="the file's text is not in utf-8; name its encoding"):
        read_text(text, saved_as, encoding="utf-8")
    with pytest.raises(sf.InputError, match="'chinese-ish' is not a known text encoding"):
        read_text(text, encoding="chinese-ish")


def test_the_encoding_is_judged_on_the_whole_file(read_text):
    table = read_text("dose,town\n" + "1.5,Bern\n" * 40_000 + "2.5,Zürich\n", "cp1252", categorical=["town"])
    assert table.schema["town"].levels == ("Bern", "Zürich")
    assert "encoding was taken to be Windows-1252, which gives 'town' the levels 'Zürich'" in table.warnings


def test_what_a_sheet_hides_is_said_of_that_sheet_alone(tmp_path):
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("R&D")):
        for row in [list(CLEAN), *CLEAN.to_numpy().tolist()]:
            sheet.append(row)
    sheet.row_dimensions[5].hidden, sheet["B9"], sheet["C12"] = True, "=A9*2", "#DIV/0!"
    book.save(path := tmp_path / "site.xlsx")
    assert read(path, sheet="Sheet").warnings == ""
    table = read(path, sheet="R&D")
    assert len(table.values) == 38
    assert "has errors such as #DIV/0!" in table.warnings
    assert "has hidden or filtered rows" in table.warnings
    assert "has formulas with no saved value" in table.warnings


def test_an_archive_is_not_called_damaged(tmp_path):
    with zipfile.ZipFile(tmp_path / "site.zip", "w") as archive:
        archive.writestr("site.csv", CLEAN.to_csv())
    with pytest.raises(sf.InputError, match=r"ZIP archive of 'site\.csv'.*unpack"):
        read(tmp_path / "site.zip")


def test_percent_signs_follow_the_schema_or_the_other_sites():
    shares = CLEAN.assign(dose=CLEAN.dose.map("{} %".format))
    assert read(shares).column("dose").tolist() == CLEAN.dose.tolist()
    assert read(shares, schema={"dose": {"bounds": [0, 1]}}).column("dose") == pytest.approx(CLEAN.dose / 100)
    for other, reading in [(CLEAN, "as 45"), (CLEAN.assign(dose=CLEAN.dose / 100), "as 0.45")]:
        ask = lambda first: sf.fed_ece([first, other, other], "dose", "bp", "plaintext", adjustment_set=[])  # noqa: B023, E731
        found, said = heard(ask, shares)
        assert found.effects.effect[0] == pytest.approx(ask(other).effects.effect[0])
        assert f"45% was read {reading}" in said
