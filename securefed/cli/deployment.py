"""The commands with which separate parties set up a study and take part in it."""

import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Context, Option

import securefed as sf
from securefed.cli import options as o
from securefed.cli import privacy as p
from securefed.cli.terminal import progress_bar, say, show_table
from securefed.crypto.sealing import fingerprint
from securefed.protocol.study import DEFAULT_MAX_SUMS

StudyFile = Annotated[Path, Argument(metavar="STUDY", help="The study file.", show_default=False)]
KeyFile = Annotated[
    Path, Option(metavar="NAME.key", help="Your private key. Your ledger is beside it.", show_default=False)
]
DataFile = Annotated[Path | None, Option(metavar="TABLE", help="A site's table.")]
SITE_READING = ("rename", "missing", "decimal", "sheet", "max_dropped", "encoding")


def keygen(
    name: Annotated[str, Argument(help="The party's name.", show_default=False)],
    key_holder: Annotated[
        str | None, Option(metavar="BACKEND", help="Make a key holder's keys, for paillier or ckks.")
    ] = None,
) -> None:
    """Make NAME.key, which stays with you, and NAME.pub, which goes to whoever writes the study.

    \b
    Example:
      securefed keygen north
    """
    if Path(name).name != name:
        raise sf.InputError(f"the name {name!r} is also its files' name, and so cannot hold a folder")
    if key_holder and sf.load_backend(key_holder).holders != "key holder":
        raise sf.InputError(f"the {key_holder} backend has no key holder; leave --key-holder out")
    keys = sf.PrivateKeys.generate(name, key_holder)
    keys.save(f"{name}.key")
    keys.public.save(f"{name}.pub")
    say(f"Wrote {name}.key (private) and {name}.pub. Fingerprint: {keys.public.fingerprint}")


def study(
    context: Context,
    sites: Annotated[list[Path], Argument(metavar="SITE.pub...", help="The sites' public keys.", show_default=False)],
    coordinator: Annotated[Path, Option(metavar="NAME.pub", show_default=False)],
    key_holder: Annotated[Path | None, Option(metavar="NAME.pub", help="For paillier and ckks.")] = None,
    columns: Annotated[list[str] | None, Option(metavar="A,B,C", help="The columns that the sites hold.")] = None,
    holds: Annotated[
        list[str] | None, Option(metavar="SITE=A,B", help="Other columns for one site. Repeatable.")
    ] = None,
    methods: Annotated[str, Option(help="The methods whose statistics are allowed; '' for none.")] = "tensor,score",
    values: Annotated[bool, Option("--values", help="Allow sums of arrays, and no tables.")] = False,
    max_sums: Annotated[int, Option(help="The most new questions that a site answers.")] = DEFAULT_MAX_SUMS,
    backend: o.Backend = None,
    threshold: o.Threshold = None,
    min_contributors: o.MinContributors = None,
    min_sites: Annotated[
        int | None, Option(help="With --values or --models, the fewest sites in a sum. By default, all.")
    ] = None,
    min_rows: o.MinRows = None,
    min_differing: o.MinDiffering = None,
    max_release_ratio: o.MaxReleaseRatio = None,
    out: Annotated[Path, Option(help="Where to write it.")] = Path("study.json"),
    statistics: Annotated[
        list[str] | None, Option(metavar="A,B", help="Installed statistics to allow as well.")
    ] = None,
    schema: o.Schema = None,
    max_row_share: o.MaxRowShare = None,
    exact: Annotated[
        bool,
        Option(
            "--exact",
            help="Release exact totals, and not blurred ones. Two of them can then give one person's row.",
            rich_help_panel="Disclosure rules",
        ),
    ] = False,
    models: Annotated[
        bool, Option("--models", help="Allow training at 8 bytes per parameter, by default under secagg.")
    ] = False,
    categorical: o.Categorical = None,
    small_sites: o.SmallSites = None,
    epsilon: p.Epsilon = None,
    delta: p.Delta = None,
    bounds: p.Bounds = None,
    colluders: p.Colluders = None,
    sensitivity: p.Sensitivity = None,
    shares: p.Shares = None,
) -> None:
    """Write the study file, which every party then checks and approves.

    \b
    Example:
      securefed study north.pub south.pub east.pub --coordinator hub.pub --columns age,dose,bp
      securefed study north.pub south.pub east.pub west.pub --coordinator hub.pub --models --min-sites 3
    """
    from securefed.deploy.studies import causal_study, describe

    roster = [sf.PublicKeys.load(path) for path in sites]
    parties = roster, sf.PublicKeys.load(coordinator), sf.PublicKeys.load(key_holder) if key_holder else None
    settings = o.keywords(context.params, "min_contributors", "min_sites", "max_sums")
    settings["backend"] = sf.load_backend(
        backend or ("secagg" if models else "shamir"), **o.keywords(context.params, "threshold")
    )
    values, settings["privacy"] = values or models, p.privacy_of(context.params)
    if values == bool(columns or holds) or (values and (statistics or schema or categorical)):
        raise sf.InputError(
            "give --columns for a study of tables, --models for training, or --values for sums of arrays"
        )
    if values:
        made = sf.Study(*parties, models=models, **settings)
    else:
        held = {site.name: o.names(columns or []) for site in roster}
        held |= {site: o.names([names]) for site, _, names in (entry.partition("=") for entry in holds or ())}
        rules = sf.Rules(**o.keywords(context.params, *o.RULES[1:]), blur=not exact)
        settings |= {"statistics": o.names(statistics or []), **o.keywords(context.params, "schema", "categorical")}
        made = causal_study(*parties, columns=held, methods=o.names([methods]), rules=rules, **settings)
    made.save(out)
    say(*describe(made), f"Wrote {out}.")


