"""The terms of a regression: the numeric columns of its design matrix."""

from collections.abc import Sequence
from typing import NamedTuple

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


def column_or_levels(name: str, levels: Sequence[str]) -> str:
    """Return "ward being a or b" for some levels of a column, and the column's name if no level is given."""
    if not levels:
        return name
    return f"{name} being {' or '.join(levels)}"
