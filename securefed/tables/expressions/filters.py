"""Filters, which select the rows of an analysis, as in `age >= 18 and ward != 'ICU'`.

A comparison with a missing value is neither true nor false, as in SQL. So a filter gives each row a truth of 1, 0 or
one half, and "and", "or" and "not" are the minimum, the maximum and the complement.
"""

from __future__ import annotations

import ast
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from securefed.array_types import Flags, Matrix
from securefed.errors import quoted
from securefed.tables.cells.columns import level_key
from securefed.tables.expressions.syntax import Syntax, Token, is_among, level_text, name_text, number_text
from securefed.tables.schema import Column, Schema

MOST_COMPARISONS = 12
UNKNOWN = 0.5

ColumnReader = Callable[[str], Matrix]
"""Returns a column's values by its name, as `Table.column` does."""
Assumed = tuple["Filter", float] | None
"""One part of a filter, and the truth that this very part is taken to have in every row."""

_EXAMPLE = 'compare columns with values, as in "age >= 18 and ward != \'ICU\'" or "stage in (2, 3)"'
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_SYMBOLS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_YES_AND_NO = {"yes": 1, "y": 1, "true": 1, "no": 0, "n": 0, "false": 0}
"""Unlike in a table's cells, "T" and "F" are not among these. Here "F" is more likely to mean female."""


class Filter(ABC):
    """A condition on a row. `str` gives text that `parse_filter` reads back as the same filter."""

    def truth(self, column: ColumnReader, assumed: Assumed = None) -> Matrix:
        """Return 1 for each row that meets the condition, 0 for each that does not, and `UNKNOWN` otherwise."""
        if assumed and assumed[0] is self:
            return np.full(len(column(self.columns[0])), assumed[1])
        return self._truth(column, assumed)

    @abstractmethod
    def _truth(self, column: ColumnReader, assumed: Assumed) -> Matrix: ...

    @property
    @abstractmethod
    def comparisons(self) -> tuple[Comparison, ...]: ...

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for comparison in self.comparisons for name in comparison.columns))

    def selects(self, column: ColumnReader) -> Flags:
        return np.asarray(self.truth(column) == 1)


class Comparison(Filter):
    """A filter without parts."""

    @abstractmethod
    def holds(self, *values: Matrix) -> Flags:
        """Compare the values of `columns`, whether or not they are missing."""

    @property
    def comparisons(self) -> tuple[Comparison, ...]:
        return (self,)

    def _truth(self, column: ColumnReader, assumed: Assumed) -> Matrix:
        values = [column(name) for name in self.columns]
        return np.where(np.isnan(values).any(axis=0), UNKNOWN, self.holds(*values))


@dataclass(frozen=True)
class WithNumber(Comparison):
    """Compares a number with a constant, as in `age >= 18`."""

    column: str
    symbol: str
    number: float

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    def holds(self, *values: Matrix) -> Flags:
        return np.asarray(_OPERATORS[self.symbol](values[0], self.number))

    def __str__(self) -> str:
        return f"{name_text(self.column)} {self.symbol} {number_text(self.number)}"


@dataclass(frozen=True)
class WithColumn(Comparison):
    """Compares two columns, as in `assigned == received`."""

    first: str
    symbol: str
    second: str

    @property
    def columns(self) -> tuple[str, ...]:
        return self.first, self.second

    def holds(self, *values: Matrix) -> Flags:
        return np.asarray(_OPERATORS[self.symbol](*values))

    def __str__(self) -> str:
        return f"{name_text(self.first)} {self.symbol} {name_text(self.second)}"


@dataclass(frozen=True)
class Among(Comparison):
    """Tests whether a column has one of some numbers or levels, or with `is_negated` none of them."""

    column: str
    values: tuple[float, ...]
    """The numbers, or the positions of the levels."""
    levels: tuple[str | int, ...] = ()
    """All the column's levels, if it has any."""
    is_negated: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    def holds(self, *values: Matrix) -> Flags:
        return np.isin(values[0], self.values, invert=self.is_negated)

    def __str__(self) -> str:
        if self.levels:
            texts = [level_text(str(self.levels[int(position)])) for position in self.values]
        else:
            texts = list(map(number_text, self.values))
        if len(texts) == 1:
            return f"{name_text(self.column)} {'!=' if self.is_negated else '=='} {texts[0]}"
        return f"{name_text(self.column)} {'not in' if self.is_negated else 'in'} ({', '.join(texts)})"


@dataclass(frozen=True)
class Joined(Filter):
    word: Literal["and", "or"]
    parts: tuple[Filter, ...]

    @property
    def comparisons(self) -> tuple[Comparison, ...]:
        return tuple(comparison for part in self.parts for comparison in part.comparisons)

    def _truth(self, column: ColumnReader, assumed: Assumed) -> Matrix:
        truths = (part.truth(column, assumed) for part in self.parts)
        return reduce(np.minimum if self.word == "and" else np.maximum, truths)

    def __str__(self) -> str:
        return f" {self.word} ".join(f"({part})" if isinstance(part, Joined) else str(part) for part in self.parts)


@dataclass(frozen=True)
class Negated(Filter):
    part: Filter

    @property
    def comparisons(self) -> tuple[Comparison, ...]:
        return self.part.comparisons

    @property
    def parts(self) -> tuple[Filter, ...]:
        return (self.part,)

    def _truth(self, column: ColumnReader, assumed: Assumed) -> Matrix:
        return 1 - self.part.truth(column, assumed)

    def __str__(self) -> str:
        return f"not ({self.part})"


def joined(word: Literal["and", "or"], parts: Sequence[Filter]) -> Filter:
    """Join filters by "and" or "or", without needless brackets."""
    flat: list[Filter] = []
    for part in parts:
        flat += part.parts if isinstance(part, Joined) and part.word == word else [part]
    return flat[0] if len(flat) == 1 else Joined(word, tuple(flat))


