"""Who masks with whom under `secagg`, and who holds the seeds. protocols/secagg derives the sizes."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

PRIVACY_FAILURE, SUM_FAILURE = Fraction(1, 2**40), Fraction(1, 2**20)


@dataclass(frozen=True)
class Committee:
    size: int
    threshold: int


def count_of(share: float, sites: int) -> int:
    return math.floor(share * sites + 1e-9)  # 0.29 * 100 is a little under 29


@lru_cache(maxsize=256)
def neighbours_needed(sites: int, unsafe_share: float) -> int:
    """Return the degree at which a ring stays connected once that share of its sites is gone or colludes.

    To cut it, half that many sites in a row must all be so (Bell et al., 2020).
    """
    if unsafe_share >= 1:
        return sites - 1
    reach = math.log(PRIVACY_FAILURE / sites) / math.log(unsafe_share) if unsafe_share else 1
    return min(2 * math.ceil(reach), sites - 1)


@lru_cache(maxsize=256)
def smallest_committee(sites: int, colluders: int, dropouts: int) -> Committee | None:
    """Return the fewest sites, drawn at random, of which too few collude and enough reply."""
    for size in range(3, sites + 1) if 2 * dropouts < sites else ():
        # A majority, so that no two groups of holders can be told different contributors.
        threshold = max(_most_drawn(sites, colluders, size, PRIVACY_FAILURE), size // 2) + 1
        if threshold + _most_drawn(sites, dropouts, size, SUM_FAILURE) <= size:
            return Committee(size, threshold)
    return None


def _most_drawn(sites: int, marked: int, size: int, risk: Fraction) -> int:
    """Return how many marked sites a sample holds at most, but for that risk: the exact hypergeometric tail."""
    samples_past, allowed = 0, risk * math.comb(sites, size)
    for count in range(min(marked, size), 0, -1):
        samples_past += math.comb(marked, count) * math.comb(sites - marked, size - count)
        if samples_past > allowed:
            return count
    return 0


@dataclass(frozen=True)
class Ring:
    """Sites in a circle, each joined to the `degree` nearest."""

    sites: tuple[str, ...]
    degree: int

    @cached_property
    def places(self) -> dict[str, int]:
        return {site: place for place, site in enumerate(self.sites)}

    @cached_property
    def _offsets(self) -> NDArray[np.intp]:
        """Those after a site, nearest first, and then those before it, nearest last."""
        return np.array([*range(1, (self.degree + 1) // 2 + 1), *range(-(self.degree // 2), 0)], np.intp)

    def neighbours(self, sites: Collection[str]) -> NDArray[np.intp]:
        """Return a row for each site, with the places of its neighbours."""
        return np.asarray(np.add.outer([self.places[site] for site in sites], self._offsets) % len(self.sites))

    def holds_together(self, present: Collection[str]) -> bool:
        """Say whether masks join all these sites. Otherwise the total of each group could be read apart."""
        if self.degree == len(self.sites) - 1:
            return True
        places = sorted(self.places[site] for site in present)
        return bool((np.diff(places, append=places[0] + len(self.sites)) > self.degree // 2).sum() <= 1)
