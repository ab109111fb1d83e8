"""A real SuperLink and SuperNodes on loopback, with TLS and node authentication."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("flwr")

import securefed as sf
from securefed.cli import flower_job
from securefed.flower.loopback import flower_environment, local_federation, locked_node
from securefed.flower.node import flower_command
from tests.support import Deployment, findings, interruptible, undisturbed

pytestmark = pytest.mark.superlink

# Whoever imports the submitted app leaves a mark.
MARKING = "import os, pathlib\npathlib.Path({folder!r}, os.environ['FLWR_HOME'].rpartition('/')[2]).touch()\n"
SUBMIT = "import sys; from securefed.cli import flower_job, main; flower_job._APP = sys.argv[1]; main(sys.argv[2:])"


@pytest.mark.parametrize("analysis", ["discover", "effect"])
@pytest.mark.parametrize("name", ["shamir", "ckks"])
def test_five_sites_equal_one_process_and_run_no_submitted_code(tmp_path, name, analysis):
    federation, home, marks = Deployment(tmp_path, name, "abcde"), tmp_path / "flower", tmp_path / "marks"
    marks.mkdir()
    asked = [analysis, *(["--treatment", "x", "--outcome", "z"] if analysis == "effect" else [])]
    asked += ["--study", *federation.arguments("hub"), "--flower", str(home), "--timeout", "200", "--json"]
    with local_federation(home, [locked_node(federation.arguments(party)) for party in federation.others]):
        app = MARKING.format(folder=str(marks)) + flower_job._APP
        ran = subprocess.run([sys.executable, "-c", SUBMIT, app, *asked], capture_output=True, text=True, timeout=600)
    assert ran.returncode == 0, ran.stderr
    expected = sf.fed_ishc if analysis == "discover" else lambda sites: sf.fed_ece(sites, "x", "z")
    assert findings(json.loads(ran.stdout)) == undisturbed(federation, expected)
    assert [mark.name for mark in marks.iterdir()] == ["superlink"]


def test_the_fedavg_example_runs_as_an_app(tmp_path):
    federation, home = Deployment(tmp_path, "masking", values=True), tmp_path / "flower"

    def files(name, prefix=""):
        return f"{prefix}study='{federation.file(name, 'json')}' {prefix}key='{federation.file(name, 'key')}'"

    nodes = [
        [flower_command("flower-supernode"), "--node-config", f"{files(name, 'securefed-')} seed={seed}"]
        for seed, name in enumerate(federation.others)
    ]
    run = [flower_command("flwr"), "run", Path(__file__).parents[2] / "examples/fedavg", "--stream"]
    with local_federation(home, nodes):
        said = subprocess.check_output(
            [*run, "--run-config", files("hub")], env=flower_environment(home), text=True, timeout=600
        )
    assert "weights: [ 1.198" in said


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_ending_the_command_ends_the_run(tmp_path, ending):
    federation, home = Deployment(tmp_path), tmp_path / "flower"
    asked = ["discover", "--study", *federation.arguments("hub"), "--flower", str(home)]
    command, lock = [sys.executable, "-m", "securefed", *asked], federation.ledger("hub").lock(".analysis.lock", 60)
    with local_federation(home, []), interruptible(command, stderr=subprocess.PIPE, text=True) as waiting:
        assert "waiting for 'a', 'b', 'c'" in waiting.stderr.readline()
        with pytest.raises(TimeoutError):
            lock.acquire(timeout=0)
        waiting.send_signal(ending)
        with lock:
            assert waiting.wait() != 0
        again = subprocess.run([*command, "--timeout", "1"], capture_output=True, text=True)
    assert "no answer yet from 'a', 'b', 'c'" in again.stderr
