"""Runs a command inside Flower's ServerApp, which is the only place from which the nodes can be reached.

`securefed discover --flower HOME` runs twice. The user's process submits a small Flower app, and that app runs the same
command line beside the SuperLink. The two processes are on one machine, and talk through files in a temporary folder:

    job.json    the working directory and the command line
    progress    the latest progress report
    out, err    what the command printed
    status      its exit status, which is written last
    submitter   a lock that the user's process holds

Flower lets a run go on when the command that submitted it ends. So the ServerApp watches that lock, and stops the
analysis once the user's process is gone, whether by Ctrl-C or in any other way. The analysis can then be resumed.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn

from securefed import progress
from securefed.cli.terminal import progress_bar
from securefed.errors import StudyError
from securefed.files import write_atomically

grid: ContextVar[Any] = ContextVar("grid", default=None)
"""Flower's handle on the nodes. It is set only while a command runs inside the ServerApp."""

_PROJECT = """
[project]
name = "securefed-study"
version = "1.0.0"
description = "The coordinator of a securefed study"
license = "Apache-2.0"
[tool.flwr.app]
publisher = "securefed"
[tool.flwr.app.components]
serverapp = "study_app:server"
clientapp = "study_app:client"
[tool.flwr.app.config]
job = ""
"""
_APP = """
from flwr.serverapp import ServerApp
from securefed.cli.flower_job import run_job
from securefed.flower import node

client = node.client
server = ServerApp()
server.main()(run_job)
"""
_SPACES_AND_BOX_DRAWING = r"[\s\u2500-\u257f]+"


def is_running() -> bool:
    """Say whether this process is the ServerApp."""
    return grid.get() is not None


def submit_and_exit(flower_home: Path, command_line: list[str]) -> NoReturn:
    """Run the command line on the SuperLink, repeat what it printed, and exit with its status."""
    from filelock import FileLock

    with (
        tempfile.TemporaryDirectory(prefix="securefed-", ignore_cleanup_errors=True) as folder,
        FileLock(Path(folder, "submitter")),
        progress_bar(or_lines=True),
    ):
        job = Path(folder)
        (job / "job.json").write_text(json.dumps({"folder": str(Path.cwd()), "arguments": command_line}))
        _submit_and_wait(job, flower_home)
        if not (job / "status").exists():
            log = re.sub(_SPACES_AND_BOX_DRAWING, " ", (job / "log").read_text("utf-8", "replace"))
            raise StudyError(f"Flower did not run the analysis; check that the SuperLink is up. It said: {log[-600:]}")
        out, err, status = ((job / name).read_text("utf-8") for name in ("out", "err", "status"))
    sys.stderr.write(err)
    sys.stdout.write(out)
    raise SystemExit(int(status))


def _submit_and_wait(job: Path, flower_home: Path) -> None:
    from securefed.flower.loopback import flower_environment
    from securefed.flower.node import flower_command

    project = job / "securefed-study"
    project.mkdir()
    (project / "pyproject.toml").write_text(_PROJECT)
    (project / "study_app.py").write_text(_APP)
    command = [flower_command("flwr"), "run", str(project), "--stream", "--run-config", f"job={json.dumps(str(job))}"]
    with (
        (job / "log").open("wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=flower_environment(flower_home)) as process,
    ):
        try:
            while process.poll() is None and not (job / "status").exists():
                if (job / "progress").exists():
                    progress.report(*json.loads((job / "progress").read_bytes()))
                time.sleep(0.2)
        finally:
            process.terminate()


class _WatchedGrid:
    """Stands in for Flower's grid. The transport uses it in every poll, and is interrupted if the submitter is gone."""

    def __init__(self, flower_grid: Any, job: Path) -> None:
        self._grid = flower_grid
        self._job = job

    def __getattr__(self, name: str) -> Any:
        if not _is_submitter_waiting(self._job):
            raise KeyboardInterrupt
        return getattr(self._grid, name)


def _is_submitter_waiting(job: Path) -> bool:
    from filelock import FileLock, Timeout

    if not (job / "job.json").exists():
        return False
    try:
        with FileLock(job / "submitter", timeout=0):
            return False
    except Timeout:
        return True


def run_job(flower_grid: Any, context: Any) -> None:
    """Run the submitted command line. This is the ServerApp's main function."""
    from securefed.cli import main

    job = Path(context.run_config["job"])
    if not _is_submitter_waiting(job):
        return
    submitted = json.loads((job / "job.json").read_bytes())
    grid.set(_WatchedGrid(flower_grid, job))
    status = 0
    with (
        chdir(submitted["folder"]),
        (job / "out").open("w", encoding="utf-8") as out,
        (job / "err").open("w", encoding="utf-8") as err,
        redirect_stdout(out),
        redirect_stderr(err),
        progress.watching(lambda *report: write_atomically(job / "progress", json.dumps(report).encode())),
    ):
        try:
            main(submitted["arguments"])
        except SystemExit as stopped:
            status = int(stopped.code or 0)
    if _is_submitter_waiting(job):
        write_atomically(job / "status", str(status).encode())
