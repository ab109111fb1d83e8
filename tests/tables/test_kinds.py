"""Numbers, binary columns and categories, within a table and across sites."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest

import securefed as sf
from securefed import deploy
from securefed.cli import main
from securefed.tables.reading import Reading
from securefed.tables.sites import SiteTables
from tests.support import EXACT, Deployment, findings, from_edges
from tests.tables.support import heard

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")


def levels_of(*columns, **options):
    """Return the levels, and each site's column as it is read."""
    frames = [pd.DataFrame({"c": column}).assign(x=lambda frame: np.sqrt(frame.index + 2)) for column in columns]
    read = SiteTables([pd.concat([frame] * 3) for frame in frames], Reading(**options), needed=["c"])
    values = [table.column("c")[: len(own)] for table, own in zip(read.tables.values(), columns, strict=True)]
    return read.schema["c"].levels, [np.nan_to_num(own, nan=-1).tolist() for own in values]


@pytest.mark.parametrize(
    ("columns", "levels", "values"),
    [
        ([["M", "F"], [" f", "F"]], ("F", "M"), [[1, 0], [0, 0]]),
        ([["Y", "N"], ["N", "N"], ["yes", "None"], [0, 1]], (), [[1, 0], [0, 0], [1, -1], [0, 1]]),
        ([["N", "L"], ["N", "N"], ["H", ""]], ("H", "L", "N"), [[2, 1], [2, 2], [0, -1]]),
        ([["maybe", "yes", "no"]], ("no", "maybe", "yes"), [[1, 2, 0]]),
        ([["none", "mild"], ["None", "None"], ["NA", "grave"]], ("grave", "mild", "none"), [[2, 1], [2, 2], [-1, 0]]),
        ([["AB", "O"], ["\uff21\uff22", "O"]], ("AB", "O"), [[0, 1], [0, 1]]),
        ([["-", "+", "++", "NA"]], ("+", "++", "-"), [[2, 0, 1, -1]]),
        ([pd.Categorical(["mild", "no"], ordered=True)], ("mild", "no"), [[0, 1]]),
        ([pd.Categorical([0, 10])], (), [[0, 10]]),
        ([["low dose", "high"], ["LOW\xa0DOSE", "High"]], ("high", "low dose"), [[1, 0], [1, 0]]),
        ([pd.Categorical([10, 2, 9]), [2.0, np.nan]], ("2", "9", "10"), [[2, 0, 1], [0, -1]]),
        ([pd.Categorical(["b", "a"], ["c", "b", "a"]), ["c", "a"]], ("c", "b", "a"), [[1, 2], [0, 2]]),
    ],
)
def test_levels_match_across_sites(columns, levels, values):
    assert levels_of(*columns) == (levels, values)


def test_levels_that_differ_in_punctuation_alone_are_pointed_out():
    assert "both the levels 'low dose' and 'low-dose.'" in heard(levels_of, ["low dose", "high"], ["low-dose."] * 2)[1]
    assert heard(levels_of, ["A+", "A-", "1.5", "15"] * 2, categorical="c")[1] == ""


def test_the_option_makes_a_category_and_may_fix_its_reference():
    assert levels_of([3, 1, 2], ["1", "3+"], categorical="c") == (("1", "2", "3", "3+"), [[2, 0, 1], [0, 3]])
    assert levels_of(["a", "NA"], categorical={"c": ["NA", "b", "a"]}) == (("NA", "b", "a"), [[2, 0]])
    assert levels_of(["Y", "N"], [1, 0], categorical={"c": ["yes", "no"]}) == (("yes", "no"), [[0, 1], [0, 1]])


@pytest.mark.parametrize(
    ("columns", "complaint"),
    [
        ([[0, 1], ["M", "F"]], "holds numbers in site '0', but 'f', 'm' in site '1'"),
        ([[0, 1], ["F", "F"]], "code it alike"),
        ([[1, 2], ["yes", "no"]], "code it alike"),
        ([[f"note {k}" for k in range(60)]], "more than the limit of 50 levels"),
        ([["a", "a"]], "is constant"),
    ],
)
def test_what_is_no_category(columns, complaint):
    with pytest.raises(sf.InputError, match=complaint):
        levels_of(*columns)


@pytest.fixture
def tables():
    generator = np.random.default_rng(1)
    return [
        table.assign(sex=generator.choice(["F", "M"], 200), ward=generator.choice(wards, 200), smoker=smoker)
        for table, wards, smoker in zip(
            from_edges("xy yz", 200, 4, "exponential"),
            [[*"abc"], [*"abc"], [*"abc"], [*"ab"]],
            [*generator.choice(["Y", "N"], (3, 200)), "N"],
            strict=True,
        )
    ]


