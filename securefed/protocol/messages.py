"""What the envelopes hold. Each list of bytes has one entry for each job of the question."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from securefed.arithmetic.encoding import Encoding
from securefed.arithmetic.integers import Buffer
from securefed.arithmetic.nested import MAX_VALUES, Layout, size_of, sizes_of
from securefed.backends import Job
from securefed.errors import InputError, MessageError, SecureFedError
from securefed.privacy.mechanism import LEAST_COST, Mechanism
from securefed.protocol.envelopes import Body, Carrier, Envelope, Kind
from securefed.protocol.study import Study
from securefed.protocol.trained_models import LEAST_CONSTANT, WIDE, Index, Marks

RUN_BYTES = 16
COLUMNS = "securefed.columns"
"""The parameter in which a question names the columns that it reads."""
SCREENED = "securefed.screened"
"""The parameter in which it passes on the totals that the disclosure rules rest on."""
RESTS_ON = "securefed.rests_on"
"""The parameter in which it names the earlier sum by whose total the sites check what it passes on."""
TRIMMED = "securefed.trimmed"
"""The parameter that is present if each site is to set its stray rows aside."""
COST = "cost"
"""The parameter in which a private question about tables says how much of the budget it takes."""

FLOW, COUNTS, TAILS = OPENING_STATISTICS = "flow", "counts", "tails"
"""The statistics that open an analysis of tables. The rules rest on their totals, so the sites check those."""

# msgspec writes a memoryview as it does bytes, but must be told which of them to read.
if TYPE_CHECKING:
    Payload = Buffer
else:
    Payload = bytes


@dataclass(frozen=True)
class Vector:
    """The arrays that are summed on one grid, by their places in the layout."""

    encoding: Encoding
    arrays: Sequence[int]
    length: int

    def span(self, part: int, parts: int) -> range:
        return range(self.length * part // parts, self.length * (part + 1) // parts)


class Question(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """One sum: a named statistic, and its place in a run."""

    run: Annotated[bytes, msgspec.Meta(min_length=RUN_BYTES, max_length=RUN_BYTES)]
    number: Annotated[int, msgspec.Meta(ge=1)]
    statistic: str
    params: dict[str, Any]
    layout: Layout
    weighted: bool
    salt: bytes = b""
    """New for each question, so that not even a coordinator from a backup can have the same masks derived twice."""
    invited: tuple[str, ...] = ()
    """The sites that are asked, if not all are."""
    marks: Marks = Marks()
    parts: Annotated[int, msgspec.Meta(ge=1, le=MAX_VALUES)] = 1
    part: Index = 0
    repeats: Index = 0
    """The number of a question whose parts are wanted again, since a site dropped out between two of them."""
    is_resumed: bool = False
    """Whether it takes the place of one that an upgrade interrupted, whose answers may have been opened already."""

    def hash(self) -> bytes:
        return hashlib.sha256(packed(self)).digest()

    @property
    def is_new(self) -> bool:
        """Whether it asks for an answer, and not for more of one that was given."""
        return not (self.part or self.repeats)

    @property
    def is_last_part(self) -> bool:
        return self.part + 1 == self.parts

    def name_of_part(self, part: int) -> bytes:
        """Return the name under which a site keeps a part of its answer."""
        asked = self.run, self.repeats or self.number, self.statistic, self.params, self.layout, self.weighted
        return hashlib.sha256(packed((*asked, self.invited, self.marks, self.parts, part))).digest()

    def content(self, study: Study) -> bytes:
        """Return what is asked, without its place in a run, so that asking again gives the same bytes."""
        params = {name: value for name, value in self.params.items() if name != RESTS_ON}
        return study.hash + packed((self.statistic, params, self.layout, self.weighted))

    def asked(self, study: Study) -> tuple[str, ...]:
        return self.invited or study.site_names

    def is_checked(self, study: Study) -> bool:
        """Say whether the sites give proofs with their inputs, so that they can check the total."""
        return bool(study.columns) and self.statistic in OPENING_STATISTICS

    @property
    def rests_on(self) -> str:
        return str(self.params.get(RESTS_ON, ""))

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns whose complete rows are read. With none named, they are all of the study's."""
        named = self.params.get(COLUMNS, ())
        return tuple(map(str, named if isinstance(named, list | tuple) else [named]))

    def cost(self, study: Study) -> float:
        """Return what it takes from a private study's budget. Raise if it cannot be answered privately."""
        assert study.privacy is not None
        study.encoding(self.statistic)
        if self.weighted or self.marks != Marks():
            raise InputError(
                f"a sum with {'weights' if self.weighted else 'constants'} cannot be private yet; put what is to be "
                "summed into the input itself, and allow for it in the sensitivity",
                "not-allowed",
            )
        cost = self.params.get(COST) if study.columns else study.privacy.share
        if not (isinstance(cost, float) and LEAST_COST <= cost < math.inf):
            raise InputError("a question in a private study must state its cost", "not-allowed")
        return cost

    def mechanism(self, study: Study) -> Mechanism | None:
        """Return the noise that each site adds, if the study is private. Statistics of tables have sensitivity 1."""
        if (privacy := study.privacy) is None:
            return None
        return Mechanism(
            privacy.sensitivity or 1, self.cost(study), privacy.honest(study.min_sites), size_of(self.layout)
        )

    def vectors(self, study: Study) -> list[Vector]:
        """Return the values, and then any arrays of a model that need the wide grid."""
        sizes, wide = sizes_of(self.layout), set(self.marks.wide)
        groups = [(study.encoding(self.statistic), [index for index in range(len(sizes)) if index not in wide])]
        groups += [(WIDE, sorted(wide))] * bool(wide)
        return [Vector(encoding, arrays, sum(sizes[index] for index in arrays)) for encoding, arrays in groups]

    def encodings(self, study: Study) -> list[Encoding]:
        """Return the grid of each job: the values, then the weight if there is one, then any wide arrays."""
        encoding = study.encoding(self.statistic)
        return [encoding, *([_weight_encoding(encoding)] if self.weighted else []), *[WIDE] * bool(self.marks.wide)]

    def jobs(self, study: Study) -> list[Job]:
        values, *wide = (len(vector.span(self.part, self.parts)) for vector in self.vectors(study))
        lengths = values, *[1] * self.weighted, *wide
        return [study.job(*pair, self.invited) for pair in zip(self.encodings(study), lengths, strict=True)]


