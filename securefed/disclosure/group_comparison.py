"""Compares a group of patients, such as the one that a filter selects, with other groups. See `chosen_groups.py`.

There are two ways to compare. `people_apart` counts real people, and so must get noise before it leaves the site.
`follows_from` is a matter of logic. It uses which values each column has, but not which values occur together, and so
says nothing about any one patient's row.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from securefed.array_types import Flags, Matrix
from securefed.tables.expressions.filters import ColumnReader, Comparison, Filter
from securefed.tables.table import Table

_MOST_COMBINATIONS = 20_000
_ROUNDING = 1e-9


def people_apart(table: Table, group: Filter, others: Sequence[Filter]) -> float:
    """Count the people who are left when the best combination of the others, and of everyone, is taken from a group."""
    members = [each.selects(table.column) for each in (group, *others)]
    return _left_over(members, 1 / table.patients.spread(table.patients.sizes))


def people_decided_by(table: Table, group: Filter, comparison: Comparison, truth: float) -> int:
    """Count the people who would enter or leave a group if one of its comparisons always had this truth."""
    return table.patients.count(_decided_by(table.column, group, comparison, truth))


def follows_from(table: Table, group: Filter, others: Sequence[Filter]) -> bool:
    """Say whether a group is a combination of the others, as "men" is of "women" and everyone.

    If that would take too long to find out, the answer is no.
    """
    compared = [group]
    if _combinations(table, compared) is None:
        return False
    related = [other for other in others if set(other.columns) & set(group.columns)]
    for other in sorted(related, key=lambda other: len({*other.columns, *group.columns})):
        if _combination_count(_typical_values(table, [*compared, other])) <= _MOST_COMBINATIONS:
            compared.append(other)
    column = _combinations(table, compared)
    assert column is not None
    members = [each.selects(column) for each in compared]
    return _left_over(members, np.ones(len(members[0]))) == 0


def may_decide(table: Table, group: Filter, comparison: Comparison, truth: float) -> bool:
    """Say whether `people_decided_by` could be anyone. `age >= 18` decides nothing in a table without children."""
    column = _combinations(table, [group])
    return column is None or bool(_decided_by(column, group, comparison, truth).any())


def _decided_by(column: ColumnReader, group: Filter, comparison: Comparison, truth: float) -> Flags:
    return np.asarray(group.selects(column) != (group.truth(column, {comparison: truth}) == 1))


def _left_over(members: Sequence[Flags], weights: Matrix) -> float:
    """Regress the first group's membership on the others', and return the size of what is left, in people."""
    if not len(weights):
        return 0.0
    # Rows with the same memberships are merged, which leaves far fewer.
    packed = np.ascontiguousarray(np.packbits(members, axis=0).T)
    _, firsts, kind = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True)
    people = np.bincount(kind, weights)
    group, *others = (marked[firsts] for marked in members)
    known = np.column_stack([np.ones(len(firsts)), *others])
    multiples = np.linalg.lstsq(known * np.sqrt(people)[:, None], group * np.sqrt(people), rcond=_ROUNDING)[0]
    squares = np.square(group - known @ multiples)
    if squares.max() < _ROUNDING:
        return 0.0
    # People who each remain with a coefficient under 1 hide each other just as well, so scale the largest up to 1.
    return float(people @ squares / min(squares.max(), 1))


def _combinations(table: Table, groups: Sequence[Filter]) -> ColumnReader | None:
    """Make up a row for each combination of the columns' typical values. Return None if there are too many."""
    typical = _typical_values(table, groups)
    if _combination_count(typical) > _MOST_COMBINATIONS:
        return None
    grids = np.meshgrid(*typical.values())
    return {name: grid.ravel() for name, grid in zip(typical, grids, strict=True)}.__getitem__


def _combination_count(typical: dict[str, Matrix]) -> int:
    return prod(map(len, typical.values()))


def _typical_values(table: Table, groups: Sequence[Filter]) -> dict[str, Matrix]:
    """For each column, pick one value from each set of its values that the comparisons cannot tell apart."""
    comparisons = {comparison for group in groups for comparison in group.comparisons}
    typical: dict[str, Matrix] = {}
    for name in dict.fromkeys(name for group in groups for name in group.columns):
        values = table.distinct_values(name)
        own = [comparison for comparison in comparisons if name in comparison.columns]
        if len(values) and all(len(comparison.columns) == 1 for comparison in own):
            outcomes = np.array([comparison.holds(values) for comparison in own])
            changes = np.append(0, 1 + np.flatnonzero(np.diff(outcomes).any(axis=0)))
            values = values[changes[np.unique(outcomes[:, changes], axis=1, return_index=True)[1]]]
        typical[name] = values
    return typical
