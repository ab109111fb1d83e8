"""Double masking that survives dropouts, in two trips. See protocols/secagg."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Real
from typing import Self

import numpy as np
from numpy.typing import NDArray

from securefed.backends.base import Backend, Job, Upload
from securefed.backends.topology import Committee, Ring, count_of, neighbours_needed, smallest_committee
from securefed.crypto.field import Field
from securefed.crypto.stream import SEED_BYTES, apply_masks
from securefed.errors import CohortError, ProtocolError, StudyError
from securefed.integers import Buffer, Integers, add_words, buffer_of, view_of, words_of

_USUAL_COLLUSION, _USUAL_DROPOUT = 0.2, 0.1
# A seed is eight words of 31 bits, so that each is an element of the field in which it is shared.
_FIELD, _SEED_WORDS, _WORD_MASK = Field((2**32 - 5,)), SEED_BYTES // 4, 2**31 - 1

_ring_of = lru_cache(maxsize=16)(Ring)


@dataclass(frozen=True)
class SecAgg(Backend):
    """The backend for models, and for many sites. Sites may drop out before or after they upload.

    Args:
        collusion: The share of the sites that may collude with the coordinator. A large roster is sized for 0.2.
        dropout: The share that may be missing from a sum. The default is 0.1, or more if `min_sites` allows more.
    """

    collusion: float | None = None
    dropout: float | None = None

    name = "secagg"
    holders = "sites"
    holders_unmask = True

    def __post_init__(self) -> None:
        for option in ("collusion", "dropout"):
            if (share := getattr(self, option)) is not None:
                if isinstance(share, bool) or not (isinstance(share, Real) and 0 <= float(share) < 1):
                    raise StudyError(f"{option} must be a share of the sites, from 0 to under 1, not {share!r}")
                object.__setattr__(self, option, float(share))

    def suited_to(self, sites: int, min_sites: int) -> Self:
        allowed = (sites - min_sites) / sites
        return replace(self, dropout=allowed) if self.dropout is None and allowed > _USUAL_DROPOUT else self

    def exposure(self, sites: int) -> str:
        committee, degree = self._committee(sites), self._degree(sites)
        if committee.size == sites and degree == sites - 1:
            return f"the coordinator and any {committee.threshold} of the {sites} sites together"
        return (
            f"the coordinator with {committee.threshold} of the {committee.size} holders, or with all of that site's "
            f"{degree} neighbours that contribute; {self.colluders_withstood(sites)} colluders, who cannot choose "
            "their places, are either with a chance under 2^-39"
        )

    def check(self, job: Job) -> None:
        sites = len(job.sites)
        if self.collusion is not None and self.colluders_withstood(sites) < (wanted := count_of(self.collusion, sites)):
            raise StudyError(
                f"among {sites} sites, secagg cannot withstand {wanted} colluders and also finish without "
                f"{count_of(self._shares[1], sites)} sites; lower collusion= or dropout=, or raise min_sites"
            )

    def check_cohort(self, job: Job, contributors: Collection[str]) -> None:
        if not self._ring(job).holds_together(contributors):
            raise CohortError("so many sites are missing that their neighbours' masks fall apart; wait for more")

    def replies_needed(self, sites: int) -> int:
        return self._committee(sites).threshold

    def colluders_withstood(self, sites: int) -> int:
        most = self._committee(sites).threshold - 1
        if self._degree(sites) == sites - 1:
            return most
        return count_of(self._shares[0], sites) if self._drawn(sites) else min(most, count_of(self._shares[0], sites))

    def upload_bytes(self, job: Job) -> int:
        shares = self._committee(len(job.sites)).size * (1 + self._ring(job).degree) * SEED_BYTES
        return super().upload_bytes(job) + shares

    def holder_names(self, job: Job) -> tuple[str, ...]:
        chosen = set((job.shuffled or job.sites)[: self._committee(len(job.sites)).size])
        return tuple(site for site in job.sites if site in chosen)

    def partners(self, job: Job, site: str) -> Collection[str]:
        ring = self._ring(job)
        return [ring.sites[place] for place in ring.neighbours([site])[0].tolist()]

    def upload(self, job: Job, site: str, values: Integers) -> Upload:
        if job.seed_with is None:
            raise ProtocolError("secagg needs the seeds that a site shares with the others")
        ring = self._ring(job)
        drawn = b"".join([self._new_seed(), *map(job.seed_with, self.partners(job, site))])
        seeds = np.frombuffer(drawn, "<u4") & _WORD_MASK
        masked = apply_masks(values, _each(seeds), _is_subtracted(ring, [site])[0])
        return Upload(summand=masked.to_buffer(), shares=self._deal(job, seeds))  # type: ignore[arg-type]

    def add(self, job: Job, summed: bytes | None, summand: bytes) -> bytes:
        words = words_of(summand, job.length, job.bits)
        if summed is None:
            return memoryview(summand).toreadonly()  # type: ignore[return-value]
        # From the third summand on, the sum is in a buffer that was made here. Spare bits are cleared in `finish`.
        total = words_of(summed, job.length, job.bits)
        return buffer_of(add_words(total if total.flags.writeable else total.copy(), words))  # type: ignore[return-value]

    def reply(self, job: Job, holder: str, summed: bytes, shares: Mapping[str, Buffer], secret: bytes) -> Buffer:
        opened = _to_open(self._ring(job), shares)
        held = _FIELD.parse_each(list(shares.values()), opened.shape[1] * _SEED_WORDS)
        return buffer_of(held.reshape(*opened.shape, _SEED_WORDS)[opened])

    def finish(self, job: Job, summed: bytes, notes: Mapping[str, bytes], replies: Mapping[str, Buffer]) -> Integers:
        ring, needed, holders = self._ring(job), self.replies_needed(len(job.sites)), self.holder_names(job)
        if len(replies) < needed:
            raise ProtocolError(f"{len(replies)} shares are fewer than the threshold of {needed}")
        opened, points = _to_open(ring, notes), [holders.index(holder) + 1 for holder in replies]
        shares = [_FIELD.parse(reply, int(opened.sum()) * _SEED_WORDS) for reply in replies.values()]
        seeds, *spare = _FIELD.interpolate(points[:needed], shares[:needed], [0, *points[needed:]])
        if seeds.max() > _WORD_MASK or not all(map(np.array_equal, spare, shares[needed:])):
            raise ProtocolError("the holders' shares disagree, so one of them is faulty; nothing is released")
        masked = view_of(summed, job.length, job.bits)
        return apply_masks(masked, _each(seeds), ~_is_subtracted(ring, notes)[opened])

    def _deal(self, job: Job, seeds: NDArray[np.uint32]) -> dict[str, Buffer]:
        """Share each word by Shamir's scheme. Random values at threshold - 1 points fix a random polynomial."""
        holders, free = self.holder_names(job), self.replies_needed(len(job.sites)) - 1
        drawn = _FIELD.random(self._new_seed(), free * seeds.size).reshape(free, 1, seeds.size)
        computed = _FIELD.interpolate(
            range(free + 1), [seeds.reshape(1, -1), *drawn], range(free + 1, len(holders) + 1)
        )
        return {holder: share.tobytes() for holder, share in zip(holders, [*drawn, *computed], strict=True)}

    @property
    def _shares(self) -> tuple[float, float]:
        return (
            _USUAL_COLLUSION if self.collusion is None else self.collusion,
            _USUAL_DROPOUT if self.dropout is None else self.dropout,
        )

    def _degree(self, sites: int) -> int:
        return neighbours_needed(sites, sum(self._shares))

    def _drawn(self, sites: int) -> Committee | None:
        """Return the committee of a roster that is large enough for a sparse graph."""
        if self._degree(sites) == sites - 1:
            return None
        return smallest_committee(sites, *(count_of(share, sites) for share in self._shares))

    def _committee(self, sites: int) -> Committee:
        if drawn := self._drawn(sites):
            return drawn
        safest = max(sites // 2, count_of(self._shares[0], sites)) + 1
        # With a threshold of 1, each share would be the seed itself.
        return Committee(sites, min(max(min(safest, sites - count_of(self._shares[1], sites)), 2), sites))

    def _ring(self, job: Job) -> Ring:
        order, invited = job.shuffled or job.sites, set(job.invited)
        order = tuple(site for site in order if site in invited) if invited else order
        return _ring_of(order, self._degree(len(order)))


def _each(seeds: NDArray[np.uint32]) -> list[bytes]:
    data = seeds.astype("<u4").tobytes()
    return [data[start : start + SEED_BYTES] for start in range(0, len(data), SEED_BYTES)]


def _is_subtracted(ring: Ring, sites: Collection[str]) -> NDArray[np.bool_]:
    """Mark each site's seeds, its own first. Of two neighbours, the one that is later on the ring subtracts."""
    own = np.array([ring.places[site] for site in sites])[:, None]
    return np.hstack([np.zeros_like(own, bool), ring.neighbours(sites) < own])


def _to_open(ring: Ring, contributors: Collection[str]) -> NDArray[np.bool_]:
    """Mark the seeds whose masks do not cancel: each contributor's own, and those that it has with an absent site."""
    if strangers := [site for site in contributors if site not in ring.places]:
        raise ProtocolError(f"{strangers[0]!r} was not invited to this sum")
    is_absent = np.ones(len(ring.sites), bool)
    is_absent[[ring.places[site] for site in contributors]] = False
    return np.hstack([np.ones((len(contributors), 1), bool), is_absent[ring.neighbours(contributors)]])
