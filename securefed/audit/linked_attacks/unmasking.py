"""Plays the dealer together with one site, who by design can unmask every row of a multiplication.

That shows that the audit reads the messages rightly. It also gives the exact integers that the sites put in, and so the
mask that was really on each value: the true value minus the value that was sent.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from securefed.analysis.linked.plan import Layout
from securefed.array_types import Matrix
from securefed.audit.findings import Outcome
from securefed.audit.linked_attacks.views import LinkedAnalysis
from securefed.errors import quoted
from securefed.multiplication.masks import Masks
from securefed.multiplication.ring import Residues, Ring
from securefed.tables.questions import COLUMNS, MULTIPLICATION

MOST_BLOCKS = 4
"""Only the first blocks of a long table are examined, so that the audit's memory stays bounded."""
_ROUNDING = 1e-3
"""A recovered value may be off by this share of its column's range."""


@dataclass(frozen=True, repr=False)
class Block:
    """What was sent for one block of rows. Each list has one array [prime, vector, row] for each site."""

    number: int
    columns: list[Residues]
    halves: list[Residues]
    corrections: list[Residues]


class Unmasking:
    """An analysis's multiplication, as the dealer and one site see it together.

    Attributes:
        accomplice: The site that pools its view with the dealer's. It is the site with the fewest terms.
        factors: For each block, [factor, row]: the recovered root of each weight, and each term times that root.
        is_right: Whether the recovered values agree with the sites' tables.
    """

    def __init__(self, analysis: LinkedAnalysis) -> None:
        self.analysis, self.ring = analysis, analysis.plan.ring
        self._question = analysis.asked(MULTIPLICATION)[0]
        layout = Layout.of(analysis.plan, analysis.study)
        sites = range(len(analysis.sites))
        self.accomplice = analysis.sites[min(sites, key=layout.site_of_factor[1:].count)]
        self.monomials = [monomial for site in sites for monomial in layout.columns_of(site)]

        true_terms = _true_terms(analysis)
        self.multiplication = layout.multiplication(true_terms.shape[1])
        self.blocks = [self._read(number) for number in range(min(self.multiplication.blocks, MOST_BLOCKS))]
        self.factors = [self._unmask(block) for block in self.blocks]
        factors = np.hstack(self.factors)
        self.rows = factors.shape[1]
        self.is_right = all(map(_is_rescaled, factors[1:] / factors[0], true_terms[:, : self.rows]))

    def true_columns(self, block: Block) -> Residues:
        """Return [prime, column, row]: all sites' columns before they were masked."""
        factors = self.ring.of(self.factors[block.number])
        columns = [reduce(self.ring.times, [factors[:, factor] for factor in monomial]) for monomial in self.monomials]
        return np.stack(columns, axis=1)

    def _read(self, number: int) -> Block:
        plan, ring, question = self.multiplication, self.ring, self._question
        rows = plan.rows_in(number)
        block = Block(number, [], [], [])
        for at, site in enumerate(self.analysis.sites):
            # A site's parcel has the columns of one block, and then its halves for the block before.
            with_columns = question.parcel(site, number, self.accomplice)
            block.columns.append(_take(ring, with_columns, 0, plan.widths[at], rows))
            with_halves = question.parcel(site, number + 1, self.accomplice)
            start = ring.bytes_for(plan.widths[at], plan.rows_in(number + 1))
            block.halves.append(_take(ring, with_halves, start, len(plan.halves_of(at)), rows))
            from_dealer = question.parcel(self.analysis.dealer, number, site)
            block.corrections.append(_take(ring, from_dealer, 0, int(plan.is_second_factor(at).sum()), rows))
        return block

    def _unmask(self, block: Block) -> Matrix:
        analysis, ring = self.analysis, self.ring
        columns = []
        for site, masked in zip(analysis.sites, block.columns, strict=True):
            masks = Masks(ring, self._question.seed_of(analysis.dealer, site))
            columns.append(ring.reduced(masked + masks.draw("columns", block.number, *masked.shape[1:])))
        # The monomial (0, k) is the root times factor k, and (0, 0) is the square of the root.
        at = [self.monomials.index((0, factor)) for factor in range(1 + len(analysis.plan.terms))]
        times_root = ring.to_ints(np.hstack(columns)[:, at]).astype(float)
        roots = np.sqrt(np.maximum(times_root[0], 1))
        return np.asarray(np.rint(times_root / roots))


def check_dealer_with_site(unmaskings: Sequence[Unmasking]) -> Outcome:
    for unmasking in unmaskings:
        if not unmasking.is_right:
            return "not examined", "the dealer's seeds did not unmask the rows, so the masks are not those specified"
    first = unmaskings[0]
    analysis = first.analysis
    columns = [term.column for term in analysis.plan.terms]
    foreign = [name for name in dict.fromkeys(columns) if name not in analysis.tables[first.accomplice].columns]
    return "passed", (
        f"expected exposure: {analysis.dealer!r} with {first.accomplice!r} recovered {quoted(foreign)} for "
        f"{first.rows:,} patients, up to each column's origin and unit, so the dealer must collude with no site"
    )


def _true_terms(analysis: LinkedAnalysis) -> Matrix:
    """Join the sites' tables in the clear. Return [term, patient], in the order of the identifiers."""
    variables = analysis.matching.observed.params[COLUMNS]
    complete = {}
    for site, table in analysis.tables.items():
        own = [name for name in variables if name in table.columns]
        complete[site] = table.select(own, table.is_complete(own))
    matched = sorted(set.intersection(*(set(np.asarray(table.link_keys)) for table in complete.values())))

    def terms() -> Iterator[Matrix]:
        for name, level in analysis.plan.terms:
            table = complete[analysis.study.holding[name][0]]
            value_of = dict(zip(np.asarray(table.link_keys), table.column(name), strict=True))
            column = np.array([value_of[patient] for patient in matched])
            yield column if level is None else (column == level).astype(float)

    return np.array(list(terms()))


def _is_rescaled(recovered: Matrix, truth: Matrix) -> bool:
    """Say whether two columns differ only in their origin and their unit."""
    return bool(np.abs(_from_0_to_1(recovered) - _from_0_to_1(truth)).max() < _ROUNDING)


def _from_0_to_1(column: Matrix) -> Matrix:
    return np.asarray((column - column.min()) / (np.ptp(column) or 1))


def _take(ring: Ring, data: bytes, start: int, vectors: int, rows: int) -> Residues:
    return ring.from_bytes(data[start : start + ring.bytes_for(vectors, rows)], vectors, rows)
