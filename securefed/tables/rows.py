"""A site's rows, as its statistics read them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from securefed.array_types import Flags, Indices, Matrix
from securefed.errors import InputError, quoted
from securefed.names import find, key
from securefed.tables.collinearity import leverages
from securefed.tables.coverage import Coverage
from securefed.tables.noise import Blur
from securefed.tables.table import Table

Exponents = list[Annotated[int, msgspec.Meta(ge=-120, le=120)]]
"""Sites divide each column by a power of two, which is exact."""

_CHUNK_CELLS = 1 << 16


class Extremes(NamedTuple):
    """The squared deviations in one column at one site."""

    first: float
    """The largest."""
    second: float
    other_powers: Matrix
    """Over all rows but the first, the sums of the deviations' second, fourth and sixth powers."""


class Rows:
    """One site's rows that have no missing value in the question's columns: `len(rows)`, and `rows["age"]` as an array.

    Multiply each row's part of a sum by `rows.weights`, as in `rows.weights @ rows["age"]`. A declared level is read
    as its position among the levels. The other members serve statistics of many columns.

    Attributes:
        columns: The question's columns that this site holds, in the order of `coverage.variables`.
        held: The same, as a mark for each of `coverage.variables`.
        used: Marks these rows in the site's whole table.
    """

    def __init__(
        self, coverage: Coverage, site: str, table: Table, used: Flags, check_holders: Callable[[Indices], None]
    ) -> None:
        self.coverage, self.number, self.used = coverage, coverage.study.numbers[site] - 1, used
        self.columns, self.held = coverage.held_by(site), coverage.held[self.number]
        self.table = table.select([name for name in table.columns if name in self.columns], used)
        self._values, self._check_holders = _read_only(self.table.values), check_holders
        self._order = [self.table.columns.index(name) for name in self.columns]
        self._extremes: dict[tuple[str, float | None], Extremes] = {}
        self._leverages: dict[tuple[int, ...], Matrix] = {}
        self.blur = Blur(len(self))

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, name: str) -> Matrix:
        if name not in self.columns and key(name) not in map(key, self.columns):
            raise InputError(
                f"the statistic reads {name!r}, but its question has only {quoted(self.columns)}; "
                "name every column that it reads in its columns()",
                "failed",
            )
        return self._values[:, self._order[find(name, self.columns)]]

    @property
    def weights(self) -> Matrix:
        """Each row's secret weight. Their mean is 1, and where totals are exact each of them is."""
        return _read_only(self.blur.weights.values)

    @property
    def effective_rows(self) -> float:
        """How many rows without weights would give sums as precise as these."""
        return float(len(self) ** 2 / (self.weights @ self.weights))

    def use_blur(self, blur: Blur) -> None:
        self.blur = blur
        for weighted in ("mean", "scatter"):
            vars(self).pop(weighted, None)

    def subset(self, kept: Flags) -> Rows:
        """Return some of these rows, without their weights."""
        site = self.coverage.study.site_names[self.number]
        return Rows(self.coverage, site, self.table, kept, self._check_holders)

    def present(self, name: str, among: Flags | slice = slice(None)) -> Matrix:
        """Return a column's values that are not missing, for a statistic that keeps rows with missing values."""
        values = self[name][among]
        return values[~np.isnan(values)] if self.table.has_missing(name) else values

    def has_levels(self, name: str) -> bool:
        return self.table.has_levels(name)

    def with_levels(self, among: Flags | slice = slice(None)) -> Matrix:
        """Return [row, each of `Coverage.columns_and_levels`], with zeros for a column that the site lacks."""
        return self._with_levels[among]

    def leverages(self, places: Sequence[int]) -> Matrix:
        """Return each row's leverage among these places of `Coverage.columns_and_levels`."""
        if (chosen := tuple(places)) not in self._leverages:
            values = self._with_levels
            self._leverages[chosen] = leverages(values if len(chosen) == values.shape[1] else values[:, chosen])
        return self._leverages[chosen]

    @cached_property
    def _with_levels(self) -> Matrix:
        if self.held.all() and not self.coverage.levels and self.columns == self.table.columns:
            return self._values
        values = np.zeros((len(self), len(self.coverage.columns_and_levels)), order="F")
        for column, (name, level) in zip(values.T, self.coverage.columns_and_levels, strict=True):
            if name in self.columns:
                column[:] = self[name] if level is None else self[name] == level
        return values

    def among(self, names: Sequence[str], levels: Sequence[int]) -> Flags:
        """Mark the rows that have these levels in these columns."""
        marked = np.ones(len(self), bool)
        for name, level in zip(names, levels, strict=True):
            marked &= self[name] == level if name in self.columns else False
        return marked

    @cached_property
    def mean(self) -> Matrix:
        """The weighted mean of each held column."""
        # Measured from the first row, so that a constant column centres to exactly 0.
        first = self._values[0, self._order]
        return _read_only(first + sum(weights @ chunk for chunk, weights in self.chunks(first)) / len(self))

    @cached_property
    def scatter(self) -> Matrix:
        """The weighted sums of products of the held columns, about the site's means."""
        scaled = (np.multiply(chunk, np.sqrt(weights)[:, None], out=chunk) for chunk, weights in self.chunks(self.mean))
        return _read_only(sum(chunk.T @ chunk for chunk in scaled))

    def extremes(self, name: str, centre: float | None = None) -> Extremes:
        """Measure a column from the centre. By default that is the mean of all rows but the farthest."""
        if (name, centre) not in self._extremes:
            self._extremes[name, centre] = _extremes_of(self.present(name), centre)
        return self._extremes[name, centre]

    def chunk_rows(self, width: int) -> int:
        return min(len(self), max(1024, _CHUNK_CELLS // max(width, len(self._order))))

    def chunks(self, centre: Matrix, scale: Matrix | None = None, width: int = 0) -> Iterator[tuple[Matrix, Matrix]]:
        """Yield the centred rows in small chunks, each with its weights.

        `width` is how many numbers the caller will make of each row.
        """
        step, weights = self.chunk_rows(width), self.weights
        for start in range(0, len(self), step):
            chunk = self._values[start : start + step, self._order] - centre
            yield chunk if scale is None else np.divide(chunk, scale, out=chunk), weights[start : start + step]

    def by_content(self) -> Indices:
        """Return an order of the rows that does not depend on how the table's rows or columns are sorted."""
        return np.argsort(row_bytes([self[name] for name in sorted(self.columns, key=key)]), kind="stable")

    def own(self, per_variable: Sequence[float]) -> Matrix:
        """Pick this site's entries from a parameter that has one for each variable."""
        if len(per_variable) != len(self.held):
            raise not_allowed("a parameter does not have one entry for each variable")
        return np.compress(self.held, np.array(per_variable, float))

    def spread(self, per_column: Any) -> Any:
        """Put one value for each held column among zeros for the other variables."""
        values = np.zeros(len(self.held), np.asarray(per_column).dtype)
        values[self.held] = per_column
        return values

    def locate(self, at: Indices) -> tuple[Flags, Indices]:
        """Mark the cells that this site holds, and give those in its own column positions."""
        self._check_holders(self.coverage.contributors(at))
        if self.held.all():
            return np.ones(len(at), bool), at
        mine = np.asarray(self.held[at].all(axis=1))
        return mine, (np.cumsum(self.held) - 1)[at[mine]]

    def denominators(self, at: Indices) -> Matrix:
        """Count this site's rows once for each group of cells that the same sites hold."""
        return np.asarray(self.coverage.groups(at)[0][:, self.number] * float(len(self)))


def _extremes_of(values: Matrix, centre: float | None) -> Extremes:
    if len(values) < (2 if centre is None else 1):
        return Extremes(0, 0, np.zeros(3))
    deviations = values - (values[0] if centre is None else centre)
    mean = deviations.mean() if centre is None else 0.0
    row = max(deviations.argmin(), deviations.argmax(), key=lambda row: abs(deviations[row] - mean))
    if centre is None:
        # From the mean of the others, which the extreme value has not pulled towards itself.
        deviations -= mean - (deviations[row] - mean) / (len(values) - 1)
    squares = np.square(deviations, out=deviations)
    first, squares[row] = float(squares[row]), 0
    others = np.array([squares.sum(), squares @ squares, np.square(squares) @ squares])
    return Extremes(first, float(squares.max()), others)


def row_bytes(columns: Sequence[Matrix]) -> Any:
    values = np.column_stack(columns)
    values[np.isnan(values)] = np.inf  # NaN has many spellings in bits
    return np.ascontiguousarray(values).view(f"V{values.itemsize * values.shape[1]}").reshape(-1)


def _read_only(array: Any) -> Matrix:
    """Rows serve several questions, so a statistic that changed an array in place would spoil the next."""
    view: Matrix = np.asarray(array).view()
    view.flags.writeable = False
    return view


def not_allowed(why: str) -> InputError:
    return InputError(f"the question's parameters are not allowed: {why}", "not-allowed")
