"""Which moments are computed, and how they are laid out as a multiplication.

Every moment is a weighted sum over the patients of a product of four *factors*. Factor 0 is the constant 1, and factor
k is the k-th term. So the cell (0, 0, 1, 2) is the sum of the first term times the second, and (0, 0, 0, 0) is the sum
of the weights.

No sum can overflow. Each site rounds its terms to integers whose 4-norm is at most `MomentPlan.norm`. By Hölder's
inequality, a sum of products of four such vectors is at most the fourth power of that, times the largest weight.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

import msgspec
import numpy as np

from securefed.analysis.linked import weights
from securefed.analysis.terms import Term
from securefed.arithmetic.encoding import Encoding
from securefed.array_types import Flags, Indices
from securefed.forking import cached_property
from securefed.multiplication.inner_products import Multiplication
from securefed.multiplication.ring import Ring
from securefed.tables.questions import LINKED_STATISTICS, MATCHING
from securefed.tables.study import Study
from securefed.tables.tensor_cells import Extent, cells

MAX_TERMS = 60
MOST_TERMS_IN_FULL = 24
"""With more terms, only the moments of pairs are computed. The full tensor of 24 terms has 20,475 cells."""
MOST_COEFFICIENTS = 2_000_000
"""The limit on combinations times cells in one question, which then sends each site 42 MB."""
_COEFFICIENT_BITS = 56

ENCODINGS = dict.fromkeys(LINKED_STATISTICS, Encoding(2.0**24, 1)) | {MATCHING: Encoding(2.0**32, 1)}
"""The sums add residues, or counts."""

Monomial = tuple[int, ...]
"""Some factors other than 0, to be multiplied row by row."""


class MomentPlan(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The parameters of a multiplication."""

    terms: Annotated[tuple[Term, ...], msgspec.Meta(min_length=1, max_length=MAX_TERMS)]
    is_full: bool
    """Whether the moments of three and four different terms are computed too. They cost far more traffic."""
    allows_combinations: bool
    """Whether the ring is to have room for the coefficients of combinations."""
    noise: Annotated[int, msgspec.Meta(ge=weights.EXACT, le=weights.HIGHEST_LEVEL)]

    def __post_init__(self) -> None:
        if self.is_full and len(self.terms) > MOST_TERMS_IN_FULL:
            raise ValueError(f"the full tensor is for at most {MOST_TERMS_IN_FULL} terms")

    @property
    def is_weighted(self) -> bool:
        return self.noise != weights.EXACT

    @property
    def largest_weight(self) -> int:
        return weights.LARGEST_WEIGHT if self.is_weighted else 1

    @property
    def ring(self) -> Ring:
        if self.allows_combinations:
            return Ring(7)
        return Ring(3 if self.is_weighted else 4)  # beside the weights' noise, coarser rounding does no harm

    @property
    def norm(self) -> int:
        """The largest that fits the ring, among the numbers 13 × 2**k. With those, 0 and 1 are rounded exactly."""
        room = self.ring.largest // self.largest_weight
        if self.allows_combinations:
            room >>= _COEFFICIENT_BITS
        return 13 << ((room // 13**4).bit_length() - 1) // 4

    @property
    def cells(self) -> Indices:
        """[cell, 4]: each moment's factors in rising order. The cells are in lexicographic order."""
        return _cells(len(self.terms), self.is_full)


class Opening(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The covariance, and which of the higher moments are opened with it."""

    third: Extent = "none"
    fourth: Extent = "none"

    @property
    def order(self) -> int:
        if self.fourth != "none":
            return 4
        return 2 if self.third == "none" else 3

    def joined(self, other: Opening) -> Opening:
        """Return the opening of all the moments that either has."""
        rank = ("none", "pairs", "full").index
        return Opening(max(self.third, other.third, key=rank), max(self.fourth, other.fourth, key=rank))

    def includes(self, other: Opening) -> bool:
        return self.joined(other) == self

    def marks(self, at: Indices) -> Flags:
        """Mark the cells that are opened."""
        order, is_of_pair = np.count_nonzero(at, axis=1), _count_terms(at) <= 2
        marked = order <= 2
        for own_order, extent in ((3, self.third), (4, self.fourth)):
            if extent != "none":
                marked |= (order == own_order) & (is_of_pair | (extent == "full"))
        return np.asarray(marked)

    def label(self) -> str:
        parts = ["the covariance"]
        for name, extent in (("third", self.third), ("fourth", self.fourth)):
            if extent != "none":
                parts.append(f"{'all' if extent == 'full' else 'pairwise'} {name} moments")
        *others, last = parts
        return f"{', '.join(others)} and {last}" if others else last


def marks_of_flags(at: Indices, flags: list[int]) -> Flags:
    """Mark the cells that only count patients: those of at most two of these factors, which have two values each."""
    return np.asarray((np.count_nonzero(at, axis=1) <= 2) & np.isin(at, [0, *flags]).all(axis=1))


@dataclass(frozen=True, eq=False)
class Layout:
    """A plan as a multiplication. Each cell is the inner product of two monomials."""

    plan: MomentPlan
    site_of_term: tuple[int, ...]
    sites: int

    @staticmethod
    @lru_cache(maxsize=4)
    def of(plan: MomentPlan, study: Study) -> Layout:
        holders = (study.site_names.index(study.holding[term.column][0]) for term in plan.terms)
        return Layout(plan, tuple(holders), len(study.sites))

    def columns_of(self, site: int) -> list[Monomial]:
        """List the monomials that a site computes by itself, which are its columns in the multiplication."""
        return [monomial for monomial in self._monomials if self._sites_of(monomial) == [site]]

    def multiplication(self, rows: int) -> Multiplication:
        return Multiplication(self.plan.ring, rows, *self._numbered, is_weighted=self.plan.is_weighted)

    @cached_property
    def _halves(self) -> list[tuple[Monomial, Monomial]]:
        return [_split(tuple(filter(None, cell)), self.plan.is_full) for cell in self.plan.cells.tolist()]

    @cached_property
    def _monomials(self) -> list[Monomial]:
        return sorted({monomial for halves in self._halves for monomial in halves})

    @cached_property
    def _numbered(self) -> tuple[tuple[int, ...], Indices, Indices]:
        by_site = [self.columns_of(site) for site in range(self.sites)]
        across_sites = [monomial for monomial in self._monomials if len(self._sites_of(monomial)) == 2]
        vectors = [*(monomial for columns in by_site for monomial in columns), *across_sites]
        number = {monomial: at for at, monomial in enumerate(vectors)}
        products = [sorted(number[(factor,)] for factor in monomial) for monomial in across_sites]
        wanted = [(number[left], number[right]) for left, right in self._halves]
        return tuple(map(len, by_site)), np.array(products, np.intp).reshape(-1, 2), np.array(wanted, np.intp)

    def _sites_of(self, monomial: Monomial) -> list[int]:
        """The first site supplies the constant."""
        return sorted({self.site_of_term[factor - 1] for factor in monomial}) or [0]


def _split(factors: Monomial, is_full: bool) -> tuple[Monomial, Monomial]:
    """Cut a cell's terms into two monomials. A cell of just two terms is cut between them, which needs no product."""
    at = len(factors) // 2
    if not is_full and len(set(factors)) == 2:
        at = factors.count(factors[0])
    return factors[:at], factors[at:]


def _count_terms(at: Indices) -> Indices:
    return np.asarray(np.count_nonzero(np.diff(at, axis=1, prepend=0), axis=1))


@lru_cache(maxsize=4)
def _cells(terms: int, is_full: bool) -> Indices:
    at = cells(terms + 1, 4)
    return at if is_full else at[_count_terms(at) <= 2]
