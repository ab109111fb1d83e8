"""The commands with which a party answers requests and reviews what it has sent: `serve` and `ledger`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import securefed as sf
from securefed.cli.options.reading import SiteReadingOptions
from securefed.cli.options.settings import DataFile, KeyFile, StudyFile
from securefed.cli.options.transports import ServingOptions
from securefed.cli.terminal import progress_bar, say, show_table
from securefed.errors import InputError

_EVENTS_WITH_A_COST = ("uploaded", "asked", "received", "carried over")


def serve(
    *,
    study: StudyFile,
    key: KeyFile,
    data: DataFile = None,
    transport: ServingOptions,
    confirm: Annotated[bool, Option("--confirm", help="Describe each upload, and ask before sending it.")] = False,
    reading: SiteReadingOptions,
) -> None:
    """Answer the coordinator's requests through a folder, as a site or as the key holder.

    \b
    Example:
      securefed serve study.json --key north.key --data north.csv --folder exchange
    """
    from securefed.deploy.ledger import ledger_of

    def may_send(description: str) -> bool:
        try:
            return not confirm or typer.confirm(f"Send {description}?", err=True)
        except typer.Abort:
            raise KeyboardInterrupt from None  # Ctrl-C is not a refusal, so the request stays open

    loaded_study = sf.Study.load(study)
    keys = sf.PrivateKeys.load(key)
    party = sf.deploy.participant(loaded_study, keys, ledger_of(key), data, may_send, **reading.keywords())
    # Otherwise a mistyped path would become a refusal, which ends the analysis for everyone.
    if data is not None and not data.exists():
        raise InputError(f"the table {data} does not exist; check the path after --data")
    with progress_bar(enabled=not confirm):
        answered = transport.serve(party)
    requests = "request" if answered == 1 else "requests"
    say(f"{keys.name} has answered {answered} {requests} in the folder.")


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
