"""The backend in which each pair of sites shares a random mask that cancels in the sum. See protocols/masking."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from securefed.arithmetic.integers import Buffer, Integers, view_of
from securefed.backends.base import Backend, Job, Upload
from securefed.crypto.stream import apply_masks


@dataclass(frozen=True)
class Masking(Backend):
    """For each pair of sites, one adds a random mask to its input and the other subtracts the same mask.

    Each site's masked vector looks random, and the masks cancel in the total. No key holder is needed, but nobody may
    drop out: if one site does not reply, its masks cannot be removed.
    """

    name = "masking"
    holders = "sites"
    is_thread_safe = True
    reads_views = True

    def exposure(self, sites: int) -> str:
        return "the coordinator and all other sites together"

    def upload(self, job: Job, site: str, values: Integers) -> Upload:
        # Of each pair, the site that is earlier on the roster draws the seed and adds the mask.
        seeds = {other: self._new_seed() for other in job.sites[job.sites.index(site) + 1 :]}
        masked = self._apply(job, values, seeds.values(), subtract=False)
        # The site keeps its masked input, as its own share, until it has the earlier sites' seeds too.
        return Upload(shares=seeds | {site: masked.to_buffer()})

    def reply(self, job: Job, holder: str, summed: bytes, shares: Mapping[str, Buffer], secret: bytes) -> Buffer:
        size = job.length, job.bits
        own = view_of(shares[holder], *size) if holder in shares else Integers.zeros(*size)
        seeds = [shares[dealer] for dealer in job.sites[: job.sites.index(holder)] if dealer in shares]
        return self._apply(job, own, seeds, subtract=True).to_buffer()

    def condense(self, job: Job, replies: dict[str, Buffer]) -> dict[str, Buffer]:
        return {"": Integers.total(replies.values(), job.length, job.bits).to_buffer()}

    def finish(self, job: Job, summed: bytes, notes: Mapping[str, bytes], replies: Mapping[str, Buffer]) -> Integers:
        return Integers.total(replies.values(), job.length, job.bits)

    def _apply(self, job: Job, values: Integers, seeds: Iterable[Buffer], subtract: bool) -> Integers:
        """Add or subtract the seeds' masks. This is a method so that the audit can replace it."""
        return apply_masks(values, seeds, subtract)
