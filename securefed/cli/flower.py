"""The commands that run a study on Flower, and the ServerApp that plays its coordinator."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from typer import Argument, Context, Option

import securefed as sf
from securefed import progress
from securefed.cli import options as o
from securefed.cli.deployment import SITE_READING, DataFile, KeyFile, StudyFile
from securefed.cli.terminal import progress_bar, say
from securefed.files import write_atomically

app = typer.Typer(help="Take part through Flower.\n\nExample: securefed flower local --help", no_args_is_help=True)

grid: ContextVar[Any] = ContextVar("grid", default=None)
"""Set while a command runs inside the ServerApp."""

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
from securefed.cli.flower import run_job
from securefed.flower import node

client = node.client
server = ServerApp()
server.main()(run_job)
"""


@app.command()
def node(
    context: Context,
    study: StudyFile,
    key: KeyFile,
    supernode: Annotated[list[str] | None, Argument(metavar="-- ARGUMENTS", help="For flower-supernode.")] = None,
    data: DataFile = None,
    rename: o.Rename = None,
    missing: o.Missing = None,
    decimal: o.Decimal = None,
    sheet: o.Sheet = None,
    max_dropped: o.MaxDropped = None,
    encoding: o.Encoding = None,
) -> None:
    """Run a SuperNode as a site or the key holder. It runs no code that the SuperLink sends.

    \b
    Example:
      securefed flower node study.json --key north.key --data north.csv -- \\
        --superlink hub.example.org:8000 --root-certificates ca.crt --auth-supernode-private-key north.auth
    """
    from securefed.deploy.ledger import ledger_of
    from securefed.flower.node import flower_command, locked_environment

    reading = o.keywords(context.params, *SITE_READING)
    name = _check_party(study, key, data, reading)
    if any(argument.startswith(("--is", "--al")) for argument in supernode or ()):
        raise sf.InputError(
            "--isolation and runtime dependency installation would let submitted code run; leave them out"
        )
    paths = {"study": study, "key": key, "ledger": ledger_of(key).path, "table": data}
    settings: dict[str, Any] = {what: path and str(path.absolute()) for what, path in paths.items()}
    settings |= {"name": name, "reading": reading}
    command = flower_command("flower-supernode")
    os.execve(command, [command, *(supernode or ())], locked_environment(key.with_suffix(".flower"), settings))


@app.command()
def local(
    study: StudyFile,
    parties: Annotated[
        list[str], Argument(metavar="KEY[=TABLE]...", help="Each site, and any key holder.", show_default=False)
    ],
    home: Annotated[Path, Option(help="The folder for certificates and logs, to pass as --flower.")] = Path("flower"),
) -> None:
    """Start a SuperLink and one SuperNode per party on this machine, with TLS and node authentication.

    \b
    Example:
      securefed flower local study.json north.key=north.csv south.key=south.csv east.key=east.csv
    """
    import signal

    from securefed.flower.loopback import local_federation, locked_node, log_of

    names, nodes = [], []
    for key, _, table in (party.partition("=") for party in parties):
        names.append(_check_party(study, Path(key), Path(table) if table else None, {}))
        nodes.append(locked_node([str(study), "--key", key, *(["--data", table] if table else [])]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    with local_federation(home, nodes) as processes:
        say(f"The federation is up. Run discover, effect or ask with --flower {home}, and stop this with Ctrl-C.")
        running = dict(enumerate(processes[1:], start=1))
        while processes[0].poll() is None:
            for number in [number for number, process in running.items() if process.poll() is not None]:
                command = shlex.join(cast(list[str], running.pop(number).args))
                say(f"The node of {names[number - 1]!r} ended; see {log_of(home, number)}. To restart it:", command)
            time.sleep(0.5)
        raise sf.StudyError(f"the SuperLink ended; see {log_of(home, 0)}")


def _check_party(study_file: Path, key: Path, table: Path | None, reading: dict[str, Any]) -> str:
    """Find a fault now, while its message can still reach the operator. Return the party's name."""
    from securefed import deploy
    from securefed.deploy.ledger import ledger_of

    study, keys = sf.Study.load(study_file), sf.PrivateKeys.load(key)
    ledger_of(key).check(study, keys)
    deploy.check(study, keys, table, **reading)
    return keys.name


def submit(home: Path, arguments: list[str]) -> None:
    """Run this same command as a ServerApp on the SuperLink, which must be on this machine, and exit as it did."""
    from securefed.flower.loopback import flower_environment
    from securefed.flower.node import flower_command

    with tempfile.TemporaryDirectory(prefix="securefed-") as folder, progress_bar():
        job, project = Path(folder), Path(folder) / "securefed-study"
        project.mkdir()
        (project / "pyproject.toml").write_text(_PROJECT)
        (project / "study_app.py").write_text(_APP)
        (job / "job.json").write_text(json.dumps({"folder": str(Path.cwd()), "arguments": arguments}))
        command = [flower_command("flwr"), "run", str(project), "--stream", "--run-config", f"job={json.dumps(folder)}"]
        with (
            (job / "log").open("wb") as log,
            subprocess.Popen(command, stdout=log, stderr=log, env=flower_environment(home)) as run,
        ):
            while run.poll() is None and not (job / "status").exists():
                if (job / "progress").exists():
                    progress.report(*json.loads((job / "progress").read_bytes()))
                time.sleep(0.2)
            run.terminate()
        if not (job / "status").exists():
            said = re.sub(r"[\s\u2500-\u257f]+", " ", (job / "log").read_text("utf-8", "replace"))
            raise sf.StudyError(
                f"Flower did not run the analysis; check that the SuperLink is up. It said: {said[-600:]}"
            )
        out, err, status = ((job / name).read_text("utf-8") for name in ("out", "err", "status"))
    sys.stderr.write(err)
    sys.stdout.write(out)
    raise SystemExit(int(status))


def run_job(flower_grid: Any, context: Any) -> None:
    """The ServerApp's main function."""
    from securefed.cli import main

    job, status = Path(context.run_config["job"]), 0
    asked = json.loads((job / "job.json").read_bytes())
    grid.set(flower_grid)
    with (
        chdir(asked["folder"]),
        (job / "out").open("w", encoding="utf-8") as out,
        (job / "err").open("w", encoding="utf-8") as err,
        redirect_stdout(out),
        redirect_stderr(err),
        progress.watching(lambda *state: write_atomically(job / "progress", json.dumps(state).encode())),
    ):
        try:
            main(asked["arguments"])
        except SystemExit as stopped:
            status = int(stopped.code or 0)
    write_atomically(job / "status", str(status).encode())
