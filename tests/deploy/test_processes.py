"""Parties as separate processes, each with only its own files."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import pandas as pd
import pytest

import securefed as sf
from securefed import deploy
from tests.support import BACKENDS, Deployment, findings, quick, undisturbed

COMMAND = [sys.executable, "-m", "securefed"]


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKENDS)
def test_sites_over_a_folder_equal_one_process(tmp_path, name):
    federation = Deployment(tmp_path, name, "abcde" if name in ("shamir", "ckks") else "abc")
    hub = ["--study", *federation.arguments("hub"), "--folder", federation.exchange, "--timeout", "120", "--json"]
    with ExitStack() as stack:
        for party in federation.others:
            serve = [
                *COMMAND,
                "serve",
                *federation.arguments(party),
                "--folder",
                federation.exchange,
                "--timeout",
                "200",
            ]
            stack.callback(stack.enter_context(subprocess.Popen(serve, cwd=tmp_path / party)).kill)
        graph, effects = (
            json.loads(subprocess.run([*COMMAND, *asked, *hub], capture_output=True, check=True).stdout)
            for asked in (["discover"], ["effect", "--treatment", "x", "--outcome", "z", "--method", "vote"])
        )
    assert findings(graph) == undisturbed(federation)
    assert findings(effects) == undisturbed(federation, lambda sites: sf.fed_ece(sites, "x", "z", method="vote"))


def play_until_killed(federation, victim, moment):
    """Take the victim's step in a child process, which is killed just before or after one of its writes."""

    def step():
        replace, fsync, moments = Path.replace, os.fsync, count()

        def tick():
            if next(moments) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        Path.replace = lambda path, target: (tick(), replace(path, target), tick())
        # The ledger is flushed after its record and again after its head, and the other files before they are renamed.
        os.fsync = lambda file: (fsync(file), Path(f"/proc/self/fd/{file}").resolve().suffix == ".ledger" and tick())
        try:
            sf.fed_ishc(federation.connection()) if victim == "hub" else serve(federation, victim)
        except sf.WaitingError:
            os._exit(3)
        os._exit(0 if victim == "hub" else 3)

    (child := multiprocessing.get_context("fork").Process(target=step)).start()
    child.join()
    assert child.exitcode in (0, 3, -signal.SIGKILL)
    return child.exitcode


def serve(federation, name):
    deploy.serve_folder(federation.party(name), federation.exchange, timeout=0)


def restart_and_finish(federation):
    """Return the result, and check on the way that no answer is ever replaced by another."""
    sent, result = {}, None
    while not result:
        for path in federation.exchange.glob("*-to-0.sfm"):
            assert sent.setdefault(path.name, path.read_bytes()) == path.read_bytes()
        result = federation.step()
    return result


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "victim"),
    [("shamir", "b"), ("masking", "b"), ("paillier", "vault"), ("shamir", "hub")],
)
def test_kill_9_at_every_write_then_a_restart_gives_the_right_result(tmp_path, name, victim):
    root, before_the_step = tmp_path / "parties", tmp_path / "before"
    root.mkdir()
    federation = Deployment(root, quick(name))
    # Frames, since files would be parsed again after every restart.
    federation.tables = {site: pd.read_csv(path) for site, path in federation.tables.items()}
    expected, kills, finished = undisturbed(federation), 0, False
    while not finished:
        shutil.copytree(root, before_the_step)
        for moment in count():
            if (status := play_until_killed(federation, victim, moment)) != -signal.SIGKILL:
                break
            assert findings(restart_and_finish(federation)) == expected
            entries = federation.ledger("b").read().entries
            uploads = [entry.statistic for entry in entries if entry.event == "uploaded"]
            # Only a coordinator that dies after it has finished asks again, and then gets the same totals.
            assert uploads == ["flow", "counts", "counts", "screening", "cumulants", "fit check"] or victim == "hub"
            kills += 1
            shutil.rmtree(root)
            shutil.copytree(before_the_step, root)
        shutil.rmtree(before_the_step)
        for other in set(federation.others) - {victim}:
            serve(federation, other)
        with suppress(sf.WaitingError):
            finished = status == 0 if victim == "hub" else sf.fed_ishc(federation.connection())
    assert kills >= 20
