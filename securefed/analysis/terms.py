"""The terms of a regression: the numeric columns of its design matrix."""

from collections.abc import Sequence
from typing import NamedTuple

from securefed.tables.coverage import Coverage
from securefed.tables.schema import Schema

MAX_TERMS = 200


class Term(NamedTuple):
    """A column's own values or, if `level` is given, the indicator of that level of a category."""

    column: str
    level: int | None = None


def terms_of_column(schema: Schema, name: str) -> list[Term]:
    """A category has a term for each level but the first, which is the reference. Any other column is one term."""
    if schema.of(name).kind != "category":
        return [Term(name)]
    return [Term(name, level) for level in range(1, len(schema[name].levels))]


def terms_of(coverage: Coverage) -> list[Term]:
    """List the terms of all the variables: first the numeric and binary columns, and then the categories' levels."""
    numbers = [Term(name) for name in coverage.variables if coverage.schema.of(name).kind != "category"]
    return numbers + [Term(name, level) for name, level in coverage.levels if level]


def column_or_levels(name: str, levels: Sequence[str]) -> str:
    """Return "ward being a or b" for some levels of a column, and the column's name if no level is given."""
    if not levels:
        return name
    return f"{name} being {' or '.join(levels)}"
