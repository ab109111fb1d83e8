"""The columns that a site derives from its own for a term. A spline or a product of a category has several.

A question names a derived column by its `str`, which `parse_term` reads back. From then on it is a column like any
other: the disclosure rules count its people, and the blurring covers it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.array_types import Matrix
from securefed.tables.expressions.filters import Among, ColumnReader, Filter, WithNumber, joined
from securefed.tables.expressions.syntax import level_text, name_text, number_text
from securefed.tables.schema import Column


class DerivedColumn(ABC):
    """A function of some of a row's values."""

    @property
    @abstractmethod
    def sources(self) -> tuple[str, ...]:
        """The table's columns that it reads."""

    @property
    @abstractmethod
    def declaration(self) -> Column:
        """Its kind and levels, and its bounds if its sources have bounds."""

    @abstractmethod
    def values(self, column: ColumnReader) -> Matrix:
        """Compute it for each row. The value is not finite where a source is missing, or where it is undefined."""

    @property
    def groups(self) -> tuple[Filter, ...]:
        """The groups of patients that it tells apart, and that whoever wrote the term chose. See `chosen_groups.py`."""
        return tuple(group for part in self.parts for group in part.groups)

    @property
    def parts(self) -> tuple[DerivedColumn, ...]:
        """The columns that it is an indicator or a product of."""
        return ()

    @property
    def bands(self) -> tuple[Bands, ...]:
        return (self,) if isinstance(self, Bands) else tuple(bands for part in self.parts for bands in part.bands)

    @property
    def label(self) -> str:
        """Its name in a table of results."""
        return str(self)

    def label_of_level(self, level: int) -> str:
        levels = self.declaration.levels
        return f"{self.label} = {levels[level] if levels else level}"


@dataclass(frozen=True)
class Plain(DerivedColumn):
    """A column as it is, inside a term."""

    name: str
    declared: Column

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def declaration(self) -> Column:
        return self.declared

    def values(self, column: ColumnReader) -> Matrix:
        return column(self.name)

    @property
    def label(self) -> str:
        return self.name

    def __str__(self) -> str:
        return name_text(self.name)


@dataclass(frozen=True)
class _Curve(DerivedColumn):
    """A smooth function of one number."""

    of: DerivedColumn

    @abstractmethod
    def at(self, values: Matrix) -> Matrix: ...

    @property
    def sources(self) -> tuple[str, ...]:
        return self.of.sources

    @property
    def declaration(self) -> Column:
        bounds = self.of.declaration.bounds
        if bounds is None:
            return Column()
        with np.errstate(all="ignore"):
            values = self.at(np.append(np.linspace(*bounds, 201), np.clip(0, *bounds)))
        return _number_within(values.min(), values.max())

    def values(self, column: ColumnReader) -> Matrix:
        with np.errstate(all="ignore"):
            return self.at(self.of.values(column))


@dataclass(frozen=True)
class Logarithm(_Curve):
    """The natural logarithm, after adding `shift`."""

    shift: float = 0

    def at(self, values: Matrix) -> Matrix:
        return np.asarray(np.log(values + self.shift))

    def __str__(self) -> str:
        return f"log({self.of} + {number_text(self.shift)})" if self.shift else f"log({self.of})"


@dataclass(frozen=True)
class Power(_Curve):
    exponent: float

    def at(self, values: Matrix) -> Matrix:
        return np.asarray(values**self.exponent)

    def __str__(self) -> str:
        return f"{self.of}^{number_text(self.exponent)}"


@dataclass(frozen=True)
class SplinePiece(_Curve):
    """The natural cubic spline that is 1 at one knot and 0 at the others, and straight beyond the outer knots.

    A model takes the pieces of all knots but the first. Each coefficient is then the fitted curve's height at that
    knot, against its height at the first knot.
    """

    knots: tuple[float, ...]
    knot: float

    def at(self, values: Matrix) -> Matrix:
        return natural_spline(self.knots, np.equal(self.knots, self.knot), values)

    @property
    def label(self) -> str:
        return f"spline({self.of.label}) at {self.knot:g} against {self.knots[0]:g}"

    def __str__(self) -> str:
        return f"{spline_text(self.of, self.knots)}[{number_text(self.knot)}]"


