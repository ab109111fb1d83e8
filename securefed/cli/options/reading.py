"""The flags for reading tables. They are derived from `Reading`, so each field added there gets a flag here."""

from collections.abc import Callable
from dataclasses import Field, fields
from functools import cache
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_type_hints

from typer import Option

import securefed as sf
from securefed.cli.options.groups import OptionGroup, parameter
from securefed.cli.options.parsing import parse_categories, parse_missing_codes, parse_renames, parse_terms
from securefed.tables.reading import Reading


class _Syntax(NamedTuple):
    """How an option's value is written on the command line."""

    typer_type: Any
    metavar: str | None = None
    parse: Callable[[Any], Any] = lambda value: value


_LIST_OF_NAMES = _Syntax(list[str], "A,B", parse_terms)
_SPECIAL_SYNTAX = {
    "rename": _Syntax(list[str], "OLD=NEW", parse_renames),
    "missing": _Syntax(list[str], "CODE|COLUMN=CODE", parse_missing_codes),
    "categorical": _Syntax(list[str], "A,B|A=LEVEL,LEVEL", parse_categories),
    "schema": _Syntax(Path, "FILE.json", lambda path: sf.Schema.load(path)),
}


@cache
def _syntax_of(name: str) -> _Syntax:
    """A field is written as a single value if its type is one, and otherwise as a list with commas."""
    if name in _SPECIAL_SYNTAX:
        return _SPECIAL_SYNTAX[name]
    field_type = get_type_hints(Reading)[name]
    for single_type in (bool, int, float, str):
        if field_type in (single_type, single_type | None):
            return _Syntax(single_type)
    return _LIST_OF_NAMES


def _flag_for(field: Field[Any]) -> Parameter:
    syntax = _syntax_of(field.name)
    help_text = field.metadata["help"]
    if syntax.typer_type == list[str]:
        help_text += " Can be repeated."
    if isinstance(field.default, int | float | str):
        help_text += f" Default: {field.default}."
    return parameter(field.name, Annotated[syntax.typer_type | None, Option(metavar=syntax.metavar, help=help_text)])


class ReadingOptions(OptionGroup):
    """Every option of `Reading`, for commands that are given all the sites' files."""

    panel = "Reading the tables"

    @classmethod
    def includes(cls, field: Field[Any]) -> bool:
        return True

    @classmethod
    def parameters(cls) -> list[Parameter]:
        return [_flag_for(field) for field in fields(Reading) if cls.includes(field)]

    def keywords(self) -> dict[str, Any]:
        return {name: _syntax_of(name).parse(value) for name, value in super().keywords().items()}

    def input_files(self) -> list[Path]:
        """List the files that the options name, so that no output overwrites them."""
        return [value for value in vars(self).values() if isinstance(value, Path)]


class SiteReadingOptions(ReadingOptions):
    """The options with which a site reads its own table in a deployment. The study decides the others."""

    panel = "Reading your table"

    @classmethod
    def includes(cls, field: Field[Any]) -> bool:
        return not field.metadata.get("set_by_study")


class SchemaOptions(ReadingOptions):
    """The options that declare what columns are, for commands that read no table."""

    panel = "Declaring the columns"

    @classmethod
    def includes(cls, field: Field[Any]) -> bool:
        return field.name in ("schema", "categorical")
