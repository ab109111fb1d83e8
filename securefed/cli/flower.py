"""The commands that start Flower's servers for a study: `flower node` and `flower local`."""

import os
import shlex
import signal
import time
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

import securefed as sf
from securefed.cli.options.reading import SiteReadingOptions
from securefed.cli.options.settings import DataFile, KeyFile, StudyFile
from securefed.cli.terminal import say
from securefed.errors import InputError, StudyError

# Flower accepts any abbreviation of --isolation and --allow-runtime-dependency-installation.
_UNSAFE_SUPERNODE_FLAGS = ("--is", "--al")


def node(
    *,
    study: StudyFile,
    key: KeyFile,
    supernode: Annotated[
        list[str] | None, Argument(metavar="-- ARGUMENTS", help="Everything after -- is passed to flower-supernode.")
    ] = None,
    data: DataFile = None,
    reading: SiteReadingOptions,
) -> None:
    """Take part in a study as a Flower SuperNode. Unlike an ordinary node, it runs no code that the SuperLink sends.

    \b
    Example:
      securefed flower node study.json --key north.key --data north.csv -- \\
        --superlink hub.example.org:8000 --root-certificates ca.crt --auth-supernode-private-key north.auth
    """
    from securefed.deploy.ledger import ledger_of
    from securefed.flower.node import flower_command, locked_environment

    party_name = _check_party(study, key, data, reading.keywords())
    supernode_arguments = supernode or []
    if any(argument.startswith(_UNSAFE_SUPERNODE_FLAGS) for argument in supernode_arguments):
        raise InputError(
            "Flower's flags for --isolation and for installing dependencies at run time would let the SuperLink run "
            "its own code on this machine; leave them out of the SuperNode's arguments"
        )
    settings = {
        "name": party_name,
        "study": str(study.absolute()),
        "key": str(key.absolute()),
        "ledger": str(ledger_of(key).path.absolute()),
        "table": str(data.absolute()) if data else None,
        "reading": reading.keywords(),
    }
    command = flower_command("flower-supernode")
    os.execve(command, [command, *supernode_arguments], locked_environment(key.with_suffix(".flower"), settings))


def local(
    study: StudyFile,
    parties: Annotated[
        list[str],
        Argument(metavar="KEY[=TABLE]...", help="Each site's key and table, and any key holder's key."),
    ],
    home: Annotated[
        Path, Option(help="The folder for certificates and logs. Pass it to an analysis as --flower.")
    ] = Path("flower"),
) -> None:
    """Try Flower on this machine: start a SuperLink and a SuperNode for each party, with TLS and authentication.

    \b
    Example:
      securefed flower local study.json north.key=north.csv south.key=south.csv east.key=east.csv
    """
    from securefed.flower.loopback import local_federation, locked_node, log_of

    names, node_commands = [], []
    for party in parties:
        key, _, table = party.partition("=")
        names.append(_check_party(study, Path(key), Path(table) if table else None, {}))
        arguments = [str(study), "--key", key]
        if table:
            arguments += ["--data", table]
        node_commands.append(locked_node(arguments))

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # like Ctrl-C, so that the servers are stopped too
    with local_federation(home, node_commands) as (superlink, *nodes):
        say(f"The federation is up. Run discover, effect or ask with --flower {home}, and stop this with Ctrl-C.")
        running = dict(enumerate(nodes, start=1))
        while superlink.poll() is None:
            ended = [number for number, process in running.items() if process.poll() is not None]
            for number in ended:
                command = shlex.join(cast(list[str], running.pop(number).args))
                say(f"The node of {names[number - 1]!r} ended; see {log_of(home, number)}. To restart it:", command)
            time.sleep(0.5)
        raise StudyError(f"Flower's SuperLink ended unexpectedly; its log is {log_of(home, 0)}")


def _check_party(study_file: Path, key: Path, table: Path | None, reading: dict[str, Any]) -> str:
    """Check a party's key, approval and table, and return its name.

    Once the node runs, errors go only to its log. Checking now shows them to the person who starts it.
    """
    from securefed.deploy.ledger import ledger_of

    study = sf.Study.load(study_file)
    keys = sf.PrivateKeys.load(key)
    ledger_of(key).check(study, keys)
    sf.deploy.check(study, keys, table, **reading)
    return keys.name
