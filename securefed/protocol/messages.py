"""The bodies of all messages, in the order in which a sum sends them.

    coordinator -> party     Prepare     (only if the sum is prepared, and then for several rounds)
    party -> coordinator     Prepared; or Refusal
    coordinator -> site      Ask
    site -> coordinator      Uploaded, with a Share for each holder; or Refusal
    coordinator -> holder    Confirm     (only if a site is absent)
    holder -> coordinator    Confirmed
    coordinator -> holder    Collect, with the Shares for that holder
    holder -> coordinator    Reply

The backend runs once for each of a question's jobs, so every list of payloads has one entry for each job.
protocols/messages/README.md is the specification.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from securefed.arithmetic.integers import Buffer
from securefed.backends import Job
from securefed.errors import MessageError
from securefed.protocol.envelopes import Body, BodyWithPayloads, Envelope, Kind
from securefed.protocol.question import Question, packed
from securefed.protocol.study import BaseStudy

# A payload may be written from bytes or from a memoryview, but msgspec must be told one type to read it as. A long
# payload is read as a view of its message, without a copy.
if TYPE_CHECKING:
    Payload = Buffer
    LongPayload = Buffer
else:
    Payload = bytes
    LongPayload = memoryview

_CODE_LENGTH = 16


class Proof(msgspec.Struct, frozen=True, array_like=True):
    """One site's masked proof of its input. All sites' proofs add up to a proof of the total: see `evidence.py`."""

    masked: bytes
    tags: bytes = b""


class Evidence(msgspec.Struct, frozen=True, array_like=True):
    """An earlier total with the proofs by which a site can check it, one from each site in the study's order."""

    question: Question
    total: bytes
    proofs: list[Proof]


class Request(Body):
    """Any message from the coordinator."""

    question: Question

    def hash(self) -> bytes:
        """Return what the envelopes of this request, and of its answer, have in place of the question."""
        return self.question.hash()


class Parcel(msgspec.Struct, frozen=True, array_like=True):
    """What one party sends to others in a round of preparation. See `preparation.py`."""

    sender: str
    keys: dict[str, bytes]
    """The parcel's own key, sealed to each recipient by name."""
    sealed: bytes


class Prepare(Request):
    """Asks a site or the key holder to play one round of preparation."""

    kind = Kind.PREPARE
    round: int
    parcels: list[Parcel]
    from_coordinator: bytes = b""

    def hash(self) -> bytes:
        return hash_of_round(self.question, self.round)


class Prepared(Body):
    """The parcels that a party sends in one round of preparation."""

    kind = Kind.PREPARED
    parcels: list[Parcel]


class Ask(Request):
    """Asks a site for its input."""

    kind = Kind.ASK
    evidence: Evidence | None = None
    """For the earlier total on which the question depends, if there is one."""
    secret: bytes = b""
    """The sites' shared secret, which the first site sealed so that only the recipient can read it."""


class Uploaded(BodyWithPayloads):
    """A site's input, as the backend has protected it."""

    kind = Kind.UPLOAD
    summands: list[memoryview]
    """What the coordinator adds up, such as masked values or ciphertexts."""
    notes: list[bytes]
    """What the coordinator keeps for each site apart, until the backend finishes the sum."""
    is_idle: bool = False
    """Whether the site trained on no examples. It then adds zeros, which do not help to hide the others' models."""
    answer: bytes = b""
    """A random name that all parts of one answer share, so that parts of two answers are never mixed."""
    proof: Proof | None = None
    secrets: dict[str, bytes] | None = None
    """Sent only by the first site: the sites' shared secret, sealed to each site by name."""


class Share(BodyWithPayloads):
    """What a contributor sends to one holder. The coordinator relays it, and cannot read it."""

    kind = Kind.SHARE
    shares: list[LongPayload]
    is_idle: bool = False


class Refusal(Body):
    """A site's refusal to answer, with a code from `refusals.py`."""

    kind = Kind.REFUSAL
    padded_code: str

    @classmethod
    def of(cls, code: str) -> Refusal:
        """Pad the code to a fixed length. Otherwise anyone who sees the message's size could tell the code."""
        return cls(code.ljust(_CODE_LENGTH))

    @property
    def code(self) -> str:
        return self.padded_code.rstrip()


class Confirm(Request):
    """Asks a holder to commit to a list of contributors from which a site is missing."""

    kind = Kind.CONFIRM
    contributors: tuple[str, ...]


class Confirmed(Body):
    """A holder's commitment to a list of contributors, as one tag for each holder: see `confirmations.py`."""

    kind = Kind.CONFIRMED
    tags: bytes


class Collect(Request):
    """Asks a holder for what the coordinator needs in order to read the total of these contributors."""

    kind = Kind.COLLECT
    contributors: tuple[str, ...]
    summed: list[bytes]
    """The contributors' summands, added up."""
    own_upload: bytes
    """If the recipient contributed: the stamp that identifies its upload."""
    confirmations: dict[str, bytes]
    """If the holders have confirmed the contributors: each holder's tag for the recipient."""


class Reply(BodyWithPayloads):
    """A holder's answer to `Collect`, such as the sum of its shares or a decrypted total."""

    kind = Kind.REPLY
    replies: list[LongPayload]


class Lost(Body):
    """Says that the sender can never answer a request, since its record of the sum differs from the coordinator's."""

    kind = Kind.LOST


REQUESTS: dict[Kind, type[Request]] = {body.kind: body for body in (Prepare, Ask, Confirm, Collect)}
BODIES = REQUESTS | {body.kind: body for body in (Prepared, Uploaded, Share, Confirmed, Reply, Refusal, Lost)}
ANSWERS = {
    Kind.PREPARE: (Kind.PREPARED, Kind.REFUSAL, Kind.LOST),
    Kind.ASK: (Kind.UPLOAD, Kind.REFUSAL, Kind.LOST),
    Kind.CONFIRM: (Kind.CONFIRMED,),
    Kind.COLLECT: (Kind.REPLY, Kind.LOST),
}
"""The kinds of message that may answer each kind of request."""


def hash_of_round(question: Question, number: int) -> bytes:
    """Each round of preparation has a hash of its own, so that no message can pass for one of another round."""
    return hashlib.sha256(packed(["securefed round", question.hash(), number])).digest()


def check_question(study: BaseStudy, request: Request, envelope: Envelope) -> None:
    """Require a request's question to be the one that its envelope names, and to fit the study."""
    if request.hash() != envelope.question or not request.question.is_well_formed(study):
        raise MessageError(f"the question from {envelope.sender!r} is malformed, or does not fit the study")


def check_one_per_job(jobs: Sequence[Job], sender: str, *payload_lists: Sequence[Payload]) -> None:
    if any(len(payloads) != len(jobs) for payloads in payload_lists):
        raise MessageError(f"the message from {sender!r} is malformed: it has the wrong number of vectors for this sum")


def check_shares(shares: Sequence[Envelope], first: Envelope, routes: Sequence[tuple[str, str]]) -> None:
    """Require the envelopes that are relayed with `first` to be shares for the same question, on the expected routes.

    A route is a pair of sender and recipient. Routes may be missing, but none may be repeated or out of order.
    """
    is_of_another_sum = any(share.kind != Kind.SHARE or share.question != first.question for share in shares)
    found = [(share.sender, share.recipient) for share in shares]
    present = set(found)
    if is_of_another_sum or found != [route for route in routes if route in present]:
        raise MessageError(
            f"the message from {first.sender!r} was altered: it relays shares that belong to another sum or party",
            "altered",
        )
