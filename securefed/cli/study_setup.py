"""The commands with which separate parties set up a study: `keygen`, `study`, `check` and `approve`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import securefed as sf
from securefed.cli.options.groups import OptionGroup
from securefed.cli.options.parsing import parse_names
from securefed.cli.options.privacy import StudyPrivacyOptions
from securefed.cli.options.reading import SchemaOptions, SiteReadingOptions
from securefed.cli.options.settings import BackendOptions, DataFile, KeyFile, RuleOptions, StudyFile
from securefed.cli.terminal import say
from securefed.errors import InputError


def keygen(
    name: Annotated[str, Argument(help="Your party's name, which the other parties will see.")],
    key_holder: Annotated[
        str | None,
        Option(metavar="BACKEND", help="Make keys for the party that decrypts totals under paillier or ckks."),
    ] = None,
) -> None:
    """Make a party's keys. Keep NAME.key secret, and send NAME.pub to whoever writes the study.

    \b
    Example:
      securefed keygen north
    """
    if Path(name).name != name:
        raise InputError(f"the name {name!r} contains a folder; give a plain name, since the key files are named by it")
    if key_holder and sf.load_backend(key_holder).holders != "key holder":
        raise InputError(f"the {key_holder} backend has no key holder; leave --key-holder out")
    keys = sf.PrivateKeys.generate(name, key_holder)
    keys.save(f"{name}.key")
    keys.public.save(f"{name}.pub")
    say(f"Wrote {name}.key (private) and {name}.pub. Fingerprint: {keys.public.fingerprint}")


class TableStudyOptions(OptionGroup):
    """What a study of tables lets the coordinator ask."""

    panel = "A study of tables"

    columns: Annotated[list[str] | None, Option(metavar="A,B,C", help="The columns that every site has.")] = None
    holds: Annotated[
        list[str] | None,
        Option(metavar="SITE=A,B", help="One site's columns, if they differ from --columns. Can be repeated."),
    ] = None
    link: Annotated[
        str | None,
        Option(
            metavar="COLUMN",
            help="Match the sites' rows on this identifier. Give each site's columns with --holds, and a --key-holder.",
        ),
    ] = None
    methods: Annotated[
        str, Option(metavar="A,B", help="The methods of discover and effect that sites will answer. Give '' for none.")
    ] = "auto,score"
    statistics: Annotated[
        list[str] | None, Option(metavar="A,B", help="Statistics from installed packages that sites will also answer.")
    ] = None
    declared: SchemaOptions

    def keywords_for(self, site_names: list[str]) -> dict[str, Any]:
        """Return the keywords for `causal_study`."""
        columns_of = {site: parse_names(self.columns) for site in site_names}
        for text in self.holds or []:
            site, _, columns = text.partition("=")
            columns_of[site] = parse_names([columns])
        return {
            "columns": columns_of,
            "link": self.link,
            "methods": parse_names([self.methods]),
            "statistics": parse_names(self.statistics),
            **self.declared.keywords(),
        }


class ArrayStudyOptions(OptionGroup):
    """The kinds of study that sum arrays, and read no tables."""

    panel = "A study of arrays (in place of tables)"

    values: Annotated[bool, Option("--values", help="Allow sums of arrays that your own program supplies.")] = False
    models: Annotated[
        bool, Option("--models", help="Allow model training, at 8 bytes a parameter. The default backend is secagg.")
    ] = False
    min_sites: Annotated[
        int | None, Option(help="Finish a sum if at least this many sites answer. Default: all of them.")
    ] = None


def study(
    *,
    sites: Annotated[list[Path], Argument(metavar="SITE.pub...", help="The sites' public key files.")],
    coordinator: Annotated[
        Path, Option(metavar="NAME.pub", help="The public key of the party that asks the questions and gets totals.")
    ],
    key_holder: Annotated[
        Path | None,
        Option(
            metavar="NAME.pub",
            help="The key of the party that decrypts under paillier and ckks, or deals under --link.",
        ),
    ] = None,
    max_sums: Annotated[
        int | None, Option(help="The query budget: how many different sums each site will answer. Default: 400.")
    ] = None,
    out: Annotated[Path, Option(help="Where to write the study file.")] = Path("study.json"),
    tables: TableStudyOptions,
    arrays: ArrayStudyOptions,
    backend: BackendOptions,
    rules: RuleOptions,
    exact: Annotated[
        bool,
        Option(
            "--exact",
            help="Release exact totals instead of blurred ones. The difference of two can then reveal a person's row.",
            rich_help_panel=RuleOptions.panel,
        ),
    ] = False,
    privacy: StudyPrivacyOptions,
) -> None:
    """Write the study file: who takes part, and what may be asked. Every party then checks and approves it.

    \b
    Example:
      securefed study north.pub south.pub east.pub --coordinator hub.pub --columns age,dose,bp
      securefed study north.pub south.pub east.pub west.pub --coordinator hub.pub --models --min-sites 3
    """
    from securefed.deploy.study_description import describe
    from securefed.protocol.study import DEFAULT_MAX_SUMS

    site_keys = [sf.PublicKeys.load(path) for path in sites]
    parties = site_keys, sf.PublicKeys.load(coordinator), sf.PublicKeys.load(key_holder) if key_holder else None
    settings: dict[str, Any] = {
        "backend": backend.load(default="secagg" if arrays.models else "shamir"),
        "max_sums": DEFAULT_MAX_SUMS if max_sums is None else max_sums,
        "min_sites": arrays.min_sites,
        "privacy": privacy.to_privacy(),
    }
    table_rules = rules.keywords()
    if "min_contributors" in table_rules:
        settings["min_contributors"] = table_rules.pop("min_contributors")

    is_of_arrays = arrays.values or arrays.models
    has_columns = bool(tables.columns or tables.holds)
    has_table_options = bool(has_columns or tables.link or tables.statistics or tables.declared.keywords())
    if is_of_arrays and not has_table_options:
        made = sf.Study(*parties, models=arrays.models, **settings)
    elif has_columns and not is_of_arrays:
        settings |= tables.keywords_for([site.name for site in site_keys])
        made = sf.deploy.causal_study(*parties, rules=sf.Rules(**table_rules, blur=not exact), **settings)
    else:
        raise InputError(
            "a study is of one kind: give --columns for a study of tables, --models for training, or --values for sums "
            "of arrays"
        )
    made.save(out)
    say(*describe(made), f"Wrote {out}.")


def check(*, study: StudyFile, key: KeyFile, data: DataFile = None, reading: SiteReadingOptions) -> None:
    """Check that your keys and table fit a study, and list what it would send and release. Sends nothing.

    \b
    Example:
      securefed check study.json --key north.key --data north.csv
    """
    from securefed.deploy.ledger import ledger_of

    loaded_study = sf.Study.load(study)
    keys = sf.PrivateKeys.load(key)
    say(*sf.deploy.check(loaded_study, keys, data, ledger=ledger_of(key), **reading.keywords()))


class ApprovalOptions(OptionGroup):
    """Changes that a party must allow by a flag, because they weaken the protection of its earlier answers."""

    new_cohort: Annotated[
        bool,
        Option(
            "--new-cohort",
            help="Agree to be summed with other sites than before, or with other weights. Comparing the old totals "
            "with the new ones can reveal one site's numbers.",
        ),
    ] = False
    new_budget: Annotated[
        bool,
        Option(
            "--new-budget",
            help="Agree to go beyond the privacy budget that you approved before: to a larger ε, or to no noise.",
        ),
    ] = False


def approve(*, study: StudyFile, key: KeyFile, approval: ApprovalOptions) -> None:
    """Agree to take part in this study, and in no other. First compare its fingerprint with the other parties.

    \b
    Example:
      securefed approve study.json --key north.key
    """
    from securefed.deploy.ledger import ledger_of

    loaded_study = sf.Study.load(study)
    keys = sf.PrivateKeys.load(key)
    ledger_of(key).approve(loaded_study, keys, **approval.keywords())
    say(f"{keys.name} approved the study {loaded_study.fingerprint}.")
