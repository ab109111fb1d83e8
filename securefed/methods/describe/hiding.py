"""Hides a table's small counts, and enough others that no subtraction gives them back."""

import numpy as np
from numpy.typing import NDArray

from securefed.array_types import Flags

Counts = NDArray[np.int64]


def hidden_rows(counts: Counts, secret: Flags, least: int) -> Flags:
    """Hide further rows, until each arm's hidden total would be no surprise whatever the secret rows held.

    They are taken by their place. To take the smallest would tell a reader how large a hidden one can be.
    """
    hidden = secret.copy()
    for row in reversed(range(len(counts))) if secret.any() else ():
        if hidden.sum() > secret.sum() and (counts[hidden].sum(axis=0) >= least * (secret.sum() + 1)).all():
            break
        hidden[row] |= counts[row].any()
    return hidden


def stand_ins(counts: Counts, secret: Flags, hidden: Flags, least: int) -> list[str]:
    """Take one arm's counts. Say of each hidden one no more than that it is small, or what then follows by itself."""
    total, is_small = int(counts[hidden].sum()), secret & (counts < least)
    if total < least * max(hidden.sum(), secret.sum() + 1):
        return ["hidden"] * len(counts)
    is_alone = (hidden & ~is_small).sum() == 1
    large = f"≥{total - (least - 1) * int(is_small.sum()):,}" if is_alone else "hidden"
    return [f"<{least}" if small else large for small in is_small]
