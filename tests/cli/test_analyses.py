import json
import re
from pathlib import Path

import pytest
from typer.main import get_command

from securefed.cli import app
from tests.support import BACKENDS, findings, from_edges, trial

FILES = ["a.csv", "b.csv", "c.csv"]


@pytest.fixture
def files(run):
    for name, table in zip(FILES, from_edges("xy yz", noise="exponential"), strict=True):
        table.to_csv(name)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_demo_learns_its_graph(run, backend):
    shown = run("demo", "--backend", backend, "--write", "data")
    edges = re.findall(r"→ \w+ +(\S+) +(\S+)", shown.out)
    assert len(edges) == 7
    assert all(abs(float(true) - float(learned)) < 0.05 for true, learned in edges)
    assert ("every site's statistics" in shown.out) == (backend == "plaintext")
    assert (shown.err, len(list(Path("data").iterdir()))) == ("", 4)


def test_discover_then_effect_then_show(run, files):
    found = json.loads(run("discover", *FILES, "--json", "--out", "edges.csv", "--out", "found.json").out)
    assert found["causal_order"] == ["x", "y", "z"]
    assert [(edge["from"], edge["to"], round(edge["weight"], 1)) for edge in found["edges"]] == [
        ("x", "y", 0.8),
        ("y", "z", 0.8),
    ]
    for graph in ("edges.csv", "found.json"):
        result = json.loads(
            run("effect", *FILES, "--treatment", "x", "--outcome", "y,z", "--graph", graph, "--json").out
        )
        assert result["graph"] == {"directed": [["x", "y"], ["y", "z"]], "undirected": []}
        assert [row["effect"] for row in result["effects"]] == pytest.approx([0.8, 0.64], abs=0.06)
    assert json.loads(run("show", "found.json", "--json", "--report", "page.html").out) == found
    assert "Causal graph" in Path("page.html").read_text("utf-8")


def test_options_reach_the_library(run, files):
    asked = "effect", *FILES, "--treatment", "dose", "--outcome", "z", "--rename", "x=dose"
    assert "only bounded" in run(*asked).out
    assert "is identified, given the graph" in run(*asked, "--tier", "dose", "--tier", "y,z").out
    assert "adjustment set is valid" in run(*asked, "--adjustment-set", "").out
    assert "any 3 of the 3" in run(*asked, "--threshold", "3", "--method", "vote").out


def test_names_cannot_style_or_steer_the_terminal(run):
    for name, table in zip(FILES, from_edges("xy", noise="uniform"), strict=True):
        table.set_axis(["[/bold]:smile:", "\x1b[2Jy"], axis=1).to_csv(name)
    shown = run("discover", *FILES).out
    assert "[/bold]:smile:, \\x1b[2Jy" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (FILES[:2], "too few sites.*--min-contributors"),
        ([], "too few sites"),
        ([*FILES, "d.csv"], "d.csv: it cannot be read"),
        ([*FILES, "--backend", "shamri"], "did you mean 'shamir'"),
        ([*FILES, "--out", "a.csv"], "also an input"),
        ([*FILES, "--out", "graph.pdf"], "unknown ending"),
        ([*FILES, "--report", "nowhere/page.html"], "folder that exists"),
        ([*FILES, "--rename", "x"], "OLD=NEW"),
    ],
)
def test_bad_input_is_one_line_and_status_2(run, files, arguments, message):
    shown = run("discover", *arguments, "--json", status=2)
    assert shown.out == ""
    assert re.fullmatch(f"error: .*{message}.*\n", shown.err)


def test_options_become_flags_and_users_text_stays(run):
    Path("a min_rows=3.csv").write_text("x,y\n1,2\n3,method='pc'\n5,6\n")
    assert run("discover", "a min_rows=3.csv", status=2).err == (
        "error: a min_rows=3.csv: column 'y': \"method='pc'\" on line 3 is not a number; "
        "correct it, declare it as a missing value with --missing, or leave the column out with --exclude. "
        "If the column is a category, say so with --categorical\n"
    )


@pytest.mark.parametrize("command", get_command(app).commands)
def test_each_help_has_an_example(run, command):
    assert re.search(f"Example:.*securefed {command}", run(command, "--help").out, re.DOTALL)


@pytest.mark.slow
def test_sachs_gives_the_same_result_on_every_backend(run, shared):
    conditions = sorted((shared / "data/sachs").glob("condition_*.csv"))
    results = [
        json.loads(run("discover", *conditions, "--method", "ishc", "--backend", name, "--json").out)
        for name in BACKENDS
    ]
    assert results[0]["edges"]
    assert all(findings(result) == findings(results[0]) for result in results)


def test_the_four_heart_disease_hospitals(run, shared):
    hospitals, columns = sorted((shared / "data/heart").glob("*.csv")), "age,trestbps,thalach,oldpeak"
    refusal = run("discover", *hospitals, status=2).err.splitlines()[-1]
    assert all(part in refusal for part in ("'slope'", "'ca'", "'thal'", "no complete rows", "--exclude", "--columns"))
    assert "Causal order" in run("discover", *hospitals, "--columns", columns).out
    assert "switzerland.csv: 'chol' is 0 throughout" in run("discover", *hospitals, "--columns", columns + ",chol").err


def test_terms_filters_and_survival(run):
    for name, table in zip(FILES, trial(sites=3), strict=True):
        table.to_csv(name, index=False)
    model = "--treatment", "drug", "--outcome", "died", "--model", "cox", "--time", "days", "--where", "ward != 'c'"
    shown = run("effect", *FILES, *model, "--adjustment-set", "sex,cut(age,55,65),log(dose)").out
    for words in ("age 55 to under 65", "Proportional hazards", "The filter ward != 'c' excluded"):
        assert words in shown
    assert "50 or over" in run("describe", *FILES, "--columns", "bp,cut(age, 50)").out

    curves = "survival", *FILES, "--time", "days", "--event", "died", "--by", "drug"
    assert "Log-rank test, stratified by site" in run(*curves, "--times", "7,14", "--out", "curves.csv").out
    assert len(Path("curves.csv").read_text().splitlines()) == 5
