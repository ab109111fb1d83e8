"""The backend that uses Shamir's secret sharing, with the sites as share holders. See protocols/shamir."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from securefed.arithmetic.integers import Buffer, Integers, buffer_of
from securefed.backends.base import Backend, Job, Upload
from securefed.crypto.field import Field, shares_disagree, too_few_shares
from securefed.errors import StudyError, whole_number


@dataclass(frozen=True)
class Shamir(Backend):
    """Each site splits its input into shares, one for every site. Each site adds up the shares that it holds.

    The coordinator interpolates the total from those sums. Any `threshold` sites together could learn every input, and
    fewer learn nothing.

    Args:
        threshold: How many sites must reply to finish a sum. The default is a majority.
        packing: How many values each polynomial carries, which divides time and traffic by about as much. Finishing
            then takes threshold + packing - 1 replies.
    """

    threshold: int | None = None
    packing: int = 1

    name = "shamir"
    holders = "sites"
    is_thread_safe = True
    reads_views = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "packing", whole_number("packing", self.packing, 1))
        if self.threshold is not None:
            # With a threshold of 1, every share would be the input itself.
            object.__setattr__(self, "threshold", whole_number("threshold", self.threshold, 2))

    def exposure(self, sites: int) -> str:
        return f"any {self.colluders_withstood(sites) + 1} of the {sites} sites together"

    def check(self, job: Job) -> None:
        needed = self.replies_needed(len(job.sites))
        if needed > len(job.sites):
            raise StudyError(
                f"with this threshold and packing, shamir needs replies from {needed} sites, but the study has only "
                f"{len(job.sites)}; lower threshold or packing"
            )

    def colluders_withstood(self, sites: int) -> int:
        return (self.threshold or sites // 2 + 1) - 1

    def replies_needed(self, sites: int) -> int:
        return self.colluders_withstood(sites) + self.packing

    def tightest_packing(self, sites: int) -> int:
        """Return the largest packing that leaves one reply to spare, against which the other replies are checked."""
        return max(sites - self.colluders_withstood(sites) - 1, 1)

    def upload_bytes(self, job: Job) -> int:
        computed = len(job.sites) - self.colluders_withstood(len(job.sites))
        return max(computed - 1, 1) * 4 * len(self._field(job).primes) * self._polynomial_count(job)

    def upload(self, job: Job, site: str, values: Integers) -> Upload:
        # The textbook scheme draws random coefficients. Drawing the shares at threshold - 1 points gives the same
        # random polynomial, and each of those shares can then travel as a short seed.
        field, points, length = self._field(job), _points(job), self._polynomial_count(job)
        seeds = {holder: self._new_seed() for holder in points if self._is_seeded(job, points[site], points[holder])}
        others = [holder for holder in points if holder not in seeds]
        secrets = field.from_integers(values)
        if padding := self.packing * length - job.length:
            secrets = np.pad(secrets, [(0, 0), (0, padding)])
        # With packing, each secret point gets one equal stretch of the values.
        stretches = secrets.reshape(len(secrets), self.packing, length).swapaxes(0, 1)
        computed = field.interpolate(
            [*self._secret_points, *(points[holder] for holder in seeds)],
            [stretches, field.random_each(list(seeds.values()), length)],
            [points[holder] for holder in others],
        )
        flat, size = buffer_of(computed), computed[0].nbytes
        shares: dict[str, Buffer] = {holder: flat[k * size : (k + 1) * size] for k, holder in enumerate(others)}
        # The site stores its own share. That is copied, because a view would keep all the other shares in memory.
        return Upload(shares=seeds | shares | {site: bytes(shares[site])})

    def reply(self, job: Job, holder: str, summed: bytes, shares: Mapping[str, Buffer], secret: bytes) -> Buffer:
        points = _points(job)
        seeding = {dealer for dealer in shares if self._is_seeded(job, points[dealer], points[holder])}
        seeds = [share for dealer, share in shares.items() if dealer in seeding]
        computed = [share for dealer, share in shares.items() if dealer not in seeding]
        return buffer_of(self._field(job).total(seeds, computed, self._polynomial_count(job)))

    def finish(self, job: Job, summed: bytes, notes: Mapping[str, bytes], replies: Mapping[str, Buffer]) -> Integers:
        field, points, needed = self._field(job), _points(job), self.replies_needed(len(job.sites))
        if len(replies) < needed:
            raise too_few_shares(len(replies), needed)
        known = [points[holder] for holder in replies]
        shares = [field.parse(reply, self._polynomial_count(job)) for reply in replies.values()]
        # The first replies give the total. Any further replies must lie on the same polynomials.
        values = field.interpolate(known[:needed], shares[:needed], [*self._secret_points, *known[needed:]])
        if not all(map(np.array_equal, values[self.packing :], shares[needed:])):
            raise shares_disagree()
        return field.to_integers(np.hstack(list(values[: self.packing]))[:, : job.length], job.bits)

    @property
    def _secret_points(self) -> range:
        """The points at which a polynomial's values are the secrets: 0, -1, and so on."""
        return range(0, -self.packing, -1)

    def _polynomial_count(self, job: Job) -> int:
        return -(-job.length // self.packing)

    def _field(self, job: Job) -> Field:
        return Field.holding(job.bits)

    def _is_seeded(self, job: Job, dealer: int, holder: int) -> bool:
        """Say whether the holder's share travels as a seed, as for the threshold - 1 sites after the dealer."""
        return 0 < (holder - dealer) % len(job.sites) <= self.colluders_withstood(len(job.sites))


def is_slow(backend: Backend, sites: int, values: int) -> bool:
    """Say whether this is a Shamir sum that would take many seconds, so that we should suggest secagg."""
    return type(backend) is Shamir and sites**2 * (values / backend.packing + 2000) > 2e8


def _points(job: Job) -> dict[str, int]:
    """Return the point at which each site's share is evaluated: 1 for the first site, and so on."""
    return {site: point for point, site in enumerate(job.sites, start=1)}
