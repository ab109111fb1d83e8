"""The backend that protects nothing, as a reference for tests and benchmarks. See protocols/plaintext."""

from collections.abc import Mapping
from dataclasses import dataclass

from securefed.arithmetic.integers import Buffer, Integers
from securefed.backends.base import Backend, Job, Upload


@dataclass(frozen=True)
class Plaintext(Backend):
    """Sites send their integers as they are, so the coordinator sees every site's input."""

    name = "plaintext"
    holders = "nobody"
    is_thread_safe = True
    reads_views = True

    def exposure(self, sites: int) -> str:
        return "the coordinator alone"

    def upload(self, job: Job, site: str, values: Integers) -> Upload:
        return Upload(summand=values.to_bytes())

    def add(self, job: Job, summed: bytes | None, summand: bytes) -> bytes:
        return Integers.total([summand] if summed is None else [summed, summand], job.length, job.bits).to_bytes()

    def finish(self, job: Job, summed: bytes, notes: Mapping[str, bytes], replies: Mapping[str, Buffer]) -> Integers:
        return Integers.from_bytes(summed, job.length, job.bits)
