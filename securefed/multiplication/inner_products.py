"""Computes shares of the inner products of columns that different sites hold, and of the columns' products.

Call the columns and the wanted products of two columns the *vectors* Z. Each vector gets a random mask R, which is the
sum of the sites' own masks. The sites show each other the masked vectors Z − R, which are uniformly random. Then

    Z·Zᵀ = (Z − R)(Z − R)ᵀ  +  (Z − R)·Rᵀ + R·(Z − R)ᵀ  +  R·Rᵀ

The first site computes the first term. Each site computes the middle terms for its own masks. The dealer knows all
the masks, and deals the last term out to the sites.

No site knows the product of a column a at one site with a column b at another, so no site can mask it. Beaver's method
gives each of the two sites a random half of the product, and each masks its own half. With r for the columns' masks,

    a·b = [a·(b − r_b) + s]  +  [(a − r_a)·r_b + (r_a·r_b − s)]

where s is one more of the first site's masks, and the dealer sends the *correction* r_a·r_b − s to the second site.

The rows may have secret weights W, which only the dealer knows. It then also gives the sites shares of W and of R·W,
and each site computes its share of the first three terms of

    Z·W·Zᵀ = (Z − R)·W·(Z − R)ᵀ  +  (Z − R)·(R·W)ᵀ + R·W·(Z − R)ᵀ  +  R·W·Rᵀ

The rows go through in blocks, so that memory does not grow with their number. In each round a site masks the columns
of one block, masks its halves for the block before, and adds up the block before that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from securefed.array_types import Flags, Indices
from securefed.forking import cached_property
from securefed.multiplication.masks import Masks, last_share, own_share
from securefed.multiplication.ring import EXACT_TERMS, Residues, Ring

_RESIDUES_IN_A_BLOCK = 2**21

OfRows = Callable[[slice], Residues]
"""Values are asked for one block of rows at a time."""


@dataclass(frozen=True, eq=False)
class Multiplication:
    """What is to be multiplied. All parties know this."""

    ring: Ring
    rows: int
    widths: tuple[int, ...]
    """How many columns each site has. The columns are numbered through the sites, in order."""
    products: Indices
    """[product, 2]: a column of one site, and a column of a later site. Products are numbered after the columns."""
    wanted: Indices
    """[entry, 2]: the two vectors of each inner product that is wanted."""
    is_weighted: bool = False
    block_rows: int = 0
    """By default, as many rows as make a block of a few megabytes."""

    def __post_init__(self) -> None:
        if not self.block_rows:
            groups = _RESIDUES_IN_A_BLOCK // (self.ring.size * self.vectors * EXACT_TERMS)
            object.__setattr__(self, "block_rows", EXACT_TERMS * max(groups, 1))

    @property
    def vectors(self) -> int:
        return sum(self.widths) + len(self.products)

    @property
    def blocks(self) -> int:
        return math.ceil(self.rows / self.block_rows)

    @property
    def traffic(self) -> int:
        """The bytes of masked values, if a relay takes each message once and passes it on to each recipient."""
        from_sites = sum(self.widths) + 2 * len(self.products)
        from_dealer = len(self.products) + (1 + self.vectors if self.is_weighted else 0)
        return self.ring.bytes_for(self.rows, from_sites * len(self.widths) + 2 * from_dealer)

    def block(self, number: int) -> slice:
        return slice(number * self.block_rows, min((number + 1) * self.block_rows, self.rows))

    def rows_in(self, block: int) -> int:
        return len(range(self.rows)[self.block(block)])

    def is_first_factor(self, site: int) -> Flags:
        """Mark the products whose first column is this site's."""
        return np.asarray(self._site_of_column[self.products[:, 0]] == site)

    def is_second_factor(self, site: int) -> Flags:
        return np.asarray(self._site_of_column[self.products[:, 1]] == site)

    def columns_of(self, site: int) -> Indices:
        return np.flatnonzero(self._site_of_column == site)

    def halves_of(self, site: int) -> Indices:
        """List the products of which this site has a half."""
        return np.flatnonzero(self.is_first_factor(site) | self.is_second_factor(site))

    def vectors_of(self, site: int) -> Indices:
        """List the vectors that this site masks: its columns, and then its halves."""
        return np.concatenate([self.columns_of(site), sum(self.widths) + self.halves_of(site)])

    @cached_property
    def _site_of_column(self) -> Indices:
        return np.repeat(np.arange(len(self.widths)), self.widths)


class Progress(msgspec.Struct, array_like=True):
    """What a site or the dealer keeps between two rounds."""

    total: bytes = b""
    """The party's sums over the blocks so far. After a site's last round, this is its share of the wanted entries."""
    sent: bytes = b""
    """The site's own message of the last round."""
    masked_columns: bytes = b""
    """All sites' masked columns, in the block whose halves are on their way."""
    weighted_shares: bytes = b""
    """At the last site: its shares of the weights and the weighted masks in that block."""