def test_text_stays_out_of_a_learned_graph_unless_it_is_named(tables):
    plain = sf.fed_ishc([table.drop(columns=["sex", "ward"]) for table in tables])
    found, said = heard(sf.fed_ishc, tables)
    assert findings(found) == findings(plain)
    assert "'sex' holds text and was left out; to use its levels, name it in categorical=" in said
    named = sf.fed_ishc(tables, categorical=["sex", "ward"])
    assert set(named.variables) == {"x", "y", "z", "sex", "smoker", "ward"}
    assert "ward" not in sf.fed_ishc([table.assign(ward=pd.Categorical(table.index % 3)) for table in tables]).variables


class Levels(sf.Statistic):
    name = "levels"

    @classmethod
    def describe(cls, coverage):
        return "the rows of each ward"

    def shape(self, coverage):
        return np.zeros(len(coverage.schema["ward"].levels))

    def compute(self, rows):
        return np.bincount(rows["ward"].astype(int), minlength=len(self.shape(rows.coverage)))


def test_the_rules_hold_for_each_level(tables):
    ask = partial(sf.ask, statistic=Levels(), columns=["ward"])
    assert ask(tables).to_frame()["total"].tolist() == pd.concat(tables).ward.value_counts().sort_index().tolist()
    assert ask(tables, categorical={"ward": [*"abcd"]}).to_frame()["total"].iloc[-1] == 0
    tables[0].loc[:8, "ward"] = "d"
    with pytest.raises(sf.InputError, match=r"rare values: fewer than 10 people .* 'ward = d'"):
        ask(tables)
    tables[0].loc[:20, "ward"] = "d"
    result, said = heard(ask, tables)
    assert "'ward = d' occurs at fewer than 3 sites" in said
    assert "'ward = d' come from one or two sites" in str(result.disclosure)


def test_a_level_that_is_one_whole_site_is_that_sites_own(tables):
    tables[3]["ward"] = "d"
    assert "'ward = d' occurs at fewer than 3 sites" in heard(sf.ask, tables, Levels(), columns=["ward"])[1]


def test_a_deployment_takes_its_levels_from_the_study_alone(tmp_path, tables):
    federation = Deployment(tmp_path, sites="abcd", tables=tables, columns=["x", "y", "sex", "smoker"])
    with pytest.raises(
        sf.InputError, match="'sex': it holds the categories 'F', 'M', but the study has it as a number"
    ):
        deploy.check(federation.study, federation.keys["a"], federation.tables["a"])
    with pytest.raises(sf.StudyError, match="never taken from the sites' data"):
        federation.agree("abcd", columns=["x", "sex"], categorical=["sex"])
    federation.agree("abcd", columns=["x", "y", "sex", "smoker"], categorical={"sex": ["F", "M"]}, rules=EXACT)
    analysis = partial(sf.fed_ece, treatment="x", outcome="y", adjustment_set=["sex", "smoker"])
    assert findings(federation.run(analysis)) == findings(analysis(federation.tables))


def test_the_command_line_drafts_a_schema_that_loads(tmp_path, tables, capsys):
    tables[0].assign(note=[f"seen {k} times" for k in range(200)]).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(SystemExit, match="0"):
        main(["schema", str(tmp_path / "a.csv"), "--categorical", "ward=c,b,a"])
    schema = sf.Schema(json.loads(capsys.readouterr().out))
    kinds = {name: (column.kind, *column.levels) for name, column in schema.items()}
    expected = {"sex": ("binary", "F", "M"), "ward": ("category", "c", "b", "a"), "smoker": ("binary",)}
    assert kinds == dict.fromkeys("xyz", ("number",)) | expected


def test_two_trials_load_as_they_stand(shared):
    stroke, said = heard(sf.draft_schema, sorted(shared.glob("data/ist/*.csv")))
    assert (said, len(stroke)) == ("", 13)
    assert {name: column.levels for name, column in stroke.items() if column.levels} == {
        "SEX": ("F", "M"),
        "RCONSC": ("D", "F", "U"),
        "STYPE": ("LACS", "OTH", "PACS", "POCS", "TACS"),
        "RXHEP": ("H", "L", "M", "N"),
    }
    assert [name for name in stroke if stroke[name].kind == "number"] == ["AGE", "RSBP", "RDELAY", "TD"]
    trial, said = heard(sf.draft_schema, shared / "data/indomethacin.csv", split_by="site")
    assert (said, trial["rx"].levels) == ("", ("0_placebo", "1_indomethacin"))
    assert [column.kind for column in trial.values()] == ["number"] * 2 + ["binary"] * 7
