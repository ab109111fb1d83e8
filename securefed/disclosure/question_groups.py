"""Lists the groups of patients that a question's filter and terms define. `chosen_groups.py` judges them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations
from typing import Literal, NamedTuple

from securefed.tables.coverage import Coverage
from securefed.tables.expressions.derived import MergedLevels
from securefed.tables.expressions.filters import Filter, Joined, Negated, joined


class Group(NamedTuple):
    """A set of rows that the coordinator chose."""

    members: Filter
    origin: str
    """The filter that defines the group, or the term with any filter."""
    role: Literal["filter", "part of the filter", "band", "merged level"]

    @property
    def is_of_filter(self) -> bool:
        return self.role in ("filter", "part of the filter")


def groups_of(coverage: Coverage) -> list[Group]:
    """List the groups, each after the wider ones of which it is a part."""
    groups, where = [], coverage.row_filter
    if where:
        groups += [Group(part, str(where), "part of the filter") for part in _wider_groups(where)]
        groups.append(Group(where, str(where), "filter"))
    for name, column in coverage.derived.items():
        for level in column.groups:
            within = [level, joined("and", [where, level])] if where else [level]
            role: Literal["band", "merged level"] = "merged level" if isinstance(column, MergedLevels) else "band"
            groups += [Group(members, f"{name}, where {where}" if where else name, role) for members in within]
    return list(dict.fromkeys(groups))


def alternatives(where: Filter) -> list[Filter]:
    """List every part of a filter that is inside an "or" or a "not" over several columns.

    Only with those can a filter add one chosen patient to a group of others.
    """

    def inside(whole: Filter) -> Iterator[Filter]:
        if len(whole.columns) > 1 and isinstance(whole, Joined | Negated):
            for part in whole.parts:
                yield part
                yield from inside(part)

    return [part for condition in _conditions(where) for part in inside(condition)]


def _conditions(where: Filter) -> tuple[Filter, ...]:
    return where.parts if isinstance(where, Joined) and where.word == "and" else (where,)


def _wider_groups(where: Filter) -> list[Filter]:
    """List each comparison, each column's conditions, and the filter without the conditions on one or two columns.

    An analysis counts its arms and their events exactly, which are two columns more than its filter has. So the filter
    "age > 60 and drug == 1 and died == 1" must also be compared with the earlier filter "age >= 60".
    """
    by_columns: dict[tuple[str, ...], list[Filter]] = {}
    for condition in sorted(_conditions(where), key=str):
        by_columns.setdefault(condition.columns, []).append(condition)
    parts = [joined("and", conditions) for conditions in by_columns.values()]
    sizes = sorted(size for size in {1, len(parts) - 2, len(parts) - 1} if 0 < size < len(parts))
    wider = [*where.comparisons, *(joined("and", chosen) for size in sizes for chosen in combinations(parts, size))]
    return [group for group in wider if group != where]