@dataclass(frozen=True)
class Bands(DerivedColumn):
    """A number cut into bands, each of which includes its lower end."""

    of: Plain
    cuts: tuple[float, ...]

    @property
    def sources(self) -> tuple[str, ...]:
        return self.of.sources

    @property
    def declaration(self) -> Column:
        ends = list(map(number_text, self.cuts))
        between = [f"{low} to under {high}" for low, high in pairwise(ends)]
        return _with_levels([f"under {ends[0]}", *between, f"{ends[-1]} or over"])

    def values(self, column: ColumnReader) -> Matrix:
        values = self.of.values(column)
        return np.where(np.isnan(values), np.nan, np.searchsorted(self.cuts, values, side="right"))

    @property
    def groups(self) -> tuple[Filter, ...]:
        from_cut, below_cut = ([WithNumber(self.of.name, symbol, cut) for cut in self.cuts] for symbol in (">=", "<"))
        between = [joined("and", ends) for ends in zip(from_cut[:-1], below_cut[1:], strict=True)]
        return below_cut[0], *between, from_cut[-1]

    @property
    def label(self) -> str:
        return self.of.name

    def label_of_level(self, level: int) -> str:
        return f"{self.label} {self.declaration.levels[level]}"

    def __str__(self) -> str:
        return f"cut({self.of}, {', '.join(map(number_text, self.cuts))})"


@dataclass(frozen=True)
class MergedLevels(DerivedColumn):
    """A category in which some levels count as one."""

    of: Plain
    members: tuple[tuple[int, ...], ...]
    """For each new level, the positions of the levels that it stands for."""

    @property
    def sources(self) -> tuple[str, ...]:
        return self.of.sources

    @property
    def declaration(self) -> Column:
        return _with_levels([" or ".join(self._names(positions)) for positions in self.members])

    def values(self, column: ColumnReader) -> Matrix:
        values = self.of.values(column)
        return np.select([np.isin(values, positions) for positions in self.members], range(len(self.members)), np.nan)

    @property
    def groups(self) -> tuple[Filter, ...]:
        return tuple(Among(self.of.name, positions, self.of.declared.levels) for positions in self.members)

    @property
    def label(self) -> str:
        return self.of.name

    def __str__(self) -> str:
        merged = [" + ".join(map(level_text, self._names(each))) for each in self.members if len(each) > 1]
        return f"merge({self.of}, {', '.join(merged)})"

    def _names(self, positions: Sequence[int]) -> list[str]:
        return [str(self.of.declared.levels[position]) for position in positions]


@dataclass(frozen=True)
class Indicator(DerivedColumn):
    """1 for the rows that have one level of a category, and 0 for the others."""

    of: DerivedColumn
    level: int

    @property
    def sources(self) -> tuple[str, ...]:
        return self.of.sources

    @property
    def declaration(self) -> Column:
        return Column("binary")

    def values(self, column: ColumnReader) -> Matrix:
        values = self.of.values(column)
        return np.where(np.isnan(values), np.nan, values == self.level)

    @property
    def parts(self) -> tuple[DerivedColumn, ...]:
        return (self.of,)

    @property
    def label(self) -> str:
        return self.of.label_of_level(self.level)

    def __str__(self) -> str:
        return f"{self.of}[{level_text(str(self.of.declaration.levels[self.level]))}]"


@dataclass(frozen=True)
class Product(DerivedColumn):
    """The product of numbers and flags."""

    factors: tuple[DerivedColumn, ...]

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for factor in self.factors for name in factor.sources))

    @property
    def declaration(self) -> Column:
        declared = [factor.declaration for factor in self.factors]
        if all(column.kind == "binary" for column in declared):
            return Column("binary")
        bounds = [(0, 1) if column.kind == "binary" else column.bounds for column in declared]
        known = [ends for ends in bounds if ends]
        if len(known) < len(bounds):
            return Column()
        corners = list(map(prod, product(*known)))
        return _number_within(min(corners), max(corners))

    def values(self, column: ColumnReader) -> Matrix:
        with np.errstate(all="ignore"):
            return np.asarray(np.prod([factor.values(column) for factor in self.factors], axis=0))

    @property
    def parts(self) -> tuple[DerivedColumn, ...]:
        return self.factors

    @property
    def label(self) -> str:
        return ":".join(factor.label for factor in self.factors)

    def __str__(self) -> str:
        return ":".join(map(str, self.factors))


def natural_spline(knots: Sequence[float], heights: NDArray[Any], values: Matrix) -> Matrix:
    """Evaluate the natural cubic spline with these heights at the knots. With a matrix, each row gives one spline."""
    from scipy.interpolate import CubicSpline  # slow to import, and seldom needed

    curve = CubicSpline(knots, heights, axis=-1, bc_type="natural")
    inside = np.clip(values, knots[0], knots[-1])
    return np.asarray(curve(inside) + curve(inside, 1) * (values - inside))


def spline_text(of: DerivedColumn, knots: Sequence[float]) -> str:
    return f"spline({of}, {', '.join(map(number_text, knots))})"


def _with_levels(levels: Sequence[str]) -> Column:
    return Column("binary" if len(levels) == 2 else "category", tuple(levels))


def _number_within(low: float, high: float) -> Column:
    if -np.inf < low < high < np.inf:
        return Column(bounds=(low, high))
    return Column()
