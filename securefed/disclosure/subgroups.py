"""The strata of an analysis: groups of rows that are summed separately, such as subgroups or treatment arms.

A column may pass every rule over all the rows, and still single out a person or a site within one stratum. So the
rules count again in each stratum.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec

from securefed.array_types import Flags
from securefed.errors import InputError, quoted
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows

MAX_STRATA = 100


class Split(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Says which effects an analysis will fit, and how it splits the rows for them.

    Questions carry this record, so the names of the fields and the values of `each_site` must not change.
    """

    pairs: tuple[tuple[str, str], ...]
    """The treatment and the outcome of each fit."""
    by: str | None = None
    """The column whose levels are the subgroups, each of which is fitted by itself."""
    each_site: Literal["adds", "fits alone", "has every arm"] = "adds"
    """What a site must be able to do, in order to count as a contributor to a fit.

    "adds": its treatment and outcome both vary. "fits alone": it also has enough rows to fit the model by itself.
    "has every arm": it has people in each treatment arm, as AIPW needs, and the arms are summed separately.
    """

    @property
    def strata_columns(self) -> tuple[str, ...]:
        """The columns whose levels cut the rows into strata: `by`, and the treatment if its arms are summed apart."""
        columns = [self.by] if self.by else []
        if self.each_site == "has every arm" and self.pairs:
            treatment, _ = self.pairs[0]
            columns.append(treatment)
        return tuple(columns)


def strata_of(coverage: Coverage, columns: Sequence[str]) -> list[tuple[int, ...]]:
    """List each stratum, as its level in each of the columns. Without columns there are no strata."""
    strata = coverage.subgroups(columns)
    if len(strata) > MAX_STRATA:
        raise InputError(
            f"the levels of {quoted(columns)} cut the rows into {len(strata)} groups, more than the limit of "
            f"{MAX_STRATA}; merge some levels"
        )
    return strata


def members(rows: Rows, columns: Sequence[str]) -> list[Flags]:
    """For each stratum, mark the site's rows that belong to it."""
    return [rows.among(columns, levels) for levels in strata_of(rows.coverage, columns)]


def among(coverage: Coverage, columns: Sequence[str], levels: Sequence[int]) -> str:
    """Name a stratum at the start of a message, as in "among those with sex = F, ". Without columns, return ""."""
    if not columns:
        return ""
    conditions = [coverage.label(name, level) for name, level in zip(columns, levels, strict=True)]
    return f"among those with {' and '.join(conditions)}, "
