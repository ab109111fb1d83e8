"""Looks for totals that are powers of one number from each site.

The sums of x, x² and x³ over three sites determine the three values of x, though not which site has which. In general,
it takes as many different powers as there are sites.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy.spatial import KDTree

from securefed.array_types import Flags, Indices, Matrix
from securefed.audit.findings import Outcome, outcome_of, shown
from securefed.audit.observing import ObservedSum

_MOST_SITES = 12
_MOST_CELLS = 200_000
_MOST_TRIED = 3000
_TOLERANCE = 1e-5
_LEAST_SPREAD = 1e-3
_LOG_OF_ZERO = 1e4
"""Stands for the logarithm of 0. Any value would do that is far from every real logarithm."""


def check_power_sums(sums: Sequence[ObservedSum]) -> Outcome:
    by_cohort: dict[tuple[str, ...], list[Matrix]] = defaultdict(list)
    for observed in sums:
        if len(observed.inputs) <= _MOST_SITES:
            weights = np.array([list(observed.weights.values())])
            added = np.array([added for _, added in observed.added()]).T
            released = by_cohort[tuple(observed.inputs)]
            if np.ptp(weights):
                released.append(weights)
            released.append(added)
    leaks = (leak for cells in by_cohort.values() for leak in _leaks(np.vstack(cells)[:_MOST_CELLS]))
    return outcome_of(leaks, "no number of each site's is summed in as many powers as there are sites")


def _leaks(cells: Matrix) -> Iterator[str]:
    """Describe any set of power sums. `cells` has a row for each released number, with what each site added to it."""
    sites = cells.shape[1]
    usable = cells[_is_varied(cells)]
    if len(usable) < sites:
        return
    released = KDTree(_direction(usable))
    tried = usable[:: 1 + len(usable) // _MOST_TRIED]
    with np.errstate(all="ignore"):
        candidates = [(np.ones_like(tried), tried, sites)]
        # The powers may also have unknown weights, such as the sites' sizes, and then it takes twice as many. The
        # weights are guessed to be the previous released number, or the very first.
        previous = usable[:-1][:_MOST_TRIED]
        for weights in previous, np.tile(usable[0], (len(previous), 1)):
            candidates.append((weights, usable[1:][:_MOST_TRIED] / weights, 2 * sites))
        for weights, values, needed in candidates:
            found = _count_released(released, (weights * one for one in _functions(weights, values, needed)))
            for row in np.flatnonzero((found >= needed) & _is_distinctive(values, len(usable)))[:1]:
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
    """For each row of values, count how many different functions of it were released, up to a constant factor."""
    found: list[Matrix] = []
    for rows in functions:
        is_varied = _is_varied(rows)
        directions = _direction(rows[is_varied])
        distances, _ = released.query(directions, distance_upper_bound=_TOLERANCE)
        is_released = distances < _TOLERANCE * np.minimum(_spread(rows[is_varied]), 1)
        matched = np.full(rows.shape, np.nan)
        matched[np.flatnonzero(is_varied)[is_released]] = directions[is_released]
        for earlier in found:  # near 0, an odd harmonic is a multiple of the value itself
            matched[np.abs(matched - earlier).max(axis=1) < _LEAST_SPREAD] = np.nan
        if not (found and np.isnan(matched).all()):
            found.append(matched)
    return np.asarray(np.isfinite(np.array(found)[:, :, 0]).sum(axis=0))


def _logarithms(rows: Matrix) -> np.ma.MaskedArray:
    return np.ma.MaskedArray(np.ma.log(np.abs(rows)))


def _direction(rows: Matrix) -> Matrix:
    """Return a form of each row that is the same for all its multiples: the logarithms, less their mean."""
    logarithms = _logarithms(rows)
    return np.asarray((logarithms - logarithms.mean(axis=1, keepdims=True)).filled(_LOG_OF_ZERO))


def _spread(rows: Matrix) -> Matrix:
    return np.asarray(_logarithms(rows).ptp(axis=1).filled(0)) if len(rows) else np.zeros(0)


def _is_varied(rows: Matrix) -> Flags:
    """Mark the rows that are finite, and in which the sites' numbers are not all of the same size."""
    is_finite = np.asarray(np.isfinite(rows).all(axis=1))
    return np.asarray(is_finite & (_spread(np.where(is_finite[:, None], rows, 0)) > _LEAST_SPREAD))


def _is_distinctive(values: Matrix, cells: int) -> Flags:
    """Mark the rows whose powers would not turn up by chance.

    Among many small counts, some are powers of others by chance. So are numbers with only two sizes among them.
    """
    sizes = np.sort(np.abs(values), axis=1)
    has_three_sizes = (np.diff(sizes, axis=1) > _LEAST_SPREAD * sizes[:, 1:]).sum(axis=1) >= 2
    in_sixtieths = 60 * values
    is_simple = np.isclose(in_sixtieths, np.rint(in_sixtieths), rtol=1e-9, atol=0).all(axis=1)
    bits = np.log2(1 + sizes).sum(axis=1)
    return np.asarray(has_three_sizes & _is_varied(values) & (~is_simple | (bits >= 2 * np.log2(cells))))
