"""The flags for the backend, the disclosure rules and background knowledge, and a few shared arguments."""

from dataclasses import fields
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from typer import Argument, Option

import securefed as sf
from securefed.cli.options.groups import OptionGroup, parameter
from securefed.cli.options.parsing import parse_names
from securefed.cli.options.reading import ReadingOptions
from securefed.tables.rule_settings import Rules

SiteFiles = Annotated[
    list[Path] | None,
    Argument(help="One table for each site: CSV or other text, a workbook, Parquet, Stata, SPSS or SAS."),
]
SplitBy = Annotated[
    str | None,
    Option(
        metavar="COLUMN",
        help="Split a single file into sites, one for each value of this column.",
        rich_help_panel=ReadingOptions.panel,
    ),
]
StatisticParams = Annotated[
    list[str] | None,
    Option(metavar="NAME=VALUE", help="Set a parameter of the statistic. Write a list as A,B,C. Can be repeated."),
]
DiscoveryMethod = Annotated[
    str, Option(help="How to find the graph: auto, tensor, entropy, or the FedISHC paper's ishc or hc.")
]
StudyFile = Annotated[Path, Argument(metavar="STUDY", help="The study file, which `securefed study` writes.")]
KeyFile = Annotated[Path, Option(metavar="NAME.key", help="Your private key file. Your ledger is kept beside it.")]
DataFile = Annotated[Path | None, Option(metavar="TABLE", help="Your table, if you are a site.")]


class BackendOptions(OptionGroup):
    """Which secure-sum protocol to use. Every option after `backend` is passed to that backend."""

    panel = "Secure sum"

    backend: Annotated[
        str | None,
        Option(
            help="The protocol that adds the sites' numbers: shamir (the default), secagg, masking, paillier, ckks, "
            "plaintext (not secure), or one that another package installs."
        ),
    ] = None
    threshold: Annotated[
        int | None, Option(help="For shamir: how many sites' shares are needed to open a sum. Default: a majority.")
    ] = None

    def load(self, default: str = "shamir") -> "sf.backends.Backend":
        options = self.keywords()
        return sf.load_backend(options.pop("backend", default), **options)


class RuleOptions(OptionGroup):
    """The fields of `Rules`, and `min_contributors`, which is a setting of the study itself."""

    panel = "Disclosure rules"

    min_contributors: Annotated[
        int | None, Option(help="Release a number only if at least this many sites add to it. Default: 3.")
    ] = None

    @classmethod
    def parameters(cls) -> list[Parameter]:
        flags, types = super().parameters(), get_type_hints(Rules)
        for field in fields(Rules):
            if "help" in field.metadata:
                help_text = f"{field.metadata['help']} Default: {field.default}."
                flags.append(parameter(field.name, Annotated[types[field.name] | None, Option(help=help_text)]))
        return flags


class TableOptions(OptionGroup):
    """The sites' files, and the settings of an analysis in which every party runs in this process."""

    files: SiteFiles = None
    backend: BackendOptions
    reading: ReadingOptions
    split_by: SplitBy = None
    rules: RuleOptions
    blur: Annotated[
        bool | None,
        Option(
            "--blur",
            help="Give each row a secret weight near 1, as a study between separate machines does. Without this, "
            "totals from files are exact.",
            rich_help_panel=RuleOptions.panel,
        ),
    ] = None

    def keywords(self) -> dict[str, Any]:
        """Return the keywords for reading and for the rules. The files and the backend are passed separately."""
        keywords = self.reading.keywords() | self.rules.keywords() | {"split_by": self.split_by, "blur": self.blur}
        return {name: value for name, value in keywords.items() if value is not None}


class KnowledgeOptions(OptionGroup):
    """What the user already knows about the causal graph."""

    panel = "Background knowledge"

    tier: Annotated[
        list[str] | None,
        Option(
            metavar="A,B",
            help="Variables that belong to one period. Repeat it, earliest first: no edge may run to an earlier tier.",
        ),
    ] = None
    forbid: Annotated[
        list[str] | None, Option(metavar="CAUSE,EFFECT", help="The graph must not have this edge. Can be repeated.")
    ] = None
    require: Annotated[
        list[str] | None, Option(metavar="CAUSE,EFFECT", help="The graph must have this edge. Can be repeated.")
    ] = None

    def keywords(self) -> dict[str, Any]:
        if not (self.tier or self.forbid or self.require):
            return {}
        knowledge = sf.Knowledge(
            tiers=_parse_each(self.tier), forbidden=_parse_each(self.forbid), required=_parse_each(self.require)
        )
        return {"knowledge": knowledge}


def _parse_each(texts: list[str] | None) -> list[Any]:
    return [parse_names([text]) for text in texts or []]
