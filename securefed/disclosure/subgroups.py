"""The parts into which an analysis cuts the rows: the subgroups of a fit, and the arms of AIPW or a baseline table.

A column may pass every rule over all the rows, and still single out a person or a site within one part. So the rules
count again in each part.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec

from securefed.array_types import Flags
from securefed.errors import InputError, quoted
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows

MAX_PARTS = 100


class Split(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Which treatments and outcomes are fitted, in which subgroups, and what that asks of a site."""

    pairs: tuple[tuple[str, str], ...]
    by: str | None = None
    each_site: Literal["adds", "fits alone", "has every arm"] = "adds"

    @property
    def strata_columns(self) -> tuple[str, ...]:
        """The columns whose levels cut the rows into separately summed parts."""
        columns = [self.by] if self.by else []
        if self.each_site == "has every arm":
            columns += [treatment for treatment, _ in self.pairs[:1]]
        return tuple(columns)


def strata_of(coverage: Coverage, columns: Sequence[str]) -> list[tuple[int, ...]]:
    """List each part, as its level in each of the columns. Without columns there are no parts."""
    parts = coverage.subgroups(columns)
    if len(parts) > MAX_PARTS:
        raise InputError(f"{quoted(columns)} make more than the limit of {MAX_PARTS} parts; merge levels")
    return parts


def members(rows: Rows, columns: Sequence[str]) -> list[Flags]:
    """Mark a site's rows of each part."""
    return [rows.among(columns, levels) for levels in strata_of(rows.coverage, columns)]


def among(coverage: Coverage, columns: Sequence[str], levels: Sequence[int]) -> str:
    """Name a part, as the start of a message."""
    if not columns:
        return ""
    pairs = zip(columns, levels, strict=True)
    return "among those with " + " and ".join(f"{name} = {coverage.level_name(name, at)}" for name, at in pairs) + ", "