class Multiplier:
    """One site's side. Call `run_round` with 0, 1, 2 and so on, until it returns None.

    Args:
        columns: Returns the site's values in some rows, as [prime, column, row].
    """

    def __init__(self, plan: Multiplication, site: int, seed: bytes, columns: OfRows, progress: Progress) -> None:
        self._plan, self._ring, self._site, self._columns = plan, plan.ring, site, columns
        self._is_last_site = site == len(plan.widths) - 1
        self._masks = Masks(plan.ring, seed)
        self._progress = progress

    def run_round(self, number: int, from_sites: Mapping[int, bytes], from_dealer: bytes) -> bytes | None:
        """Take the messages of the round before, and return the message for all the other sites."""
        plan, ring, progress = self._plan, self._ring, self._progress
        columns, halves = [], []
        if number > 0:
            messages = {**from_sites, self._site: progress.sent}
            for site, width in enumerate(plan.widths):
                message = memoryview(messages.get(site, b""))
                end = ring.bytes_for(width, plan.rows_in(number - 1)) if number <= plan.blocks else 0
                columns.append(message[:end])
                halves.append(message[end:])
        if number > 1:
            self._add_block(number - 2, halves)
        if number > plan.blocks:
            self._add_to_total(own_share(self._masks, len(plan.wanted), self._is_last_site, from_dealer))
            progress.sent = progress.masked_columns = progress.weighted_shares = b""
            return None

        progress.sent = ring.to_bytes(self._masked_columns(number)) if number < plan.blocks else b""
        if number > 0:
            rows = plan.rows_in(number - 1)
            masked = np.hstack([ring.from_bytes(data, w, rows) for data, w in zip(columns, plan.widths, strict=True)])
            progress.masked_columns = ring.to_bytes(masked)
            end = ring.bytes_for(int(plan.is_second_factor(self._site).sum()), rows)
            progress.sent += ring.to_bytes(self._masked_halves(number - 1, masked, from_dealer[:end]))
            progress.weighted_shares = from_dealer[end:]
        return progress.sent

    def _masked_columns(self, block: int) -> Residues:
        columns = self._columns(self._plan.block(block))
        return self._ring.reduced(columns - _column_masks(self._plan, self._site, self._masks, block))

    def _masked_halves(self, block: int, masked_columns: Residues, from_dealer: bytes) -> Residues:
        plan, ring, site = self._plan, self._ring, self._site
        rows, own_products = plan.rows_in(block), plan.halves_of(site)
        halves = ring.zeros(len(own_products), rows)
        if not len(own_products):
            return halves
        own_masks = dict(zip(plan.columns_of(site), _each(_column_masks(plan, site, self._masks, block)), strict=True))
        offsets = _each(_offsets(plan, site, self._masks, block))
        corrections = _each(ring.from_bytes(from_dealer, int(plan.is_second_factor(site).sum()), rows))
        for half, (a, b) in zip(_each(halves), plan.products[own_products], strict=True):
            if a in own_masks:
                half[...] = ring.times(masked_columns[:, a] + own_masks[a], masked_columns[:, b]) + next(offsets)
            else:
                half[...] = ring.times(masked_columns[:, a], own_masks[b]) + next(corrections)
        halves -= _half_masks(plan, site, self._masks, block)
        return ring.reduced(halves)

    def _add_block(self, block: int, masked_halves: Sequence[memoryview]) -> None:
        plan, ring, rows = self._plan, self._ring, self._plan.rows_in(block)
        width = sum(plan.widths)
        masked = ring.zeros(plan.vectors, rows)
        masked[:, :width] = ring.from_bytes(self._progress.masked_columns, width, rows)
        for site, data in enumerate(masked_halves):
            products = plan.halves_of(site)
            _add_to_vectors(masked, width + products, ring.from_bytes(data, len(products), rows))
        ring.reduced(masked[:, width:])
        terms = self._weighted_terms(block, masked) if plan.is_weighted else self._plain_terms(block, masked)
        self._add_to_total(terms[:, *plan.wanted.T])

    def _plain_terms(self, block: int, masked: Residues) -> Residues:
        plan, ring = self._plan, self._ring
        with_own_masks = ring.zeros(plan.vectors, plan.vectors)
        own_masks = _vector_masks(plan, self._site, self._masks, block)
        with_own_masks[:, plan.vectors_of(self._site)] = ring.inner_products(own_masks, masked)
        terms = with_own_masks + with_own_masks.swapaxes(1, 2)
        if self._site == 0:
            terms += ring.inner_products(masked, masked)
        return terms

    def _weighted_terms(self, block: int, masked: Residues) -> Residues:
        """The three terms are X + Xᵀ for X = [(Z − R)·W/2 + R·W]·(Z − R)ᵀ, so the dealer shares out W/2."""
        plan, ring = self._plan, self._ring
        if self._is_last_site:
            shares = ring.from_bytes(self._progress.weighted_shares, 1 + plan.vectors, plan.rows_in(block))
        else:
            shares = _weighted_shares(plan, self._masks, block)
        halved_weights, left = shares[:, 0], shares[:, 1:]
        for of_left, vector in zip(_each(left), _each(masked), strict=True):
            of_left += ring.times(vector, halved_weights)
        products = ring.inner_products(ring.reduced(left), masked)
        return products + products.swapaxes(1, 2)

    def _add_to_total(self, entries: Residues) -> None:
        self._progress.total = _added(self._ring, self._progress.total, entries)


