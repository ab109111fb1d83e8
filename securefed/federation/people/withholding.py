"""Keeps the rows behind a site's answers from differing by only a few people.

If two answers differ by one person, subtracting the totals gives that person's values. So people are grouped by the
answers that used them. Whatever is added and subtracted, a group's people then stay together. No group may be small.
"""

import numpy as np
from numpy.typing import NDArray

Labels = NDArray[np.uint64]


def rows_to_use(
    groups: Labels, versions: Labels, sizes: NDArray[np.intp], least: int, order: Labels
) -> NDArray[np.bool_]:
    """Mark which of the rows that a question wants it may use, so that every group keeps at least `least` people.

    Args:
        groups: Each row's group, or 0 if no answer has used it.
        versions: Equal for rows whose cells have changed in the same way. Rows that differ in it part company.
        sizes: By group, with the people whom this question does not want or whom the table has lost.
        order: Secret numbers. Where only some rows must go, those with the lowest do.
    """
    used, ranked = np.zeros(len(groups), bool), np.lexsort((order, versions, groups))
    for members in _runs(ranked, groups):
        group, parts = int(groups[members[0]]), _runs(members, versions)
        if len(parts) > 1 or len(members) != sizes[group]:
            parts = sorted((part for part in parts if len(part) >= least), key=len)
            left_behind = sizes[group] - sum(map(len, parts)) if group else 0
            if parts and 0 < left_behind < least:
                spared = parts[-1][least - left_behind :]
                parts = [*parts[:-1], spared] if len(spared) >= least else parts[1:]
        for part in parts:
            used[part] = True
    return used


def _runs(rows: NDArray[np.intp], labels: Labels) -> list[NDArray[np.intp]]:
    """Cut rows that are sorted by their labels wherever the label changes."""
    return np.split(rows, np.flatnonzero(np.diff(labels[rows])) + 1) if len(rows) else []