@lru_cache(maxsize=64)
def _weight_encoding(values: Encoding) -> Encoding:
    """Weights have a grid of their own: on a coarse one they would be rounded, and the mean wrong."""
    return Encoding(max(values.bound, 2.0**64), min(values.resolution, 2.0**-128))


class Proof(msgspec.Struct, frozen=True, array_like=True):
    """One site's part of the evidence for a total. See `evidence.py`."""

    masked: bytes
    tags: bytes = b""


class Evidence(msgspec.Struct, frozen=True, array_like=True):
    """An earlier total, with each site's proof, in the roster's order."""

    question: Question
    total: bytes
    proofs: list[Proof]


class Request(Body):
    """Any message from the coordinator."""

    question: Question


class Ask(Request):
    kind = Kind.ASK
    evidence: Evidence | None = None
    secret: bytes = b""
    """The sites' shared secret, sealed to the recipient by its dealer."""


class Uploaded(Carrier):
    kind = Kind.UPLOAD
    summands: list[memoryview]
    notes: list[bytes]
    is_idle: bool = False
    """The site trained on no examples. It adds zeros, which hide no one else's model."""
    answer: bytes = b""
    """A random name that all parts of one answer have."""
    proof: Proof | None = None
    secrets: dict[str, bytes] | None = None
    """From the dealer, in the first sum of an analysis: the sites' shared secret, sealed to each."""


class Share(Carrier):
    """From a contributor to a holder."""

    kind = Kind.SHARE
    shares: list[Payload]
    is_idle: bool = False


class Confirm(Request):
    kind = Kind.CONFIRM
    contributors: tuple[str, ...]


class Confirmed(Body):
    kind = Kind.CONFIRMED
    tags: bytes
    """See `confirmations.py`."""


class Collect(Request):
    kind = Kind.COLLECT
    contributors: tuple[str, ...]
    summed: list[bytes]
    own_upload: bytes
    """The stamp of the recipient's upload, if it contributed."""
    confirmations: dict[str, bytes]
    """Each holder's tag for the recipient, if the holders have confirmed the contributors."""


class Reply(Carrier):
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


