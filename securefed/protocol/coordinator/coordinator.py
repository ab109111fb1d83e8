"""The coordinator: it asks, relays and adds, and holds no decryption key. `stages.py` has what it does in each trip."""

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
from securefed.migrations import states as earlier_states
from securefed.protocol.cohort import check_cohort
from securefed.protocol.coordinator.schedules import PART_BYTES, schedule_of
from securefed.protocol.coordinator.stages import STAGES, Stage
from securefed.protocol.coordinator.state import CoordinatorState, ShelvedPart, Tally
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

_EVIDENCE_KEPT = 32  # an analysis adds up to five, and one may run inside another


class Coordinator:
    """Runs one sum at a time:

    requests = coordinator.ask(like)
    while requests:
        for name, message in requests.items():
            coordinator.receive(parties[name].receive(message))
        requests = coordinator.advance()
    coordinator.total

    Args:
        state: What `save` returned.
        part_bytes: About the most that a site sends at once. A longer vector goes in parts, which take more rounds.
    """

    def __init__(
        self, study: BaseStudy, keys: PrivateKeys, *, state: bytes | None = None, part_bytes: int = PART_BYTES
    ) -> None:
        self._mailbox = Mailbox(study, keys)
        if keys.public != study.coordinator or keys.backend_secret:
            raise StudyError(
                f"these are the keys of {keys.name!r}; the coordinator is {study.coordinator.name!r}, "
                "and holds no decryption key"
            )
        self.study, self.keys, self.name = study, keys, keys.name
        self.part_bytes = whole_number("part_bytes", part_bytes, 1)
        self._state = CoordinatorState(os.urandom(RUN_BYTES))
        self._total: Total | None = None
        self._lost: set[str] = set()
        if state is not None:
            replies_needed = study.backend.replies_needed(len(study.sites))
            upgrade = partial(earlier_states.of_coordinator, study.holders, replies_needed, study.min_sites)
            self._state = self._mailbox.restore(state, CoordinatorState, upgrade)

    def new_run(self) -> None:
        """Allow other contributors from here on. Two runs on the same data can give a site's input away."""
        self._state = CoordinatorState(os.urandom(RUN_BYTES))
        self._total, self._lost = None, set()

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
    ) -> Mapping[str, bytes]:
        """Start a sum of inputs shaped `like`, giving up any under way. Return a message for each site.

        Args:
            sites: Ask only these for an input. They must be at least the study's `min_sites`.
            excuse: Let a site that refuses sit the sum out, in place of raising `RefusalError`.
            constants: Take values such as -inf from `like`, as a study of models always does. Sites must have them too.
        """
        study, state = self.study, self._state
        question = Question(
            state.run,
            state.number + 1,
            str(statistic),
            plain_params(params or {}),
            layout_of(like),
            bool(weighted),
            salt=os.urandom(16),
            invited=() if sites is None else self._invited(sites),
        )
        question = replace(question, marks=self._marks(question, like, constants))
        question.mechanism(study)  # so that what cannot be private is refused here, by name
        if not question.is_checked(study):  # a total that sites check goes back to them in one message
            question = replace(question, parts=schedule_of(study).count_parts(question, self.part_bytes))
        state.current, state.stage, state.shelf = Tally.of(study, question, question.invited, {}), Kind.ASK, {}
        state.number, state.excuses, state.excused = question.number, excuse, {}
        self._total, self._lost = None, set()
        return self.requests

    @property
    def requests(self) -> Mapping[str, bytes]:
        """The message for each party that has not answered in the open round."""
        if (stage := self._stage) is None:
            return {}
        contents = {party: stage.request(party) for party in stage.silent}
        return Outbox(self._mailbox, stage.request_kind, stage.tally.question_hash, contents, lambda: self.has_enough)

    def receive(self, message: bytes) -> None:
        """Take one answer. After a `MessageError`, the right message can still be delivered."""
        envelope, relayed = self._mailbox.accept(message)
        stage, sender = self._stage, envelope.sender
        if stage is None or envelope.question != stage.tally.question_hash or sender in stage.tally.answered:
            raise MessageError(f"the message from {sender!r} is replayed, or is of another sum", "replayed")
        if envelope.kind not in ANSWERS[stage.request_kind]:
            if any(envelope.kind in answers for answers in ANSWERS.values()):
                raise MessageError(f"the message from {sender!r} is replayed or late: its round is closed", "replayed")
            raise MessageError(f"an unexpected {envelope.kind.name} came from {sender!r}", "unexpected")
        if sender not in stage.asked:
            raise MessageError(f"{sender!r} was not asked", "unexpected")
        if envelope.kind == Kind.LOST:
            self._take_loss(stage, envelope)
        else:
            stage.take(envelope, relayed)
            stage.tally.answered.add(sender)

    def advance(self) -> Mapping[str, bytes]:
        """Close the round without those who are silent. Return the next messages, or none when done.

        After a `CohortError` the round stays open for late answers.
        """
        if (stage := self._stage) is None:
            raise ProtocolError("no sum is under way; call ask() first")
        stage.check_enough()
        stage.close()
        if self._state.current is None:
            self._finish()
        elif not self.waiting_for:  # the backend has no holders
            return self.advance()
        return self.requests

    @property
    def total(self) -> Total:
        """The result, once `advance` has returned no messages."""
        if self._total is None:
            raise ProtocolError("there is no total yet; call advance() until it returns no messages")
        return self._total

    @property
    def waiting_for(self) -> tuple[str, ...]:
        """The parties that have not answered in the open round."""
        return stage.silent if (stage := self._stage) else ()

    @property
    def has_enough(self) -> bool:
        """Whether the open round could be closed without those who are silent."""
        try:
            if stage := self._stage:
                stage.check_enough()
        except CohortError:
            return False
        return True

    @property
    def excused(self) -> dict[str, str]:
        """The code of each site that refused the latest question and sits it out. See `ask`."""
        return self._state.excused

    @property
    def run(self) -> bytes:
        """The random name that this run's questions share."""
        return self._state.run

    @property
    def question(self) -> Question | None:
        """The question of the sum under way, if there is one."""
        return self._state.current.question if self._state.current else None

    def save(self) -> bytes:
        """Return what `state=` needs to go on, sealed to the coordinator's key. A finished total is not kept."""
        return self._mailbox.save(self._state)

    def _save_without_shelf(self) -> bytes:
        """With the two methods below, this lets a ledger store each part of a long sum once, and not in every round."""
        return self._mailbox.save(replace(self._state, shelf={}))

    def _shelved(self) -> Iterator[tuple[bytes, Callable[[], bytes]]]:
        for tally in self._state.shelf.values():
            name = tally.question_hash + bytes([tally.totals is not None])
            yield name, lambda tally=tally: self._mailbox.save(ShelvedPart(tally))  # type: ignore[misc]

    def _shelve(self, saved: bytes) -> None:
        tally = self._mailbox.restore(saved, ShelvedPart, earlier_states.of_shelved_part).tally
        if self.question and self.question.salt == tally.question.salt:  # else the sum has been asked anew
            self._state.shelf[tally.question.part] = tally

    @property
    def _stage(self) -> Stage | None:
        state = self._state
        return STAGES[state.stage](self._mailbox, state, state.current) if state.current else None

    def _invited(self, sites: Iterable[str]) -> tuple[str, ...]:
        study, names = self.study, ordered("sites", sites)
        if strangers := [name for name in names if name not in study.site_names]:
            raise InputError(unknown("site", strangers[0], study.site_names))
        check_cohort(study, invited := study.in_order(names), self._state.cohort)
        return () if invited == study.site_names else invited

    def _marks(self, question: Question, like: Any, with_constants: bool) -> Marks:
        study = self.study
        template = flatten(like, question.layout) if study.models or with_constants else ()
        marks = Marks.of(template, size_of(question.layout), study.encoding(question.statistic).bound)
        return marks if study.models else Marks(constants=marks.constants)

    def _take_loss(self, stage: Stage, envelope: Envelope) -> None:
        self._mailbox.open(envelope, Lost)
        self._lost.add(envelope.sender)
        if len(set(stage.asked) - self._lost) < stage.needed:
            raise out_of_step(f"{quoted(sorted(self._lost))} and the coordinator have different records of this sum")

    def _finish(self) -> None:
        study, state = self.study, self._state
        parts, state.shelf = [tally for _, tally in sorted(state.shelf.items())], {}
        first, totals = parts[0], [part.totals or [] for part in parts]
        self._total = total_of(study, [part.question for part in parts], first.contributors or (), totals)
        if first.question.is_checked(study):
            proofs = [first.proofs[site] for site in study.in_order(first.proofs)]
            state.evidence.pop(self._total._name, None)
            state.evidence[self._total._name] = Evidence(first.question, bytes(totals[0][0]), proofs)
            state.evidence = dict(list(state.evidence.items())[-_EVIDENCE_KEPT:])
        notify(Finished(study, self.keys, parts[-1].question, self._total))
