"""The benchmark scripts run, and check what they time. Their speed is not tested."""

import json
import subprocess
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pytest

from benchmarks import rivals
from tests.support import from_edges

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def run(script, *arguments):
    return subprocess.check_output([sys.executable, BENCHMARKS / script, *map(str, arguments)], text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "options", "row"),
    [
        ("discovery.py", ["--only", "small", "--no-peers", "--quick"], "| standardised | 10 |"),
        ("effects.py", ["--only", "synthetic", "--variables", 10, "--sites", 5, "--graphs", 1], "| FedECE-vote O |"),
        ("privacy.py", ["--only", "effects", "--epsilons", 4, "--quick"], "| added error | 4.000 |"),
    ],
)
def test_accuracy_scripts_write_tables_and_plots(tmp_path, script, options, row):
    assert row in run(script, *options, "--out", tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".md", ".json", ".png"}


@pytest.mark.slow
def test_the_attack_reads_a_row_from_exact_totals_and_not_from_blurred_ones(tmp_path):
    run("histories.py", "--only", "one missing value", "one crossover", "--runs", 30, "--out", tmp_path)
    for record in json.loads((tmp_path / "histories.json").read_bytes()):
        # So few runs, with new keys each time, leave the share uncertain by about 0.07.
        assert record["R²"] > 0.9 if record["level"] == "exact" else record["R²"] < 0.55


@pytest.mark.slow
def test_the_cost_of_blurring_is_measured(tmp_path):
    assert "| 18 × 13 | cox |" in run("blurring.py", "--only", "effects", "speed", "--quick", "--out", tmp_path)


@pytest.mark.slow
def test_the_coverage_of_private_intervals_is_measured(tmp_path):
    assert "| 1% of a lognormal treatment |" in run("bounds.py", "--quick", "--out", tmp_path)


@pytest.mark.slow
def test_a_measured_sum_reports_its_rounds_and_traffic():
    measured = json.loads(run("measure.py", json.dumps({"kind": "sum", "backend": "shamir", "values": 100_000})))
    assert (measured["rounds"], round(measured["bytes per value per site"])) == (2, 40)
    assert measured["error"] <= 10 * 2**-33 + 1e-11


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "options", "row"),
    [
        ("coverage", ["--runs", "1", "--graphs", "1"], "overall, all pairs"),
        ("reading", ["--megabytes", "8", "--repeats", "1"], "MiB: refused in"),
    ],
)
def test_scripts_print_their_tables(module, options, row):
    command = [sys.executable, "-m", f"benchmarks.{module}", *options]
    assert row in subprocess.check_output(command, text=True, cwd=BENCHMARKS.parent)


@pytest.mark.parametrize("rival", rivals.FEDERATED.values())
def test_the_rivals_find_a_collider(rival):
    tables = from_edges("ac bc", noise="uniform")
    assert rival(tables, np.random.default_rng(0)) == {("a", "c"), ("b", "c")}


def test_pc_with_an_oracle_gives_the_cpdag():
    dag = nx.DiGraph([(0, 2), (1, 2), (2, 3), (3, 4), (0, 5)])
    found = rivals.pc(lambda a, b, given: nx.is_d_separator(dag, a, b, set(given)), 6)
    assert set(map(tuple, np.argwhere(found))) == {*dag.edges, (5, 0)}


def test_the_sketch_of_a_squared_length_is_unbiased():
    projected = np.random.default_rng(0).normal(size=(4000, rivals.PROJECTIONS, 2)) @ [3, 4]
    assert rivals.squared_length(projected).mean() == pytest.approx(25, rel=0.02)
