"""Keeps the rows behind a site's answers from differing by only a few people.

Questions about different columns use different complete rows. If two of them differ by one person, subtracting the
totals gives that person's values. So the rows are grouped by the answers that used them, and no group may be small.
"""

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np
from numpy.typing import NDArray


def rows_to_use(
    wanted: Iterable[NDArray[np.bool_]], least: int, order: Callable[[], NDArray[np.intp]]
) -> NDArray[np.bool_]:
    """Take the rows that each question wanted, earliest first, and mark those that the last may use.

    The first gets all its rows. A later one gives rows up, in `order`, where it would split off fewer than `least`.
    """
    order, questions = cache(order), iter(wanted)
    used = next(questions)
    group = used.astype(np.intp)  # group 0 is the rows that no answer has used
    for rows in questions:
        used = rows.copy()
        inside, outside = (np.bincount(group[side], minlength=group.max() + 1) for side in (rows, ~rows))
        is_split = (outside > 0) & (np.minimum(inside, outside) < least)
        is_split[0] = inside[0] < least
        for number in np.flatnonzero(is_split & (inside > 0)):
            members = order()[(rows & (group == number))[order()]]
            kept = min(inside[number], inside[number] + outside[number] - least)
            used[members[kept if kept >= least else 0 :]] = False
        labels, group = np.unique(2 * group + used, return_inverse=True)
        group += labels[0] != 0
    return used
