"""Reads a term, such as `log(crp)`, `spline(bmi)` or `sex:age`, as the columns that it stands for."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from itertools import pairwise, product

from securefed.errors import InputError, unknown
from securefed.names import find
from securefed.tables.expressions import derived
from securefed.tables.expressions.derived import DerivedColumn, Plain
from securefed.tables.expressions.filters import position_of_level
from securefed.tables.expressions.syntax import Syntax, has_operators, is_among
from securefed.tables.schema import Schema

LARGEST_EXPONENT = 4
MOST_CUTS, MOST_FACTORS, MOST_COLUMNS = 20, 2, 200
FEWEST_KNOTS, DEFAULT_KNOTS, MOST_KNOTS = 3, 4, 7
_NEAREST_KNOTS = 1e-9, 0.002
"""How near two knots may be: in the column's unit, and as a share of the distance between the outer knots."""

KnotChooser = Callable[[DerivedColumn, int], Sequence[float]]
"""Chooses so many knots for a spline of a column, if the term does not state them."""

_EXAMPLE = (
    "it is no column, and terms look like log(crp), sqrt(dose), age^2, spline(bmi), cut(age, 50, 65), "
    "merge(ward, ICU + HDU) or sex:age. A product a:b does not include a and b, so list those too"
)


def parse_term(
    text: str, columns: Sequence[str], schema: Schema, choose_knots: KnotChooser | None = None
) -> list[DerivedColumn]:
    """Return the columns that a term stands for. A column whose name looks like a term is that column."""
    if is_among(text, columns):
        name = columns[find(text, columns)]
        return [Plain(name, schema.of(name))]
    if not has_operators(text):
        raise InputError(unknown("variable", text, columns))
    similar = get_close_matches(text, list(filter(has_operators, columns)), n=1, cutoff=0.8)
    syntax = Syntax(
        text, "term", f"did you mean the column {similar[0]!r}? If not, {_EXAMPLE}" if similar else _EXAMPLE
    )
    return _TermParser(syntax, columns, schema, choose_knots).columns_of(syntax.tree)


def sources_of_term(text: str, columns: Sequence[str], schema: Schema) -> list[str]:
    """Return the columns that a term reads, whatever knots it will get."""
    parsed = parse_term(text, columns, schema, lambda _, count: range(count))
    return list(dict.fromkeys(name for column in parsed for name in column.sources))


def variable_name(column: DerivedColumn, columns: Sequence[str]) -> str:
    """Return the name by which a question asks for a column. It differs from those of all the table's own columns."""
    if isinstance(column, Plain):
        return column.name
    name = str(column)
    while is_among(name, columns):
        name = f"({name})"
    return name