def check(
    context: Context,
    study: StudyFile,
    key: KeyFile,
    data: DataFile = None,
    rename: o.Rename = None,
    missing: o.Missing = None,
    decimal: o.Decimal = None,
    sheet: o.Sheet = None,
    max_dropped: o.MaxDropped = None,
    encoding: o.Encoding = None,
) -> None:
    """Say whether your keys, table and version fit a study, and what would be sent and released. Sends nothing.

    \b
    Example:
      securefed check study.json --key north.key --data north.csv
    """
    from securefed import deploy
    from securefed.deploy.ledger import ledger_of

    reading = o.keywords(context.params, *SITE_READING)
    say(*deploy.check(sf.Study.load(study), sf.PrivateKeys.load(key), data, ledger=ledger_of(key), **reading))


def approve(
    study: StudyFile,
    key: KeyFile,
    new_cohort: Annotated[
        bool,
        Option("--new-cohort", help="Also answer again on the same data among other sites, or with other weights."),
    ] = False,
    new_budget: Annotated[
        bool, Option("--new-budget", help="Pass the privacy budget so far, with a larger one or with exact sums.")
    ] = False,
) -> None:
    """Make this the one study that you take part in. First compare its fingerprint with the other parties'.

    \b
    Example:
      securefed approve study.json --key north.key
    """
    from securefed.deploy.ledger import ledger_of

    loaded, keys = sf.Study.load(study), sf.PrivateKeys.load(key)
    ledger_of(key).approve(loaded, keys, new_cohort=new_cohort, new_budget=new_budget)
    say(f"{keys.name} approved the study {loaded.fingerprint}.")


def serve(
    context: Context,
    study: StudyFile,
    key: KeyFile,
    folder: Annotated[Path, Option(help="The shared, synced or hand-carried folder.", show_default=False)],
    data: DataFile = None,
    once: Annotated[bool, Option("--once", help="Answer what is in the folder, and exit.")] = False,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="Exit after so long without a question.")] = None,
    confirm: Annotated[bool, Option("--confirm", help="Ask before each upload.")] = False,
    rename: o.Rename = None,
    missing: o.Missing = None,
    decimal: o.Decimal = None,
    sheet: o.Sheet = None,
    max_dropped: o.MaxDropped = None,
    encoding: o.Encoding = None,
) -> None:
    """Answer the coordinator through a folder, as a site or as the key holder.

    \b
    Example:
      securefed serve study.json --key north.key --data north.csv --folder exchange
    """
    from securefed import deploy
    from securefed.deploy.ledger import ledger_of

    def ask(description: str) -> bool:
        try:
            return not confirm or typer.confirm(f"Send {description}?", err=True)
        except typer.Abort:
            raise KeyboardInterrupt from None  # no answer is no refusal: the question stays open

    loaded, keys, reading = sf.Study.load(study), sf.PrivateKeys.load(key), o.keywords(context.params, *SITE_READING)
    party = deploy.participant(loaded, keys, ledger_of(key), data, ask, **reading)
    if data is not None and not data.exists():  # else a slip of the keyboard would end everyone's analysis
        raise sf.InputError(f"{data} does not exist; check the path")
    with progress_bar(enabled=not confirm):
        answered = deploy.serve_folder(party, folder, 0 if once else math.inf if timeout is None else timeout)
    say(f"{keys.name} has answered {answered} request{'s' * (answered != 1)} in the folder.")


def ledger(path: Annotated[Path, Argument(metavar="NAME.ledger", show_default=False)]) -> None:
    """Print what a party has approved, sent and refused, and what is left of its budget.

    \b
    Example:
      securefed ledger north.ledger
    """
    from securefed.deploy import Ledger
    from securefed.deploy.studies import privacy_so_far
    from securefed.privacy.accounting import epsilon_of

    book = Ledger(path).read()
    say(f"Ledger of {book.owner.name}, fingerprint {book.owner.fingerprint}", style="bold")
    budget = book.privacy_budget
    rows = [
        (
            e.time,
            fingerprint(e.study)[:9],
            e.event,
            e.statistic,
            ", ".join(e.columns),
            f"{e.numbers or ''}",
            str(e.sums) if e.event in ("uploaded", "asked", "received", "carried over") else "",
            *([f"{epsilon_of(e.cost, budget.delta):.3g}" if e.cost else ""] if budget else []),
            ", ".join(e.cohort),
            e.message.hex()[:16],
        )
        for e in book.entries
    ]
    costs = ["cost", *["ε"] * bool(budget)]
    show_table(
        ["time", "study", "event", "statistic", "columns", "numbers", *costs, "summed over", "SHA-256 of message"], rows
    )
    spent = f"{book.history.spent[book.approved]:,} sums are spent, and this ledger records no limit"
    say("", f"Budget in the study {fingerprint(book.approved)}: {book.budget or spent}.")
    say(*(privacy_so_far(book, budget) if budget else ()))
