"""Decides which sites share masks under `secagg`, and which sites hold the seeds. protocols/secagg derives the sizes.

In a small study, every site masks with every other and is a holder. That costs too much with many sites. So there, the
sites are put on a ring in a pseudorandom order, each masks only with its neighbours, and a committee holds the seeds.
The ring and the committee are made just large enough that colluders and dropouts almost never break them.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from securefed.backends.agreement import Committee
from securefed.forking import cached_property

# The accepted chances that the random order exposes an input, and that it keeps a sum from finishing.
PRIVACY_FAILURE = Fraction(1, 2**40)
SUM_FAILURE = Fraction(1, 2**20)
LARGEST_SMALL_ROSTER = 55
"""Up to this many sites, every site masks with every other and holds shares, so the order does not matter."""


def draw_places(identities: Mapping[str, bytes]) -> tuple[str, ...]:
    """Order the sites by a hash of their keys alone, so that the coordinator cannot influence the order."""
    draw = hashlib.sha256(b"securefed order" + b"".join(sorted(identities.values()))).digest()
    if len(identities) > LARGEST_SMALL_ROSTER:
        # The last site to make its key could try many keys, until its allies are holders. Scrypt makes each try slow.
        draw = Scrypt(b"securefed order", 32, n=2**15, r=8, p=1).derive(draw)
    return tuple(sorted(identities, key=lambda site: hashlib.sha256(draw + identities[site]).digest()))


def count_of(share: float, sites: int) -> int:
    """Return how many sites a share of them is, rounded down."""
    return math.floor(share * sites + 1e-9)  # 0.29 * 100 is a little under 29


@lru_cache(maxsize=256)
def smallest_committee(sites: int, colluders: int, dropouts: int, must_agree: bool) -> Committee | None:
    """Return the smallest random committee in which too few holders collude, and enough stay online.

    Return None if no size works. `must_agree` is for studies in which a site may be absent. Any two groups of
    `threshold` holders must then have an honest holder in common, so that they cannot open two different lists of
    contributors.
    """
    for size in _sizes(3, sites):
        colluding = _most_drawn(sites, colluders, size, PRIVACY_FAILURE)
        threshold = max(colluding, size // 2) + 1
        if must_agree:
            threshold = max(threshold, (size + colluding) // 2 + 1)
        if threshold + _most_drawn(sites, dropouts, size, SUM_FAILURE) <= size:
            return Committee(size, threshold)
    return None


@lru_cache(maxsize=64)
def drawn_ring(sites: tuple[str, ...], colluders: int, absent: int) -> Ring:
    """Return the sparsest safe ring for sites in random order, of which up to `absent` may be missing."""
    pairs_of_windows = len(sites) ** 2 // 2
    for reach in _sizes(1, (len(sites) - 2) // 2):
        colluding = _most_drawn(len(sites), colluders, 2 * reach, PRIVACY_FAILURE / pairs_of_windows)
        if colluding + _most_drawn(len(sites), absent, 2 * reach, SUM_FAILURE / pairs_of_windows) < 2 * reach:
            return Ring(sites, 2 * reach, colluding)
    return complete_ring(sites)


@lru_cache(maxsize=64)
def chosen_ring(sites: tuple[str, ...], colluders: int, absent: int) -> Ring:
    """Return a safe ring for sites that the coordinator has picked.

    It needs more neighbours than a random ring, because the coordinator could put all the colluders side by side.
    """
    degree = 2 * ((colluders + absent) // 2 + 1)
    return Ring(sites, degree, colluders) if degree < len(sites) - 1 else complete_ring(sites)


@lru_cache(maxsize=64)
def complete_ring(sites: tuple[str, ...]) -> Ring:
    """Return the ring in which every site is a neighbour of every other."""
    return Ring(sites, len(sites) - 1)


def _sizes(least: int, most: int) -> Iterator[int]:
    """Yield the sizes to try: every one up to 100, then steps of about 2%, because each try is slow."""
    size = least
    while size <= most:
        yield size
        size += max(size // 50, 1)


def _most_drawn(sites: int, marked: int, size: int, risk: Fraction) -> int:
    """Bound how many of the `marked` sites fall into a random sample of `size` sites.

    The chance that the sample has more is at most `risk`. This is the exact tail of the hypergeometric distribution.
    """
    samples_past, allowed = 0, risk * math.comb(sites, size)
    for count in range(min(marked, size), 0, -1):
        samples_past += math.comb(marked, count) * math.comb(sites - marked, size - count)
        if samples_past > allowed:
            return count
    return 0


@dataclass(frozen=True)
class Ring:
    """Sites in a circle, each of which shares a mask with its `degree` nearest neighbours.

    Inputs stay hidden as long as masks connect all the honest contributors. To cut the ring in two takes two gaps, each
    of degree / 2 consecutive places without an honest contributor.
    """

    sites: tuple[str, ...]
    degree: int
    colluding: int = 0
    """The most colluders that any two windows of degree / 2 consecutive places can contain."""

    @cached_property
    def places(self) -> dict[str, int]:
        return {site: place for place, site in enumerate(self.sites)}

    @cached_property
    def _offsets(self) -> NDArray[np.intp]:
        """Where a site's neighbours are: those after it, nearest first, and then those before it, nearest last."""
        return np.array([*range(1, (self.degree + 1) // 2 + 1), *range(-(self.degree // 2), 0)], np.intp)

    def neighbours(self, sites: Collection[str]) -> NDArray[np.intp]:
        """Return a row for each site, with the places of its neighbours."""
        return np.asarray(np.add.outer([self.places[site] for site in sites], self._offsets) % len(self.sites))

    def holds_together(self, present: Collection[str]) -> bool:
        """Say whether masks are sure to connect the honest sites among those that are present.

        They are if any two windows of degree / 2 consecutive places contain more present sites than can be colluders.
        """
        size, reach = len(self.sites), self.degree // 2
        if self.degree == size - 1 or size - len(present) + self.colluding < self.degree:
            return True
        is_present = np.zeros(size, int)
        is_present[[self.places[site] for site in present]] = 1
        # Both arrays are indexed by the place at which a window starts. The ring is repeated, so windows can wrap.
        in_window = sliding_window_view(np.tile(is_present, 3), reach).sum(axis=1)
        in_emptiest_other = sliding_window_view(in_window[reach:], size - 2 * reach + 1)[:size].min(axis=1)
        return bool((in_window[:size] + in_emptiest_other).min() > self.colluding)
