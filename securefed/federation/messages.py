"""What the envelopes hold. Each list of bytes has one entry for each job of the question."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from securefed.backends import Job
from securefed.encoding import Encoding
from securefed.errors import InputError, MessageError, SecureFedError
from securefed.federation.envelopes import Body, Envelope, Kind, receipt_for
from securefed.federation.layout import MAX_VALUES, Layout, size_of
from securefed.federation.study import Study
from securefed.integers import Buffer

RUN_BYTES = 16
COLUMNS = "securefed.columns"
"""The parameter in which a question names the columns that it reads."""
SCREENED = "securefed.screened"
"""The parameter in which it passes on the totals that the disclosure rules rest on."""

# msgspec writes a memoryview as it does bytes, but must be told which of them to read.
if TYPE_CHECKING:
    Payload = Buffer
else:
    Payload = bytes


class Question(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """One sum: a named statistic, and its place in a run."""

    run: Annotated[bytes, msgspec.Meta(min_length=RUN_BYTES, max_length=RUN_BYTES)]
    number: Annotated[int, msgspec.Meta(ge=1)]
    statistic: str
    params: dict[str, Any]
    layout: Layout
    weighted: bool

    def hash(self) -> bytes:
        return hashlib.sha256(packed(self)).digest()

    def content(self, study: Study) -> bytes:
        """Return what is asked, without its place in a run, so that asking again gives the same bytes."""
        return study.hash + packed((self.statistic, self.params, self.layout, self.weighted))

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns whose complete rows are read. With none named, they are all of the study's."""
        named = self.params.get(COLUMNS, ())
        return tuple(map(str, named if isinstance(named, list | tuple) else [named]))

    def encodings(self, study: Study) -> list[Encoding]:
        """Return the grid of the values, then that of the weight if there is one."""
        encoding = study.encoding(self.statistic)
        if not self.weighted:
            return [encoding]
        # Weights have a grid of their own: on a coarse one they would be rounded, and the mean wrong.
        return [encoding, Encoding(max(encoding.bound, 2.0**64), min(encoding.resolution, 2.0**-128))]

    def jobs(self, study: Study) -> list[Job]:
        lengths = size_of(self.layout), 1
        return [study.job(*pair) for pair in zip(self.encodings(study), lengths, strict=False)]


class Ask(Body):
    kind = Kind.ASK
    question: Question


class Uploaded(Body):
    kind = Kind.UPLOAD
    summands: list[bytes]
    notes: list[bytes]
    receipt: bytes
    """A digest of the shares that follow, so that one signature vouches for the whole message."""


class Share(Body):
    """From a contributor to a holder. Even when empty, it proves that the contributor took part."""

    kind = Kind.SHARE
    shares: list[Payload]


class Collect(Body):
    kind = Kind.COLLECT
    question: Question
    contributors: tuple[str, ...]
    summed: list[bytes]
    receipt: bytes
    """A digest of the shares that are relayed with this request."""
    own_upload: bytes
    """The stamp of the recipient's upload, if it contributed."""


class Reply(Body):
    kind = Kind.REPLY
    replies: list[Payload]


class Refusal(Body):
    kind = Kind.REFUSAL
    padded_code: str

    @classmethod
    def of(cls, code: str) -> Refusal:
        """Pad the code, or the message's size would show it."""
        return cls(_known(code).ljust(16))

    @property
    def code(self) -> str:
        return _known(self.padded_code.rstrip())


class Lost(Body):
    """The sender can never answer this request: its record of the sum is not the coordinator's."""

    kind = Kind.LOST


BODIES = {body.kind: body for body in (Ask, Uploaded, Share, Collect, Reply, Refusal, Lost)}

NO_INPUT = "no-input"

# All that a refusal can say.
REFUSALS = {
    NO_INPUT: "it has no input for this sum",
    "not-finite": "a value or weight is NaN or infinite",
    "not-real": "its input is not made of real numbers",
    "past-bound": "a weighted value is past the study's bound",
    "layout": "its input has other shapes or keys than were asked for",
    "weight": "its weight is negative, out of range, or not what was asked for",
    "not-allowed": "the study does not allow that statistic, or those parameters",
    "oversized": "its upload would pass the study's limit on messages",
    "too-few-rows": "it has fewer rows than the study's min_rows",
    "too-few-holders": "a cell has fewer sites than the study's min_contributors",
    "budget": "it has answered the study's max_sums questions; agree on a new study to ask more",
    "other-cohort": "it answered this on the same data with another cohort; `approve --new-cohort` there allows it",
    "data-changed": "its table has changed since this analysis began; run the analysis again",
    "not-installed": "it lacks that statistic, or the study's version of it; `securefed check` there says more",
    "few-differ": "the rows differ from those of an earlier answer by too few people; see the study's close_rows",
    "other-weights": "it answered this on the same data with another weight; `approve --new-cohort` there allows it",
    "unscreened": "the question did not come from an analysis that screened its columns; use ask or open_session",
    "rare-values": "fewer people than the study's min_differing differ from the rest in a column",
    "few-varying": "a column varies at fewer sites than the study's min_contributors",
    "extreme-value": "one person would have more of a sum than the study's max_row_share",
    "too-much": "more numbers would be released than the study's max_release_ratio allows",
    "declined": "its operator declined the release",
    "bad-input": "its data cannot be used; the cause is shown only at that site",
    "failed": "it could not compute the statistic; the cause is shown only at that site",
}


def _known(code: str) -> str:
    return code if code in REFUSALS else "failed"


def code_of(error: Exception | None) -> str:
    return _known(error.code) if isinstance(error, SecureFedError) else "failed"


def packed(content: object) -> bytes:
    return msgspec.msgpack.encode(content)


def plain_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return parameters as a site will read them, so that both ends hash and compare the same."""
    try:
        data = msgspec.msgpack.encode(params, enc_hook=lambda numpy_value: numpy_value.tolist())
        return msgspec.msgpack.decode(data, type=dict[str, Any])
    except (AttributeError, TypeError, OverflowError, ValueError, RecursionError, msgspec.MsgspecError):
        raise InputError("params must be a dict of plain numbers, text and lists") from None


def check_question(question: Question, envelope: Envelope) -> None:
    if question.hash() != envelope.question or size_of(question.layout) > MAX_VALUES:
        raise MessageError(f"the question from {envelope.sender!r} is malformed")


def check_parts(jobs: Sequence[Job], sender: str, *parts: Sequence[Payload]) -> None:
    if any(len(part) != len(jobs) for part in parts):
        raise MessageError(f"the message from {sender!r} has the wrong number of parts")


def check_receipt(receipt: bytes, first: Envelope, shares: Sequence[Envelope]) -> None:
    if receipt != receipt_for(shares):
        raise MessageError(
            f"the message from {first.sender!r} was altered: it has other shares than it signed", "altered"
        )


def check_shares(shares: Sequence[Envelope], first: Envelope, routes: Sequence[tuple[str, str]]) -> None:
    """Require exactly one share on each route from a dealer to another party, all for the same question."""
    found = [(share.kind, share.question, share.sender, share.recipient) for share in shares]
    expected = [(Kind.SHARE, first.question, dealer, holder) for dealer, holder in routes if dealer != holder]
    if found != expected:
        if found == expected[: len(found)]:
            raise MessageError(f"the message from {first.sender!r} is truncated; send it again", "truncated")
        raise MessageError(
            f"the message from {first.sender!r} was altered: it relays shares of another sum or party",
            "altered",
        )