def parse_filter(text: str, columns: Sequence[str], schema: Schema, most: int = MOST_COMPARISONS) -> Filter:
    """Read a filter of at most so many comparisons, or raise an error that says what is wrong with it."""
    syntax = Syntax(text, "filter", _EXAMPLE)
    parsed = _FilterParser(syntax, columns, schema).filter_of(syntax.tree)
    if len(parsed.comparisons) > most:
        raise syntax.error(f"it has more than the limit of {most} comparisons")
    return parsed


def position_of_level(syntax: Syntax, name: str, column: Column, token: Token) -> int:
    """Find a level by its name. Among levels such as "N" and "Y", any other word for yes or no also matches."""
    for match in (level_key, _as_flag):
        for position, level in enumerate(column.levels):
            if match(level) is not None and match(level) == match(token.text):
                return position
    raise syntax.error(f"{name!r} has no level {token.text!r}; its levels are {quoted(column.levels)}")


class _FilterParser:
    def __init__(self, syntax: Syntax, columns: Sequence[str], schema: Schema) -> None:
        self._syntax, self._columns, self._schema = syntax, columns, schema

    def filter_of(self, node: ast.expr) -> Filter:
        is_negated = False
        while isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node, is_negated = node.operand, not is_negated
        match node:
            case ast.BoolOp(op=word, values=parts):
                parsed = joined("and" if isinstance(word, ast.And) else "or", list(map(self.filter_of, parts)))
            case ast.Compare(left=first, ops=operators, comparators=others):  # a chain, as in 18 <= age < 65
                steps = zip(pairwise([first, *others]), operators, strict=True)
                parsed = joined("and", [self._comparison(left, how, right) for (left, right), how in steps])
            case _:
                parsed = self._flag(self._syntax.column(node, self._columns))
        return Negated(parsed) if is_negated else parsed

    def _flag(self, name: str) -> Filter:
        """Read a column by itself, as in `where="completed"`."""
        if self._schema.of(name).levels:
            return self._among(name, [Token("text", "yes")], is_negated=False)
        return Among(name, (0,), is_negated=True)

    def _comparison(self, left: ast.expr, how: ast.cmpop, right: ast.expr) -> Filter:
        syntax = self._syntax
        if isinstance(how, ast.In | ast.NotIn):
            values = right.elts if isinstance(right, ast.Tuple | ast.List) else [right]
            name = syntax.column(left, self._columns)
            return self._among(name, list(map(syntax.token, values)), is_negated=isinstance(how, ast.NotIn))
        symbol = _SYMBOLS[type(how)]
        if not syntax.token(left).may_be_column:
            left, symbol, right = right, _MIRRORED[symbol], left
        name, value = syntax.column(left, self._columns), syntax.token(right)
        is_level = value.kind == "word" and level_key(value.text) in map(level_key, self._schema.of(name).levels)
        if value.kind == "name" or (value.kind == "word" and is_among(value.text, self._columns)):
            if is_level:
                raise syntax.error(f"{value.text!r} is both a column and a level; put a level in quotes")
            return self._with_column(name, symbol, syntax.column(right, self._columns))
        if symbol in ("==", "!="):
            return self._among(name, [value], is_negated=symbol == "!=")
        return self._in_order(name, symbol, syntax.number(right))

    def _among(self, name: str, tokens: Sequence[Token], is_negated: bool) -> Filter:
        column = self._schema.of(name)
        if not tokens:
            raise self._syntax.unreadable()
        values: list[float]
        if column.levels:
            values = [position_of_level(self._syntax, name, column, token) for token in tokens]
        else:
            values = [self._number(name, token) for token in tokens]
        return Among(name, tuple(sorted(set(values))), column.levels, is_negated)

    def _number(self, name: str, token: Token) -> float:
        if token.kind == "number" and np.isfinite(float(token.text)):
            return float(token.text)
        if (flag := _as_flag(token.text)) is None:
            raise self._syntax.error(f"{name!r} is read as a number, and so is never {token.text!r}")
        return flag

    def _in_order(self, name: str, symbol: str, number: float) -> Filter:
        """Read a comparison such as `stage >= 3`. Levels have an order only if their names are numbers."""
        levels = self._schema.of(name).levels
        if not levels:
            return WithNumber(name, symbol, number)
        try:
            meets = [_OPERATORS[symbol](float(level), number) for level in levels]
        except ValueError:
            raise self._syntax.error(f"the levels of {name!r} have no order; list them after `in`") from None
        if not any(meets):
            raise self._syntax.error(f"no level of {name!r} is {symbol} {number:g}; its levels are {quoted(levels)}")
        return Among(name, tuple(np.flatnonzero(meets).tolist()), levels)

    def _with_column(self, first: str, symbol: str, second: str) -> Filter:
        first_levels, second_levels = (_comparable_levels(self._schema.of(name)) for name in (first, second))
        if first_levels != second_levels:
            raise self._syntax.error(
                f"{first!r} and {second!r} can be compared only if both are numbers, or have the same levels in the "
                "same order; compare each with a level instead"
            )
        if first_levels and symbol not in ("==", "!="):
            raise self._syntax.error(f"the levels of {first!r} have no order; compare them with == or !=")
        return WithColumn(first, symbol, second)


def _comparable_levels(column: Column) -> list[str]:
    """Return a column's levels as they are compared. A flag's no and yes are just the numbers 0 and 1."""
    if list(map(_as_flag, column.levels)) == [0, 1]:
        return []
    return list(map(level_key, column.levels))


def _as_flag(level: object) -> int | None:
    return (_YES_AND_NO | {"0": 0, "1": 1}).get(level_key(level))
