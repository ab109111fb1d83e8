"""The interface of a backend, which is a protocol for adding integers so that only the total is revealed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, ClassVar, Literal, Self

from securefed.arithmetic.integers import Buffer, Integers, word_count
from securefed.backends.agreement import Agreement, Committee, agree, most_colluders
from securefed.crypto.stream import new_seed
from securefed.errors import ProtocolError


@dataclass(frozen=True)
class Job:
    """What a backend is told about one vector that is to be summed.

    Everything except `seed_with` is public, and is the same for every party.
    """

    sites: tuple[str, ...]
    """All the study's sites, in the study's order, whether or not they take part in this sum."""
    length: int
    """How many integers each site gives."""
    bits: int
    """Every total fits in a signed integer of this width."""
    public_key: bytes = field(default=b"", repr=False)
    """The key holder's public key, if there is a key holder."""
    key_holder: str = "key holder"
    """The key holder's name."""
    shuffled: tuple[str, ...] = field(default=(), repr=False)
    """The same sites in a pseudorandom order. It comes from a hash of their keys, so the coordinator cannot pick it."""
    invited: tuple[str, ...] = ()
    """The sites that were asked for an input, if not all were."""
    seed_with: Callable[[str], bytes] | None = field(default=None, repr=False, compare=False)
    """Only in `upload`: returns the seed for this job that only the uploading site and the named site know."""


@dataclass(frozen=True, repr=False)
class Upload:
    """What a site sends in place of its integers. A backend uses whichever of the three parts it needs.

    Each part is encrypted to the party that it is for, so the coordinator cannot read the shares that it passes on.
    """

    summand: bytes = b""
    """The coordinator adds this to the other sites' summands, and keeps only the result."""
    shares: Mapping[str, Buffer] = field(default_factory=dict)
    """One share for each holder, by name. The holder can verify that this site made it, and for this question."""
    note: bytes = b""
    """The coordinator keeps this until it finishes the sum."""


