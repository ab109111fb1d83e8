"""Hides a table's small counts, and enough other counts that the small ones cannot be found by subtraction."""

import numpy as np
from numpy.typing import NDArray

from securefed.array_types import Flags

Counts = NDArray[np.int64]


def hidden_rows(counts: Counts, secret: Flags, least: int) -> Flags:
    """Mark the levels to hide: the secret ones, and enough others to cover them.

    A reader can subtract the visible counts from an arm's size, and so learn the total of the hidden counts. Further
    levels are hidden until that total is, in every arm, so large that a secret count could be anything below `least`.
    They are taken from the end of the list. Taking the smallest would tell the reader how large a hidden count can be.

    Args:
        counts: [level, arm].
    """
    hidden = secret.copy()
    if not secret.any():
        return hidden
    for row in reversed(range(len(counts))):
        if hidden.sum() > secret.sum() and (counts[hidden].sum(axis=0) >= least * (secret.sum() + 1)).all():
            break
        hidden[row] |= counts[row].any()
    return hidden


def stand_ins(counts: Counts, secret: Flags, hidden: Flags, least: int) -> list[str]:
    """Return the text to show for each of one arm's counts, if it is hidden: such as "<10", "≥312" or "hidden".

    The text says only that a count is small, or what the reader could work out from that anyway.
    """
    total, is_small = int(counts[hidden].sum()), secret & (counts < least)
    if total < least * max(hidden.sum(), secret.sum() + 1):
        return ["hidden"] * len(counts)
    is_alone = (hidden & ~is_small).sum() == 1
    large = f"≥{total - (least - 1) * int(is_small.sum()):,}" if is_alone else "hidden"
    return [f"<{least}" if small else large for small in is_small]
