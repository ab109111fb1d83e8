"""The SecAgg backend: masks that the coordinator can remove even if sites drop out. See protocols/secagg.

Each site adds two kinds of mask to its input: one of its own, and one that it shares with each neighbouring site. The
pairwise masks cancel in the sum. The site also splits the seeds of all its masks among the holders, by Shamir's scheme.
Once the list of contributors is fixed, the holders reveal the seeds of the masks that did not cancel: each
contributor's own mask, and the masks that it shares with absent sites.

The holders never reveal a seed that two contributors share, nor the own seed of an absent site. So every single upload
stays masked, even one that arrives late.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Self

import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.integers import Buffer, Integers, add_words, buffer_of, view_of, words_of
from securefed.backends.agreement import USUAL_COLLUSION, Agreement, Committee, agree, most_colluders
from securefed.backends.base import Backend, Job, Upload
from securefed.backends.topology import (
    LARGEST_SMALL_ROSTER,
    Ring,
    chosen_ring,
    complete_ring,
    count_of,
    drawn_ring,
    smallest_committee,
)
from securefed.crypto.field import Field, shares_disagree, too_few_shares
from securefed.crypto.stream import SEED_BYTES, apply_masks
from securefed.errors import CohortError, ProtocolError, StudyError
from securefed.option_text import setting

_USUAL_DROPOUT = 0.1
# A seed is eight words of 31 bits, so that each is an element of the field in which it is shared.
_FIELD = Field((2**32 - 5,))
_SEED_WORDS = SEED_BYTES // 4
_WORD_MASK = 2**31 - 1


@dataclass(frozen=True)
class SecAgg(Backend):
    """The backend for model-sized vectors and for many sites. Sites may drop out before or after they upload.

    Args:
        collusion: The share of the sites that may collude with the coordinator. Above 55 sites, the default is 0.2.
        dropout: The share of the sites that may be gone by the end of a sum. The default is 0.1, or the share that
            `min_sites` allows to be absent if that is more. If any site may be absent, more than half of the holders
            must still stay.
    """

    collusion: float | None = None
    dropout: float | None = None
    min_sites: int | None = field(default=None, repr=False, compare=False, metadata={"from_study": True})

    name = "secagg"
    holders = "sites"
    holders_unmask = True
    is_thread_safe = True
    reads_views = True

    def __post_init__(self) -> None:
        for option in ("collusion", "dropout"):
            share = getattr(self, option)
            if share is None:
                continue
            if isinstance(share, bool) or not (isinstance(share, Real) and 0 <= float(share) < 1):
                raise StudyError(f"{option} must be a share of the sites, from 0 to under 1, not {share!r}")
            object.__setattr__(self, option, float(share))

    def suited_to(self, sites: int, min_sites: int) -> Self:
        dropout = self.dropout
        may_be_absent = (sites - min_sites) / sites
        if dropout is None and may_be_absent > _USUAL_DROPOUT:
            dropout = may_be_absent
        return replace(self, dropout=dropout, min_sites=min_sites)

    def exposure(self, sites: int) -> str:
        committee = self._committee(sites)
        if sites <= LARGEST_SMALL_ROSTER:
            return f"the coordinator and any {committee.threshold} of the {sites} sites together"
        return (
            f"the coordinator with {committee.threshold} of the {committee.size} holders, or with all of that site's "
            f"neighbours that contribute; holders and neighbours are drawn at random, so the chance that "
            f"{self.colluders_withstood(sites)} colluders make up such a group is under 2^-39"
        )

    def check(self, job: Job) -> None:
        if self.collusion is None:
            return
        sites = len(job.sites)
        colluders = self._colluder_count(sites)
        absent = self._absent_count(sites)
        most = most_colluders(colluders, sites - absent)
        if absent and colluders > most:
            raise StudyError(
                f"{colluders} colluders could subtract their inputs from a total over {sites - absent} sites, and "
                "learn one site's input; raise "
                + setting("min_sites")
                + f" to {min(colluders + 2, sites)}, or lower collusion= to {_as_share(most, sites):g}"
            )
        if colluders > self.colluders_withstood(sites):
            raise StudyError(
                f"among {sites} sites, secagg cannot withstand {colluders} colluders and also finish without "
                f"{self._dropout_count(sites)} sites; lower dropout= to {_as_share(sites - colluders - 1, sites):g}"
            )

    def check_cohort(self, job: Job, contributors: Collection[str]) -> None:
        if not self._ring(job).holds_together(contributors):
            raise CohortError(
                "so many neighbouring sites are missing that the contributors could fall apart into groups with no "
                "masks between them, and each group's sum would be revealed; wait for more sites"
            )

    def replies_needed(self, sites: int) -> int:
        return self._committee(sites).threshold

    def colluders_withstood(self, sites: int) -> int:
        if self._drawn_committee(sites):
            return self._colluder_count(sites)
        most = self._committee(sites).threshold - 1
        return most if sites <= LARGEST_SMALL_ROSTER else min(most, self._colluder_count(sites))

    def agreement(self, job: Job, min_sites: int, required: int = 0) -> Agreement:
        sites = len(job.sites)
        committee = self._committee(sites)
        most = most_colluders(self.colluders_withstood(sites), min_sites)
        if min_sites == sites:
            return Agreement(0, most)
        if self._drawn_committee(sites):
            return Agreement(committee.threshold, most)
        if self.collusion is not None:
            required = max(required, self._colluder_count(sites))
        agreement = agree(committee, committee.threshold, min_sites, required)
        return replace(agreement, colluders=min(agreement.colluders, most))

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
            raise ProtocolError(
                "secagg needs the seeds that a site shares with the others; pass upload a job with seed_with set"
            )
        ring = self._ring(job)
        drawn = b"".join([self._new_seed(), *map(job.seed_with, self.partners(job, site))])
        seeds = np.frombuffer(drawn, "<u4") & _WORD_MASK
        masked = apply_masks(values, _as_seed_bytes(seeds), _is_subtracted(ring, [site])[0])
        return Upload(summand=masked.to_buffer(), shares=self._deal(job, seeds))  # type: ignore[arg-type]

    def add(self, job: Job, summed: bytes | None, summand: bytes) -> bytes:
        words = words_of(summand, job.length, job.bits)
        if summed is None:
            return memoryview(summand).toreadonly()  # type: ignore[return-value]
        # The first summand is read-only, and is copied once. Later ones are added in place. `finish` clears any
        # overflow above the job's width.
        total = words_of(summed, job.length, job.bits)
        return buffer_of(add_words(total if total.flags.writeable else total.copy(), words))  # type: ignore[return-value]

    def reply(self, job: Job, holder: str, summed: bytes, shares: Mapping[str, Buffer], secret: bytes) -> Buffer:
        opened = _seeds_to_open(self._ring(job), shares)
        held = _FIELD.parse_each(list(shares.values()), opened.shape[1] * _SEED_WORDS)
        return buffer_of(held.reshape(*opened.shape, _SEED_WORDS)[opened])

    def finish(self, job: Job, summed: bytes, notes: Mapping[str, bytes], replies: Mapping[str, Buffer]) -> Integers:
        ring = self._ring(job)
        needed = self.replies_needed(len(job.sites))
        if len(replies) < needed:
            raise too_few_shares(len(replies), needed)
        opened = _seeds_to_open(ring, contributors=notes)
        holders = self.holder_names(job)
        points = [holders.index(holder) + 1 for holder in replies]
        shares = [_FIELD.parse(reply, int(opened.sum()) * _SEED_WORDS) for reply in replies.values()]
        # The first replies give the seeds. Any further replies must lie on the same polynomials.
        seeds, *spare = _FIELD.interpolate(points[:needed], shares[:needed], [0, *points[needed:]])
        if seeds.max() > _WORD_MASK or not all(map(np.array_equal, spare, shares[needed:])):
            raise shares_disagree()
        masked = view_of(summed, job.length, job.bits)
        return apply_masks(masked, _as_seed_bytes(seeds), ~_is_subtracted(ring, notes)[opened])

    def seeds_shared(self, job: Job, shares: Mapping[str, bytes]) -> list[tuple[bytes, list[bytes]]]:
        """For the audit: given all the shares that one site dealt, return each seed with every holder's share of it."""
        needed = self.replies_needed(len(job.sites))
        dealt = [shares[holder] for holder in self.holder_names(job)]
        words = [_FIELD.parse(share, len(share) // 4) for share in dealt[:needed]]
        (seeds,) = _FIELD.interpolate(range(1, needed + 1), words, [0])
        by_holder = [_split_into_seeds(share) for share in dealt]
        return [(seed, [pieces[number] for pieces in by_holder]) for number, seed in enumerate(_as_seed_bytes(seeds))]

    def _deal(self, job: Job, seeds: NDArray[np.uint32]) -> dict[str, Buffer]:
        """Split the seeds among the holders by Shamir's scheme, word by word. Return each holder's share.

        The first threshold - 1 shares are drawn at random. With the secret, they fix the polynomial and the other
        shares.
        """
        holders = self.holder_names(job)
        free = self.replies_needed(len(job.sites)) - 1
        drawn = _FIELD.random(self._new_seed(), free * seeds.size).reshape(free, 1, seeds.size)
        computed = _FIELD.interpolate(range(free + 1), [seeds.reshape(1, -1), drawn], range(free + 1, len(holders) + 1))
        return {holder: share.tobytes() for holder, share in zip(holders, [*drawn, *computed], strict=True)}

    def _colluder_count(self, sites: int) -> int:
        return count_of(USUAL_COLLUSION if self.collusion is None else self.collusion, sites)

    def _dropout_count(self, sites: int) -> int:
        return count_of(_USUAL_DROPOUT if self.dropout is None else self.dropout, sites)

    def _absent_count(self, sites: int) -> int:
        """Return how many sites the study allows to give no input."""
        return sites - (self.min_sites or sites)

    def _drawn_committee(self, sites: int) -> Committee | None:
        """Return the committee of a large study, in which only some sites hold shares. None if all sites must."""
        if sites <= LARGEST_SMALL_ROSTER:
            return None
        return smallest_committee(
            sites, self._colluder_count(sites), self._dropout_count(sites), self._absent_count(sites) > 0
        )

    def _committee(self, sites: int) -> Committee:
        """Return how many sites hold shares of the seeds, and how many of them can open a seed."""
        if drawn := self._drawn_committee(sites):
            return drawn
        if self._absent_count(sites):
            # The threshold is at least a majority. Otherwise two groups of holders could open two different lists.
            stated = 0 if self.collusion is None else self._colluder_count(sites)
            return Committee(sites, (sites + stated) // 2 + 1)
        threshold = min(max(sites // 2, self._colluder_count(sites)) + 1, sites - self._dropout_count(sites))
        return Committee(sites, min(max(threshold, 2), sites))  # at 1, each share would be the seed itself

    def _ring(self, job: Job) -> Ring:
        """Return the graph that says which sites share masks.

        If only some sites are invited, there are two choices: a ring of those sites, or the ring of all sites with the
        others counted as absent. We take the one that needs fewer masks.
        """
        roster = job.shuffled or job.sites
        named = set(job.invited)
        invited = tuple(site for site in roster if site in named) if named else roster
        if len(roster) <= LARGEST_SMALL_ROSTER:
            return complete_ring(invited)
        colluders, absent = self._colluder_count(len(roster)), self._absent_count(len(roster))
        of_roster = drawn_ring(roster, colluders, absent)
        of_invited = chosen_ring(invited, colluders, absent - (len(roster) - len(invited)))
        return of_invited if of_invited.degree <= of_roster.degree else of_roster


def _as_share(count: int, sites: int) -> float:
    """Return count / sites for a message, rounded up to three decimals so that `count_of` gives the count back."""
    return math.ceil(1000 * count / sites) / 1000


def _as_seed_bytes(seeds: NDArray[np.uint32]) -> list[bytes]:
    return _split_into_seeds(seeds.astype("<u4").tobytes())


def _split_into_seeds(data: bytes) -> list[bytes]:
    return [data[start : start + SEED_BYTES] for start in range(0, len(data), SEED_BYTES)]


def _is_subtracted(ring: Ring, sites: Collection[str]) -> NDArray[np.bool_]:
    """Say for each site, and each of its seeds, whether the site subtracts that seed's mask.

    A site's own seed comes first, and is added. Of two neighbours, the one that is later on the ring subtracts.
    """
    own = np.array([ring.places[site] for site in sites])[:, None]
    return np.hstack([np.zeros_like(own, bool), ring.neighbours(sites) < own])


def _seeds_to_open(ring: Ring, contributors: Collection[str]) -> NDArray[np.bool_]:
    """Say for each contributor, and each of its seeds, whether the holders must reveal that seed.

    These are the masks that do not cancel: a contributor's own, and those that it shares with an absent site.
    """
    if strangers := [site for site in contributors if site not in ring.places]:
        raise ProtocolError(f"{strangers[0]!r} is listed as a contributor, but was not invited to this sum")
    is_absent = np.ones(len(ring.sites), bool)
    is_absent[[ring.places[site] for site in contributors]] = False
    return np.hstack([np.ones((len(contributors), 1), bool), is_absent[ring.neighbours(contributors)]])
