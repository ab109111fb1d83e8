"""The rule of chosen groups: a filter, a band or a merged level must not single out a few people, or a site.

The attack. Whoever writes a filter chooses the rows, and the number of rows is released exactly. So the filters
"hiv == 1" and "hiv == 1 and bp != 123.4" would tell whether the one patient with that blood pressure has HIV. And
although blurring hides the row by which two groups differ, many pairs of groups could average the noise away.

The check. Before any exact count, the sites count with noise how large each group is, and how far it is from the groups
that their ledgers remember. A noisy 0 looks like a noisy 1, so the outcome does not tell whether anyone fits a filter.

- A small group is refused. So is an "or" or a "not" over several columns in which some part decides about few people.
- A comparison that separates the sites, and not the patients within them, is refused.
- A group is *close* if it differs by a few people from everyone, or from earlier groups. The question is then answered
  without exact numbers, but only for `MOST_CLOSE` filters and terms. See also `filter_counts.py`.

What it does not stop. The noisy counts can be averaged, at the cost of one sum of the budget each time. And whether a
level occurs at all is exact, also in a close group.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from securefed.array_types import Matrix
from securefed.disclosure import small_counts
from securefed.disclosure.group_comparison import GroupComparer
from securefed.disclosure.question_groups import Group, alternatives, groups_of
from securefed.errors import InputError
from securefed.option_text import setting
from securefed.tables.coverage import Coverage
from securefed.tables.expressions.filters import MOST_COMPARISONS, Filter, parse_filter
from securefed.tables.noise import NoiseLabels, noise_label
from securefed.tables.questions import FEW_CHOSEN
from securefed.tables.rows import Rows
from securefed.tables.study import Study
from securefed.tables.table import Table

MOST_CLOSE = 10
"""How many filters and terms with a close group a site accepts in all."""
_OF_A_BAND = 2  # comparisons
_MANY, _SOME = 0.2, 2.5
"""A comparison is true for many of a site's patients if it is for this share, and for some if for so many."""

EarlierGroups = Mapping[str, str]
"""Each group that a site has answered about, in order, as text. A close group maps to its filter or term."""


class Verdict(NamedTuple):
    groups: EarlierGroups
    """What the sites must remember."""
    is_close: bool
    is_filter_close: bool


def few_people(study: Study) -> int:
    """Return the difference between two groups below which they are close.

    Each site finds its own nearest group, so the total is too low. Half of the usual limit allows for that.
    """
    return study.rules.min_differing // 2


def zeros(coverage: Coverage) -> dict[str, Any]:
    groups, where = len(groups_of(coverage)), coverage.row_filter
    return dict.fromkeys(("size", "apart", "is new", "has had enough"), np.zeros(groups)) | {
        "decided": np.zeros(len(_decisions(where))),
        "sites": np.zeros((len(where.comparisons) if where else 0, 3)),
    }


def count(table: Table, rows: Rows, earlier: EarlierGroups) -> dict[str, Any]:
    """Return one site's noisy counts, and its answers to the questions that need no noise.

    Args:
        table: The site's own table, without derived columns.
        rows: Supplies the coverage and the noise.
    """
    coverage, counts, where = rows.coverage, zeros(rows.coverage), rows.coverage.row_filter
    if where and not set(where.columns) <= set(table.columns):
        return counts
    comparer, groups = GroupComparer(table), groups_of(coverage)
    known = _parsed(earlier, table)
    size, apart, is_new = np.zeros((3, len(groups)))
    for at, (members, _, _) in enumerate(groups):
        if not set(members.columns) <= set(table.columns):
            continue
        # Only the groups that came before this one count, so that a repeated question gets the same answer.
        known.setdefault(members, "")
        before = list(known)[: list(known).index(members)]
        size[at] = table.patients.count(comparer.members(members))
        apart[at] = comparer.people_apart(members, before)
        is_new[at] = not comparer.follows_from(members, [other for other in before if not known[other]])

    texts = [str(group.members) for group in groups]
    counts |= {"size": _noisy(rows, size, "size", texts), "apart": _noisy(rows, apart, "apart", texts)}
    counts["is new"] = np.ceil(rows.blur.presence(is_new > 0, _labels("is new", texts)))
    close = set(earlier.values()) - {""}
    counts["has had enough"] = np.array([len(close) >= MOST_CLOSE and group.origin not in close for group in groups])
    if where:
        decided = [comparer.people_decided_by(where, *decision) for decision in _decisions(where)]
        counts["decided"] = _noisy(rows, np.array(decided), str(where), list(map(str, range(len(decided)))))
        counts["sites"] = np.array([_at_this_site(table, rows, comparison) for comparison in where.comparisons])
    return counts


