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
from securefed.tables.expressions.filters import Filter
from securefed.tables.table import Table

_MOST_COMBINATIONS = 20_000
_ROUNDING = 1e-9


class GroupComparer:
    """Compares groups of one site's table."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._share_of_patient = 1 / table.patients.spread(table.patients.sizes)
        self._members: dict[Filter, Flags] = {}

    def members(self, group: Filter) -> Flags:
        if group not in self._members:
            self._members[group] = group.selects(self._table.column)
        return self._members[group]

    def people_apart(self, group: Filter, others: Sequence[Filter]) -> float:
        """Count the people by whom a group differs from the nearest that everyone and the other groups give.

        Groups on the same columns may be combined in any way. A group on another single column is compared as it is,
        and as its opposite, since that column may be nearly a copy.
        """
        members = self.members(group)
        apart = _left_over([members, *map(self.members, _on_its_columns(group, others))], self._share_of_patient)
        if len(group.columns) == 1:
            for other in others:
                if len(other.columns) == 1 and other.columns != group.columns:
                    differing = float(self._share_of_patient @ (members != self.members(other)))
                    apart = min(apart, differing, len(self._table.patients) - differing)
        return max(apart, 0)

    def follows_from(self, group: Filter, others: Sequence[Filter]) -> bool:
        """Say whether a group is a combination of the others, as "men" is of "women" and everyone.

        That is tried on a made-up row for each combination of the columns' values. If those are too many, it is not.
        """
        compared = [group, *_on_its_columns(group, others)]
        typical = {name: self._typical_values(name, compared) for name in group.columns}
        if prod(map(len, typical.values())) > _MOST_COMBINATIONS:
            return False
        made_up = {name: grid.ravel() for name, grid in zip(typical, np.meshgrid(*typical.values()), strict=True)}
        members = [each.selects(made_up.__getitem__) for each in compared]
        return _left_over(members, np.ones(len(members[0]))) == 0

    def people_decided_by(self, group: Filter, part: Filter, truth: float) -> int:
        """Count the people who would enter or leave a group if one of its parts always had this truth."""
        instead = group.truth(self._table.column, (part, truth)) == 1
        return self._table.patients.count(instead != self.members(group))

    def _typical_values(self, name: str, groups: Sequence[Filter]) -> Matrix:
        """Pick one value from each set of a column's values that the groups' comparisons cannot tell apart."""
        values = self._table.distinct_values(name)
        comparisons = {each for group in groups for each in group.comparisons if name in each.columns}
        if not len(values) or any(len(comparison.columns) > 1 for comparison in comparisons):
            return values
        outcomes = np.array([comparison.holds(values) for comparison in comparisons])
        changes = np.append(0, 1 + np.flatnonzero(np.diff(outcomes).any(axis=0)))
        return values.take(changes[np.unique(outcomes[:, changes], axis=1, return_index=True)[1]])


def _on_its_columns(group: Filter, others: Sequence[Filter]) -> list[Filter]:
    return [other for other in others if set(other.columns) <= set(group.columns)]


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
