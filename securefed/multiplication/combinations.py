"""Gives the coordinator a few linear combinations of a vector that the sites hold in shares, and nothing else of it.

The combinations' weights may depend on what the coordinator has already seen, so the sites must not learn them. This
is Beaver's method once more. The coordinator masks its weights C with A, and the sites mask the shared vector m with b:

    C·m = C·(m − b)  +  (C − A)·b  +  A·b

The secure sum gives the coordinator m − b, and the total of the last two terms. The sites compute the middle term, and
the dealer deals out the last. The dealer knows b, so the dealer and the coordinator together would learn all of m.
"""

from collections.abc import Sequence

import numpy as np

from securefed.multiplication.masks import Masks, last_share, own_share
from securefed.multiplication.ring import Residues, Ring


def mask_weights(ring: Ring, weights: Residues, seed: bytes) -> bytes:
    """At the coordinator: return the message for every site. `weights` is [prime, combination, entry].

    The seed must be new, and goes to the dealer alone.
    """
    return ring.to_bytes(ring.reduced(weights - Masks(ring, seed).draw("weights", 0, *weights.shape[1:])))


def deal(ring: Ring, count: int, length: int, from_coordinator: bytes, seeds: Sequence[bytes]) -> bytes:
    """At the dealer: return the message for the last site, for `count` combinations of a vector of this length."""
    masks = [Masks(ring, seed) for seed in seeds]
    of_vector = ring.reduced(np.sum([of_site.draw("vector", 0, 1, length) for of_site in masks], axis=0))
    of_weights = Masks(ring, from_coordinator).draw("weights", 0, count, length)
    return last_share(ring.inner_products(of_weights, of_vector)[:, :, 0], masks)


def mask_share(masks: Masks, share: Residues, count: int, from_coordinator: bytes) -> Residues:
    """At a site: return its share of m − b, followed by its share of (C − A)·b."""
    ring, length = masks.ring, share.shape[1]
    mask = masks.draw("vector", 0, 1, length)
    combined = ring.inner_products(ring.from_bytes(from_coordinator, count, length), mask)[:, :, 0]
    return np.hstack([ring.reduced(share - mask[:, 0]), combined])


def add_dealt_share(masks: Masks, masked: Residues, count: int, is_last_site: bool, from_dealer: bytes) -> Residues:
    """At a site: add its share of A·b to what `mask_share` returned. That is the site's input to the secure sum."""
    masked = masked.copy()
    masked[:, -count:] += own_share(masks, count, is_last_site, from_dealer)
    return masks.ring.reduced(masked)


def unmask(ring: Ring, weights: Residues, total: Residues) -> Residues:
    """At the coordinator: return the combinations, given the total of the sites' inputs."""
    length = weights.shape[2]
    return ring.reduced(ring.inner_products(weights, total[:, None, :length])[:, :, 0] + total[:, length:])
