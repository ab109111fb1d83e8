"""The rows of one site that a question uses, in the form in which a statistic reads them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from securefed.array_types import Flags, Indices, Matrix
from securefed.errors import InputError, quoted
from securefed.forking import cached_property
from securefed.names import find, key
from securefed.tables.collinearity import leading_patients, leverages
from securefed.tables.coverage import Coverage
from securefed.tables.grouping import Patients
from securefed.tables.noise import Blur
from securefed.tables.table import Table

Exponents = list[Annotated[int, msgspec.Meta(ge=-120, le=120)]]
"""For each column, the power of two by which the sites divide it. Such a division adds no rounding error."""

_CHUNK_CELLS = 1 << 16


class Extremes(NamedTuple):
    """How far the farthest patients lie from one column's centre, at one site.

    The squared deviation of a patient with several rows is the sum of their rows' squared deviations.
    """

    first: float
    """The largest squared deviation."""
    second: float
    """The second largest."""
    other_powers: Matrix
    """The sums of the deviations' second, fourth and sixth powers, over all patients but the farthest."""


class CountOffset(NamedTuple):
    """The noise in a site's counts under a filter. See `filter_counts.py`."""

    patients: int = 0
    further_rows: int = 0
    """For the rows beyond each patient's first."""
    dropped: int = 0


