"""A Flower SuperNode that runs the installed securefed, and never the code that a SuperLink sends.

An ordinary SuperNode runs any app that is submitted to its SuperLink, and such an app could read the site's table.
Flower starts each task by running a command from PATH, which unpacks and imports the app. So this node gets a PATH of
its own. There, the command for a ClientApp runs this module instead, and the commands for other tasks only fail.

This relies on Flower's internals, so it refuses to start under a version that it was not tested with.
"""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import flwr
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.supercore.constant import TASK_TYPE_TO_COMMAND

from securefed.deploy.ledger import Ledger
from securefed.deploy.party import Participant
from securefed.errors import StudyError
from securefed.files import make_folder
from securefed.flower.records import answer
from securefed.protocol.keys import PrivateKeys
from securefed.tables.study import Study

_SETTINGS = "SECUREFED_NODE"
_TESTED_FLOWER = "1.42."

client = ClientApp()


@client.query()
def _step(message: Message, context: Context) -> Message:
    """Answer one request. Everything is loaded anew from files, since Flower starts a process for each message."""
    settings = json.loads(os.environ[_SETTINGS])

    def make_participant() -> Participant:
        from securefed.deploy import participant

        study, keys = Study.load(settings["study"]), PrivateKeys.load(settings["key"])
        return participant(study, keys, Ledger(settings["ledger"]), settings["table"], **settings["reading"])

    return answer(message, settings["name"], make_participant)


def flower_command(name: str) -> str:
    """Return the path of one of Flower's commands: where this Python's Flower has installed it, or else on PATH."""
    installed = [Path(file.locate()).resolve().parent for file in metadata.files("flwr") or [] if file.stem == name]
    command = shutil.which(name, path=os.pathsep.join([*map(str, installed), os.environ.get("PATH", "")]))
    if command is None:
        raise StudyError(f"Flower's command {name} cannot be found; add the folder that holds it to PATH")
    return command


def check_platform() -> None:
    """Raise unless a node can be kept from running the SuperLink's code here."""
    if sys.platform == "win32" or not flwr.__version__.startswith(_TESTED_FLOWER):
        raise StudyError(
            f"a node needs Flower {_TESTED_FLOWER}x on Linux or macOS, because securefed cannot otherwise keep it "
            "from running code that the server sends; install that version, or use `securefed join` with a folder"
        )


def locked_environment(home: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """Write the replacement commands under `home`, and return the environment in which to start flower-supernode.

    `settings` holds the party's name, the paths of its files, and its reading options.
    """
    check_platform()
    commands = home.absolute() / "commands"
    make_folder(commands, 0o700)
    scripts = dict.fromkeys(TASK_TYPE_TO_COMMAND.values(), "exit 1") | {
        "flower-superexec": f'exec {shlex.quote(flower_command("flower-superexec"))} "$@"',
        "flwr-clientapp": f'exec {shlex.quote(sys.executable)} -P -m {__name__} "$@"',
    }
    for name, script in scripts.items():
        (commands / name).write_text(f"#!/bin/sh\n{script}\n")
        (commands / name).chmod(0o700)
    return {**os.environ, "PATH": str(commands), "FLWR_HOME": str(home.absolute()), _SETTINGS: json.dumps(settings)}


def _run_installed_app() -> None:
    """Run Flower's own ClientApp process, with its steps that install and load the submitted app replaced."""
    runtime = import_module("flwr.supernode.runtime.run_clientapp")
    replacements = {
        "install_from_fab": lambda *_, **__: None,
        "install_app_dependencies": lambda *_, **__: None,
        "get_load_client_app_fn": lambda **_: lambda *_: client,
    }
    for name, replacement in replacements.items():
        getattr(runtime, name)  # if Flower has moved it, stop rather than run unguarded
        setattr(runtime, name, replacement)
    import_module("flwr.supernode.cli.flwr_clientapp").flwr_clientapp()


if __name__ == "__main__":
    _run_installed_app()
