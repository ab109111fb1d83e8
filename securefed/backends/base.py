"""The interface that every way of adding integers in secret implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, ClassVar, Literal, Self

from securefed.arithmetic.integers import Buffer, Integers, word_count
from securefed.backends.agreement import Agreement, Committee, agree, most_colluders
from securefed.crypto.stream import new_seed
from securefed.errors import ProtocolError


@dataclass(frozen=True)
class Job:
    """The facts of one sum. All but `seed_with` are public, and the same for every party."""

    sites: tuple[str, ...]
    """The whole roster, in the study's order."""
    length: int
    """How many integers each site gives."""
    bits: int
    """Every total fits in a signed integer of this width."""
    public_key: bytes = field(default=b"", repr=False)
    """The key holder's public key, if there is a key holder."""
    key_holder: str = "key holder"
    """The key holder's name."""
    shuffled: tuple[str, ...] = field(default=(), repr=False)
    """The roster in an order that is drawn from the sites' keys, and so is nobody's choice."""
    invited: tuple[str, ...] = ()
    """The sites that were asked for an input, if not all were."""
    seed_with: Callable[[str], bytes] | None = field(default=None, repr=False, compare=False)
    """In `upload`: gives the seed for this job that this site and the named one share, and no one else knows."""


@dataclass(frozen=True, repr=False)
class Upload:
    """What a site makes of its integers. Each part is sealed to the party that it is for."""

    summand: bytes = b""
    """The coordinator adds this to the others, and keeps only the result."""
    shares: Mapping[str, Buffer] = field(default_factory=dict)
    """By holder. Each is sealed to its holder, who can tell that this site dealt it for this very question."""
    note: bytes = b""
    """The coordinator keeps this until it finishes the sum."""


@dataclass(frozen=True)
class Backend(ABC):
    """Adds integer vectors exactly. Subclass it as a frozen dataclass whose fields are its options.

    A sum is `upload` at each site, `add` at the coordinator, `reply` at each holder, and `finish` at the
    coordinator. A backend keeps no state, and raises `ProtocolError` for bytes that it cannot use.
    To save a copy, a share or a reply may be a memoryview. A backend gets one back only if it gave one.
    """

    name: ClassVar[str]
    holders: ClassVar[Literal["nobody", "sites", "key holder"]]
    """Who must reply before the coordinator can finish."""
    audience: ClassVar[str] = "the coordinator"
    """Who sees the total."""
    holders_unmask: ClassVar[bool] = False
    """Whether shares and replies are only short keys to the summands. `federation/flows.py` has what follows."""

    def suited_to(self, sites: int, min_sites: int) -> Self:
        """Return the backend with the options that a study of this size implies."""
        return self

    @abstractmethod
    def exposure(self, sites: int) -> str:
        """Name the smallest coalition that can learn one site's input."""

    def check(self, job: Job) -> None:  # noqa: B027
        """Raise `StudyError` if the options or the key do not suit such a job."""

    def check_cohort(self, job: Job, contributors: Collection[str]) -> None:  # noqa: B027
        """Raise `CohortError` if opening a sum of just these sites would show more than their total."""

    def generate_keys(self) -> tuple[bytes, bytes]:
        """Return the key holder's public and secret key."""
        return b"", b""

    def replies_needed(self, sites: int) -> int:
        return {"nobody": 0, "sites": sites, "key holder": 1}[self.holders]

    def colluders_withstood(self, sites: int) -> int:
        """Return how many sites can pool their views and learn nothing but what the total shows."""
        return self.replies_needed(sites) - 1 if self.holders == "sites" else sites - 1

    def agreement(self, job: Job, min_sites: int, required: int = 0) -> Agreement:
        """Return how holders agree on the contributors, against at least `required` colluders if they can."""
        sites = len(job.sites)
        withstood = self.colluders_withstood(sites)
        if self.holders != "sites" or min_sites == sites:
            return Agreement(0, most_colluders(withstood, min_sites))
        holders = len(self.holder_names(job))
        return agree(Committee(holders, min(withstood + 1, holders)), self.replies_needed(sites), min_sites, required)

    def upload_bytes(self, job: Job) -> int:
        """Estimate what one site sends, by which long inputs are cut into parts."""
        return 8 * word_count(job.bits) * job.length

    def holder_names(self, job: Job) -> tuple[str, ...]:
        return {"nobody": (), "sites": job.sites, "key holder": (job.key_holder,)}[self.holders]

    def partners(self, job: Job, site: str) -> Collection[str]:
        """Return the sites for which this one calls `job.seed_with`."""
        return ()

    @abstractmethod
    def upload(self, job: Job, site: str, values: Integers) -> Upload:
        """Protect one site's integers."""

    def add(self, job: Job, summed: bytes | None, summand: bytes) -> bytes:
        """Check one site's summand, and add it to those before it, if any."""
        if summand:
            raise ProtocolError(f"the {self.name} backend has no summands")
        return b""

    def reply(self, job: Job, holder: str, summed: bytes, shares: Mapping[str, Buffer], secret: bytes) -> Buffer:
        """Answer as a holder, given the added summands, each contributor's share, and any secret key."""
        raise ProtocolError(f"the {self.name} backend has no holders")

    def condense(self, job: Job, replies: dict[str, Buffer]) -> dict[str, Buffer]:
        """Return what to keep for `finish`, given what was kept so far and the newest holder's reply.

        Keep a running total under "", which is no party's name.
        """
        return replies

    @abstractmethod
    def finish(self, job: Job, summed: bytes, notes: Mapping[str, bytes], replies: Mapping[str, Buffer]) -> Integers:
        """Return the total, given the added summands, each contributor's note, and the holders' replies."""

    def decrypted(self, job: Job, summed: bytes, secret: bytes) -> bytes:
        """Return all that the key holder sees on decrypting, for the audit to examine."""
        return b""

    def _new_seed(self) -> bytes:
        """A method, so that the audit can run the backend's own code on chosen randomness."""
        return new_seed()


def options_of(backend: Backend | type[Backend]) -> list[Field[Any]]:
    """Return the fields that a user sets and a study stores. The others are filled in by `suited_to`."""
    return [option for option in fields(backend) if not option.metadata.get("from_study")]
