"""Brings released covariances and cumulants into one form, whichever statistic carried them, for the attacks to use."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from securefed.array_types import Matrix
from securefed.audit.observing import ObservedSum
from securefed.methods.ece.statistics import Scatter
from securefed.methods.ishc.cumulants import assemble
from securefed.methods.ishc.statistics import CumulantSums
from securefed.methods.noisy.box import UNIT
from securefed.methods.noisy.statistic import PrivateMoments, complete_rows
from securefed.tables.tensor_cells import cells, symmetric


@dataclass(frozen=True, eq=False)
class Products:
    """The sums of products that one total released, with the true rows by which to check an attack's guesses."""

    names: Sequence[str]
    units: Matrix
    """What the sites divided each column by."""
    slices: dict[int, Matrix]
    """For each order k, the matrix whose entry [a, b] is the sum of a^(k−1) · b. For k = 2 that is the scatter."""
    rows: list[Matrix]
    """Each site's true rows, centred and scaled as in the statistic, with NaN for any column that the site lacks."""
    moments: tuple[Matrix, Matrix] | None = None
    """The sums of products of two and of three columns, if all were released and every site has every column."""


def products_in(sums: Sequence[ObservedSum]) -> list[Products]:
    exact = [_exact(observed) for observed in sums if isinstance(observed.asked, CumulantSums | Scatter)]
    return exact + [_noisy(observed) for observed in sums if isinstance(observed.asked, PrivateMoments)]


def _exact(observed: ObservedSum) -> Products:
    asked, sums = observed.asked, observed.total.value
    names = observed.coverage.variables
    size = len(names)
    units = np.ldexp(1.0, observed.params["exponents"])
    slices = {2: symmetric(size, cells(size, 2), sums["products" if isinstance(asked, Scatter) else "order 2"])}
    by_site = []
    moments = None
    for table in observed.tables.values():
        rows = np.full((len(table.values), size), np.nan)
        rows[:, [names.index(name) for name in table.columns]] = table.values
        by_site.append((rows - (observed.params.get("centre") or rows.mean(axis=0))) / units)
    if isinstance(asked, CumulantSums):
        for order in (order for order in (3, 4) if asked.extents[order] != "none"):
            cumulant = assemble(size, asked.by_order()[order], sums[f"order {order}"], asked.extents[order])
            slices[order] = cumulant.slice(order - 1)
        if asked.replicates:
            slices[3] = sums["replicates"].sum(axis=0)
        if asked.extents[3] == "full" and observed.coverage.is_complete:
            # Undo the k-statistics' factors, as for equal sites.
            count = sum(map(len, by_site)) / len(by_site)
            third = symmetric(size, cells(size, 3), sums["order 3"])
            moments = slices[2], third * (count - 1) * (count - 2) / count**2
    return Products(names, units, slices, by_site, moments)


def _noisy(observed: ObservedSum) -> Products:
    asked, sums = observed.asked, observed.total.value
    weights = asked.weights(observed.coverage)
    box = weights.box
    placed = [box.place(rows) / UNIT for rows in map(complete_rows, observed.rows.values()) if len(rows)]
    scatter = weights.tensor(sums, 2)
    if asked.pooled:
        scatter = scatter[:-1, :-1] - np.outer(scatter[-1, :-1], scatter[-1, :-1]) / scatter[-1, -1]
        placed = [np.vstack(placed)] if placed else []
    third = weights.tensor(sums, 3) if asked.third and not asked.pooled else None
    return Products(
        [term.column for term in box.terms],
        np.array([box.spans[box.variables.index(term.column)] for term in box.terms]),
        {2: scatter} if third is None else {2: scatter, 3: np.einsum("aab->ab", third)},
        [rows - rows.mean(axis=0) for rows in placed],
        None if third is None else (scatter, third),
    )
