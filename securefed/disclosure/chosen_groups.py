"""The rule of chosen groups: a filter, a band or a merged level must not single out a few people.

The attack. Whoever writes a filter chooses the rows, and the number of rows is released exactly. So the filters
"hiv == 1" and "hiv == 1 and bp != 123.4" would tell whether the one patient with that blood pressure has HIV. And
although blurring hides the row by which two groups differ, many pairs of groups could average the noise away.

The check. Before any exact count, the sites count with noise how large each group is, and how far it is from the groups
that their ledgers remember. A noisy 0 looks like a noisy 1, so a refusal does not tell whether anyone fits the filter.

- A small group is refused.
- A filter is refused if its count, with earlier counts, would say something about a few people in two columns.
- A group is *close* if it differs from another by a few people, and the exact counts say nothing more about them, as
  with "age <= 90". A close group is allowed, but only `MOST_CLOSE` times. Its columns get no more exact numbers.
- A filter is refused if it removes one or two sites and leaves the others whole. Subtraction would give their totals.

What it does not stop. The noisy counts can be averaged too, at the cost of one sum of the budget each time.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from securefed.disclosure import group_comparison, small_counts
from securefed.errors import InputError
from securefed.names import key
from securefed.option_text import setting
from securefed.tables.coverage import Coverage
from securefed.tables.expressions.derived import MergedLevels
from securefed.tables.expressions.filters import MOST_COMPARISONS, Comparison, Filter, joined, parse_filter
from securefed.tables.noise import noise_labels
from securefed.tables.questions import FEW_CHOSEN
from securefed.tables.rows import Rows
from securefed.tables.table import Table

MOST_CLOSE = 6
"""How many filters and terms with a close group a site accepts in all."""
_BEYOND_NOISE = 5
_OF_A_BAND = 2  # comparisons
_MOSTLY, _HARDLY = 0.5, 0.05
"""The shares of a site's patients that a filter must exclude in order to remove that site, and to affect it at all."""

EarlierGroups = Mapping[str, str]
"""Each group that a site has answered about, in order, as text. A close group maps to its filter or term."""


class Group(NamedTuple):
    """A set of rows that the coordinator chose."""

    members: Filter
    origin: str
    """The filter or the term that defines the group."""
    is_filter: bool = False
    may_be_small: bool = False
    """True for the levels of a merged category, to which the rule of rare values applies as to any level."""

    @property
    def is_simple(self) -> bool:
        """Whether the group's size cannot link a chosen value in one column to a value in another."""
        return len(self.members.columns) == 1 or len(self.members.comparisons) == 1

    @property
    def decisions(self) -> list[tuple[Comparison, float]]:
        """For a filter on several columns: each comparison with a truth that it might as well always have."""
        if self.is_simple or not self.is_filter:
            return []
        return list(product(dict.fromkeys(self.members.comparisons), (0.0, 1.0)))


def groups_of(coverage: Coverage) -> list[Group]:
    """List the filter's group, and then each band or merged level within it."""
    where = [coverage.row_filter] if coverage.row_filter else []
    groups = {str(members): Group(members, str(members), is_filter=True) for members in where}
    for name, column in coverage.derived.items():
        for level in column.groups:
            members = joined("and", [*where, level])
            groups.setdefault(str(members), Group(members, name, may_be_small=isinstance(column, MergedLevels)))
    return list(groups.values())


def zeros(coverage: Coverage) -> dict[str, Any]:
    """Return the shape of `count`'s result, which describes each entry."""
    of_groups = [
        {"people": np.zeros(3 + len(group.decisions)), "marks": np.zeros(3 + len(group.decisions))}
        for group in groups_of(coverage)
    ]
    return {"groups": of_groups, "sites": np.zeros(2)}


def count(table: Table, rows: Rows, earlier: EarlierGroups, exact_columns: Collection[str]) -> dict[str, Any]:
    """Return one site's noisy counts for each group, and its answers to the questions that need no noise.

    Args:
        table: The site's own table, without derived columns.
        rows: Supplies the coverage and the noise.
        exact_columns: The columns about which the site has sent exact numbers.
    """
    coverage, counts = rows.coverage, zeros(rows.coverage)
    most = small_counts.counted_up_to(coverage.study, coverage.study.rules.min_differing)
    known = dict(earlier)
    for sums, group in zip(counts["groups"], groups_of(coverage), strict=True):
        if not set(group.members.columns) <= set(table.columns):
            continue
        members, text = group.members, str(group.members)
        before = _groups_before(text, known, table)
        on_same_columns = [other for other in before if other.columns == members.columns]
        people = [
            table.patients.count(members.selects(table.column)),
            group_comparison.people_apart(table, members, list(before)),
            group_comparison.people_apart(table, members, on_same_columns) if group.is_simple else 0,
            *(group_comparison.people_decided_by(table, members, *decision) for decision in group.decisions),
        ]
        labels = noise_labels("", range(len(people)), text)
        sums["people"] = np.rint(small_counts.to_send(rows, np.minimum(people, most), labels, most)[0])

        marks = [
            not group_comparison.follows_from(table, members, [other for other in before if not before[other]]),
            len(set(before.values()) - {"", group.origin}) >= MOST_CLOSE,
            not set(map(key, members.columns)).isdisjoint(exact_columns) and text not in earlier,
            *(group_comparison.may_decide(table, members, *decision) for decision in group.decisions),
        ]
        sums["marks"] = np.ceil(rows.blur.presence(np.array(marks), labels))
        known.setdefault(text, "")
        if group.is_filter:
            counts["sites"] = _effect_on_site(table, rows, members)
    return counts


