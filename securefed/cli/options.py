"""The options that several commands share, and their translation into the library's keywords."""

import csv
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
from typer import Argument, Option

import securefed as sf
from securefed.errors import InputError

_reading = partial(Option, rich_help_panel="Reading the tables")
_rule = partial(Option, rich_help_panel="Disclosure rules")
_knowledge = partial(Option, rich_help_panel="Background knowledge")
_output = partial(Option, rich_help_panel="Output")

Files = Annotated[
    list[Path] | None,
    Argument(help="One table per site: text, a workbook, Parquet, Stata, SPSS or SAS.", show_default=False),
]
Backend = Annotated[
    str | None, Option(help="shamir (default), secagg, masking, paillier, ckks, plaintext, or an installed one.")
]
Threshold = Annotated[int | None, Option(help="For shamir: the holders needed. The default is a majority.")]

Columns = Annotated[list[str] | None, _reading(metavar="A,B,C", help="Use only these columns.")]
Exclude = Annotated[list[str] | None, _reading(metavar="A,B", help="Leave these columns out.")]
Rename = Annotated[list[str] | None, _reading(metavar="OLD=NEW", help="Rename a column. Repeatable.")]
Missing = Annotated[
    list[str] | None, _reading(metavar="CODE|COLUMN=CODE", help="A code for a missing value. Repeatable.")
]
Decimal = Annotated[str | None, _reading(metavar=".|,", help="The decimal mark, where a file leaves it open.")]
Sheet = Annotated[str | None, _reading(help="The workbook's sheet to read.")]
Encoding = Annotated[str | None, _reading(help="Of text that is not UTF-8, UTF-16 or Windows-1252, such as gbk.")]
Categorical = Annotated[
    list[str] | None,
    _reading(metavar="A,B|A=L1,L2", help="Read as categories; or one with its levels, reference first. Repeatable."),
]
MaxDropped = Annotated[float | None, _reading(help="The largest share of rows to drop as incomplete (default 0.5).")]
SplitBy = Annotated[str | None, _reading(metavar="COLUMN", help="Cut one file into sites by this column.")]
Schema = Annotated[Path | None, _reading(metavar="FILE.json", help="Each column's kind, levels, unit and bounds.")]
Param = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="A parameter of the statistic; a list is A,B,C. Repeatable.")
]

MinContributors = Annotated[int | None, _rule(help="The fewest sites behind a released number (default 3).")]
MinRows = Annotated[int | None, _rule(help="A site with fewer rows counts as small (default 10).")]
MinDiffering = Annotated[int | None, _rule(help="The fewest people who differ in a column (default 10).")]
MaxReleaseRatio = Annotated[float | None, _rule(help="Released numbers per data value (default 0.5).")]

MaxRowShare = Annotated[
    float | None, _rule(help="One person's largest share of a sum of powers (default 0.9; 1 is off).")
]
SmallSites = Annotated[str | None, _rule(help="A site with few rows may take-part (default), sit-out or refuse.")]
Blur = Annotated[
    bool | None, _rule("--blur", help="Blur the totals, as a deployment does. With files they are exact by default.")
]

Tier = Annotated[list[str] | None, _knowledge(metavar="A,B", help="A tier of variables. Repeat it, earliest first.")]
Forbid = Annotated[list[str] | None, _knowledge(metavar="CAUSE,EFFECT", help="Forbid an edge. Repeatable.")]
Require = Annotated[list[str] | None, _knowledge(metavar="CAUSE,EFFECT", help="Require an edge. Repeatable.")]

Json = Annotated[bool, _output("--json", help="Print the result as JSON, and nothing else.")]
Out = Annotated[list[Path] | None, _output(help="Write .json, .csv, .graphml, .dot, .png or .svg. Repeatable.")]
Report = Annotated[Path | None, _output(metavar="FILE.html", help="Write one self-contained page.")]

_remote = partial(Option, rich_help_panel="Separate machines, in place of files")
Study = Annotated[Path | None, _remote(help="The approved study file.")]
Key = Annotated[Path | None, _remote(metavar="NAME.key", help="The coordinator's private key.")]
Folder = Annotated[Path | None, _remote(help="Reach the parties through this folder.")]
Flower = Annotated[
    Path | None, _remote(metavar="FLWR_HOME", help="Reach them through the default SuperLink set up here.")
]
Timeout = Annotated[float | None, _remote(metavar="SECONDS", help="How long to wait in each round.")]
Once = Annotated[bool, _remote("--once", help="Take the steps that are possible now, and exit.")]
Restart = Annotated[bool, _remote("--restart", help="Give up an unfinished analysis instead of resuming it.")]

READING = (
    "columns",
    "exclude",
    "rename",
    "missing",
    "decimal",
    "sheet",
    "max_dropped",
    "schema",
    "encoding",
    "categorical",
)
RULES = (
    "min_contributors",
    "min_rows",
    "min_differing",
    "max_release_ratio",
    "max_row_share",
    "small_sites",
    "blur",
)


def keywords(params: dict[str, Any], *wanted: str) -> dict[str, Any]:
    """Pick the options that were given, in the form that the library takes."""
    readers: dict[str, Callable[[Any], Any]] = {
        "columns": names,
        "exclude": names,
        "rename": _renames,
        "missing": _codes,
        "schema": sf.Schema.load,
        "categorical": _categories,
    }
    given = {name: params[name] for name in wanted if params.get(name) not in (None, (), [])}
    return {name: readers[name](value) if name in readers else value for name, value in given.items()}


def names(values: list[str]) -> list[str]:
    """Split at commas. A name that holds one goes in double quotes, as in CSV."""
    return [name for row in csv.reader(values, skipinitialspace=True) for name in row if name.strip()]


def statistic(name: str, params: list[str]) -> "sf.Statistic":
    """Make a statistic from NAME=VALUE pairs, reading each value as its parameter's type."""
    from securefed.analysis.registry import load_statistic

    kind, given = load_statistic(name), dict[str, Any]()
    types = {field.encode_name: field.type for field in msgspec.structs.fields(kind)}
    for parameter, equals, text in (param.partition("=") for param in params):
        if not equals or parameter in given:
            raise InputError(f"--param takes NAME=VALUE, once for each name; correct {parameter!r}")
        given[parameter] = _typed(text, types.get(parameter, str))
    return kind.from_params(given, strict=False)


def _typed(text: str, wanted: Any) -> Any:
    """Take the text as one value, as JSON, or as a list with commas: whichever first fits the type."""
    for read in (str, json.loads, lambda text: names([text])):
        with suppress(ValueError, msgspec.ValidationError):
            msgspec.convert(value := read(text), wanted, strict=False)
            return value
    return text


def _renames(values: list[str]) -> dict[str, str]:
    pairs = [pair for value in values for pair in ([value] if value.count("=") == 1 else names([value]))]
    if bad := [pair for pair in pairs if not all(pair.rpartition("="))]:
        raise InputError(f"--rename takes OLD=NEW, not {bad[0]!r}")
    return {old: new for old, _, new in (pair.rpartition("=") for pair in pairs)}


def _categories(values: list[str]) -> dict[str, list[str] | None]:
    found: dict[str, list[str] | None] = {}
    for column, equals, levels in (value.partition("=") for value in values):
        found |= {column: names([levels])} if equals else dict.fromkeys(names([column]))
    return found


def _codes(values: list[str]) -> dict[str, list[str]]:
    codes: dict[str, list[str]] = {}
    for column, _, listed in (value.rpartition("=") for value in values):
        codes.setdefault(column or "*", []).extend(names([listed]))
    return codes
