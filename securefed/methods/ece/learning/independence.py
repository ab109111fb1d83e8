"""Fisher's z tests of conditional independence, in batches.

A site runs them on its own rows, or the coordinator runs them on a summed covariance.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, combinations, islice

import numpy as np
from scipy.special import ndtr

from securefed.array_types import Flags, Indices, Matrix
from securefed.methods.graphs import pdag
from securefed.methods.graphs.order_search import TooDenseError
from securefed.option_text import option, setting
from securefed.tables.collinearity import SINGULAR

MAX_SETS_PER_LAYER = 200_000
_MAX_SETS_PER_END = 256
_BATCH = 2048

Candidates = dict[tuple[int, int], list[tuple[int, ...]]]
"""For each two variables that have a common neighbour but no edge: the sets that might make them independent."""


def check_layer(skeleton: Flags, size: int) -> None:
    """Refuse a round of the PC algorithm that would need too many conditioning sets of this size."""
    sets = sum(math.comb(int(degree), size) for degree in skeleton.sum(axis=0) if degree > size)
    if sets > MAX_SETS_PER_LAYER:
        raise TooDenseError(
            f"the graph is too dense: {sets:,} conditioning sets of size {size} are past the limit of "
            f"{MAX_SETS_PER_LAYER:,}; stop before them with "
            + option("max_depth", size - 1)
            + ", or use "
            + option("method", "score"),
            "not-allowed",
        )


def largest_p_values(correlation: Matrix, rows: float, skeleton: Flags, size: int) -> Matrix:
    """Run one round of PC-stable, and return each edge's largest p-value.

    An edge is tested given each set of `size` other neighbours of one of its ends. Its entry is 0 if there is no such
    set, and NaN if there are such sets but no test could be made.
    """
    check_layer(skeleton, size)
    largest, testable = np.full(skeleton.shape, np.nan), np.zeros_like(skeleton)
    for node, around in enumerate(skeleton):
        neighbours = np.flatnonzero(around)
        if len(neighbours) <= size:
            continue
        testable[node, neighbours] = True
        for given in subsets(neighbours.tolist(), size):
            # A neighbour that is in the set has no variance left, and so gives NaN.
            partial = _partial_correlations(correlation, node, neighbours, given)
            weakest = _p_values(np.fmin.reduce(np.abs(partial), axis=0), rows, size)
            largest[node, neighbours] = np.fmax(largest[node, neighbours], weakest)
    return np.where(testable | testable.T, np.fmax(largest, largest.T), 0)


def separating_candidates(skeleton: Flags, max_size: int | None) -> Candidates:
    """List the subsets of either variable's neighbours. If a variable has many neighbours, list only the small ones."""
    small = [_small_subsets(pdag.members(around), max_size) for around in skeleton]
    ends = sorted({(a, b) for a, _, b in pdag.unshielded_triples(skeleton)})
    if sum(len(small[a]) + len(small[b]) for a, b in ends) > 5 * MAX_SETS_PER_LAYER:
        raise TooDenseError(
            f"the graph is too dense: orienting it takes more than the limit of {5 * MAX_SETS_PER_LAYER:,} tests; "
            "lower " + setting("max_depth") + ", or use " + option("method", "score"),
            "not-allowed",
        )
    return {(a, b): sorted({*small[a], *small[b]}, key=lambda given: (len(given), given)) for a, b in ends}


def candidate_p_values(correlation: Matrix, rows: float, candidates: Candidates) -> Matrix:
    """Test every candidate, in order. NaN marks a test that could not be made."""

    def test(at: Indices) -> Matrix:
        partial = _partial_correlations(correlation, at[:, 0], at[:, 1:2], at[:, 2:])
        return _p_values(np.abs(partial[:, 0]), rows, at.shape[1] - 2)

    return in_batches(candidates, test)


def in_batches(candidates: Candidates, test: Callable[[Indices], Matrix]) -> Matrix:
    """Return every candidate's p-value from `test`.

    `test` gets a batch of sets of one size. Each row has the two variables, and then the members of the set.
    """
    tests = [(*ends, *given) for ends, sets in candidates.items() for given in sets]
    sizes, p_values = np.array([len(test) - 2 for test in tests]), np.empty(len(tests))
    for size in set(sizes.tolist()):
        chosen = np.flatnonzero(sizes == size)
        for batch in np.array_split(chosen, 1 + len(chosen) // _BATCH):
            p_values[batch] = test(np.array([tests[index] for index in batch]))
    return p_values


def _partial_correlations(correlation: Matrix, first: int | Indices, others: Indices, given: Indices) -> Matrix:
    """Return [set, other]: the partial correlation of `first` with each of `others`, given each set.

    It runs the Cholesky factorisations of all the sets together, one column at a time.
    """
    count, size = given.shape
    nodes = np.column_stack([given, np.broadcast_to(first, count), np.broadcast_to(others, (count, others.shape[-1]))])
    factor = np.zeros((count, size, nodes.shape[1]))
    variances = correlation[nodes, nodes]

    def residual_row(step: int) -> Matrix:
        explained = np.einsum("sk,skn->sn", factor[:, :step, step], factor[:, :step])
        return np.asarray(correlation[nodes[:, step, None], nodes] - explained)

    for step in range(size):
        # Conditioning on a column that is constant here, or that the others determine, changes nothing.
        pivot = np.where(variances[:, step] > SINGULAR, variances[:, step], np.inf)
        factor[:, step] = residual_row(step) / np.sqrt(pivot)[:, None]
        variances = variances - factor[:, step] ** 2
    variances = np.where(variances > SINGULAR, variances, np.nan)
    return np.asarray(residual_row(size)[:, size + 1 :] / np.sqrt(variances[:, size, None] * variances[:, size + 1 :]))


def _p_values(sizes: Matrix, rows: float, given: int) -> Matrix:
    if rows - given - 3 <= 0:
        return np.full(sizes.shape, np.nan)
    return np.asarray(2 * ndtr(-math.sqrt(rows - given - 3) * np.arctanh(np.minimum(sizes, 1 - 1e-15))))


def subsets(nodes: Sequence[int], size: int) -> Iterator[Indices]:
    """Yield all the subsets of this size, in batches, with one subset in each row."""
    chosen = combinations(nodes, size)
    while batch := list(islice(chosen, _BATCH)):
        yield np.array(batch, np.intp).reshape(len(batch), size)


def _small_subsets(nodes: list[int], max_size: int | None) -> list[tuple[int, ...]]:
    sizes, count = [0], 1
    largest = len(nodes) if max_size is None else min(max_size, len(nodes))
    for size in range(1, largest + 1):
        count += math.comb(len(nodes), size)
        if count > _MAX_SETS_PER_END and size > 1:
            break
        sizes.append(size)
    return list(chain.from_iterable(combinations(nodes, size) for size in sizes))
