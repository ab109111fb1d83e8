"""Shamir's threshold sharing, with the sites as share holders. See protocols/shamir."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from securefed.arithmetic.integers import Buffer, Integers, buffer_of
from securefed.backends.base import Backend, Job, Upload
from securefed.crypto.field import Field
from securefed.errors import ProtocolError, StudyError, whole_number


@dataclass(frozen=True)
class Shamir(Backend):
    """Fewer than `threshold` sites learn nothing, and that many can finish a sum. The default is a majority.

    With `packing`, each polynomial carries that many values, which divides time and traffic by about as much.
    Finishing then takes threshold + packing - 1 sites.
    """

    threshold: int | None = None
    packing: int = 1

    name = "shamir"
    holders = "sites"

    def __post_init__(self) -> None:
        object.__setattr__(self, "packing", whole_number("packing", self.packing, 1))
        if self.threshold is not None:
            # With a threshold of 1, every share would be the input itself.
            object.__setattr__(self, "threshold", whole_number("threshold", self.threshold, 2))

    def exposure(self, sites: int) -> str:
        return f"any {self.colluders_withstood(sites) + 1} of the {sites} sites together"

    def check(self, job: Job) -> None:
        if (needed := self.replies_needed(len(job.sites))) > len(job.sites):
            raise StudyError(f"threshold and packing need {needed} sites, but there are {len(job.sites)}; lower them")

    def colluders_withstood(self, sites: int) -> int:
        return (self.threshold or sites // 2 + 1) - 1

    def replies_needed(self, sites: int) -> int:
        return self.colluders_withstood(sites) + self.packing

    def upload_bytes(self, job: Job) -> int:
        computed = len(job.sites) - self.colluders_withstood(len(job.sites))
        return max(computed - 1, 1) * 4 * len(self._field(job).primes) * self._length(job)

    def upload(self, job: Job, site: str, values: Integers) -> Upload:
        # Random values at threshold - 1 points fix a random polynomial through the secrets, as random
        # coefficients would, and those shares can travel as seeds.
        field, points, length = self._field(job), _points(job), self._length(job)
        seeds = {holder: self._new_seed() for holder in points if self._is_seeded(job, points[site], points[holder])}
        others = [holder for holder in points if holder not in seeds]
        secrets = field.from_integers(values)
        if padding := self.packing * length - job.length:
            secrets = np.pad(secrets, [(0, 0), (0, padding)])
        stretches = secrets.reshape(len(secrets), self.packing, length).swapaxes(0, 1)
        computed = field.interpolate(
            [*self._secret_points, *(points[holder] for holder in seeds)],
            [*stretches, *field.random_each(list(seeds.values()), length)],
            [points[holder] for holder in others],
        )
        flat, size = buffer_of(computed), computed[0].nbytes
        shares: dict[str, Buffer] = {holder: flat[k * size : (k + 1) * size] for k, holder in enumerate(others)}
        # The site keeps its own share, and a view would keep all the others with it.
        return Upload(shares=seeds | shares | {site: bytes(shares[site])})

    def reply(self, job: Job, holder: str, summed: bytes, shares: Mapping[str, Buffer], secret: bytes) -> Buffer:
        points = _points(job)
        seeding = {dealer for dealer in shares if self._is_seeded(job, points[dealer], points[holder])}
        seeds = [share for dealer, share in shares.items() if dealer in seeding]
        computed = [share for dealer, share in shares.items() if dealer not in seeding]
        return buffer_of(self._field(job).total(seeds, computed, self._length(job)))

    def finish(self, job: Job, summed: bytes, notes: Mapping[str, bytes], replies: Mapping[str, Buffer]) -> Integers:
        field, points, needed = self._field(job), _points(job), self.replies_needed(len(job.sites))
        if len(replies) < needed:
            raise ProtocolError(f"{len(replies)} shares are fewer than the threshold of {needed}")
        known = [points[holder] for holder in replies]
        shares = [field.parse(reply, self._length(job)) for reply in replies.values()]
        values = field.interpolate(known[:needed], shares[:needed], [*self._secret_points, *known[needed:]])
        if not all(map(np.array_equal, values[self.packing :], shares[needed:])):
            raise ProtocolError("the holders' shares disagree, so one of them is faulty; nothing is released")
        return field.to_integers(np.hstack(list(values[: self.packing]))[:, : job.length], job.bits)

    @property
    def _secret_points(self) -> range:
        return range(0, -self.packing, -1)

    def _length(self, job: Job) -> int:
        """Count the polynomials."""
        return -(-job.length // self.packing)

    def _field(self, job: Job) -> Field:
        return Field.holding(job.bits)

    def _is_seeded(self, job: Job, dealer: int, holder: int) -> bool:
        """The threshold - 1 sites after the dealer, going round the roster, get seeds."""
        return 0 < (holder - dealer) % len(job.sites) <= self.colluders_withstood(len(job.sites))


def is_slow(backend: Backend, sites: int, values: int) -> bool:
    """Say whether a sum would take Shamir's scheme many seconds, and secagg a small part of that."""
    return type(backend) is Shamir and sites**2 * (values / backend.packing + 2000) > 2e8


def _points(job: Job) -> dict[str, int]:
    return {site: point for point, site in enumerate(job.sites, start=1)}