REQUESTS: dict[Kind, type[Request]] = {body.kind: body for body in (Ask, Confirm, Collect)}
BODIES = REQUESTS | {body.kind: body for body in (Uploaded, Share, Confirmed, Reply, Refusal, Lost)}
ANSWERS = {
    Kind.ASK: (Kind.UPLOAD, Kind.REFUSAL, Kind.LOST),
    Kind.CONFIRM: (Kind.CONFIRMED,),
    Kind.COLLECT: (Kind.REPLY, Kind.LOST),
}

NO_INPUT, NO_EXAMPLES, UNSCREENED = "no-input", "no-examples", "unscreened"

# All that a refusal can say.
REFUSALS = {
    NO_INPUT: "it has no input for this sum",
    NO_EXAMPLES: "it had examples in an earlier round and has none now, so it counts as absent",
    "new-examples": "it had no examples in an earlier round, so this total would show its count; lower min_sites",
    "not-finite": "a value or weight is NaN or infinite",
    "not-real": "its input is not made of real numbers",
    "past-bound": "a weighted value is past the study's bound",
    "layout": "its input has other shapes or keys than were asked for",
    "weight": "its weight is negative, out of range, or not what was asked for",
    "not-allowed": "the study does not allow that statistic, or those parameters",
    "oversized": "its upload would pass the study's limit on messages",
    "too-few-rows": "it has, or the sites beside the largest have, fewer rows than the study's min_rows",
    "too-few-holders": "a cell has fewer sites than the study's min_contributors",
    "budget": "it has answered the study's max_sums questions; agree on a new study to ask more",
    "privacy-budget": "its privacy budget does not cover this question; `securefed ledger` there shows what is left",
    "other-cohort": "its data were summed before with another cohort; `approve --new-cohort` there allows it",
    "data-changed": "its table has changed since this analysis began, or its values between two parts; run it again",
    "not-installed": "it lacks that statistic, or the study's version of it; `securefed check` there says more",
    "few-differ": "some columns say the same for all but fewer people than the study's min_differing",
    "other-weights": "it answered this on the same data with another weight; `approve --new-cohort` there allows it",
    UNSCREENED: "the question does not rest on the totals that this analysis screened; use ask or open_session",
    "false-total": "an earlier total does not fit the sites' proofs of it, so the coordinator or some site is faulty",
    "rare-values": "fewer people than the study's min_differing differ from the rest in a column",
    "few-varying": "a column varies at fewer sites than the study's min_contributors",
    "extreme-value": "one person would have more of a sum than the study's max_row_share",
    "too-much": "more numbers would be released than the study's max_release_ratio allows",
    "other-model": "the model or config that it was sent is not the one that the question names",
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


def check_question(study: Study, question: Question, envelope: Envelope) -> None:
    marks, arrays = question.marks, len(sizes_of(question.layout))
    if (
        question.hash() != envelope.question
        or size_of(question.layout) > MAX_VALUES
        or question.part >= question.parts
        or question.parts > max(size_of(question.layout), 1)
        or (question.parts > 1 and question.is_checked(study))
        or question.invited != study.in_order(question.invited)
        or len(question.asked(study)) < study.min_sites
        or any(index >= arrays for index in (*marks.wide, *(constant.array for constant in marks.constants)))
        or (marks.wide and not study.models)
        or not all(abs(constant.value) >= LEAST_CONSTANT for constant in marks.constants)
    ):
        raise MessageError(f"the question from {envelope.sender!r} is malformed")


def check_parts(jobs: Sequence[Job], sender: str, *parts: Sequence[Payload]) -> None:
    if any(len(part) != len(jobs) for part in parts):
        raise MessageError(f"the message from {sender!r} has the wrong number of parts")


def check_shares(shares: Sequence[Envelope], first: Envelope, routes: Sequence[tuple[str, str]]) -> None:
    """Require the shares to be for the same question, and to follow some of these routes, once each and in order."""
    found = [(share.sender, share.recipient) for share in shares]
    is_foreign = any(share.kind != Kind.SHARE or share.question != first.question for share in shares)
    sent = set(found)
    if is_foreign or found != [route for route in routes if route in sent]:
        raise MessageError(
            f"the message from {first.sender!r} was altered: it relays shares of another sum or party", "altered"
        )
