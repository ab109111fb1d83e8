"""A site's rows, as its statistics read them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any

import msgspec
import numpy as np

from securefed.arrays import Flags, Indices, Matrix
from securefed.errors import InputError, quoted
from securefed.names import find, key
from securefed.tables.coverage import Coverage
from securefed.tables.table import Table

Exponents = list[Annotated[int, msgspec.Meta(ge=-120, le=120)]]
"""Sites divide each column by a power of two, which is exact."""

_CHUNK_CELLS = 1 << 16


class Rows:
    """One site's rows that have no gap in the question's columns: `len(rows)`, and `rows["age"]` as an array.

    A declared level is read as its position among the levels. The other members serve statistics of many columns.

    Attributes:
        columns: The question's columns that this site holds, in the order of `coverage.variables`.
        held: The same, as a mark for each of `coverage.variables`.
        used: Marks these rows in the site's whole table.
        withheld: How many more complete rows there are, which the policy keeps out.
        trimmed: How many were set aside as strays.
        dropped: How many rows of the table have a gap.
        exposed: By order: the columns through which such products, less an earlier answer's, would show a stray row.
        usable: For a statistic that keeps gaps: by column, the rows whose values it may use.
    """

    def __init__(
        self,
        coverage: Coverage,
        site: str,
        table: Table,
        used: Flags,
        check_holders: Callable[[Indices], None],
        withheld: int = 0,
        trimmed: int = 0,
    ) -> None:
        self.coverage, self.number, self.used = coverage, coverage.study.numbers[site] - 1, used
        self.withheld, self.trimmed, self.usable = withheld, trimmed, dict[str, Flags]()
        self.dropped = len(used) - int(used.sum()) - withheld - trimmed
        self.columns, self.held = coverage.held_by(site), coverage.held[self.number]
        self.table = table.select([name for name in table.columns if name in self.columns], used)
        self.exposed: dict[int, Flags] = {}
        self._values, self._check_holders = _read_only(self.table.values), check_holders
        self._order = [self.table.columns.index(name) for name in self.columns]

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

    def subset(self, kept: Flags) -> "Rows":
        site = self.coverage.study.site_names[self.number]
        return Rows(self.coverage, site, self.table, kept, self._check_holders)

    def among(self, names: Sequence[str], levels: Sequence[int]) -> Flags:
        """Mark the rows that have these levels in these columns."""
        marked = np.ones(len(self), bool)
        for name, level in zip(names, levels, strict=True):
            marked &= self[name] == level if name in self.columns else False
        return marked

    @cached_property
    def mean(self) -> Matrix:
        # Measured from the first row, so that a constant column centres to exactly 0.
        first = self._values[0, self._order]
        return _read_only(first + sum(chunk.sum(axis=0) for chunk in self.chunks(first)) / len(self))

    @cached_property
    def scatter(self) -> Matrix:
        """The sums of products of the held columns, about the site's means."""
        return _read_only(sum(chunk.T @ chunk for chunk in self.chunks(self.mean)))

    @cached_property
    def extremes(self) -> tuple[Matrix, Matrix]:
        """Each column's largest squared deviation; and the sums of the other rows' squares, fourth and sixth powers."""
        top, rests = np.zeros(len(self._order)), np.zeros((3, len(self._order)))
        for number, (position, mean) in enumerate(zip(self._order, self.mean, strict=True)):
            column = self._values[:, position]
            row = max(column.argmin(), column.argmax(), key=lambda row: abs(column[row] - mean))
            # From the mean of the others, which the extreme value has not pulled towards itself.
            squares = np.square(column - (mean - (column[row] - mean) / (len(self) - 1)))
            top[number], squares[row] = squares[row], 0
            rests[:, number] = squares.sum(), squares @ squares, np.square(squares) @ squares
        return top, rests

    def chunk_rows(self, width: int) -> int:
        return min(len(self), max(1024, _CHUNK_CELLS // max(width, len(self._order))))

    def chunks(self, centre: Matrix, scale: Matrix | None = None, width: int = 0) -> Iterator[Matrix]:
        """Yield the centred rows in small chunks. `width` is how many numbers the caller will make of each row."""
        step = self.chunk_rows(width)
        for start in range(0, len(self), step):
            chunk = self._values[start : start + step, self._order] - centre
            yield chunk if scale is None else np.divide(chunk, scale, out=chunk)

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
