"""The commands with which a party answers requests and reviews what it has sent: `join`, `serve` and `ledger`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import securefed as sf
from securefed.cli.options.reading import SiteReadingOptions
from securefed.cli.options.settings import DataFile, KeyFile, StudyFile
from securefed.cli.options.transports import ServingOptions
from securefed.cli.study_setup import ApprovalOptions
from securefed.cli.terminal import progress_bar, say, show_table
from securefed.errors import InputError, StudyError, warn

_EVENTS_WITH_A_COST = ("uploaded", "asked", "received", "carried over")
_NOT_APPROVED = "the study was not approved, and nothing was sent"

ConfirmUploads = Annotated[bool, Option("--confirm", help="Describe each upload, and ask before sending it.")]


def join(
    *,
    study: StudyFile,
    key: KeyFile,
    data: DataFile = None,
    transport: ServingOptions,
    fingerprint: Annotated[
        str | None, Option(help="Do not ask, but approve the study only if it has this fingerprint.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Do not ask. You have compared the fingerprint already.")] = False,
    confirm: ConfirmUploads = False,
    approval: ApprovalOptions,
    reading: SiteReadingOptions,
) -> None:
    """Take part in a study in one step: check your table, read what would be sent, approve, and answer requests.

    Run the same command again after a restart. It does not ask again about a study that you have approved.

    \b
    Example:
      securefed join study.json --key north.key --data north.csv --folder s3://trial/exchange
    """
    from securefed.deploy.ledger import ledger_of

    loaded_study, keys, own_ledger = sf.Study.load(study), sf.PrivateKeys.load(key), ledger_of(key)
    if keys.public == loaded_study.coordinator:
        raise InputError(
            f"{keys.name!r} is the coordinator, and answers no requests; run `securefed approve`, then an analysis"
        )
    if fingerprint is not None and _hex_digits(fingerprint) != _hex_digits(loaded_study.fingerprint):
        raise StudyError(
            f"the study's fingerprint is {loaded_study.fingerprint}, not {fingerprint}: either that is mistyped, or "
            "it is another study or was edited; compare it with the other parties again",
            "wrong-study",
        )
    earlier = own_ledger.read().approved if own_ledger.path.exists() else None
    is_new = earlier != loaded_study.hash
    lines = sf.deploy.check(loaded_study, keys, data, ledger=own_ledger, strict=is_new, **reading.keywords())
    if is_new or approval.new_cohort:
        in_the_folder = transport.file_names()
        if earlier is None:
            _check_is_first_study(own_ledger, loaded_study, keys.name, in_the_folder)
        say(*lines)
        if earlier is None:
            say(f"{keys.name} has no ledger yet. {own_ledger.path} will be made, and must be kept and backed up.")
        elif is_new:
            say(f"{keys.name} takes part in one study at a time, so this study replaces the one approved before.")
        if not yes and fingerprint is None:
            _ask_for_approval(loaded_study)
        own_ledger.approve(loaded_study, keys, **approval.keywords())
        say(f"{keys.name} approved the study {loaded_study.fingerprint}.")
    else:
        say(lines[-1], f"{keys.name} approved the study {loaded_study.fingerprint} earlier.")
    source = f" from {data}" if data else ""
    say(f"{keys.name} now answers{source} through {transport.folder}. Press Ctrl-C to stop.")
    _serve(loaded_study, key, data, transport, confirm, reading)


def _check_is_first_study(ledger: "sf.deploy.Ledger", study: "sf.Study", name: str, in_the_folder: list[str]) -> None:
    """Raise if a party that has no ledger has had one. A new ledger would give it its whole budget a second time."""
    from securefed.protocol.transports.message_files import is_from

    has_left_files = any(Path(f"{ledger.path}{suffix}").exists() for suffix in (".payloads", ".lock"))
    if has_left_files or any(is_from(file_name, study, name) for file_name in in_the_folder):
        raise StudyError(
            f"there is no ledger at {ledger.path}, but {name!r} has taken part before; restore the ledger from a "
            "backup. To start a new ledger, which knows nothing of the earlier answers, run `securefed approve`"
        )


def _hex_digits(fingerprint: str) -> str:
    """Ignore capitals, spaces and dashes, which vary when a fingerprint is written down during a telephone call."""
    return "".join(filter(str.isalnum, fingerprint.lower()))


def _ask_for_approval(study: "sf.Study") -> None:
    say("", f"The study's fingerprint is {study.fingerprint}.", style="bold")
    say("Compare it with the other parties, by telephone or another channel that you trust.")
    try:
        is_approved = typer.confirm("Do they all have this fingerprint, and do you approve the study?", err=True)
    except typer.Abort:  # Ctrl-C, or no terminal
        raise InputError(_NOT_APPROVED + "; in a script, give the agreed fingerprint with --fingerprint") from None
    if not is_approved:
        raise InputError(_NOT_APPROVED, "declined")


def serve(
    *,
    study: StudyFile,
    key: KeyFile,
    data: DataFile = None,
    transport: ServingOptions,
    confirm: ConfirmUploads = False,
    reading: SiteReadingOptions,
) -> None:
    """Answer the coordinator's requests through a folder, as a site or as the key holder.

    \b
    Example:
      securefed serve study.json --key north.key --data north.csv --folder exchange
    """
    _serve(sf.Study.load(study), key, data, transport, confirm, reading)


def _serve(
    study: "sf.Study",
    key: Path,
    data: Path | None,
    transport: ServingOptions,
    confirm: bool,
    reading: SiteReadingOptions,
) -> None:
    from securefed.deploy.ledger import ledger_of

    def may_send(description: str) -> bool:
        try:
            return not confirm or typer.confirm(f"Send {description}?", err=True)
        except typer.Abort:
            raise KeyboardInterrupt from None  # Ctrl-C is not a refusal, so the request stays open

    keys = sf.PrivateKeys.load(key)
    party = sf.deploy.participant(study, keys, ledger_of(key), data, may_send, **reading.keywords())
    # Otherwise a mistyped path would become a refusal, which ends the analysis for everyone.
    if data is not None and not data.exists():
        raise InputError(f"the table {data} does not exist; check the path after --data")
    with progress_bar(enabled=not confirm), _noticing_a_twin(ledger_of(key), keys.name):
        answered = transport.serve(party)
    requests = "request" if answered == 1 else "requests"
    say(f"{keys.name} has answered {answered} {requests} in the folder.")


@contextmanager
def _noticing_a_twin(ledger: "sf.deploy.Ledger", name: str) -> Iterator[None]:
    """Warn if another command is serving with this ledger. The two share one budget, but may read other tables."""
    from securefed.deploy.ledger.ledger import locked

    if_busy = f"another command is already answering for {name!r}; stop one of the two, unless that is intended"
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(ledger.lock(".serving.lock", seconds=0), if_busy))
        except StudyError as error:
            if error.code != "busy":
                raise
            warn(if_busy)
        yield


def ledger(
    path: Annotated[Path, Argument(metavar="NAME.ledger", help="A party's ledger, which is beside its key file.")],
) -> None:
    """Print what a party has approved, sent and refused, and how much of its budget is left.

    \b
    Example:
      securefed ledger north.ledger
    """
    from securefed.crypto.sealing import fingerprint
    from securefed.deploy.study_description import privacy_so_far
    from securefed.privacy.accounting import epsilon_of

    contents = sf.deploy.Ledger(path).read()
    privacy_budget = contents.privacy_budget
    say(f"Ledger of {contents.owner.name}, fingerprint {contents.owner.fingerprint}", style="bold")

    headings = ["time", "study", "event", "statistic", "columns", "numbers", "cost"]
    if privacy_budget:
        headings.append("ε")
    headings += ["summed over", "SHA-256 of message"]
    rows = []
    for entry in contents.entries:
        row = [entry.time, fingerprint(entry.study)[:9], entry.event, entry.statistic, ", ".join(entry.columns)]
        row.append(str(entry.numbers or ""))
        row.append(str(entry.sums) if entry.event in _EVENTS_WITH_A_COST else "")
        if privacy_budget:
            row.append(f"{epsilon_of(entry.cost, privacy_budget.delta):.3g}" if entry.cost else "")
        rows.append([*row, ", ".join(entry.cohort), entry.message.hex()[:16]])
    show_table(headings, rows)

    without_limit = f"{contents.history.spent[contents.approved]:,} sums are spent, and this ledger records no limit"
    say("", f"Budget in the study {fingerprint(contents.approved)}: {contents.budget or without_limit}.")
    if privacy_budget:
        say(*privacy_so_far(contents, privacy_budget))
