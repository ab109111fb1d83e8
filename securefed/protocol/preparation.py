"""The rounds that come before some sums, in which the sites and the key holder compute the sites' inputs together.

In each round the coordinator brings every party the parcels that were sent to it, and takes new parcels away. It can
read none of them. When a round brings no new parcel, the preparation is over, and the sum itself begins.

A parcel is encrypted once under a key of its own, and that key is sealed to each recipient. So a parcel for several
sites is uploaded only once. Each recipient knows the key, and so could forge the parcel with the coordinator's help.
Preparation is therefore only for parties that follow the protocol.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from securefed.crypto.pairs import PairKey
from securefed.errors import MessageError, StudyError
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Parcel, Prepare
from securefed.protocol.question import Question, packed

_KEY_BYTES = 32


@dataclass(repr=False)
class Round:
    """One party's view of one round."""

    question: Question
    number: int
    """Counts the rounds of this question from 0."""
    received: dict[str, bytes]
    """What was sent to this party in the round before, by sender. Round 0 has only what the coordinator has sent."""
    workspace: bytes
    """Whatever the party wants to keep until the run ends. It may replace these bytes."""
    seed_with: Callable[[str], bytes]
    """Returns a seed that only this party and the named party have. It is the same in all rounds of one question."""
    sent: list[tuple[tuple[str, ...], bytes]] = field(default_factory=list)

    def send(self, recipients: Sequence[str], contents: bytes) -> None:
        """Send a parcel, which arrives in the next round. A party may send each other party one parcel in a round."""
        self.sent.append((tuple(recipients), contents))


@runtime_checkable
class Preparer(Protocol):
    """What a site's data, or the key holder, must provide in a study whose sums are prepared."""

    def prepare(self, this_round: Round) -> None:
        """Play one round. Raise to refuse the question."""


def as_preparer(source: object) -> Preparer:
    if not isinstance(source, Preparer):
        raise StudyError("this party cannot prepare the study's sums; make it with securefed.deploy.participant")
    return source


def open_round(mailbox: Mailbox, request: Prepare, workspace: bytes) -> Round:
    """Open a request's parcels, or raise unless each was sent to this party in the round before."""
    study, question_hash = mailbox.study, request.question.hash()
    received = {study.coordinator.name: request.from_coordinator} if request.from_coordinator else {}
    for parcel in request.parcels:
        contents = None
        if parcel.sender in study.numbers and parcel.sender not in received:
            label = _label(study.hash, question_hash, request.round - 1, parcel.sender)
            key = mailbox.pair_key(parcel.sender).open(parcel.keys.get(mailbox.name, b""), label)
            contents = None if key is None else PairKey(bytes(key), []).open(memoryview(parcel.sealed), label)
        if contents is None:
            raise MessageError(
                "the coordinator has relayed a parcel that was altered, or belongs to another round or party", "altered"
            )
        received[parcel.sender] = bytes(contents)

    def seed_with(party: str) -> bytes:
        return mailbox.pair_key(party).digest(b"preparation" + study.hash + question_hash)

    return Round(request.question, request.round, received, workspace, seed_with)


def seal_parcels(mailbox: Mailbox, played: Round) -> list[Parcel]:
    """Seal what the party has sent in a round."""
    label = _label(mailbox.study.hash, played.question.hash(), played.number, mailbox.name)
    parcels = []
    for recipients, contents in played.sent:
        key = os.urandom(_KEY_BYTES)
        keys = {name: b"".join(mailbox.pair_key(name).seal([key], label)) for name in recipients}
        parcels.append(Parcel(mailbox.name, keys, b"".join(PairKey(key, []).seal([contents], label))))
    return parcels


def _label(study_hash: bytes, question_hash: bytes, number: int, sender: str) -> bytes:
    return packed(["securefed parcel", study_hash, question_hash, number, sender])
