"""Works out what each party can open of an analysis of linked tables, by trying each party's own keys."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import numpy as np

from securefed.analysis.linked.plan import MomentPlan
from securefed.analysis.linked.questions import Moments, Multiplying
from securefed.array_types import Flags
from securefed.audit.observing import ObservedSum
from securefed.errors import MessageError
from securefed.forking import cached_property
from securefed.multiplication.ring import Residues
from securefed.protocol import messages, preparation
from securefed.protocol.envelopes import split
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Parcel, Prepare, Prepared
from securefed.protocol.question import Question
from securefed.tables.questions import MATCHING, MOMENTS, MULTIPLICATION
from securefed.tables.study import Study
from securefed.tables.table import Table


@dataclass(frozen=True, repr=False)
class Piece:
    """Some bytes that one party has sent, without their encryption."""

    name: str
    """Describes the piece in a finding."""
    sender: str
    readers: tuple[str, ...]
    """The other parties that can open it."""
    data: bytes
    round: int = 0


class OpenedQuestion:
    """One question, with every envelope and parcel opened.

    Attributes:
        from_coordinator: What the coordinator itself sent to the parties while they prepared the sum.
        envelopes: The bodies of the messages of the sum itself.
    """

    _question: Question

    def __init__(self, observed: ObservedSum) -> None:
        self.observed, self.statistic = observed, observed.statistic
        self._mailboxes = {name: Mailbox(observed.study, keys) for name, keys in observed.keys.items()}
        self.parcels: list[Piece] = []
        self.from_coordinator: list[Piece] = []
        self.envelopes = list(self._open_sum())
        self._open_preparation()

    @property
    def pieces(self) -> list[Piece]:
        return [*self.parcels, *self.from_coordinator, *self.envelopes]

    @property
    def total(self) -> Residues:
        """The sum of the sites' residues, which has not been reduced."""
        return np.asarray(self.observed.total.value, np.int32)

    def parcel(self, sender: str, number: int, reader: str) -> bytes:
        """Return what `sender` sent in this round and `reader` knows, or no bytes."""
        sent = (piece for piece in self.parcels if (piece.sender, piece.round) == (sender, number))
        return next((piece.data for piece in sent if reader in (sender, *piece.readers)), b"")

    def seed_of(self, party: str, other: str) -> bytes:
        """Return the seed that `party` shares with `other`, derived from the keys of `party` alone."""
        return preparation.open_round(self._mailboxes[party], Prepare(self._question, 0, []), b"").seed_with(other)

    def _open_sum(self) -> Iterator[Piece]:
        for record in self.observed.transcript:
            for envelope in split(self.observed.study, record.data):
                if envelope.recipient == record.recipient:  # a relayed envelope is opened where it arrives
                    name = f"the {envelope.kind.name} of {envelope.sender!r} for {self.statistic!r}"
                    body = bytes(self._mailboxes[envelope.recipient].authenticate(envelope))
                    yield Piece(name, envelope.sender, (envelope.recipient,), body)

    def _open_preparation(self) -> None:
        number = 0
        for record in self.observed.preparation:  # each request is followed by its answer
            envelope, *_ = split(self.observed.study, record.data)
            body = self._mailboxes[record.recipient].open(envelope, messages.BODIES[envelope.kind])
            if isinstance(body, Prepare):
                self._question, number = body.question, body.round
                if body.from_coordinator:
                    name = f"what the coordinator sent with {self.statistic!r}"
                    piece = Piece(name, record.sender, (record.recipient,), body.from_coordinator, number)
                    self.from_coordinator.append(piece)
            elif isinstance(body, Prepared):
                self.parcels += [self._open_parcel(parcel, number) for parcel in body.parcels]

    def _open_parcel(self, parcel: Parcel, number: int) -> Piece:
        """Let every party try every sealed key of the parcel, whoever that key is addressed to."""
        contents = {}
        for party, mailbox in self._mailboxes.items():
            for sealed_key in parcel.keys.values():
                request = Prepare(
                    self._question, number + 1, [Parcel(parcel.sender, {party: sealed_key}, parcel.sealed)]
                )
                with suppress(MessageError):
                    contents[party] = preparation.open_round(mailbox, request, b"").received[parcel.sender]
        name = f"the parcel of {parcel.sender!r} in round {number} of {self.statistic!r}"
        readers = tuple(party for party in contents if party != parcel.sender)
        return Piece(name, parcel.sender, readers, next(iter(contents.values()), b""), number)


class LinkedAnalysis:
    """The questions of one analysis, of which the first is the matching."""

    def __init__(self, sums: Sequence[ObservedSum]) -> None:
        self.questions = list(map(OpenedQuestion, sums))
        self.matching = self.questions[0]
        self.study = Study.of(sums[0].study)
        assert self.study.key_holder is not None
        self.coordinator, self.dealer = self.study.coordinator.name, self.study.key_holder.name
        self.sites = self.study.site_names
        self.tables: Mapping[str, Table] = sums[0].linked_tables

    def asked(self, statistic: str) -> list[OpenedQuestion]:
        return [question for question in self.questions if question.statistic == statistic]

    @property
    def pieces(self) -> list[Piece]:
        return [piece for question in self.questions for piece in question.pieces]

    @property
    def has_multiplied(self) -> bool:
        """An analysis stops after the matching if a disclosure rule refuses it."""
        return bool(self.asked(MULTIPLICATION))

    @cached_property
    def plan(self) -> MomentPlan:
        return msgspec.convert(self.asked(MULTIPLICATION)[0].observed.params, Multiplying).plan

    def opened_moments(self) -> Iterator[tuple[Flags, Residues]]:
        """For each opening, yield which cells it opened, and their sums."""
        for question in self.asked(MOMENTS):
            opening = msgspec.convert(question.observed.params, Moments).opening
            yield opening.marks(self.plan.cells), self.plan.ring.reduced(question.total)


def sums_by_analysis(sums: Sequence[ObservedSum]) -> list[list[ObservedSum]]:
    """Group the sums of linked tables. Each matching starts a new analysis in its run."""
    analyses: list[list[ObservedSum]] = []
    latest: dict[bytes, list[ObservedSum]] = {}
    for observed in sums:
        if observed.statistic == MATCHING or observed.run not in latest:
            latest[observed.run] = []
            analyses.append(latest[observed.run])
        latest[observed.run].append(observed)
    return analyses
