"""The distinct entries of symmetric tensors. A cell is a row of variable positions, in rising order."""

import math
from functools import lru_cache
from itertools import chain, combinations_with_replacement, permutations
from typing import Literal

import numpy as np

from securefed.array_types import Indices, Matrix

Extent = Literal["full", "pairs", "none"]
"""Which cells of a tensor are summed: all, those of at most two variables, or none."""


def cell_count(variables: int, order: int, extent: Extent) -> int:
    counts = {
        "full": math.comb(variables + order - 1, order),
        "pairs": variables + (order - 1) * math.comb(variables, 2),
    }
    return counts.get(extent, 0)


@lru_cache(maxsize=8)
def cells(variables: int, order: int, extent: Extent = "full") -> Indices:
    listed = np.asfortranarray(_list_cells(variables, order, extent))  # they are read a position at a time
    listed.flags.writeable = False
    return listed


def _list_cells(variables: int, order: int, extent: Extent) -> Indices:
    if extent == "none":
        return np.empty((0, order), np.intp)
    if extent == "full":
        entries = chain.from_iterable(combinations_with_replacement(range(variables), order))
        return np.fromiter(entries, np.intp).reshape(-1, order)
    first, second = np.triu_indices(variables, 1)
    mixed = [np.column_stack([first] * times + [second] * (order - times)) for times in range(1, order)]
    return np.vstack([np.column_stack([np.arange(variables)] * order), *mixed])


def symmetric(variables: int, at: Indices, values: Matrix) -> Matrix:
    """Fill a whole tensor from its distinct entries."""
    tensor = np.zeros((variables,) * at.shape[1])
    for axes in permutations(at.T):
        tensor[axes] = values
    return tensor