class Rows:
    """One site's rows that have no missing value in the question's columns: `len(rows)`, and `rows["age"]` as an array.

    Multiply each row's part of a sum by `rows.weights`, as in `rows.weights @ rows["age"]`. A declared level is read
    as its position among the levels. The other members serve statistics of many columns.

    Attributes:
        columns: The question's columns that this site holds, in the order of `coverage.variables`.
        held: For each of `coverage.variables`, whether this site holds it.
        patients: Says which rows are one patient's. `len(rows.patients)` counts the patients.
        used: Marks these rows in the site's whole table.
        number: The site's position among the study's sites, from 0.
        blur: Supplies the rows' weights, and noise for counts.
        offset: What `count` and `patient_count` add to the true numbers.
    """

    def __init__(
        self, coverage: Coverage, site: str, table: Table, used: Flags, check_holders: Callable[[Indices], None]
    ) -> None:
        self.coverage = coverage
        self.number = coverage.study.numbers[site] - 1
        self.used = used
        self.columns = coverage.held_by(site)
        self.held = coverage.held[self.number]
        self.table = table.select([name for name in table.columns if name in self.columns], used)
        self.patients = self.table.patients
        self._values = _read_only(self.table.values)
        self._check_holders = check_holders
        self._order = [self.table.columns.index(name) for name in self.columns]
        self._extremes: dict[tuple[str, float | None], Extremes] = {}
        self._leverages: dict[tuple[int, ...], Matrix] = {}
        self.blur = Blur(len(self))
        self.offset = CountOffset()

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, name: str) -> Matrix:
        if name not in self.columns and key(name) not in map(key, self.columns):
            raise InputError(
                f"the statistic reads {name!r}, but its question has only {quoted(self.columns)}; "
                "have the statistic's columns() method return every column that it reads",
                "failed",
            )
        return self._values[:, self._order[find(name, self.columns)]]

    @property
    def count(self) -> int:
        """The number of rows as it may be released, and the sum of the weights. It is seldom other than `len`."""
        return len(self) + self.offset.patients + (self.offset.further_rows if self.patients.has_repeats else 0)

    @property
    def patient_count(self) -> int:
        return len(self.patients) + self.offset.patients

    @property
    def weights(self) -> Matrix:
        """Each row's secret weight, which a patient's rows share. The mean is 1, and for exact totals all are 1."""
        return _read_only(self.blur.weights.values)

    @property
    def effective_rows(self) -> float:
        """The effective sample size: how many unweighted rows would give sums as precise as the weighted rows do."""
        return float(self.count**2 / (self.weights @ self.weights))

    def use_blur(self, blur: Blur) -> None:
        """Give the rows new weights, and forget the mean and scatter that were worked out with the old weights."""
        self.blur = blur
        for weighted in ("mean", "scatter"):
            vars(self).pop(weighted, None)

    def subset(self, kept: Flags) -> Rows:
        """Return the marked rows as new `Rows`, in which every weight is 1."""
        site = self.coverage.study.site_names[self.number]
        return Rows(self.coverage, site, self.table, kept, self._check_holders)

    def present(self, name: str, among: Flags | slice = slice(None)) -> Matrix:
        """Return a column's values that are not missing, for a statistic that keeps rows with missing values."""
        values = self[name][among]
        return values[~np.isnan(values)] if self.table.has_missing(name) else values

    def patients_present(self, name: str, among: Flags | slice = slice(None)) -> Patients:
        """Return the patients of the values that `present` returns."""
        patients = self.patients.among(among)
        return patients.among(~np.isnan(self[name][among])) if self.table.has_missing(name) else patients

    def has_levels(self, name: str) -> bool:
        """Say whether a column is a category or a flag, as opposed to a measurement."""
        return self.table.has_levels(name)

    def with_levels(self, among: Flags | slice = slice(None)) -> Matrix:
        """Return the rows as a matrix with one column for each of `Coverage.columns_and_levels`.

        A level's column is 1 for the people who have that level. A column that this site lacks is all zeros.
        """
        return self._with_levels[among]

    def leverages(self, places: Sequence[int]) -> Matrix:
        """Return each row's leverage in a regression on these columns of `with_levels`."""
        chosen = tuple(places)
        if chosen not in self._leverages:
            self._leverages[chosen] = leverages(self._columns_at(chosen))
        return self._leverages[chosen]

    def leading_patients(self, places: Sequence[int]) -> dict[int, float]:
        """Return the patients with the largest leverage in these columns of `with_levels`, each with that leverage."""
        return leading_patients(self._columns_at(places), self.patients, self.leverages(places))

    def _columns_at(self, places: Sequence[int]) -> Matrix:
        values = self._with_levels
        return values if len(places) == values.shape[1] else values[:, list(places)]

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
        """Mark the rows that have the given level in each named column. If the site lacks a column, no row does."""
        marked = np.ones(len(self), bool)
        for name, level in zip(names, levels, strict=True):
            marked &= self[name] == level if name in self.columns else False
        return marked

    @cached_property
    def mean(self) -> Matrix:
        """The weighted mean of each held column."""
        # Measured from the first row, so that a constant column centres to exactly 0.
        first = self._values[0, self._order]
        return _read_only(first + sum(weights @ chunk for chunk, weights in self.chunks(first)) / self.count)

    @cached_property
    def scatter(self) -> Matrix:
        """The weighted sums of products of the held columns, about the site's means."""
        scatter = np.zeros((len(self.columns), len(self.columns)))
        for chunk, weights in self.chunks(self.mean):
            chunk *= np.sqrt(weights)[:, None]
            scatter += chunk.T @ chunk
        return _read_only(scatter)

    def extremes(self, name: str, centre: float | None = None) -> Extremes:
        """Find how far a column's values lie from `centre`, which by default is the mean of all but the farthest."""
        if (name, centre) not in self._extremes:
            self._extremes[name, centre] = _extremes_of(self.present(name), self.patients_present(name), centre)
        return self._extremes[name, centre]

    def chunk_rows(self, width: int) -> int:
        """Return how many rows `chunks` yields at a time, which is few enough to keep the work in the CPU's cache."""
        return min(len(self), max(1024, _CHUNK_CELLS // max(width, len(self._order))))

    def chunks(self, centre: Matrix, scale: Matrix | None = None, width: int = 0) -> Iterator[tuple[Matrix, Matrix]]:
        """Yield `(rows - centre) / scale` a few rows at a time, each chunk with its rows' weights.

        Args:
            width: How many numbers the caller will compute from each row. Wider work gets smaller chunks.
        """
        step, weights = self.chunk_rows(width), self.weights
        for start in range(0, len(self), step):
            chunk = self._values[start : start + step, self._order] - centre
            if scale is not None:
                chunk /= scale
            yield chunk, weights[start : start + step]

    def by_content(self) -> Indices:
        """Return an order of the rows that does not depend on how the table's rows or columns are sorted."""
        return np.argsort(row_bytes([self[name] for name in sorted(self.columns, key=key)]), kind="stable")

    def own(self, per_variable: Sequence[float]) -> Matrix:
        """Take a list with one entry for each of the question's columns, and keep the entries of the held columns."""
        if len(per_variable) != len(self.held):
            raise not_allowed(
                f"a list has {len(per_variable)} entries, but needs one for each of {len(self.held)} columns"
            )
        return np.compress(self.held, np.array(per_variable, float))

    def spread(self, per_column: Any) -> Any:
        """Take one value for each held column, and return one for each of the question's columns, padded with 0."""
        values = np.zeros(len(self.held), np.asarray(per_column).dtype)
        values[self.held] = per_column
        return values

    def locate(self, at: Indices) -> tuple[Flags, Indices]:
        """Find the tensor cells whose columns this site holds. Raise if too few sites hold some cell.

        Returns:
            A mark for each cell of `at`, and the marked cells again, as positions in `self.columns`.
        """
        self._check_holders(self.coverage.contributors(at))
        if self.held.all():
            return np.ones(len(at), bool), at
        mine = np.asarray(self.held[at].all(axis=1))
        return mine, (np.cumsum(self.held) - 1)[at[mine]]

    def denominators(self, at: Indices) -> Matrix:
        """Return this site's row count for each group of `Coverage.groups`, or 0 where it lacks the group's cells."""
        sites_of_group, _ = self.coverage.groups(at)
        return np.asarray(sites_of_group[:, self.number] * float(self.count))


def without_farthest(values: Matrix, patients: Patients) -> Matrix:
    """Return the values of all patients but the one who is farthest from the mean."""
    farthest = patients.sum(np.square(values - values.mean())).argmax()
    return np.delete(values, patients.rows_of(int(farthest)))


def _extremes_of(values: Matrix, patients: Patients, centre: float | None) -> Extremes:
    if len(patients) < (2 if centre is None else 1):
        return Extremes(0, 0, np.zeros(3))
    deviations = values - (values[0] if centre is None else centre)
    if centre is None:
        # From the mean of the others, which the extreme value has not pulled towards itself.
        deviations -= without_farthest(deviations, patients).mean()
    squares = patients.sum(np.square(deviations, out=deviations))
    farthest = squares.argmax()
    first = float(squares[farthest])
    squares[farthest] = 0
    others = np.array([squares.sum(), squares @ squares, np.square(squares) @ squares])
    return Extremes(first, float(squares.max()), others)


def row_bytes(columns: Sequence[Matrix]) -> Any:
    """Return each row as one string of bytes, so that whole rows can be sorted and compared."""
    values = np.column_stack(columns)
    values[np.isnan(values)] = np.inf  # NaN has many bit patterns, and equal rows must give equal bytes
    return np.ascontiguousarray(values).view(f"V{values.itemsize * values.shape[1]}").reshape(-1)


def _read_only(array: Any) -> Matrix:
    """Protect an array. Rows serve several questions, so a statistic that changed one would spoil the next."""
    view: Matrix = np.asarray(array).view()
    view.flags.writeable = False
    return view


def not_allowed(why: str) -> InputError:
    """Make the error with which a site refuses a question whose parameters are invalid or unsafe."""
    return InputError(f"the question's parameters are not allowed: {why}", "not-allowed")
