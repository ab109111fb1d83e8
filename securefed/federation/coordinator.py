"""The coordinator: it asks, relays and adds, and holds no decryption key."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from securefed.errors import (
    CohortError,
    InputError,
    MessageError,
    ProtocolError,
    RefusalError,
    StudyError,
    out_of_step,
    quoted,
    unknown,
    whole_number,
)
from securefed.federation import messages
from securefed.federation.envelopes import Body, Envelope, Kind
from securefed.federation.keys import PrivateKeys
from securefed.federation.layout import flatten, layout_of, size_of
from securefed.federation.mailbox import Mailbox
from securefed.federation.messages import Lost, Question, Refusal, Reply, Uploaded
from securefed.federation.models import Marks
from securefed.federation.outbox import Outbox
from securefed.federation.parts import PART_BYTES, count_parts
from securefed.federation.policy import check_cohort, check_examples
from securefed.federation.rounds import ROUNDS, Round, State
from securefed.federation.study import VALUES, Study, ordered
from securefed.federation.tally import Tally, total_of
from securefed.federation.total import Total
from securefed.federation.watching import Finished, tell


class _State(Body):
    kind = Kind.STATE
    run: bytes
    number: int = 0
    cohort: tuple[str, ...] | None = None
    current: Tally | None = None
    shelf: dict[int, Tally] = msgspec.field(default_factory=dict)
    """The other parts of a long sum: those that are finished, and those that wait to be opened."""
    excuses: bool = False
    excused: dict[str, str] = msgspec.field(default_factory=dict)

    @property
    def stage(self) -> State:
        if self.current is None:
            return State.IDLE
        return State.UPLOADING if self.current.contributors is None else State.REPLYING


class _Shelved(Body):
    kind = Kind.STATE
    tally: Tally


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
        self, study: Study, keys: PrivateKeys, *, state: bytes | None = None, part_bytes: int = PART_BYTES
    ) -> None:
        self._mailbox = Mailbox(study, keys, state)
        if keys.public != study.coordinator or keys.backend_secret:
            raise StudyError(
                f"these are the keys of {keys.name!r}; the coordinator is {study.coordinator.name!r}, "
                "and holds no decryption key"
            )
        self.study, self.keys, self.name = self._mailbox.study, keys, keys.name
        self.part_bytes = whole_number("part_bytes", part_bytes, 1)
        self.new_run()
        if state is not None:
            self._state = self._mailbox.restore(state, _State)

    def new_run(self) -> None:
        """Allow other contributors from here on. Two runs on the same data can give a site's input away."""
        self._state = _State(os.urandom(messages.RUN_BYTES))
        self._total: Total | None = None
        self._lost: set[str] = set()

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
        study, state, params = self.study, self._state, messages.plain_params(params or {})
        question = Question(state.run, state.number + 1, str(statistic), params, layout_of(like), bool(weighted))
        invited = () if sites is None else self._invited(sites)
        if study.messages > 1:
            template = flatten(like, question.layout) if study.models or constants else ()
            marks = Marks.of(template, size_of(question.layout), study.encoding(question.statistic).bound)
            marks = marks if study.models else Marks(constants=marks.constants)
            question = replace(question, salt=os.urandom(16), invited=invited, marks=marks)
        question.mechanism(study)  # so that what cannot be private is refused here, by name
        question = replace(question, parts=count_parts(study, question, self.part_bytes))
        state.current, state.shelf, state.excuses = Tally.of(study, question, invited), {}, excuse
        state.number, self._total, self._lost, state.excused = question.number, None, set(), {}
        return self.requests

    @property
    def waiting_for(self) -> tuple[str, ...]:
        """The parties that have not answered in the open round."""
        answered = self._state.current.answered if self._state.current else set()
        return tuple(name for name in self._asked if name not in answered)

    @property
    def excused(self) -> dict[str, str]:
        """The code of each site that refused the latest question and sits it out. See `ask`."""
        return self._state.excused

    @property
    def has_enough(self) -> bool:
        """Whether the open round could be closed without those who are silent."""
        if (current := self._state.current) is None:
            return True
        if self._state.stage == State.REPLYING:
            return len(current.answered) >= self._round.needed(self.study)
        try:
            self._check_contributors(current)
        except CohortError:
            return False
        return True

    @property
    def run(self) -> bytes:
        """The random name that this run's questions share."""
        return self._state.run

    @property
    def question(self) -> Question | None:
        """The question of the sum under way, if there is one."""
        return self._state.current.question if self._state.current else None

    @property
    def requests(self) -> Mapping[str, bytes]:
        """The message for each party that has not answered in the open round."""
        if (current := self._state.current) is None:
            return {}
        contents = {name: current.request(self.study, self._round.request, name) for name in self.waiting_for}
        return Outbox(self._mailbox, current.question_hash, contents, lambda: self.has_enough)

    def receive(self, message: bytes) -> None:
        """Take one answer. After a `MessageError`, the right message can still be delivered."""
        envelope, relayed = self._mailbox.accept(message)
        study, current, sender = self.study, self._state.current, envelope.sender
        if current is None or envelope.question != current.question_hash or sender in current.answered:
            raise MessageError(f"the message from {sender!r} is replayed, or is of another sum", "replayed")
        if envelope.kind not in self._round.answers:
            if any(envelope.kind in other.answers for other in ROUNDS.values()):
                raise MessageError(f"the message from {sender!r} is replayed or late: its round is closed", "replayed")
            raise MessageError(f"an unexpected {envelope.kind.name} came from {sender!r}", "unexpected")
        if sender not in self._asked:
            raise MessageError(f"{sender!r} was not asked", "unexpected")
        routes = [(sender, holder) for holder in study.holders] if envelope.kind == Kind.UPLOAD else []
        messages.check_shares(study, relayed, envelope, routes)
        match envelope.kind:
            case Kind.UPLOAD:
                upload = self._mailbox.open(envelope, Uploaded)
                if current.answers.get(sender, upload.answer) == upload.answer:
                    current.add_upload(study, envelope, upload, relayed)
                else:  # it was restored from a backup between two parts, and has answered anew
                    self.excused[sender] = messages.NO_INPUT
            case Kind.REPLY:
                current.add_reply(study, sender, self._mailbox.open(envelope, Reply).replies)
            case Kind.REFUSAL:
                self._take_refusal(envelope)
            case _:
                self._take_loss(envelope)
                return
        current.answered.add(sender)

    def advance(self) -> Mapping[str, bytes]:
        """Close the round without those who are silent. Return the next messages, or none when done.

        After a `CohortError` the round stays open for late answers.
        """
        if (current := self._state.current) is None:
            raise ProtocolError("no sum is under way; call ask() first")
        {State.UPLOADING: self._close_uploads, State.REPLYING: self._close_replies}[self._state.stage](current)
        return self.advance() if self._state.current and not self.waiting_for else self.requests

    @property
    def total(self) -> Total:
        """The result, once `advance` has returned no messages."""
        if self._total is None:
            raise ProtocolError("there is no total yet; call advance() until it returns no messages")
        return self._total

    def save(self) -> bytes:
        """Return what `state=` needs to go on, sealed to the coordinator's key. A finished total is not kept."""
        return self._mailbox.save(self._state)

    def _save_without_shelf(self) -> bytes:
        """With the two methods below, this lets a ledger store each part of a long sum once, and not in every round."""
        return self._mailbox.save(replace(self._state, shelf={}))

    def _shelved(self) -> Iterator[tuple[bytes, Callable[[], bytes]]]:
        for tally in self._state.shelf.values():
            name = tally.question_hash + bytes([tally.totals is not None])
            yield name, lambda tally=tally: self._mailbox.save(_Shelved(tally))  # type: ignore[misc]

    def _shelve(self, saved: bytes) -> None:
        tally = self._mailbox.restore(saved, _Shelved).tally
        self._state.shelf[tally.question.part] = tally

    @property
    def _round(self) -> Round:
        return ROUNDS[self._state.stage]

    @property
    def _asked(self) -> tuple[str, ...]:
        current = self._state.current
        return (current and current.contributors is None and current.asked) or self._round.asked(self.study)

    def _invited(self, sites: Iterable[str]) -> tuple[str, ...]:
        study, names = self.study, ordered("sites", sites)
        if strangers := [name for name in names if name not in study.site_names]:
            raise InputError(unknown("site", strangers[0], study.site_names))
        check_cohort(study, invited := study.in_order(names), self._state.cohort)
        return () if invited == study.site_names else invited

    def _check_contributors(self, current: Tally) -> tuple[str, ...]:
        study, contributors = self.study, self.study.in_order(current.notes)
        if current.question.part and self._state.cohort and (missing := set(self._state.cohort) - set(contributors)):
            raise CohortError(
                f"no input from {quoted(sorted(missing))} for part {current.question.part + 1} of "
                f"{current.question.parts}, and earlier totals hold theirs; wait for them"
            )
        check_cohort(study, contributors, self._state.cohort)
        check_examples(study, contributors, current.idle)
        study.backend.check_cohort(current.question.jobs(study)[0], contributors)
        return contributors

    def _close_uploads(self, current: Tally) -> None:
        state, question, contributors = self._state, current.question, self._check_contributors(current)
        current.contributors, current.answered = contributors, set()
        if self.study.backend.holders_unmask and question.part and contributors != current.asked:
            # Nothing has been opened, so the sum can start again without the sites that left between two parts.
            state.number, state.shelf = state.number + 1, {}
            again = replace(question, number=state.number, repeats=question.repeats or question.number, part=0)
            state.current = Tally.of(self.study, again, contributors, current)
        elif self.study.backend.holders_unmask and not question.is_last_part:
            state.shelf[question.part], state.current = current, self._next_part(current)
        else:
            state.cohort = contributors
            if self.study.backend.holders_unmask and question.part:
                state.shelf[question.part], state.current = current, state.shelf.pop(0)

    def _close_replies(self, current: Tally) -> None:
        if len(current.answered) < (needed := self._round.needed(self.study)):
            raise CohortError(
                f"no reply from {quoted(self.waiting_for)}: the sum needs a threshold of {needed} holders and has "
                f"{len(current.answered)}; wait for them, or ask again"
            )
        state, question = self._state, current.question
        shelf, state.current, state.shelf = state.shelf, None, {}
        shelf[question.part] = current.finished(self.study)
        if not question.is_last_part:
            state.current, state.shelf = shelf.pop(question.part + 1, None) or self._next_part(current), shelf
            return
        self._total = total_of(self.study, [shelf[part] for part in range(question.parts)])
        tell(Finished(self.study, self.keys, question, self._total))

    def _next_part(self, current: Tally) -> Tally:
        question = replace(current.question, part=current.question.part + 1)
        return Tally.of(self.study, question, current.contributors or (), current)

    def _take_loss(self, envelope: Envelope) -> None:
        self._mailbox.open(envelope, Lost)
        self._lost.add(envelope.sender)
        if len(set(self._asked) - self._lost) < self._round.needed(self.study):
            raise out_of_step(f"{quoted(sorted(self._lost))} and the coordinator have different records of this sum")

    def _take_refusal(self, envelope: Envelope) -> None:
        code = self._mailbox.open(envelope, Refusal).code
        # Going on without a site whose data are faulty would hide the fault, unless the caller looks at `excused`.
        if code != messages.NO_INPUT and not self._state.excuses:
            self._state.current, self._state.shelf = None, {}
            raise refusal_of(envelope.sender, code)
        self.excused[envelope.sender] = code


def refusal_of(site: str, code: str) -> RefusalError:
    return RefusalError(f"site {site!r} refused: {messages.REFUSALS[code]}", code, site)
