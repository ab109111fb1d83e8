"""The flags with which parties on separate machines reach each other.

To add a transport, give each of the two groups a flag for it, and make the transport in `_open_transport` and `serve`.
"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import securefed as sf
from securefed.cli import flower_job
from securefed.cli.options.groups import OptionGroup
from securefed.errors import InputError

if TYPE_CHECKING:
    from securefed.deploy import Participant

_USAGE = (
    "either give the sites' files, or reach real sites with --study, --key, and exactly one of --folder and --flower"
)


class ConnectionOptions(OptionGroup):
    """How the coordinator reaches the other parties."""

    panel = "Sites on separate machines (in place of files)"

    study: Annotated[Path | None, Option(help="The study file that all parties have approved.")] = None
    key: Annotated[Path | None, Option(metavar="NAME.key", help="The coordinator's private key file.")] = None
    folder: Annotated[
        str | None,
        Option(
            metavar="PATH|ADDRESS", help="Exchange messages through this folder, or an s3://, az:// or gs:// address."
        ),
    ] = None
    flower: Annotated[
        Path | None,
        Option(
            metavar="FLWR_HOME", help="Exchange messages through Flower, using the default SuperLink in this folder."
        ),
    ] = None
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="How long to wait for answers in each round. Default: no limit.")
    ] = None
    once: Annotated[
        bool, Option("--once", help="Do not wait: take the steps that are possible now, and exit. Run it again later.")
    ] = False
    restart: Annotated[bool, Option("--restart", help="Abandon an unfinished analysis instead of resuming it.")] = False

    @property
    def is_given(self) -> bool:
        return any([self.study, self.key, self.folder, self.flower])

    @property
    def may_wait(self) -> bool:
        """Whether this command waits for other parties. Inside Flower's ServerApp it does not show that itself."""
        return self.is_given and not self.once and not flower_job.is_running()

    def input_files(self) -> list[Path]:
        return [path for path in (self.study, self.key) if path]

    def connect(self, site_files: list[Path], command_line: list[str]) -> "sf.Connection":
        """Connect to the study's parties.

        With --flower, the first call does not return. It runs `command_line` again inside Flower's ServerApp, which
        is the only place that can reach the nodes, and exits with that run's status.
        """
        from securefed.deploy.ledger import ledger_of

        if site_files or self.study is None or self.key is None or bool(self.folder) == bool(self.flower):
            raise InputError(_USAGE)
        if self.once and self.flower:
            raise InputError("--once is for a folder, since a round on Flower takes tens of seconds; use --timeout")
        study = sf.Study.load(self.study)
        keys = sf.PrivateKeys.load(self.key)
        ledger = ledger_of(self.key)
        ledger.check(study, keys)

        timeout = _seconds_to_wait(self.once, self.timeout)
        transport = self._open_transport(study, timeout, command_line)
        return sf.deploy.ResumableConnection(study, keys, transport, ledger, restart=self.restart)

    def _open_transport(self, study: "sf.Study", timeout: float, command_line: list[str]) -> "sf.Transport":
        if self.folder:
            return sf.deploy.FolderTransport(self.folder, study, timeout)

        from securefed.flower import FlowerTransport

        assert self.flower is not None
        if not flower_job.is_running():
            flower_job.submit_and_exit(self.flower, command_line)
        return FlowerTransport(flower_job.grid.get(), study, timeout)


class ServingOptions(OptionGroup):
    """How a site or a key holder receives the coordinator's requests."""

    folder: Annotated[
        str,
        Option(
            metavar="PATH|ADDRESS",
            help="The folder for messages: shared, synced or carried by hand, or an s3://, az:// or gs:// address.",
        ),
    ]
    once: Annotated[bool, Option("--once", help="Answer the requests that are waiting now, and exit.")] = False
    timeout: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Exit after this long without a request. Default: run until Ctrl-C."),
    ] = None

    def file_names(self) -> list[str]:
        """List the folder. Raise if it cannot be reached or is given wrongly, such as with wrong credentials."""
        from securefed.protocol.transports.folder import storage_at

        storage = storage_at(self.folder)
        storage.check()
        return list(storage.listing())

    def serve(self, party: "Participant") -> int:
        """Answer requests until it is time to stop. Return how many were answered."""
        return sf.deploy.serve_folder(party, self.folder, _seconds_to_wait(self.once, self.timeout))


def _seconds_to_wait(once: bool, timeout: float | None) -> float:
    if once:
        return 0
    return math.inf if timeout is None else timeout
