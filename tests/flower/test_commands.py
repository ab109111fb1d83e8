"""Starting and stopping Flower's own programs, without any server."""

import json
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

pytest.importorskip("flwr")

import securefed as sf
from securefed.cli import flower_job
from securefed.flower import loopback, node
from tests.support import Deployment


def test_flowers_commands_are_found_away_from_the_interpreter(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", str(tmp_path))
    command = Path(node.flower_command("flower-superlink"))
    assert "flwr" in command.read_text()
    assert loopback.flower_environment(tmp_path)["PATH"].startswith(str(command.parent))

    monkeypatch.setattr(node.metadata, "files", lambda name: None)  # as after a system's own package manager
    with pytest.raises(sf.StudyError, match="flwr cannot be found; add the folder that holds it to PATH"):
        node.flower_command("flwr")
    (tmp_path / "flwr").touch(0o700)
    assert node.flower_command("flwr") == str(tmp_path / "flwr")


def test_on_windows_a_local_federation_is_refused_before_anything_starts(monkeypatch, tmp_path):
    monkeypatch.setattr(node, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a server was started"))
    with pytest.raises(sf.StudyError, match="Linux or macOS"), loopback.local_federation(tmp_path, []):
        pass


def test_the_run_stops_when_its_submitter_is_gone_and_can_be_resumed(tmp_path):
    federation, job, is_polling = Deployment(tmp_path), tmp_path / "job", threading.Event()
    job.mkdir()
    arguments = ["discover", "--study", *federation.arguments("hub"), "--flower", "home"]
    (job / "job.json").write_text(json.dumps({"folder": str(Path.cwd()), "arguments": arguments}))
    without_nodes = SimpleNamespace(get_node_ids=lambda: is_polling.set() or [])
    context = SimpleNamespace(run_config={"job": str(job)})
    run = threading.Thread(target=flower_job.run_job, args=[without_nodes, context], daemon=True)
    with FileLock(job / "submitter"):
        run.start()
        assert is_polling.wait(120)
        with pytest.raises(sf.StudyError, match="is running another analysis"):
            sf.fed_ishc(federation.connection())
    run.join(120)
    assert not run.is_alive()
    assert federation.run().rows == 600
    assert [entry.statistic for entry in federation.ledger("hub").read().entries].count("flow") == 1
