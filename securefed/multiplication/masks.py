"""The random masks of one site. The site and the dealer expand the same seed, so no mask is ever sent."""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass

from securefed.multiplication.ring import Residues, Ring


@dataclass(frozen=True, repr=False)
class Masks:
    """Never use one seed twice. Two values under the same mask show their difference to whoever sees both."""

    ring: Ring
    seed: bytes

    def draw(self, purpose: str, block: int, *shape: int) -> Residues:
        """Return masks that serve only this purpose, in this block of rows."""
        return self.ring.random(hmac.digest(self.seed, f"{purpose} {block}".encode(), "sha256"), *shape)


def last_share(secret: Residues, masks: Sequence[Masks]) -> bytes:
    """At the dealer: split a vector into a random share for each site, and return the last site's share.

    The other sites draw their shares from their own seeds.
    """
    ring, length = masks[0].ring, secret.shape[1]
    others = sum(of_site.draw("share", 0, length) for of_site in masks[:-1])
    return ring.to_bytes(ring.reduced(secret - others))


def own_share(masks: Masks, length: int, is_last_site: bool, from_dealer: bytes) -> Residues:
    """At a site: return its share of the vector that the dealer has split with `last_share`."""
    if is_last_site:
        return masks.ring.from_bytes(from_dealer, length)
    return masks.draw("share", 0, length)
