"""Turns the text of an option, such as `age,sex` or `old=new`, into the value that the library takes."""

import csv
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

import securefed as sf
from securefed.errors import InputError
from securefed.tables.reading import ALL_COLUMNS


def parse_names(texts: list[str] | None) -> list[str]:
    """Split each text at its commas. A name that contains a comma goes in double quotes, as in CSV."""
    rows = csv.reader(texts or [], skipinitialspace=True)
    return [name for row in rows for name in row if name.strip()]


def parse_terms(texts: list[str] | None) -> list[str]:
    """Like `parse_names`, but a comma inside brackets belongs to a term, as in `sex,cut(age,50,65)`."""
    terms: list[str] = []
    for text in texts or []:
        pieces: list[str] = []
        for piece in parse_names([text]):
            if pieces and pieces[-1].count("(") > pieces[-1].count(")"):
                pieces[-1] += f", {piece}"
            else:
                pieces.append(piece)
        terms += pieces
    return terms


def parse_numbers(flag: str, texts: list[str]) -> list[float]:
    try:
        return list(map(float, parse_names(texts)))
    except ValueError:
        raise InputError(f"{flag} takes numbers, as in {flag} 180,365, but got {' '.join(texts)!r}") from None


def parse_renames(texts: list[str]) -> dict[str, str]:
    """Read `old=new`, or several such pairs separated by commas."""
    renames = {}
    for text in texts:
        # In a single pair, a comma is part of a name.
        pairs = [text] if text.count("=") == 1 else parse_names([text])
        for pair in pairs:
            old, _, new = pair.rpartition("=")
            if not (old and new):
                raise InputError(f"--rename takes OLD=NEW, as in --rename cholest=chol, but got {pair!r}")
            renames[old] = new
    return renames


def parse_categories(texts: list[str]) -> dict[str, list[str] | None]:
    """Read `ward,sex`, which names columns, or `arm=placebo,drug`, which also gives one column's levels."""
    levels_of: dict[str, list[str] | None] = {}
    for text in texts:
        column, equals, levels = text.partition("=")
        if equals:
            levels_of[column] = parse_names([levels])
        else:
            levels_of |= dict.fromkeys(parse_names([text]))
    return levels_of


def parse_missing_codes(texts: list[str]) -> dict[str, list[str]]:
    """Read `-9,999`, which are codes for all columns, or `chol=0`, which is a code for one column."""
    codes_of: dict[str, list[str]] = {}
    for text in texts:
        column, _, codes = text.rpartition("=")
        codes_of.setdefault(column or ALL_COLUMNS, []).extend(parse_names([codes]))
    return codes_of


def parse_bounds(texts: list[str]) -> dict[str, list[str]]:
    """Read `age=18,100`. `Privacy` checks the numbers, and names the column in its error."""
    bounds_of = {}
    for text in texts:
        column, _, bounds = text.rpartition("=")
        bounds_of[column or text] = bounds.split(",")
    return bounds_of


def parse_statistic(name: str, assignments: list[str] | None) -> "sf.Statistic":
    """Make the installed statistic of this name, with its parameters from `NAME=VALUE` texts."""
    from securefed.analysis.registry import load_statistic

    statistic_class = load_statistic(name)
    types = {field.encode_name: field.type for field in msgspec.structs.fields(statistic_class)}
    params: dict[str, Any] = {}
    for assignment in assignments or []:
        parameter, equals, text = assignment.partition("=")
        if not equals or parameter in params:
            raise InputError(f"--param takes NAME=VALUE, once for each name; correct the --param for {parameter!r}")
        params[parameter] = _parse_as(text, types.get(parameter, str))
    return statistic_class.from_params(params, strict=False)


def _parse_as(text: str, wanted_type: Any) -> Any:
    """Read the text as a single value, as JSON, or as a list with commas, whichever first fits the type."""
    parsers: list[Callable[[str], Any]] = [str, json.loads, lambda text: parse_names([text])]
    for parse in parsers:
        with suppress(ValueError, msgspec.ValidationError):
            value = parse(text)
            msgspec.convert(value, wanted_type, strict=False)
            return value
    return text  # the statistic then reports the mismatch
