"""Plays the dealer together with one site, who by design can unmask every row of a multiplication.

That shows that the audit reads the messages rightly. It also gives the exact integers that the sites put in, and so the
mask that was really on each value: the true value minus the value that was sent.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from securefed.analysis.linked import matching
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


@dataclass(frozen=True, repr=False)
class Block:
    """What was sent for one block of rows. Each list has one array [prime, vector, row] for each site."""

    number: int
    columns: list[Residues]
    halves: list[Residues]
    corrections: list[Residues]
    weighted_shares: Residues
    """If the rows have weights: the last site's shares of the halved weights, and then of the weighted masks."""


class Unmasking:
    """An analysis's multiplication, as the dealer and one site see it together.

    Attributes:
        accomplice: The site that pools its view with the dealer's. It is the site with the fewest terms.
        terms: For each block, [prime, term, row]: the recovered terms, as the sites have rounded them.
        weights: For each block, [prime, row]: the recovered weights. The list is empty if the rows have none.
        is_right: Whether the recovered values agree with the sites' tables.
    """

    def __init__(self, analysis: LinkedAnalysis) -> None:
        self.analysis, self.ring = analysis, analysis.plan.ring
        self._question = analysis.asked(MULTIPLICATION)[0]
        layout = Layout.of(analysis.plan, analysis.study)
        sites = range(len(analysis.sites))
        self.accomplice = analysis.sites[min(sites, key=layout.site_of_term.count)]
        self.monomials = [monomial for site in sites for monomial in layout.columns_of(site)]

        true_terms = _true_terms(analysis, self.accomplice)
        self.multiplication = layout.multiplication(true_terms.shape[1])
        self.blocks = [self._read(number) for number in range(min(self.multiplication.blocks, MOST_BLOCKS))]
        self._masks = [Masks(self.ring, self._question.seed_of(analysis.dealer, site)) for site in analysis.sites]
        self.terms = [self._unmask_terms(block) for block in self.blocks]
        self.weights = [self._unmask_weights(block) for block in self.blocks if analysis.plan.is_weighted]

        recovered = self.ring.to_ints(np.concatenate(self.terms, axis=2)).astype(float)
        self.rows = recovered.shape[1]
        self.is_right = all(map(_is_rescaled, recovered, true_terms[:, : self.rows]))
        self.is_right &= all(weights.max() <= analysis.plan.largest_weight for weights in self.weights)

    def true_columns(self, block: Block) -> Residues:
        """Return [prime, column, row]: all sites' columns before they were masked."""
        terms = self.terms[block.number]
        ones = np.ones_like(terms[:, 0])
        columns = []
        for monomial in self.monomials:
            columns.append(reduce(self.ring.times, [terms[:, factor - 1] for factor in monomial], ones))
        return np.stack(columns, axis=1)

    def _read(self, number: int) -> Block:
        plan, ring, question = self.multiplication, self.ring, self._question
        rows = plan.rows_in(number)
        columns, halves, corrections = [], [], []
        for at, site in enumerate(self.analysis.sites):
            # A site's parcel has the columns of one block, and then its halves for the block before.
            with_columns = question.parcel(site, number, self.accomplice)
            columns.append(_take(ring, with_columns, 0, plan.widths[at], rows))
            with_halves = question.parcel(site, number + 1, self.accomplice)
            start = ring.bytes_for(plan.widths[at], plan.rows_in(number + 1))
            halves.append(_take(ring, with_halves, start, len(plan.halves_of(at)), rows))
            from_dealer = question.parcel(self.analysis.dealer, number, site)
            corrections.append(_take(ring, from_dealer, 0, int(plan.is_second_factor(at).sum()), rows))
        for_last_site = question.parcel(self.analysis.dealer, number, self.analysis.sites[-1])
        start = ring.bytes_for(*corrections[-1].shape[1:])
        weighted_shares = _take(ring, for_last_site, start, 1 + plan.vectors if plan.is_weighted else 0, rows)
        return Block(number, columns, halves, corrections, weighted_shares)

    def _unmask_terms(self, block: Block) -> Residues:
        columns = [
            masked + masks.draw("columns", block.number, *masked.shape[1:])
            for masked, masks in zip(block.columns, self._masks, strict=True)
        ]
        at = [self.monomials.index((factor,)) for factor in range(1, 1 + len(self.analysis.plan.terms))]
        return self.ring.reduced(np.hstack(columns)[:, at])

    def _unmask_weights(self, block: Block) -> Residues:
        shares = block.weighted_shares
        total = shares + sum(masks.draw("weighted", block.number, *shares.shape[1:]) for masks in self._masks[:-1])
        return self.ring.reduced(2 * total[:, 0])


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


def _true_terms(analysis: LinkedAnalysis, accomplice: str) -> Matrix:
    """Join the sites' tables in the clear. Return [term, patient], in the order of the patients' tags."""
    variables = analysis.matching.observed.params[COLUMNS]
    complete = {}
    for site, table in analysis.tables.items():
        own = [name for name in variables if name in table.columns]
        complete[site] = table.select(own, table.is_complete(own))
    matched = sorted(set.intersection(*(set(np.asarray(table.link_keys)) for table in complete.values())))

    parts_of_key = [analysis.matching.parcel(site, 0, accomplice) for site in analysis.sites]
    order = np.argsort(matching.tags_of(matching.joint_key(parts_of_key), matched))

    def terms() -> Iterator[Matrix]:
        for name, level in analysis.plan.terms:
            table = complete[analysis.study.holding[name][0]]
            value_of = dict(zip(np.asarray(table.link_keys), table.column(name), strict=True))
            column = np.array([value_of[patient] for patient in matched])[order]
            yield column if level is None else (column == level).astype(float)

    return np.array(list(terms()))


def _is_rescaled(recovered: Matrix, truth: Matrix) -> bool:
    """Say whether a column of integers is the true column with another origin and unit, apart from its rounding."""
    if not np.ptp(truth):  # a rare level may be absent from the first blocks
        return not np.ptp(recovered)
    rescaled = (truth - truth.min()) / np.ptp(truth) * np.ptp(recovered) + recovered.min()
    return bool(np.ptp(recovered) and np.abs(recovered - rescaled).max() < 2)


def _take(ring: Ring, data: bytes, start: int, vectors: int, rows: int) -> Residues:
    return ring.from_bytes(data[start : start + ring.bytes_for(vectors, rows)], vectors, rows)
