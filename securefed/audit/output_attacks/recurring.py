"""Subtracts totals whose inputs recur only approximately, as in training that has settled or in counts that drift.

A *window* is a few sums of the same shape that were made close together. An input counts as recovered if the error is
under a quarter of the error of guessing it from one total.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.spatial.distance import cdist

from securefed.arithmetic.nested import size_of, spans
from securefed.array_types import Matrix
from securefed.audit.observing import ObservedSum

_RECOVERED = 0.25
_EVIDENCE_BITS = 14
"""How unlikely by chance, in bits, the likeness of some inputs must be before they count as recurring."""
_MOST_CELLS = 1000
_MOST_ARRAYS = 8
_LONGEST_WINDOW = 6
_FURTHEST_PAIR = 12
_CELLS_FOR_EACH_TOTAL = 8


@dataclass(frozen=True)
class _Sum:
    """One recorded sum, or one array of it, with each site's true input."""

    number: int
    sites: tuple[str, ...]
    weights: Matrix
    values: Matrix
    """A row for each site."""

    @property
    def total(self) -> Matrix:
        return self.weights @ self.values

    @property
    def shares(self) -> dict[str, float]:
        """Each site's share of the total weight."""
        return dict(zip(self.sites, np.round(self.weights / self.weights.sum(), 3).tolist(), strict=True))


def nearly_isolated(sums: Sequence[ObservedSum]) -> Iterator[str]:
    """Describe each input, or change at one site, that a few totals give approximately."""
    alike: dict[object, list[_Sum]] = defaultdict(list)
    for number, observed in enumerate(sums, start=1):
        if not observed.asked:  # `close_rows.py` judges tables
            for path, stretch in _stretches(number, observed):
                alike[path, stretch.values.shape[1]].append(stretch)
    windows = [window for series in alike.values() for window in _windows(series)]
    needed_bits = _EVIDENCE_BITS + math.log2(len(windows) or 1)  # among many windows, some inputs are near by chance
    for window in windows:
        yield from _by_matching(window, needed_bits)
        yield from _by_fitting(window)
        yield from _single_change(window, needed_bits)


