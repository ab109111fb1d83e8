"""Turns the terms that a user wrote into the columns that the questions name, and chooses the splines' knots."""

from collections.abc import Callable, Sequence

import numpy as np

from securefed.analysis.session import Session
from securefed.tables.expressions.derived import DerivedColumn
from securefed.tables.expressions.terms import parse_term, variable_name
from securefed.tables.questions import Columns
from securefed.tables.study import Study

_OUTER_SHARE = {3: 0.1, 4: 0.05, 5: 0.05, 6: 0.05, 7: 0.025}
"""By the number of knots, the share of the values to leave beyond each outer knot, as Harrell (2015) recommends."""


def columns_of_terms(
    terms: Sequence[str], other_columns: Columns, study: Study, session_on: Callable[[Columns], Session]
) -> dict[str, Columns]:
    """Return the variables that each term stands for.

    If a spline's knots are not stated, this first sums the means and spreads of the analysis's columns, with each such
    spline replaced by its argument. `session_on` returns the session in which to do that.
    """
    columns, schema = list(study.holding), study.schema
    measured = list(other_columns)
    for term in terms:
        arguments: list[DerivedColumn] = []

        def note_argument(of: DerivedColumn, count: int, arguments: list[DerivedColumn] = arguments) -> range:
            arguments.append(of)
            return range(count)

        parsed = parse_term(term, columns, schema, note_argument)
        measured += [variable_name(column, columns) for column in arguments or parsed]
    among = in_study_order(measured, columns)

    def choose_knots(of: DerivedColumn, count: int) -> list[float]:
        shares = np.linspace(_OUTER_SHARE[count], 1 - _OUTER_SHARE[count], count)
        return session_on(among).typical_values(variable_name(of, columns), shares.tolist())

    return {
        term: tuple(variable_name(column, columns) for column in parse_term(term, columns, schema, choose_knots))
        for term in terms
    }


def in_study_order(variables: Sequence[str], columns: Sequence[str]) -> Columns:
    """List the study's own columns first, in its order, and then the derived ones by name. Each is listed once."""
    return (*(name for name in columns if name in variables), *sorted(set(variables) - set(columns)))
