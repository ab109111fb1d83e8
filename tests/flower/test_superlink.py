"""A real SuperLink and SuperNodes on loopback, with TLS and node authentication."""

import json
import subprocess
import sys

import pytest

pytest.importorskip("flwr")

import securefed as sf
from securefed.cli import flower as commands
from securefed.flower.local import local_federation
from tests.support import Deployment, findings

pytestmark = pytest.mark.superlink

# Whoever imports the submitted app leaves a mark.
MARKING = "import os, pathlib\npathlib.Path({folder!r}, os.environ['FLWR_HOME'].rpartition('/')[2]).touch()\n"
SUBMIT = "import sys; from securefed.cli import flower, main; flower._APP = sys.argv[1]; main(sys.argv[2:])"


@pytest.mark.parametrize("analysis", ["discover", "effect"])
@pytest.mark.parametrize("name", ["shamir", "ckks"])
def test_five_sites_equal_one_process_and_run_no_submitted_code(tmp_path, name, analysis):
    federation, home, marks = Deployment(tmp_path, name, "abcde"), tmp_path / "flower", tmp_path / "marks"
    marks.mkdir()
    asked = [analysis, *(["--treatment", "x", "--outcome", "z"] if analysis == "effect" else [])]
    asked += ["--study", *federation.arguments("hub"), "--flower", str(home), "--timeout", "200", "--json"]
    with local_federation(home, [federation.arguments(party) for party in federation.others]):
        app = MARKING.format(folder=str(marks)) + commands._APP
        ran = subprocess.run([sys.executable, "-c", SUBMIT, app, *asked], capture_output=True, text=True, timeout=600)
    assert ran.returncode == 0, ran.stderr
    expected = sf.fed_ishc(federation.tables) if analysis == "discover" else sf.fed_ece(federation.tables, "x", "z")
    assert findings(json.loads(ran.stdout)) == findings(expected)
    assert [mark.name for mark in marks.iterdir()] == ["superlink"]