def _stretches(number: int, observed: ObservedSum) -> Iterator[tuple[str, _Sum]]:
    """Yield the whole input, and its largest arrays."""
    added = {site: own for site, own in observed.added() if observed.weights[site]}
    weights = np.array([observed.weights[site] for site in added])
    values = np.array(list(added.values())) / weights[:, None]
    whole = range(size_of(observed.total._layout))
    arrays = [span for span in spans(observed.total._layout) if 1 < len(span[1]) < len(whole)]
    for path, cells in [("", whole), *sorted(arrays, key=lambda span: -len(span[1]))[:_MOST_ARRAYS]]:
        if len(added) > 1 and len(cells):
            yield path, _Sum(number, tuple(added), weights, values[:, cells[:: 1 + len(cells) // _MOST_CELLS]])


def _windows(series: list[_Sum]) -> Iterator[Sequence[_Sum]]:
    """Yield each pair of nearby sums, and each run of a few consecutive sums."""
    for start, first in enumerate(series):
        yield from ((first, later) for later in series[start + 1 : start + 1 + _FURTHEST_PAIR])
        yield from (series[start:end] for end in range(start + 3, min(start + _LONGEST_WINDOW, len(series)) + 1))


def _matches(earlier: Matrix, later: Matrix) -> tuple[dict[int, int], float]:
    """Pair each later input with an earlier one that is much nearer than the rest. Also return the bits of evidence."""
    distances = cdist(later, earlier)
    pairs = {}
    bits = 0.0
    for row, own in enumerate(distances):
        nearest = int(own.argmin())
        others = np.delete(own, nearest)
        if own[nearest] < others.min() / 2 and distances[:, nearest].argmin() == row:
            pairs[row] = nearest
            # Whole numbers can be equal by chance.
            floor = 0.5 if (later[row] == np.rint(later[row])).all() else 1e-9 * others.min()
            bits += later.shape[1] * max(np.log2(others.mean() / max(own[nearest], floor) / len(own)), 0.25)
    return pairs, bits


def _by_matching(window: Sequence[_Sum], needed_bits: float) -> Iterator[str]:
    """Treat inputs that are near each other as the same unknown, and solve the totals for the unknowns."""
    unknowns = window[0].values
    owners = [(window[0], site) for site in window[0].sites]
    evidence = 0.0
    equations = [dict(enumerate(window[0].weights))]
    for later in window[1:]:
        pairs, bits = _matches(unknowns, later.values)
        evidence += bits
        for row in [row for row in range(len(later.sites)) if row not in pairs]:
            pairs[row] = len(unknowns)
            unknowns = np.vstack([unknowns, later.values[row]])
            owners.append((later, later.sites[row]))
        equations.append({unknown: later.weights[row] for row, unknown in pairs.items()})
    if evidence < needed_bits:
        return
    matrix = np.array([[equation.get(unknown, 0) for unknown in range(len(owners))] for equation in equations])
    solutions = np.linalg.pinv(matrix, 1e-3)
    is_determined = np.diag(solutions @ matrix) > 0.9
    for unknown in np.flatnonzero(is_determined):
        first, site = owners[unknown]
        guess = solutions[unknown] @ np.array([one.total for one in window])
        usual = np.linalg.norm(first.total / first.weights.sum() - unknowns[unknown])
        error = np.linalg.norm(guess - unknowns[unknown])
        if error < _RECOVERED * usual:
            yield _described(window, f"the input of {site!r}", float(error / usual))


def _by_fitting(window: Sequence[_Sum]) -> Iterator[str]:
    """Regress each site's long input on the window's totals, where sites come, go or change their weights.

    This finds an input even if all the inputs have shifted together between the sums.
    """
    totals = np.array([one.total / one.weights.sum() for one in window]).T
    is_too_short = len(totals) < _CELLS_FOR_EACH_TOTAL * len(window)
    if is_too_short or all(a.shares == b.shares for a, b in combinations(window, 2)):
        return
    for one in window:
        usual = np.min([_errors(totals[:, [column]], one.values) for column in range(len(window))], axis=0)
        errors = _errors(totals, one.values)
        # Inputs with only a few degrees of freedom fit any totals, and then those of all the sites do.
        is_recovered = (errors < _RECOVERED * usual) & (usual > 1e-9 * np.linalg.norm(one.values, axis=1))
        if is_recovered.sum() < len(one.sites) or len(window) >= len(one.sites):
            for row in np.flatnonzero(is_recovered):
                yield _described(window, f"the input of {one.sites[row]!r}", errors[row] / usual[row])


def _errors(totals: Matrix, inputs: Matrix) -> Matrix:
    """For each input, return the error of its best approximation by a linear combination of the totals."""
    fitted = totals @ np.linalg.lstsq(totals, inputs.T, rcond=1e-6)[0]
    return np.asarray(np.linalg.norm(fitted - inputs.T, axis=0))


def _single_change(window: Sequence[_Sum], needed_bits: float) -> Iterator[str]:
    """Find two totals between which all sites but one hardly changed. Their difference is that site's change."""
    if len(window) != 2 or window[0].sites != window[1].sites or len(window[0].sites) < 3:
        return
    before, after = window
    changes = after.weights[:, None] * after.values - before.weights[:, None] * before.values
    sizes = np.linalg.norm(changes, axis=1)
    row = int(sizes.argmax())
    if not sizes[row]:
        return
    others = np.delete(sizes, row)
    error = others.sum() / sizes[row]
    if error >= _RECOVERED:
        return
    # A site whose input is simply much larger changes more too. Its change must also stand out relative to its input.
    usual = np.linalg.norm(before.weights[:, None] * before.values, axis=1)
    relative = np.divide(sizes, usual, out=np.zeros_like(sizes), where=usual > 0)
    floor = 0.5 if (changes == np.rint(changes)).all() else 1e-9 * sizes[row]
    evidence = changes.shape[1] * np.log2(sizes[row] / np.maximum(others, floor)).sum()
    if evidence >= needed_bits and np.delete(relative, row).max() < _RECOVERED * relative[row]:
        yield _described(window, f"the change at {after.sites[row]!r} alone", error)


def _described(window: Sequence[_Sum], what: str, error: float) -> str:
    numbers = ", ".join(str(one.number) for one in window)
    return f"sums {numbers} give {what}, with {error:.0%} of the error of a guess from one total"