def judge(sums: dict[str, Any], coverage: Coverage) -> Verdict:
    """Raise if the total of `count` forbids the question."""
    study, groups, where = coverage.study, groups_of(coverage), coverage.row_filter
    _check_sizes(groups, sums["size"], study)
    if where:
        _check_filter(where, sums, coverage)

    is_close = (sums["is new"] > 0) & (sums["apart"] < few_people(study)) & (few_people(study) > 0)
    close = [group for group, is_so in zip(groups, is_close, strict=True) if is_so]
    if close and (sums["has had enough"][is_close].any() or not study.is_blurred):
        why = "exact totals would give those people's rows away"
        if study.is_blurred:
            why = f"the sites have had the {MOST_CLOSE} such filters and terms that blurring can hide"
        raise _refusal(
            f"{str(close[0].members)!r} differs by only a few people from everyone or from another group, and {why}; "
            "use an earlier filter or cut point as it was, or one that differs more"
        )
    # Every new filter or term with an old close part must count towards the limit too.
    origins = {group.origin for group in close}
    remembered = {}
    for group, is_group_close in zip(groups, is_close, strict=True):
        has_close_part = group.role != "part of the filter" and group.origin in origins
        remembered[str(group.members)] = group.origin if is_group_close or has_close_part else ""
    return Verdict(remembered, bool(close), any(group.is_of_filter for group in close))


def _check_sizes(groups: list[Group], sizes: Matrix, study: Study) -> None:
    least = study.rules.min_differing
    for group, size in zip(groups, sizes, strict=True):
        if least and size < least and group.role in ("filter", "band"):
            fix = "widen the filter" if group.is_of_filter else "choose other cut points"
            few = small_counts.fewer_than(study, least)
            raise _refusal(f"{few} people have {group.members}, so the sums could give their rows away; {fix}")


def _check_filter(where: Filter, sums: dict[str, Any], coverage: Coverage) -> None:
    least = few_people(coverage.study)
    for (part, _), people in zip(_decisions(where), sums["decided"], strict=True):
        if least and people < least:
            raise _refusal(
                f"in the filter {str(where)!r}, the part {str(part)!r} makes a difference for hardly anyone, so the "
                "filter could single those people out; leave that part out"
            )
    for comparison, (mostly_true, mostly_false, varying) in zip(where.comparisons, sums["sites"], strict=True):
        if mostly_true and mostly_false and varying < coverage.fewest_sites:
            raise InputError(
                f"rule of chosen groups: {str(comparison)!r} divides the patients within fewer than "
                f"{coverage.fewest_sites} sites, so comparing the result with one for everyone could give single "
                "sites' statistics away; leave that comparison out, or make a study of only the sites that it selects",
                FEW_CHOSEN,
            )


def _decisions(where: Filter | None) -> list[tuple[Filter, float]]:
    return list(product(alternatives(where), (0.0, 1.0))) if where else []


def _parsed(earlier: EarlierGroups, table: Table) -> dict[Filter, str]:
    parsed = {}
    for text, origin in earlier.items():
        with suppress(InputError):  # a group of an earlier study may name a column that this table lacks
            parsed[parse_filter(text, table.columns, table.schema, MOST_COMPARISONS + _OF_A_BAND)] = origin
    return parsed


def _noisy(rows: Rows, people: Matrix, what: str, texts: list[str]) -> Matrix:
    """Unlike other counts of people, these do not show whether they are 0."""
    study = rows.coverage.study
    most = small_counts.counted_up_to(study, study.rules.min_differing)
    noisy, _ = small_counts.to_send(rows, np.minimum(people, most), _labels(what, texts), most)
    return rows.blur.rounded(noisy, _labels(f"rounding of {what}", texts))


def _labels(what: str, texts: list[str]) -> NoiseLabels:
    return np.array([noise_label("", None, f"{what}: {text}") for text in texts], np.uint64)


def _at_this_site(table: Table, rows: Rows, comparison: Filter) -> list[bool]:
    """Say whether a comparison is true for many, whether it is false for many, and whether it is each for some."""
    truth = comparison.truth(table.column)
    noise = rows.blur.count_noise(_labels("at a site", [f"{comparison} true", f"{comparison} false"]), is_shared=False)
    people = noise + [table.patients.count(truth == value) for value in (1, 0)]
    many = max(_MANY * len(table.patients), rows.coverage.study.rules.min_rows)
    return [*(people >= many).tolist(), bool(people.min() >= _SOME)]


def _refusal(reason: str) -> InputError:
    return InputError("rule of chosen groups: " + reason + ", or lower " + setting("min_differing"), FEW_CHOSEN)
