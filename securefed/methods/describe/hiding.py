"""Hides a table's small counts, and enough others that no subtraction gives them back."""

import numpy as np
from numpy.typing import NDArray

from securefed.analysis.arrays import Flags


def hidden_rows(counts: NDArray[np.int64], least: int) -> Flags:
    """Take [row, arm] counts whose totals by arm are known, and mark the rows to hide.

    A row goes in every arm, since a table without arms gives its total. In each arm, some hidden cell is large, so that
    what is left of the arm's total says nothing about how small the small ones are.
    """
    hidden = np.asarray(((counts > 0) & (counts < least)).any(axis=1))
    if not hidden.any():
        return hidden
    by_size = counts.sum(axis=1).argsort(kind="stable")
    for column in counts.T:
        large = [row for row in by_size if column[row] >= least]
        if not large:
            return np.asarray(counts.any(axis=1))
        # One row alone would be given away by the totals, however large it is.
        if not hidden[large].any() or hidden.sum() == 1:
            hidden[next((row for row in large if not hidden[row]), large[0])] = True
    return hidden


def stand_ins(counts: NDArray[np.int64], hidden: Flags, least: int) -> list[str]:
    """Take one arm's counts. Say of each hidden one no more than that it is small, or what then follows by itself."""
    is_small, is_large = hidden & (counts < least), hidden & (counts >= least)
    if not is_large.any() or not is_small.any():
        return ["hidden"] * len(counts)
    at_least = max(int(counts[hidden].sum() - (least - 1) * is_small.sum()), least)
    large = f"≥{at_least:,}" if is_large.sum() == 1 else "hidden"
    # If the large one is only just large, its label would narrow the small ones down.
    is_tight = counts[hidden].sum() < least * (is_large.sum() + is_small.sum())
    return ["hidden" if is_tight else f"<{least}" if small else large for small in is_small]