@dataclass(frozen=True)
class Backend(ABC):
    """A protocol that adds integer vectors exactly. Subclass it as a frozen dataclass whose fields are its options.

    A holder is a party whose help the coordinator needs to open a total, because it holds shares or a key. A sum has
    four steps:

        1. `upload`, at each site, protects the site's integers.
        2. `add`, at the coordinator, combines the uploads' summands.
        3. `reply`, at each holder, contributes to opening the total.
        4. `finish`, at the coordinator, returns the total.

    The parties take care of encrypting and routing the messages, so a backend keeps no state. It raises `ProtocolError`
    for bytes that it cannot use. To save a copy, a backend may give a share or a reply as a memoryview.
    """

    name: ClassVar[str]
    holders: ClassVar[Literal["nobody", "sites", "key holder"]]
    """Who must reply before the coordinator can finish."""
    audience: ClassVar[str] = "the coordinator"
    """Who sees the total."""
    holders_unmask: ClassVar[bool] = False
    """Whether the holders get only short seeds that unmask the summands, and never a vector, as in SecAgg.

    If so, all parts of a long vector are uploaded before any is opened: see protocol/coordinator/schedules.py.
    """
    is_thread_safe: ClassVar[bool] = False
    """Whether several parties in one process may call the backend at the same time, each on its own thread."""
    reads_views: ClassVar[bool] = False
    """Whether other parties' summands, shares and replies may be passed as memoryviews, which saves copying them."""

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass may override any step. So it does not inherit these two claims, and must make them itself."""
        super().__init_subclass__(**options)
        cls.is_thread_safe = vars(cls).get("is_thread_safe", False)
        cls.reads_views = vars(cls).get("reads_views", False)

    def suited_to(self, sites: int, min_sites: int) -> Self:
        """Return this backend with any options filled in that depend on the size of the study."""
        return self

    @abstractmethod
    def exposure(self, sites: int) -> str:
        """Name the smallest group of parties that could together learn one site's input, for reports.

        An example is "the coordinator and the key holder together".
        """

    def check(self, job: Job) -> None:  # noqa: B027
        """Raise `StudyError` if the backend's options or the key holder's key cannot handle this job."""

    def check_cohort(self, job: Job, contributors: Collection[str]) -> None:  # noqa: B027
        """Raise `CohortError` if opening a sum of only these sites would reveal more than their total."""

    def generate_keys(self) -> tuple[bytes, bytes]:
        """Make a new public and secret key for the key holder, if the backend has one."""
        return b"", b""

    def replies_needed(self, sites: int) -> int:
        """Return how many holders must reply before the coordinator can finish a sum."""
        return {"nobody": 0, "sites": sites, "key holder": 1}[self.holders]

    def colluders_withstood(self, sites: int) -> int:
        """Return how many sites can pool everything that they saw, and still learn no more than the total reveals."""
        return self.replies_needed(sites) - 1 if self.holders == "sites" else sites - 1

    def agreement(self, job: Job, min_sites: int, required: int = 0) -> Agreement:
        """Return how many holders must confirm the list of contributors when a site is absent: see agreement.py.

        The quorum withstands at least `required` colluders, if the backend can withstand that many.
        """
        sites = len(job.sites)
        withstood = self.colluders_withstood(sites)
        if self.holders != "sites" or min_sites == sites:
            return Agreement(0, most_colluders(withstood, min_sites))
        holders = len(self.holder_names(job))
        committee = Committee(size=holders, threshold=min(withstood + 1, holders))
        return agree(committee, self.replies_needed(sites), min_sites, required)

    def upload_bytes(self, job: Job) -> int:
        """Estimate how many bytes one site uploads. The estimate decides into how many parts a long input is cut."""
        return 8 * word_count(job.bits) * job.length

    def holder_names(self, job: Job) -> tuple[str, ...]:
        """Return the names of the parties whose `reply` is called."""
        return {"nobody": (), "sites": job.sites, "key holder": (job.key_holder,)}[self.holders]

    def partners(self, job: Job, site: str) -> Collection[str]:
        """Return the sites for which this site's `upload` calls `job.seed_with`."""
        return ()

    @abstractmethod
    def upload(self, job: Job, site: str, values: Integers) -> Upload:
        """Turn one site's integers into an upload that reveals nothing by itself."""

    def add(self, job: Job, summed: bytes | None, summand: bytes) -> bytes:
        """Check one site's summand, and add it to `summed`: the sum of the earlier summands, or None for the first."""
        if summand:
            raise ProtocolError(f"an upload holds a summand, but the {self.name} backend does not use summands")
        return b""

    def reply(self, job: Job, holder: str, summed: bytes, shares: Mapping[str, Buffer], secret: bytes) -> Buffer:
        """Compute one holder's part in opening the total.

        Args:
            summed: The result of `add`.
            shares: By contributor, the share that it dealt to this holder.
            secret: The secret key, if this holder is the key holder.
        """
        raise ProtocolError(f"a party was asked to reply as a holder, but the {self.name} backend has no holders")

    def condense(self, job: Job, replies: dict[str, Buffer]) -> dict[str, Buffer]:
        """Shrink the replies that the coordinator stores until `finish`. By default it keeps them all.

        `replies` holds what this method last returned, and the newest holder's reply. To keep only a running total,
        return it under the key "", which is no party's name.
        """
        return replies

    @abstractmethod
    def finish(self, job: Job, summed: bytes, notes: Mapping[str, bytes], replies: Mapping[str, Buffer]) -> Integers:
        """Return the total, given the result of `add`, each contributor's note, and the holders' replies."""

    def decrypted(self, job: Job, summed: bytes, secret: bytes) -> bytes:
        """Return everything that the key holder sees when it decrypts, so that the audit can search it for leaks."""
        return b""

    def readable(self, payloads: Iterable[Buffer]) -> list[Any]:
        """Return payloads from a message in the form that this backend reads."""
        return list(payloads) if self.reads_views else [bytes(payload) for payload in payloads]

    def _new_seed(self) -> bytes:
        """Draw a random seed. This is a method so that the audit can run the backend on randomness that it chooses."""
        return new_seed()


def options_of(backend: Backend | type[Backend]) -> list[Field[Any]]:
    """Return the backend's fields that a user sets and a study stores. `suited_to` fills in any others."""
    return [option for option in fields(backend) if not option.metadata.get("from_study")]
