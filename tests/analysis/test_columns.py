"""Questions that name their columns, and the schema that says what those are."""

from functools import partial

import numpy as np
import pytest

import securefed as sf
from securefed import deploy
from tests.support import EXACT, Deployment, findings, from_edges, simulated

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

SCHEMA = {"x": {"unit": "mg", "bounds": [-50, 50]}, "arm": {"kind": "binary", "levels": ["placebo", "drug"]}}


@pytest.fixture
def tables():
    tables = from_edges("xy yz", 200, noise="exponential")
    tables[0].loc[:59, "z"] = np.nan
    tables[1].loc[100:119, "x"] = np.nan
    return tables


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "analysis",
    [
        partial(sf.fed_ece, treatment="x", outcome="y", adjustment_set=[]),
        partial(sf.fed_ece, treatment="y", outcome="z", adjustment_set=[], method="vote"),
        partial(sf.fed_ishc, columns=["x", "y"]),
        partial(sf.fed_ishc, exclude=["x"], method="ishc"),
    ],
)
def test_a_deployment_answers_about_some_columns_as_the_rehearsal_does(tmp_path, tables, analysis):
    federation = Deployment(tmp_path, tables=tables, rules=EXACT)
    federation.run()
    deployed = federation.run(analysis)
    assert findings(deployed) == findings(analysis(federation.tables))
    assert deployed.rows == sum(len(table[deployed.variables].dropna()) for table in tables)


@pytest.mark.slow
def test_small_questions_do_not_add_up_to_a_release_that_is_too_large(tmp_path):
    tables = simulated(size=12, density=0.2, rows=30, noise="uniform")[1]
    federation = Deployment(tmp_path, "plaintext", tables=tables, columns=list(tables[0]))
    generator = np.random.default_rng(0)

    def analyse_many():
        for _ in range(30):
            federation.run(partial(sf.fed_ishc, columns=generator.choice(tables[0].columns, 5, False).tolist()))

    with pytest.raises(sf.SecureFedError, match="with the study's earlier analyses"):
        analyse_many()


def test_declared_levels_are_read_by_name(tmp_path, tables):
    for table in tables:
        table["arm"] = np.where(
            table["y"] + np.random.default_rng(len(table)).normal(size=200) > table["y"].mean(), " Drug", "placebo"
        )
    analysis = partial(sf.fed_ece, treatment="arm", outcome="y", adjustment_set=[])
    coded = analysis([table.assign(arm=table["arm"] != "placebo") for table in tables])
    federation = Deployment(tmp_path, tables=tables, columns=["x", "y", "arm"], schema=SCHEMA, rules=EXACT)
    assert sf.Study.from_json(federation.study.to_json()).hash == federation.study.hash
    assert findings(federation.run(analysis)) == findings(named := analysis(tables, schema=SCHEMA))
    assert named.effects.drop(columns=["level", "in_words"]).equals(coded.effects.drop(columns=["level", "in_words"]))
    assert "arm (drug against placebo)" in named.conclusions[0].text


@pytest.mark.parametrize(
    ("column", "value", "complaint"),
    [("arm", "drugs", "'drugs' on line 5 is none of the levels"), ("x", 999, "999 on line 5 is not a number from -50")],
)
def test_check_names_a_cell_that_breaks_the_schema(tmp_path, tables, column, value, complaint):
    tables = [table.assign(arm=["drug", "placebo"] * 100) for table in tables]
    tables[0].loc[3, column] = value
    federation = Deployment(tmp_path, tables=tables, columns=["x", "y", "arm"], schema=SCHEMA)
    with pytest.raises(sf.InputError, match=complaint):
        deploy.check(federation.study, federation.keys["a"], federation.tables["a"])


def test_a_linear_method_never_reads_a_category_as_a_number(tables):
    tables = [table.assign(ward=["a", "b", "c", "a"] * 50) for table in tables]
    schema = {"ward": sf.Column("category", ["a", "b", "c"])}
    found = sf.fed_ishc(tables, schema=schema)
    assert (found.variables, "'ward' was left out" in found.notes[0]) == (["x", "y", "z"], True)
    with pytest.raises(sf.InputError, match="cannot hold the category 'ward' fixed"):
        sf.fed_ishc(tables, method="ishc", columns=["x", "y", "ward"], schema=schema)


@pytest.mark.parametrize(
    "column",
    [
        {"kind": "text"},
        {"kind": "category", "levels": ["a"]},
        {"kind": "category", "levels": ["a", " A"]},
        {"levels": ["a", "b"]},
        {"bounds": [2, 1]},
        {"kind": "binary", "bounds": [0, 1]},
        {"units": "mg"},
    ],
)
def test_a_bad_declaration_names_its_column(column):
    with pytest.raises(sf.StudyError, match="the schema of 'dose'"):
        sf.Schema({"dose": column})
