"""The benchmark scripts run, and check what they time. Their speed is not tested."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def run(script, *arguments):
    return subprocess.check_output([sys.executable, BENCHMARKS / script, *map(str, arguments)], text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "options", "row"),
    [
        ("discovery.py", ["--only", "small", "--no-peers", "--quick"], "| standardised | 10 |"),
        ("effects.py", ["--only", "synthetic", "--variables", 10, "--sites", 5, "--graphs", 1], "| FedECE-vote O |"),
    ],
)
def test_accuracy_scripts_write_tables_and_plots(tmp_path, script, options, row):
    assert row in run(script, *options, "--out", tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".md", ".json", ".png"}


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
