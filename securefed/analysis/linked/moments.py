"""The moments that the coordinator has opened, and what follows from them. They never go into a result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import combinations, permutations, product

import numpy as np

from securefed.analysis.linked.plan import MomentPlan
from securefed.analysis.terms import Term
from securefed.array_types import Flags, Indices, Matrix
from securefed.multiplication.ring import Residues
from securefed.tables.tensor_cells import cells, symmetric


class LinkedMoments:
    """The weighted means of products of the scaled terms.

    A *combination* here has one coefficient for each factor: first for the constant 1, and then for each term.

    Args:
        exponents: For each column, the exponent by which its site has rounded it.

    Attributes:
        scale_exponents: Each column is divided by 2 to this power, which brings its variance near 1. Levels are not.
        steps: The grid onto which each scaled term was rounded.
    """

    def __init__(self, plan: MomentPlan, rows: int, exponents: Mapping[str, int]) -> None:
        self.plan, self.terms, self.rows = plan, list(plan.terms), rows
        self.scale_exponents = {name: exponent - round(math.log2(rows) / 4) for name, exponent in exponents.items()}
        units = [exponents[name] - (self.scale_exponents[name] if level is None else 0) for name, level in self.terms]
        self.steps = np.ldexp(1 / plan.norm, units)
        self._cell_steps = np.append(1, self.steps)[plan.cells].prod(axis=1)
        self._keys = self._key(plan.cells)
        self._sums = np.full(len(plan.cells), np.nan)

    def add(self, is_opened: Flags, total: Residues) -> None:
        self._sums[is_opened] = self.plan.ring.to_ints(total).astype(float)

    def factors_of(self, terms: Sequence[Term]) -> list[int]:
        return [1 + self.terms.index(term) for term in terms]

    def raw(self, at: Indices) -> Matrix:
        """Return the mean product of the factors in each row of `at`. It is NaN if that cell has not been opened."""
        padded = np.column_stack([np.zeros((len(at), 4 - at.shape[1]), np.intp), np.sort(at, axis=1)])
        cell = np.searchsorted(self._keys, self._key(padded))
        return np.asarray(self._sums[cell] * self._cell_steps[cell] / self._sums[0])

    def central(self, at: Indices) -> Matrix:
        """Return the sum over the rows of the product of some centred terms. `at` has their positions in `terms`."""
        factors, means = at + 1, self.means
        total = np.zeros(len(at))
        for is_kept in map(np.array, product([True, False], repeat=at.shape[1])):
            total += self.raw(factors[:, is_kept]) * (-means[at[:, ~is_kept]]).prod(axis=1)
        return total * self.rows

    @property
    def total_weight(self) -> float:
        return float(self._sums[0])

    @property
    def means(self) -> Matrix:
        return self.raw(1 + np.arange(len(self.terms))[:, None])

    @property
    def scatter(self) -> Matrix:
        """The sums of products of each pair of centred terms."""
        pairs = cells(len(self.terms), 2)
        return symmetric(len(self.terms), pairs, self.central(pairs))

    def centred(self, of_terms: Matrix) -> Matrix:
        """Turn rows of coefficients of the terms into combinations whose mean is 0."""
        return np.column_stack([-of_terms @ self.means, of_terms])

    def coefficients(self, multiplied: Sequence[Matrix]) -> Matrix:
        """Return [product, cell]: how each cell's sum enters the mean product of up to four combinations.

        Each of the `multiplied` combinations is [product, factor].
        """
        at = self.plan.cells
        constant = np.zeros_like(multiplied[0])
        constant[:, 0] = 1
        four = [*multiplied, *[constant] * (4 - len(multiplied))]
        # Sum over the 24 orders of a cell's factors: 6 choices of two for the first pair, and each pair both ways.
        first_pair, last_pair = (np.einsum("ka,kb->kab", *pair) for pair in (four[:2], four[2:]))
        first_pair, last_pair = (pair + pair.swapaxes(1, 2) for pair in (first_pair, last_pair))
        total = np.zeros((len(constant), len(at)))
        for chosen in map(list, combinations(range(4), 2)):
            total += first_pair[:, *at.T[chosen]] * last_pair[:, *np.delete(at.T, chosen, axis=0)]
        repeats = sum((at[:, order] == at).all(axis=1) for order in map(list, permutations(range(4))))
        return np.asarray(total / repeats * self._cell_steps / self._sums[0])

    def mean_products(self, multiplied: Sequence[Matrix]) -> Matrix:
        """Return the mean product of the combinations, row by row. The cells that this needs must have been opened."""
        at_once = max(2**20 // len(self._sums), 1)
        means = []
        for start in range(0, len(multiplied[0]), at_once):
            coefficients = self.coefficients([own[start : start + at_once] for own in multiplied])
            means += np.where(coefficients == 0, 0, coefficients * self._sums).sum(axis=1).tolist()
        return np.array(means)

    def _key(self, at: Indices) -> Indices:
        return np.asarray(np.ravel_multi_index(tuple(at.T), (len(self.terms) + 1,) * 4))