def judge(sums: dict[str, Any], coverage: Coverage) -> EarlierGroups:
    """Raise if the total of `count` forbids a group. Otherwise return what the sites must remember of the groups."""
    remembered = {}
    for of_group, group in zip(sums["groups"], groups_of(coverage), strict=True):
        is_close = _is_close(group, of_group["people"], of_group["marks"] > 0, coverage)
        remembered[str(group.members)] = group.origin if is_close else ""
    removed, affected = sums["sites"]
    if removed and affected < coverage.fewest_sites:
        raise _refusal(
            f"the filter excludes most patients of a site, and affects fewer than {coverage.fewest_sites} sites, so "
            "subtracting it from an analysis of everyone could give those sites' statistics; choose a filter that "
            "applies at more sites"
        )
    return remembered


def columns_of_close_groups(earlier: EarlierGroups, table: Table) -> set[str]:
    """Return the columns that may have no more exact numbers."""
    close = {text: origin for text, origin in earlier.items() if origin}
    return {name for group in _groups_before(None, close, table) for name in group.columns}


def _is_close(group: Group, people: Any, marks: Any, coverage: Coverage) -> bool:
    study, least = coverage.study, coverage.study.rules.min_differing
    if not least:
        return False
    size, apart, apart_on_same_columns, *decided = people
    is_new, has_used_allowance, has_exact_numbers, *may_decide = marks
    few, members = small_counts.fewer_than(study, least), str(group.members)
    if size < least and not group.may_be_small:
        fix = "widen the filter" if group.is_filter else f"choose other cut points in {group.origin!r}"
        raise _refusal(f"{few} people have {members}, so the sums could give their rows away; {fix}")

    is_near_earlier = is_new and apart < least
    is_near_on_same_columns = group.is_simple and apart_on_same_columns < least + _BEYOND_NOISE
    if group.is_filter and is_near_earlier and not is_near_on_same_columns:
        raise _refusal(
            f"the filter {members!r} differs by {few} people from everyone, or from what earlier filters selected, so "
            "its count of patients would give values of those people away; use an earlier filter as it was, or one "
            "that differs more"
        )
    narrow = [
        comparison
        for (comparison, _), count, is_possible in zip(group.decisions, decided, may_decide, strict=True)
        if is_possible and count < least
    ]
    if narrow and has_exact_numbers:
        raise _refusal(
            f"in the filter {members!r}, {str(narrow[0])!r} decides about {few} people. Beside the exact counts of an "
            "earlier analysis, the filter's count would give values of those people away; leave that comparison out"
        )
    if not (is_near_earlier or narrow):
        return False
    if has_used_allowance or not study.is_blurred:
        limit = f"this study has had the {MOST_CLOSE} such groups that blurring can hide"
        raise _refusal(
            f"{members!r} differs by {few} people from everyone or from another group, and "
            + (limit if study.is_blurred else "exact totals would give those people's rows away")
            + "; use an earlier filter or cut point as it was, or one that differs more"
        )
    return True


def _groups_before(text: str | None, earlier: EarlierGroups, table: Table) -> dict[Filter, str]:
    """Return the groups that were new before this one, so that a repeated question gets the same answer."""
    before = {}
    for other, origin in earlier.items():
        if other == text:
            break
        with suppress(InputError):  # a group of an earlier study may name a column that this table lacks
            before[parse_filter(other, table.columns, table.schema, MOST_COMPARISONS + _OF_A_BAND)] = origin
    return before


def _effect_on_site(table: Table, rows: Rows, members: Filter) -> Any:
    """Say whether a filter removes this site, and whether it affects it. Noise keeps one patient from deciding that."""
    patients = len(table.patients)
    (noise,) = rows.blur.count_noise(noise_labels("", [None], str(members)), is_shared=False)
    excluded = patients - table.patients.count(members.selects(table.column)) + noise
    is_large = patients >= rows.coverage.study.rules.min_rows
    return np.array([is_large and excluded > _MOSTLY * patients, excluded > _HARDLY * patients])


def _refusal(reason: str) -> InputError:
    return InputError("rule of chosen groups: " + reason + ", or lower " + setting("min_differing"), FEW_CHOSEN)