class Dealer:
    """The dealer's side. It receives nothing, and so learns nothing. Call `run_round` until it returns nothing.

    Args:
        weights: If the plan is weighted: returns the weights of some rows, as [prime, row].
    """

    def __init__(
        self, plan: Multiplication, seeds: Sequence[bytes], progress: Progress, weights: OfRows | None = None
    ) -> None:
        self._plan, self._ring, self._weights = plan, plan.ring, weights
        self._masks = [Masks(plan.ring, seed) for seed in seeds]
        self._progress = progress

    def run_round(self, number: int) -> dict[int, bytes]:
        """Return the message for each site, by the site's number."""
        plan, ring = self._plan, self._ring
        if number > plan.blocks:
            return {}
        if number == plan.blocks:
            total = ring.from_bytes(self._progress.total, len(plan.wanted))
            return {len(plan.widths) - 1: last_share(total, self._masks)}

        masks = ring.zeros(plan.vectors, plan.rows_in(number))
        for site, of_site in enumerate(self._masks):
            _add_to_vectors(masks, plan.vectors_of(site), _vector_masks(plan, site, of_site, number))
        ring.reduced(masks)
        messages = self._corrections(number, masks)
        weighted_masks = masks
        if plan.is_weighted:
            weighted_masks, for_last_site = self._weigh(number, masks)
            messages[len(plan.widths) - 1] += for_last_site
        products = ring.inner_products(weighted_masks, masks)
        self._progress.total = _added(ring, self._progress.total, products[:, *plan.wanted.T])
        return messages

    def _weigh(self, block: int, masks: Residues) -> tuple[Residues, bytes]:
        """Return R·W, and the last site's shares of W/2 and R·W. The other sites draw their shares themselves."""
        assert self._weights is not None
        plan, ring, weights = self._plan, self._ring, self._weights(self._plan.block(block))
        shared = np.stack([ring.halved(weights), *(ring.times(mask, weights) for mask in _each(masks))], axis=1)
        of_other_sites = sum(_weighted_shares(plan, of_site, block) for of_site in self._masks[:-1])
        return shared[:, 1:], ring.to_bytes(ring.reduced(shared - of_other_sites))

    def _corrections(self, block: int, masks: Residues) -> dict[int, bytes]:
        plan, ring = self._plan, self._ring
        corrections = ring.zeros(len(plan.products), plan.rows_in(block))
        for correction, (a, b) in zip(_each(corrections), plan.products, strict=True):
            correction[...] = ring.times(masks[:, a], masks[:, b])
        for site, of_site in enumerate(self._masks):
            products = np.flatnonzero(plan.is_first_factor(site))
            _add_to_vectors(corrections, products, -_offsets(plan, site, of_site, block))
        ring.reduced(corrections)
        return {site: ring.to_bytes(corrections[:, plan.is_second_factor(site)]) for site in range(len(plan.widths))}


def _column_masks(plan: Multiplication, site: int, masks: Masks, block: int) -> Residues:
    return masks.draw("columns", block, plan.widths[site], plan.rows_in(block))


def _half_masks(plan: Multiplication, site: int, masks: Masks, block: int) -> Residues:
    return masks.draw("halves", block, len(plan.halves_of(site)), plan.rows_in(block))


def _vector_masks(plan: Multiplication, site: int, masks: Masks, block: int) -> Residues:
    """Return a site's masks, in the order of `Multiplication.vectors_of`."""
    return np.hstack([_column_masks(plan, site, masks, block), _half_masks(plan, site, masks, block)])


def _offsets(plan: Multiplication, site: int, masks: Masks, block: int) -> Residues:
    """Return s for each product whose first column is this site's. It hides the correction from the second site."""
    return masks.draw("offsets", block, int(plan.is_first_factor(site).sum()), plan.rows_in(block))


def _weighted_shares(plan: Multiplication, masks: Masks, block: int) -> Residues:
    return masks.draw("weighted", block, 1 + plan.vectors, plan.rows_in(block))


def _add_to_vectors(vectors: Residues, numbers: Indices, added: Residues) -> None:
    for number, of_vector in zip(numbers, _each(added), strict=True):
        vectors[:, number] += of_vector


def _each(vectors: Residues) -> Iterator[Residues]:
    """Go through [prime, vector, row] vector by vector. One vector at a time fits in the processor's cache."""
    return iter(vectors.swapaxes(0, 1))


def _added(ring: Ring, total: bytes, entries: Residues) -> bytes:
    if total:
        entries = entries + ring.from_bytes(total, entries.shape[1])
    return ring.to_bytes(ring.reduced(entries))
