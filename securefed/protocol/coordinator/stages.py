"""The stages through which the coordinator takes a sum, from top to bottom.

    Uploading    each site sends its protected input
    Confirming   only if a site is absent, and once in a run: the holders confirm the list of contributors to each other
    Opening      the holders reply, and the total comes out

Each is one trip. `flows.py` says in which order the parts of a long vector take them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from securefed.arithmetic.integers import Buffer
from securefed.crypto.pairs import TAG_BYTES
from securefed.errors import CohortError, MessageError, ProtocolError, quoted
from securefed.protocol import evidence, messages
from securefed.protocol.cohort import check_cohort, check_examples
from securefed.protocol.confirmations import is_confirmation_needed, tags_for
from securefed.protocol.coordinator.schedules import schedule_of
from securefed.protocol.coordinator.state import CoordinatorState, Tally
from securefed.protocol.envelopes import Body, Envelope, Kind
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Ask, Collect, Confirm, Confirmed, Refusal, Reply, Uploaded
from securefed.protocol.refusals import NO_EXAMPLES, NO_INPUT, known_code, refusal_of

Contents = tuple[Body, Sequence[Buffer]]
"""A request's body, and the envelopes that are relayed with it."""


class Stage(ABC):
    """One trip: whom the coordinator asks, what it does with their answers, and what comes next."""

    request_kind: ClassVar[Kind]

    def __init__(self, mailbox: Mailbox, state: CoordinatorState, tally: Tally) -> None:
        self._mailbox, self._study, self._state, self.tally = mailbox, mailbox.study, state, tally
        self._schedule = schedule_of(self._study)

    @property
    @abstractmethod
    def asked(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def needed(self) -> int:
        """How many of those asked must answer."""

    @abstractmethod
    def request(self, party: str) -> Contents: ...

    @abstractmethod
    def take(self, envelope: Envelope, relayed: list[Envelope]) -> None:
        """Record one answer, or raise `MessageError` and change nothing."""

    @abstractmethod
    def check_enough(self) -> None:
        """Raise `CohortError` unless the stage could be closed without those who are silent."""

    @abstractmethod
    def close(self) -> None:
        """Move the state on to the next stage."""

    @property
    def silent(self) -> tuple[str, ...]:
        return tuple(party for party in self.asked if party not in self.tally.answered)

    def _go_on(self, stage: type[Stage], tally: Tally) -> None:
        tally.answered = set()
        self._state.stage, self._state.current = stage.request_kind, tally

    def _go_on_with_part(self, tally: Tally) -> None:
        if tally.contributors is None:
            self._go_on(Uploading, tally)
            return
        self._state.cohort = tally.contributors
        is_confirmed = len(self._state.confirmations) >= self._study.quorum
        if is_confirmation_needed(self._study, tally.question, tally.contributors) and not is_confirmed:
            self._go_on(Confirming, tally)
        else:
            self._go_on(Opening, tally)


class Uploading(Stage):
    request_kind = Kind.ASK

    @property
    def asked(self) -> tuple[str, ...]:
        return self.tally.asked or self._study.site_names

    @property
    def needed(self) -> int:
        return self._study.min_sites

    def request(self, party: str) -> Contents:
        question, state = self.tally.question, self._state
        if (earlier := state.evidence.get(question.rests_on)) is None:
            return Ask(question), []
        own = evidence.for_site(earlier, self._study.site_names.index(party))
        return Ask(question, own, state.secrets.get(party, b"")), []

    def take(self, envelope: Envelope, relayed: list[Envelope]) -> None:
        site = envelope.sender
        if envelope.kind == Kind.REFUSAL:
            self._take_refusal(site, known_code(self._mailbox.open(envelope, Refusal).code, self._study.refusals))
            return
        self._check_shares(envelope, relayed)
        upload = self._mailbox.open(envelope, Uploaded)
        if self.tally.answers.get(site, upload.answer) != upload.answer:
            # It was restored from a backup between two parts, and has answered anew.
            self._state.excused[site] = NO_INPUT
            return
        messages.check_one_per_job(self.tally.question.jobs(self._study), site, upload.summands, upload.notes)
        try:
            self.tally.add_summands(self._study, self._schedule.for_backend(upload.summands))
        except ProtocolError as error:
            raise MessageError(f"the upload of site {site!r} is malformed: {error}") from None
        self.tally.keep_upload(envelope, upload, relayed)
        if upload.secrets and site == self._study.dealer:
            self._state.secrets = upload.secrets

    def check_enough(self) -> None:
        study, question, cohort = self._study, self.tally.question, self._state.cohort
        contributors = study.in_order(self.tally.notes)
        if question.part and cohort and (missing := set(cohort) - set(contributors)):
            raise CohortError(
                f"no input from {quoted(sorted(missing))} for part {question.part + 1} of {question.parts}, and "
                "earlier totals hold theirs; wait for them"
            )
        emptied = [site for site, code in self._state.excused.items() if code == NO_EXAMPLES]
        if emptied and len(contributors) < study.min_sites:
            raise CohortError(
                f"too few sites: {quoted(emptied)} had examples in an earlier round and has none now, which counts as "
                f"absent, and {study.min_sites} of {len(study.sites)} must contribute; lower min_sites"
            )
        check_cohort(study, contributors, cohort)
        check_examples(study, contributors, self.tally.idle)
        study.backend.check_cohort(question.jobs(study)[0], contributors)

    def close(self) -> None:
        self.tally.contributors = self._study.in_order(self.tally.notes)
        self._go_on_with_part(self._schedule.after_uploads(self._state, self.tally))

    def _check_shares(self, envelope: Envelope, shares: list[Envelope]) -> None:
        site = envelope.sender
        holders = [holder for holder in self._study.holders if holder != site or not self._study.sites_keep_own_share]
        messages.check_shares(shares, envelope, [(site, holder) for holder in holders])
        if len(shares) < len(holders) and not self._study.needs_every_reply:
            raise MessageError(f"the upload of site {site!r} is malformed: it lacks a holder's share")

    def _take_refusal(self, site: str, code: str) -> None:
        # Going on without a site whose data are faulty would hide the fault, unless the caller looks at `excused`.
        if code not in (NO_INPUT, NO_EXAMPLES) and not self._state.excuses:
            self._state.current, self._state.shelf = None, {}
            raise refusal_of(site, code, self._study.refusals)
        self._state.excused[site] = code


class Confirming(Stage):
    request_kind = Kind.CONFIRM

    @property
    def asked(self) -> tuple[str, ...]:
        return self._study.holders

    @property
    def needed(self) -> int:
        return self._study.quorum

    def request(self, party: str) -> Contents:
        return Confirm(self.tally.question, self.tally.contributors or ()), []

    def take(self, envelope: Envelope, relayed: list[Envelope]) -> None:
        tags = self._mailbox.open(envelope, Confirmed).tags
        if len(tags) != TAG_BYTES * len(self._study.holders):
            raise MessageError(f"the confirmation of {envelope.sender!r} is malformed")
        self._state.confirmations[envelope.sender] = tags

    def check_enough(self) -> None:
        if (confirmed := len(self._state.confirmations)) < self.needed:
            raise CohortError(
                f"no answer from {quoted(self.silent)}: with a site absent, {self.needed} holders must confirm who "
                f"contributed, and {confirmed} have; wait for them"
            )

    def close(self) -> None:
        self._go_on(Opening, self.tally)


class Opening(Stage):
    request_kind = Kind.COLLECT

    @property
    def asked(self) -> tuple[str, ...]:
        return self._study.holders

    @property
    def needed(self) -> int:
        return self._study.backend.replies_needed(len(self._study.sites))

    def request(self, party: str) -> Contents:
        tally, contributors = self.tally, self.tally.contributors or ()
        body = Collect(
            tally.question,
            contributors,
            self._schedule.for_holders(tally.summed or []),
            tally.stamps.get(party, b""),
            tags_for(self._study, party, self._state.confirmations),
        )
        held = tally.shares.get(party, {})
        return body, [held[dealer] for dealer in contributors if dealer in held]

    def take(self, envelope: Envelope, relayed: list[Envelope]) -> None:
        self.tally.add_reply(self._study, envelope.sender, self._mailbox.open(envelope, Reply).replies)

    def check_enough(self) -> None:
        if (replies := len(self.tally.answered)) < self.needed:
            raise CohortError(
                f"no reply from {quoted(self.silent)}: the sum needs a threshold of {self.needed} holders and has "
                f"{replies}; wait for them, or ask again"
            )

    def close(self) -> None:
        """After the last part no sum is under way, and all its parts lie finished on the shelf."""
        state, question = self._state, self.tally.question
        state.current = None  # replies that do not fit together end the sum
        state.shelf[question.part] = self.tally.finished(self._study)
        if not question.is_last_part:
            self._go_on_with_part(self._schedule.after_opening(state, self.tally))


STAGES: dict[Kind, type[Stage]] = {stage.request_kind: stage for stage in (Uploading, Confirming, Opening)}
