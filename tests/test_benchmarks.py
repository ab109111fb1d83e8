"""The benchmark scripts run, and check what they time. Their speed is not tested."""

import json
import math
import os
import subprocess
import sys
from itertools import combinations_with_replacement
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from benchmarks import cd_mini, linked_rivals, rivals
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
def test_individual_effects_are_scored_and_refusals_are_recorded(tmp_path):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.integers(0, 2, (747, 25)), columns=[f"x{number}" for number in range(1, 26)])
    table.loc[:, "x4":"x25"] = 0
    table = table.assign(treatment=generator.integers(0, 2, 747), mu0=table["x1"], mu1=2 + 4 * table["x1"])
    table["y_factual"] = table["mu1"].where(table["treatment"] == 1, table["mu0"]) + generator.normal(0, 0.3, 747)
    (tmp_path / "ihdp").mkdir()
    table.to_csv(tmp_path / "ihdp" / "ihdp_npci_1.csv", index=False)
    run("individual_effects.py", "--data", tmp_path, "--only", "FedECE", "--runs", 1, "--no-rivals", "--out", tmp_path)
    records = pd.read_json(tmp_path / "individual-effects-FedECE.json").set_index("method")
    assert "is constant within every site" in records.loc["securefed, all covariates", "refusal"]
    assert records.loc["securefed, fewer covariates", "covariates"] == 3
    assert records.loc["securefed, fewer covariates", "root PEHE"] < 0.4
    assert records.loc["difference in means", "root PEHE"] == pytest.approx(1.5, abs=0.05)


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


def test_fed_cdh_directs_an_edge_by_the_mechanism_that_changes():
    tables = from_edges("ab", rows=300)
    for shift, table in enumerate(tables):
        table["b"] += shift
    for seed in range(4):
        assert rivals.fed_cdh(tables, np.random.default_rng(seed)) == {("a", "b")}


def test_fed_cdh_directs_an_edge_whose_ends_both_change():
    generator, tables = np.random.default_rng(0), []
    for cause_mean, effect_spread in generator.uniform((-1, 0.3), (1, 2), (20, 2)):
        cause = generator.normal(cause_mean, 1, 100)
        tables.append(pd.DataFrame({"a": cause, "b": cause + generator.normal(0, effect_spread, 100)}))
    for seed in range(4):
        assert rivals.fed_cdh(tables, np.random.default_rng(seed)) == {("a", "b")}


def test_the_kernel_test_sees_curves_and_keeps_its_level_given_two_causes():
    generator, p_values = np.random.default_rng(0), []
    for _ in range(40):
        causes = generator.normal(size=(500, 2))
        effects = causes.sum(axis=1, keepdims=True) ** 2 + generator.normal(size=(500, 2))
        statistics = rivals.KernelStatistics([pd.DataFrame(np.c_[causes, effects])], generator)
        assert statistics.p_value(0, 2, ()) < 0.05
        p_values.append(statistics.p_value(2, 3, (0, 1)))
    assert np.mean(np.array(p_values) < 0.05) <= 0.15


@pytest.mark.parametrize("holdings", [["abcd"] * 3, ["abc", "dcb", "abd", "acd"]])
def test_cdmini_finds_a_chain(holdings):
    tables = from_edges("ab bc cd", sites=len(holdings), noise="exponential")
    sites = [table[list(columns)] for table, columns in zip(tables, holdings, strict=True)]
    assert rivals.cdmini(sites, np.random.default_rng(0)) == {("a", "b"), ("b", "c"), ("c", "d")}


def test_cdmini_integrates_out_a_column_that_a_site_lacks():
    generator, grid = np.random.default_rng(0), np.linspace(-30, 30, 601)
    unmixing, (means, variances) = np.array([[1, 0.3], [-0.8, 1]]), generator.uniform(0.5, 2, (2, 2, 2))
    model = unmixing, np.array([[0.3, 0.7], [0.6, 0.4]]), means, variances
    complete = [cd_mini.Site(np.array([[lacking, 0.7]]), [0, 1], 2).expect(*model) for lacking in grid]
    densities = np.exp([likelihood for likelihood, _ in complete])
    likelihood, moments = cd_mini.Site(np.array([[0.7]]), [1], 2).expect(*model)
    assert np.exp(likelihood) == pytest.approx(densities.sum() * (grid[1] - grid[0]))
    assert moments == pytest.approx(np.average([own for _, own in complete], axis=0, weights=densities))


def test_pc_with_an_oracle_gives_the_cpdag():
    dag = nx.DiGraph([(0, 2), (1, 2), (2, 3), (3, 4), (0, 5)])
    found = rivals.pc(lambda a, b, given: nx.is_d_separator(dag, a, b, set(given)), 6)
    assert set(map(tuple, np.argwhere(found))) == {*dag.edges, (5, 0)}


def test_the_sketch_of_a_squared_length_is_unbiased():
    projected = np.random.default_rng(0).normal(size=(4000, rivals.PROJECTIONS, 2)) @ [3, 4]
    assert rivals.squared_length(projected).mean() == pytest.approx(25, rel=0.02)


def moments_in_python_integers(integers):
    """Of orders 1 to 4, by their factors. The factor 0 is the constant 1."""
    rows = [[1, *row] for row in integers.reshape(-1, integers.shape[-1]).T.tolist()]
    every_moment = list(combinations_with_replacement(range(len(rows[0])), 4))[1:]
    return {factors: sum(math.prod(row[index] for index in factors) for row in rows) for factors in every_moment}


@pytest.mark.parametrize("whole_gram", [False, True])
def test_the_linked_rivals_circuit_gives_every_moment(whole_gram):
    integers = np.random.default_rng(0).integers(-99, 99, (3, 2, 10))
    moments = linked_rivals.secure_moments([*map(linked_rivals.own_monomials, integers)], 2, np, whole_gram)
    assert dict(zip(linked_rivals.moment_factors(6), moments, strict=True)) == moments_in_python_integers(integers)


@pytest.mark.peers
@pytest.mark.parametrize("name", linked_rivals.RIVALS)
def test_the_linked_rivals_moments_are_exact(tmp_path, name):
    """SPU needs an environment of its own. Name that environment's interpreter in SPU_PYTHON."""
    python = sys.executable if name == "mpyc" else os.environ.get("SPU_PYTHON", sys.executable)
    columns = np.random.default_rng(0).exponential(size=(3, 2, linked_rivals.BLOCK_ROWS + 10))
    np.save(tmp_path / "columns.npy", columns)
    measured = json.loads(subprocess.check_output([python, linked_rivals.__file__, name, tmp_path / "columns.npy"]))
    if "note" in measured:
        pytest.skip(measured["note"])
    moments = measured["moments"]
    integers, _ = linked_rivals.rounded(columns, linked_rivals.MOMENT_BITS[name])
    assert dict(zip(linked_rivals.moment_factors(6), moments, strict=True)) == moments_in_python_integers(integers)
