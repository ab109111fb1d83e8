"""Shamir's threshold sharing, with the sites as share holders. See protocols/shamir."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from securefed.backends.base import Backend, Job, Upload
from securefed.crypto.field import Field
from securefed.errors import ProtocolError, StudyError, whole_number
from securefed.integers import Integers


@dataclass(frozen=True)
class Shamir(Backend):
    """Any `threshold` sites can finish a sum, and fewer learn nothing. The default is a majority."""

    threshold: int | None = None

    name = "shamir"
    holders = "sites"

    def __post_init__(self) -> None:
        if self.threshold is not None:
            # With a threshold of 1, every share would be the input itself.
            object.__setattr__(self, "threshold", whole_number("threshold", self.threshold, 2))

    def exposure(self, sites: int) -> str:
        return f"any {self.replies_needed(sites)} of the {sites} sites together"

    def check(self, job: Job) -> None:
        if self.replies_needed(len(job.sites)) > len(job.sites):
            raise StudyError(f"threshold {self.threshold} is more than the {len(job.sites)} sites; lower it")

    def replies_needed(self, sites: int) -> int:
        return self.threshold or sites // 2 + 1

    def upload(self, job: Job, site: str, values: Integers) -> Upload:
        # Random values at threshold - 1 points fix a random polynomial through the secret, as random
        # coefficients would, and those shares can travel as seeds.
        field, points = self._field(job), _points(job)
        seeds = {holder: self._new_seed() for holder in points if self._is_seeded(job, points[site], points[holder])}
        others = [holder for holder in points if holder not in seeds]
        computed = field.interpolate(
            [0, *(points[holder] for holder in seeds)],
            [field.from_integers(values), *(field.random(seed, job.length) for seed in seeds.values())],
            [points[holder] for holder in others],
        )
        return Upload(shares=seeds | {holder: row.tobytes() for holder, row in zip(others, computed, strict=True)})

    def reply(self, job: Job, holder: str, summed: bytes, shares: Mapping[str, bytes], secret: bytes) -> bytes:
        field, points = self._field(job), _points(job)
        total = np.zeros((len(field.primes), job.length), np.uint64)
        for dealer, share in shares.items():
            expand = field.random if self._is_seeded(job, points[dealer], points[holder]) else field.parse
            total += expand(share, job.length)
        return field.reduce(total).tobytes()

    def finish(self, job: Job, summed: bytes, notes: Mapping[str, bytes], replies: Mapping[str, bytes]) -> Integers:
        field, points, needed = self._field(job), _points(job), self.replies_needed(len(job.sites))
        if len(replies) < needed:
            raise ProtocolError(f"{len(replies)} shares are fewer than the threshold of {needed}")
        known = [points[holder] for holder in replies]
        shares = [field.parse(reply, job.length) for reply in replies.values()]
        total, *expected = field.interpolate(known[:needed], shares[:needed], [0, *known[needed:]])
        if not all(map(np.array_equal, expected, shares[needed:])):
            raise ProtocolError("the holders' shares disagree, so one of them is faulty; nothing is released")
        return field.to_integers(total, job.bits)

    def _field(self, job: Job) -> Field:
        return Field.holding(job.bits)

    def _is_seeded(self, job: Job, dealer: int, holder: int) -> bool:
        """The threshold - 1 sites after the dealer, going round the roster, get seeds."""
        return 0 < (holder - dealer) % len(job.sites) < self.replies_needed(len(job.sites))


def _points(job: Job) -> dict[str, int]:
    return {site: point for point, site in enumerate(job.sites, start=1)}
