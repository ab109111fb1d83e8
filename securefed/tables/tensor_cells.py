"""Lists the distinct entries of symmetric tensors, such as covariances and cumulants.

A symmetric tensor has the same entry at (0, 1, 1) and (1, 0, 1), so sites send only one of them. Such an entry is a
*cell*, and is named by the positions of its variables in rising order. Code calls an array of cells `at`: it has one
row for each cell, and as many columns as the tensor's order.
"""

import math
from functools import lru_cache
from itertools import chain, combinations_with_replacement, permutations
from typing import Literal

import numpy as np

from securefed.array_types import Indices, Matrix

Extent = Literal["full", "pairs", "none"]
"""Which cells of a tensor are summed: all, those of at most two variables, or none."""


def cell_count(variables: int, order: int, extent: Extent) -> int:
    """Return how many cells `cells` would list, without listing them."""
    counts = {
        "full": math.comb(variables + order - 1, order),
        "pairs": variables + (order - 1) * math.comb(variables, 2),
    }
    return counts.get(extent, 0)


@lru_cache(maxsize=8)
def cells(variables: int, order: int, extent: Extent = "full") -> Indices:
    """List the cells of a tensor. For 2 variables and order 2, they are (0, 0), (0, 1) and (1, 1)."""
    listed = np.asfortranarray(_list_cells(variables, order, extent))  # callers read one column at a time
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
    """Build the whole symmetric tensor from the values of the cells in `at`. Any other entries are 0."""
    tensor = np.zeros((variables,) * at.shape[1])
    for axes in permutations(at.T):
        tensor[axes] = values
    return tensor
