"""A site's rows, as its statistics read them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from securefed.analysis.arrays import Flags, Indices, Matrix
from securefed.analysis.coverage import Coverage
from securefed.errors import InputError, quoted
from securefed.federation.study import Study
from securefed.tables.table import Table

Params = TypeVar("Params")
Exponents = list[Annotated[int, msgspec.Meta(ge=-120, le=120)]]
"""Sites divide each column by a power of two, which is exact."""

_CHUNK_CELLS = 1 << 16


class SiteData:
    """Applies the rules that a site can check by itself, and hands out its rows in chunks."""

    def __init__(self, study: Study, site: str, table: Table) -> None:
        self.study, self.coverage, self.number = study, Coverage.of(study), study.site_names.index(site)
        if differing := set(table.columns) ^ set(study.columns[site]):
            raise InputError(
                f"the table of site {site!r} and the study disagree on the columns {quoted(sorted(differing))}"
            )
        self.held: Flags = self.coverage.held[self.number]
        self.rows = len(table.values)
        if self.rows < study.rules.min_rows:
            raise InputError(
                f"rule of rows per site: site {site!r} has fewer than {study.rules.min_rows} complete rows of "
                f"{quoted(table.columns)}; leave the site out, or lower min_rows",
                "too-few-rows",
            )
        self._values = table.values
        self._order = [table.columns.index(name) for name in self.coverage.variables if name in table.columns]

    def column(self, position: int) -> Matrix:
        """Return one of the held columns, counted in the study's order."""
        return self._values[:, self._order[position]]

    @cached_property
    def mean(self) -> Matrix:
        # Measured from the first row, so that a constant column centres to exactly 0.
        first = self._values[0, self._order]
        return np.asarray(first + sum(chunk.sum(axis=0) for chunk in self.chunks(first)) / self.rows)

    @cached_property
    def scatter(self) -> Matrix:
        """The sums of products of the held columns, about the site's means."""
        return np.asarray(sum(chunk.T @ chunk for chunk in self.chunks(self.mean)))

    def chunk_rows(self, width: int) -> int:
        return min(self.rows, max(1024, _CHUNK_CELLS // max(width, len(self._order))))

    def chunks(self, centre: Matrix, scale: Matrix | None = None, width: int = 0) -> Iterator[Matrix]:
        """Yield centred rows, so few at a time that `width` numbers for each take little memory."""
        step = self.chunk_rows(width)
        for start in range(0, self.rows, step):
            chunk = self._values[start : start + step, self._order] - centre
            yield chunk if scale is None else np.divide(chunk, scale, out=chunk)

    def own(self, per_variable: Sequence[float]) -> Matrix:
        """Pick this site's entries from a parameter that has one for each variable."""
        if len(per_variable) != len(self.held):
            raise not_allowed("a parameter does not have one entry for each variable")
        return np.array(per_variable, float)[self.held]

    def spread(self, per_column: Any) -> Any:
        """Put one value for each held column among zeros for the other variables."""
        values = np.zeros(len(self.held), np.asarray(per_column).dtype)
        values[self.held] = per_column
        return values

    def locate(self, at: Indices) -> tuple[Flags, Indices]:
        """Mark the cells that this site holds, and give those in its own column positions."""
        if (self.coverage.contributors(at) < self.study.min_contributors).any():
            raise InputError("a cell has fewer sites than min_contributors", "too-few-holders")
        if self.held.all():
            return np.ones(len(at), bool), at
        mine = np.asarray(self.held[at].all(axis=1))
        return mine, (np.cumsum(self.held) - 1)[at[mine]]

    def denominators(self, at: Indices) -> Matrix:
        """Count this site's rows once for each group of cells that the same sites hold."""
        return np.asarray(self.coverage.groups(at)[0][:, self.number] * float(self.rows))


def read_params(params: Mapping[str, Any], schema: type[Params]) -> Params:
    try:
        return msgspec.convert(params, schema)
    except msgspec.ValidationError as error:
        raise not_allowed(str(error)) from None


def not_allowed(why: str) -> InputError:
    return InputError(f"the question's parameters are not allowed: {why}", "not-allowed")
