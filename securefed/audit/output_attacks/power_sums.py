"""Looks for totals of powers of one number from each site. As many powers as sites determine all those numbers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy.spatial import KDTree

from securefed.array_types import Flags, Indices, Matrix
from securefed.audit.findings import Outcome, outcome_of, shown
from securefed.audit.observing import ObservedSum

_MOST_SITES, _MOST_CELLS, _MOST_TRIED = 12, 200_000, 3000
_TOLERANCE, _LEAST_SPREAD = 1e-5, 1e-3
_ZERO = 1e4  # stands for the logarithm of 0, and is far from any other


def check_power_sums(sums: Sequence[ObservedSum]) -> Outcome:
    by_cohort: dict[tuple[str, ...], list[Matrix]] = defaultdict(list)
    for observed in sums:
        if len(observed.inputs) <= _MOST_SITES:
            weights = np.array([list(observed.weights.values())])
            added = np.array([added for _, added in observed.added()]).T
            by_cohort[tuple(observed.inputs)] += [weights, added] if np.ptp(weights) else [added]
    leaks = (leak for cells in by_cohort.values() for leak in _leaks(np.vstack(cells)[:_MOST_CELLS]))
    return outcome_of(leaks, "no number of each site's is summed in as many powers as there are sites")


def _leaks(cells: Matrix) -> Iterator[str]:
    """Take a row for each released number, with what each site added to it."""
    sites, usable = cells.shape[1], cells[_is_varied(cells)]
    if len(usable) < sites:
        return
    released, tried = KDTree(_shape(usable)), usable[:: 1 + len(usable) // _MOST_TRIED]
    with np.errstate(all="ignore"):
        # Under weights that are unknown too, such as the sites' sizes, it takes twice as many.
        candidates = [(np.ones_like(tried), tried, sites)]
        for weights in usable[:-1][:_MOST_TRIED], np.tile(usable[0], (min(len(usable) - 1, _MOST_TRIED), 1)):
            candidates.append((weights, usable[1:][:_MOST_TRIED] / weights, 2 * sites))
        for weights, values, needed in candidates:
            found = _count_released(released, (weights * one for one in _functions(weights, values, needed)))
            for row in np.flatnonzero((found >= needed) & _is_telling(values, len(usable)))[:1]:
                yield (
                    f"{found[row]} totals are powers of one number from each of {sites} sites, and determine those "
                    f"numbers: {shown(sorted(values[row]))}"
                )


def _functions(weights: Matrix, values: Matrix, needed: int) -> Iterator[Matrix]:
    """Yield the powers of the values, also about their mean, and their logarithm and harmonics."""
    deviations = values - (weights * values).sum(axis=1, keepdims=True) / weights.sum(axis=1, keepdims=True)
    yield np.log(values)
    yield from (values**power for power in (-2, -1, 0, 0.5, 1))
    for power in range(2, 2 * needed):
        yield from (values**power, deviations**power)
        yield np.cos(power * np.arccos(values))  # the harmonics of an angle are polynomials in its cosine


def _count_released(released: KDTree, functions: Iterable[Matrix]) -> Indices:
    """Count, for each row, the different functions of which some released number's parts are a multiple."""
    found: list[Matrix] = []
    for rows in functions:
        is_varied = _is_varied(rows)
        distances, _ = released.query(shapes := _shape(rows[is_varied]), distance_upper_bound=_TOLERANCE)
        is_released = distances < _TOLERANCE * np.minimum(_spread(rows[is_varied]), 1)
        matched = np.full(rows.shape, np.nan)
        matched[np.flatnonzero(is_varied)[is_released]] = shapes[is_released]
        for earlier in found:  # near 0, an odd harmonic is a multiple of the value itself
            matched[np.abs(matched - earlier).max(axis=1) < _LEAST_SPREAD] = np.nan
        if not (found and np.isnan(matched).all()):
            found.append(matched)
    return np.asarray(np.isfinite(np.array(found)[:, :, 0]).sum(axis=0))


def _logarithms(rows: Matrix) -> np.ma.MaskedArray:
    return np.ma.MaskedArray(np.ma.log(np.abs(rows)))


def _shape(rows: Matrix) -> Matrix:
    """Return what a row has in common with its multiples."""
    logarithms = _logarithms(rows)
    return np.asarray((logarithms - logarithms.mean(axis=1, keepdims=True)).filled(_ZERO))


def _spread(rows: Matrix) -> Matrix:
    return np.asarray(_logarithms(rows).ptp(axis=1).filled(0)) if len(rows) else np.zeros(0)


def _is_varied(rows: Matrix) -> Flags:
    is_finite = np.asarray(np.isfinite(rows).all(axis=1))
    return np.asarray(is_finite & (_spread(np.where(is_finite[:, None], rows, 0)) > _LEAST_SPREAD))


def _is_telling(values: Matrix, cells: int) -> Flags:
    """Among many small counts, some are powers of others by chance. So are numbers with only two sizes among them."""
    sizes = np.sort(np.abs(values), axis=1)
    has_three_sizes = (np.diff(sizes, axis=1) > _LEAST_SPREAD * sizes[:, 1:]).sum(axis=1) >= 2
    in_sixtieths = 60 * values
    is_simple = np.isclose(in_sixtieths, np.rint(in_sixtieths), rtol=1e-9, atol=0).all(axis=1)
    bits = np.log2(1 + sizes).sum(axis=1)
    return np.asarray(has_three_sizes & _is_varied(values) & (~is_simple | (bits >= 2 * np.log2(cells))))