class _TermParser:
    def __init__(
        self, syntax: Syntax, columns: Sequence[str], schema: Schema, choose_knots: KnotChooser | None
    ) -> None:
        self._syntax, self._columns, self._schema, self._choose_knots = syntax, columns, schema, choose_knots

    def columns_of(self, tree: ast.expr) -> list[DerivedColumn]:
        factors = _operands(tree, ast.Mult)
        if len(factors) == 1:
            return self._factor(tree)
        if len(factors) > MOST_FACTORS:
            raise self._syntax.error(f"a product has at most {MOST_FACTORS} factors")
        choices = [_without_levels(self._factor(factor)) for factor in factors]
        if math.prod(map(len, choices)) > MOST_COLUMNS:
            raise self._syntax.error(f"it stands for more than the limit of {MOST_COLUMNS} columns; merge some levels")
        return [derived.Product(chosen) for chosen in product(*choices)]

    def _factor(self, node: ast.expr) -> list[DerivedColumn]:
        match node:
            case ast.Subscript(value=whole, slice=part) if not isinstance(whole, ast.Subscript):
                return [self._part(self._factor(whole), part)]
            case ast.Call(args=[first, *rest], keywords=[]) if self._function(node) == "spline":
                return self._spline(self._number(first), rest)
            case ast.Call(args=[first, *rest], keywords=[]) if self._function(node) == "cut":
                return [self._bands(first, rest)]
            case ast.Call(args=[first, *rest], keywords=[]) if self._function(node) == "merge":
                return [self._merged(self._plain(first), rest)]
            case ast.Name():
                return [self._plain(node)]
        return [self._number(node)]

    def _function(self, call: ast.Call) -> str:
        return self._syntax.token(call.func).text.lower()

    def _plain(self, node: ast.expr) -> Plain:
        name = self._syntax.column(node, self._columns)
        return Plain(name, self._schema.of(name))

    def _number(self, node: ast.expr) -> DerivedColumn:
        """Read a numeric column, its logarithm, or a power of either.

        Whether a term has a value for everyone is released exactly. So the places at which a term has none are fixed,
        or round. With logarithms and powers inside each other, the coordinator could put such a place anywhere.
        """
        match node:
            case ast.BinOp(left=base, op=ast.Pow(), right=exponent):
                return self._power(self._logarithm_or_column(base), self._syntax.number(exponent))
            case ast.Call(args=[argument], keywords=[]) if self._function(node) == "sqrt":
                return self._power(self._logarithm_or_column(argument), 0.5)
        return self._logarithm_or_column(node)

    def _logarithm_or_column(self, node: ast.expr) -> DerivedColumn:
        match node:
            case ast.Call(args=[ast.BinOp(left=of, op=ast.Add(), right=added)]) if self._function(node) == "log":
                shift = self._syntax.number(added)
                if shift < 0 or shift != float(f"{shift:.0e}"):
                    raise self._syntax.error("add a positive number of one digit inside a logarithm, such as 1 or 0.05")
                return derived.Logarithm(self._numeric_column(of), shift)
            case ast.Call(args=[of]) if self._function(node) == "log":
                return derived.Logarithm(self._numeric_column(of))
        return self._numeric_column(node)

    def _numeric_column(self, node: ast.expr) -> Plain:
        column = self._plain(node)
        if column.declared.kind != "number":
            raise self._syntax.error(f"{column.name!r} has levels, and this term needs a number")
        return column

    def _power(self, base: DerivedColumn, exponent: float) -> DerivedColumn:
        if not isinstance(base, Plain) and exponent not in range(1, LARGEST_EXPONENT + 1):
            raise self._syntax.error(f"a logarithm's exponent must be a whole number up to {LARGEST_EXPONENT}")
        if not 0 < abs(exponent) <= LARGEST_EXPONENT or exponent % 0.5:
            raise self._syntax.error(
                f"an exponent must be a multiple of 0.5 from -{LARGEST_EXPONENT} to {LARGEST_EXPONENT}, and not 0"
            )
        return base if exponent == 1 else derived.Power(base, exponent)

    def _spline(self, of: DerivedColumn, arguments: Sequence[ast.expr]) -> list[DerivedColumn]:
        knots = self._rising(arguments)
        is_stated = len(knots) > 1
        count: float = len(knots)
        if not is_stated:
            count = knots[0] if knots else DEFAULT_KNOTS
        if count not in range(FEWEST_KNOTS, MOST_KNOTS + 1):
            raise self._syntax.error(
                f"a spline has {FEWEST_KNOTS} to {MOST_KNOTS} knots; give their number, as in spline(age, 5), or "
                "their places, as in spline(age, 45, 60, 75)"
            )
        if not is_stated:
            if self._choose_knots is None:
                raise self._syntax.error("the spline's knots must be stated")
            knots = tuple(self._choose_knots(of, int(count)))
        least, least_share = _NEAREST_KNOTS
        if min(high - low for low, high in pairwise(knots)) < max(least, least_share * (knots[-1] - knots[0])):
            raise self._syntax.error("two knots are nearly the same; move them apart")
        return [derived.SplinePiece(of, knots, knot) for knot in knots[1:]]

    def _bands(self, node: ast.expr, arguments: Sequence[ast.expr]) -> DerivedColumn:
        of, cuts = self._numeric_column(node), self._rising(arguments)
        if not 0 < len(cuts) <= MOST_CUTS:
            raise self._syntax.error(f"cut takes a column and 1 to {MOST_CUTS} cut points, as in cut(age, 50, 65)")
        return derived.Bands(of, cuts)

    def _rising(self, arguments: Sequence[ast.expr]) -> tuple[float, ...]:
        numbers = tuple(map(self._syntax.number, arguments))
        if list(numbers) != sorted(set(numbers)):
            raise self._syntax.error("list the numbers from low to high, each only once")
        return numbers

    def _merged(self, of: Plain, arguments: Sequence[ast.expr]) -> DerivedColumn:
        syntax, levels = self._syntax, of.declared.levels
        if not levels:
            raise syntax.error(f"{of.name!r} is read as a number, and has no levels to merge; group it with cut")
        merged = []
        for argument in arguments:
            tokens = map(syntax.token, _operands(argument, ast.Add))
            merged.append(tuple(sorted({position_of_level(syntax, of.name, of.declared, token) for token in tokens})))
        named = [position for positions in merged for position in positions]
        if not merged or min(map(len, merged)) < 2 or len(set(named)) < len(named):
            raise syntax.error("join the levels to merge with +, as in merge(ward, ICU + HDU), and name each only once")
        members = sorted([*merged, *((position,) for position in range(len(levels)) if position not in named)])
        if len(members) < 2:
            raise syntax.error("it merges all the levels; leave at least two")
        return derived.MergedLevels(of, tuple(members))

    def _part(self, whole: list[DerivedColumn], node: ast.expr) -> DerivedColumn:
        """Read `ward['ICU']`, which is one level's indicator, or `spline(age, 45, 60, 75)[60]`, one knot's piece."""
        first = whole[0]
        if first.declaration.levels:
            level = position_of_level(self._syntax, first.label, first.declaration, self._syntax.token(node))
            return derived.Indicator(first, level)
        for piece in whole:
            if isinstance(piece, derived.SplinePiece) and piece.knot == self._syntax.number(node):
                return piece
        raise self._syntax.unreadable()


def _without_levels(columns: list[DerivedColumn]) -> list[DerivedColumn]:
    """Replace a column that has levels by an indicator for each level but the first, so that it can be multiplied."""
    first = columns[0]
    levels = len(first.declaration.levels)
    if not levels or (isinstance(first, Plain) and levels == 2):
        return columns
    return [derived.Indicator(first, level) for level in range(1, levels)]


def _operands(node: ast.expr, joining: type[ast.operator]) -> list[ast.expr]:
    """Split a chain such as a + b + c."""
    operands = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, joining):
        operands.append(node.right)
        node = node.left
    return [node, *reversed(operands)]
