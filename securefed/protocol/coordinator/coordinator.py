"""The `Coordinator` class. What it does in each round trip is in `stages.py`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from securefed.arithmetic.nested import flatten, layout_of, size_of
from securefed.errors import (
    CohortError,
    InputError,
    MessageError,
    ProtocolError,
    StudyError,
    out_of_step,
    quoted,
    unknown,
    whole_number,
)
from securefed.migrations.states import convert_coordinator_state, convert_saved_part
from securefed.protocol.cohort import check_cohort
from securefed.protocol.coordinator.schedules import PART_BYTES, schedule_of
from securefed.protocol.coordinator.stages import Stage, present_stage
from securefed.protocol.coordinator.state import CoordinatorState, PartState, PreparationState, SavedPart
from securefed.protocol.envelopes import Envelope, Kind
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import ANSWERS, Evidence, Lost
from securefed.protocol.question import RUN_BYTES, Question, plain_params
from securefed.protocol.study import VALUES, BaseStudy, ordered
from securefed.protocol.total import Total, total_of
from securefed.protocol.trained_models import Marks
from securefed.protocol.transports.outbox import Outbox
from securefed.protocol.watching import Finished, notify

_EVIDENCE_KEPT = 32  # an analysis makes up to five checked totals, and one analysis may run inside another


class Coordinator:
    """The party that asks for sums, relays the other parties' messages, and gets the totals. It has no decryption key.

    It runs one sum at a time, and leaves the delivery of its messages to the caller:

        requests = coordinator.ask(like)  # `like` has the shape of each site's input
        while requests:
            for name, message in requests.items():
                coordinator.receive(parties[name].receive(message))
            requests = coordinator.advance()
        coordinator.total

    Args:
        state: What `save` returned.
        part_bytes: About the most bytes that a site sends at once. A longer vector is sent in parts, which takes more
            round trips.
    """

    def __init__(
        self, study: BaseStudy, keys: PrivateKeys, *, state: bytes | None = None, part_bytes: int = PART_BYTES
    ) -> None:
        self._mailbox = Mailbox(study, keys)
        if keys.public != study.coordinator or keys.backend_secret:
            raise StudyError(
                f"these are the keys of {keys.name!r}, but a coordinator needs the keys of "
                f"{study.coordinator.name!r}, which must include no decryption key"
            )
        self.study, self.keys, self.name = study, keys, keys.name
        self.part_bytes = whole_number("part_bytes", part_bytes, 1)
        self._state = CoordinatorState(os.urandom(RUN_BYTES)) if state is None else self._restore(state)
        self._total: Total | None = None
        self._lost: set[str] = set()
        """The parties that have said that they can never answer in the sum under way."""

    def new_run(self) -> None:
        """Start a new run, whose sums may have other contributors than the sums so far.

        Do this only once the inputs have changed. Two totals of the same inputs, one of which lacks a site, can be
        subtracted to show that site's input.
        """
        self._state = CoordinatorState(os.urandom(RUN_BYTES))
        self._total = None
        self._lost = set()

    def ask(
        self,
        like: Any,
        statistic: str = VALUES,
        params: Mapping[str, Any] | None = None,
        weighted: bool = False,
        *,
        sites: Iterable[str] | None = None,
        excuse: bool = False,
        constants: bool = False,
        to_parties: Mapping[str, bytes] | None = None,
    ) -> Mapping[str, bytes]:
        """Start a sum, and return the request for each site by name. Any sum under way is given up.

        Args:
            like: A template with the shapes and structure that each site's input must have.
            sites: Ask only these sites for an input. There must be at least the study's `min_sites` of them.
            excuse: Go on without a site that refuses, rather than raise `RefusalError`. See `excused`.
            constants: Take values that cannot be summed, such as -inf, from `like`, as a study of models always does.
                Each site must have the same values in the same places.
            to_parties: If the sum is prepared: what to send to each named party alone, in the first round.
        """
        study, state = self.study, self._state
        question = Question(
            run=state.run,
            number=state.number + 1,
            statistic=str(statistic),
            params=plain_params(params or {}),
            layout=layout_of(like),
            weighted=bool(weighted),
            salt=os.urandom(16),
            invited=() if sites is None else self._invited(sites),
        )
        question = replace(question, marks=self._marks(question, like, constants))
        # If the question cannot be answered privately, this raises with the reason. A site could send only a code.
        question.mechanism(study)
        if not question.is_checked(study):  # a checked total goes back to the sites in one message, so it has one part
            question = replace(question, parts=schedule_of(study).count_parts(question, self.part_bytes))

        state.number = question.number
        state.stage = Kind.PREPARE if study.is_prepared(question.statistic) else Kind.ASK
        state.preparation = PreparationState(from_coordinator=dict(to_parties or {}))
        state.current = PartState.start(study, question, question.invited, {})
        state.other_parts = {}
        state.may_excuse = excuse
        state.excused = {}
        self._total = None
        self._lost = set()
        return self.requests

    @property
    def requests(self) -> Mapping[str, bytes]:
        """The request for each party that has not yet answered in the present round, by the party's name."""
        stage = self._stage
        if stage is None:
            return {}
        contents = {party: stage.request(party) for party in stage.silent}
        return Outbox(self._mailbox, stage.request_kind, stage.request_hash, contents, lambda: self.has_enough)

    def receive(self, message: bytes) -> None:
        """Take one party's answer. A `MessageError` changes nothing, so the right message can still be delivered."""
        envelope, relayed = self._mailbox.accept(message)
        stage = self._stage_awaiting(envelope)
        if envelope.kind == Kind.LOST:
            self._take_loss(stage, envelope)
        else:
            stage.take(envelope, relayed)
            stage.part.answered.add(envelope.sender)

    def advance(self) -> Mapping[str, bytes]:
        """Close the round, leaving out the parties that have not answered, and return the next round's requests.

        When there are none, the sum is finished and `total` has the result. If too few parties have answered, this
        raises `CohortError`, and the round stays open for late answers.
        """
        stage = self._stage
        if stage is None:
            raise ProtocolError("no sum is under way; call ask() first")
        stage.check_enough()
        stage.close()
        if self._state.current is None:
            self._finish()
        elif not self.waiting_for:  # the backend has no holders, so the next stage has no one to wait for
            return self.advance()
        return self.requests

    @property
    def total(self) -> Total:
        """The result of the latest sum, once `advance` has returned no requests."""
        if self._total is None:
            raise ProtocolError("there is no total yet; call advance() until it returns no messages")
        return self._total

    @property
    def waiting_for(self) -> tuple[str, ...]:
        """The parties that have not yet answered in the present round."""
        stage = self._stage
        return stage.silent if stage else ()

    @property
    def activity(self) -> str:
        """Which sum is under way and at which stage, for a progress report: "sum 3 (counts), uploading"."""
        stage = self._stage
        if stage is None:
            return ""
        question = stage.part.question
        part = f", part {question.part + 1} of {question.parts}" if question.parts > 1 else ""
        return f"sum {question.number} ({question.statistic}){part}, {type(stage).__name__.lower()}"

    @property
    def has_enough(self) -> bool:
        """Whether enough parties have answered for `advance` to close the present round."""
        try:
            if stage := self._stage:
                stage.check_enough()
        except CohortError:
            return False
        return True

    @property
    def excused(self) -> dict[str, str]:
        """The sites that refused the latest question and were left out of its sum, each with its refusal's code."""
        return self._state.excused

    @property
    def run(self) -> bytes:
        """The random name that all questions of the present run share."""
        return self._state.run

    @property
    def question(self) -> Question | None:
        """The question of the sum under way, or None if there is none."""
        return self._state.current.question if self._state.current else None

    def save(self) -> bytes:
        """Return the coordinator's state, sealed to its own key. Pass those bytes as `state=` to go on after a restart.

        The state holds a sum that is under way, but not the `total` of a finished sum.
        """
        return self._mailbox.save(self._state)

    def _restore(self, saved: bytes) -> CoordinatorState:
        study = self.study
        convert_earlier = partial(
            convert_coordinator_state,
            holders=study.holders,
            replies_needed=study.backend.replies_needed(len(study.sites)),
            min_sites=study.min_sites,
        )
        return self._mailbox.restore(saved, CoordinatorState, convert_earlier)

    @property
    def _stage(self) -> Stage | None:
        return present_stage(self._mailbox, self._state)

    def _invited(self, sites: Iterable[str]) -> tuple[str, ...]:
        """Check the caller's choice of sites, and return it as `Question.invited` holds it."""
        study, names = self.study, ordered("sites", sites)
        for name in names:
            if name not in study.site_names:
                raise InputError(unknown("site", name, study.site_names))
        invited = study.in_order(names)
        check_cohort(study, invited, self._state.cohort)
        return () if invited == study.site_names else invited

    def _marks(self, question: Question, like: Any, with_constants: bool) -> Marks:
        """Find the template's constants if they are wanted, and in a study of models also its wide arrays."""
        study = self.study
        template = flatten(like, question.layout) if study.models or with_constants else ()
        marks = Marks.of(template, size_of(question.layout), study.encoding(question.statistic).bound)
        return marks if study.models else Marks(constants=marks.constants)

    def _stage_awaiting(self, envelope: Envelope) -> Stage:
        """Return the present stage, or raise unless that stage is waiting for this very answer."""
        stage, sender = self._stage, envelope.sender
        if stage is None or envelope.question != stage.request_hash or sender in stage.part.answered:
            raise MessageError(f"the message from {sender!r} is replayed, or belongs to another sum", "replayed")
        if envelope.kind not in ANSWERS[stage.request_kind]:
            answers_another_stage = any(envelope.kind in kinds for kinds in ANSWERS.values())
            if answers_another_stage:
                raise MessageError(f"the message from {sender!r} is replayed or late: its round is closed", "replayed")
            raise MessageError(
                f"an unexpected {envelope.kind.name} message came from {sender!r}: it answers no request", "unexpected"
            )
        if sender not in stage.asked:
            raise MessageError(f"an answer came from {sender!r}, which was not asked in this round", "unexpected")
        return stage

    def _take_loss(self, stage: Stage, envelope: Envelope) -> None:
        """Note that a party can never answer, and raise if too few parties remain that could."""
        self._mailbox.open(envelope, Lost)
        self._lost.add(envelope.sender)
        if len(set(stage.asked) - self._lost) < stage.needed:
            raise out_of_step(f"{quoted(sorted(self._lost))} and the coordinator have different records of this sum")

    def _finish(self) -> None:
        """Put the finished parts together into the total."""
        study, state = self.study, self._state
        parts = [state.other_parts[number] for number in sorted(state.other_parts)]
        state.other_parts = {}
        questions = [part.question for part in parts]
        self._total = total_of(study, questions, parts[0].contributors or (), [part.totals or [] for part in parts])
        if questions[0].is_checked(study):
            self._keep_evidence(self._total._name, parts[0])
        notify(Finished(study, self.keys, questions[-1], self._total))

    def _keep_evidence(self, name: str, part: PartState) -> None:
        """Keep a total with its proofs, for the later questions that depend on it. Only the latest few are kept."""
        assert part.totals is not None
        proofs = [part.proofs[site] for site in self.study.in_order(part.proofs)]
        evidence = self._state.evidence
        evidence.pop(name, None)  # so that a repeated total counts as the latest
        evidence[name] = Evidence(part.question, bytes(part.totals[0]), proofs)
        self._state.evidence = dict(list(evidence.items())[-_EVIDENCE_KEPT:])

    # For a ledger, which stores each part of a long sum only when that part changes, and not in every round

    def _save_without_other_parts(self) -> bytes:
        return self._mailbox.save(replace(self._state, other_parts={}))

    def _other_parts(self) -> Iterator[tuple[bytes, Callable[[], bytes]]]:
        """Yield a name for each other part, which changes when the part is finished, and a function that saves it."""
        for part in self._state.other_parts.values():
            is_finished = part.totals is not None
            yield part.question_hash + bytes([is_finished]), partial(self._mailbox.save, SavedPart(part))

    def _restore_other_part(self, saved: bytes) -> None:
        part = self._mailbox.restore(saved, SavedPart, convert_saved_part).part
        # Another salt means that the sum has been asked anew since this part was saved.
        if self.question and self.question.salt == part.question.salt:
            self._state.other_parts[part.question.part] = part
