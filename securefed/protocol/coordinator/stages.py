"""The stages through which the coordinator takes a sum. Each stage is one round trip of messages.

    Preparing    The sites and the key holder send each other parcels, round after round.
        |        Only a study with a dealer needs this.
    Uploading    Each site sends its protected input.
        |
    Confirming   The holders confirm the list of contributors to each other.
        |        This is needed only if a site is absent, and only once in a run.
    Opening      The holders reply, and the coordinator computes the total.

Each stage's `close` moves the sum on to the next stage. A long vector goes through the stages part by part, in the
order that `schedules.py` gives.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, NoReturn

from securefed.crypto.pairs import TAG_BYTES
from securefed.errors import CohortError, MessageError, ProtocolError, quoted
from securefed.protocol import evidence, messages
from securefed.protocol.cohort import check_cohort, check_examples
from securefed.protocol.confirmations import is_confirmation_needed, tags_for
from securefed.protocol.coordinator.schedules import schedule_of
from securefed.protocol.coordinator.state import CoordinatorState, PartState, PreparationState
from securefed.protocol.envelopes import Envelope, Kind
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Ask, Collect, Confirm, Confirmed, Prepare, Prepared, Refusal, Reply, Uploaded
from securefed.protocol.refusals import NO_EXAMPLES, NO_INPUT, known_code, refusal_of
from securefed.protocol.transports.outbox import RequestContents


class Stage(ABC):
    """One round trip: whom the coordinator asks, what it does with their answers, and which stage follows.

    A stage keeps no state of its own. It reads and changes the coordinator's state, so a sum can be saved at any time.
    """

    request_kind: ClassVar[Kind]

    def __init__(self, mailbox: Mailbox, state: CoordinatorState, part: PartState) -> None:
        self.part = part
        self._mailbox = mailbox
        self._study = mailbox.study
        self._state = state
        self._schedule = schedule_of(self._study)

    @property
    @abstractmethod
    def asked(self) -> tuple[str, ...]:
        """The parties that get a request."""

    @property
    @abstractmethod
    def needed(self) -> int:
        """How many of those parties must answer."""

    @abstractmethod
    def request(self, party: str) -> RequestContents:
        """Return what to send to one party."""

    @abstractmethod
    def take(self, envelope: Envelope, relayed: list[Envelope]) -> None:
        """Record one party's answer. If the answer is invalid, raise `MessageError` and change nothing."""

    @abstractmethod
    def check_enough(self) -> None:
        """Raise `CohortError` unless the stage could be closed now, without the parties that have not answered."""

    @abstractmethod
    def close(self) -> None:
        """Move the coordinator's state on to the next stage."""

    @property
    def request_hash(self) -> bytes:
        """The hash that the envelopes of this stage's requests and answers carry."""
        return self.part.question_hash

    @property
    def silent(self) -> tuple[str, ...]:
        """The parties that were asked and have not answered."""
        return tuple(party for party in self.asked if party not in self.part.answered)

    def _give_up(self, party: str, code: str) -> NoReturn:
        """End the sum, because a party has refused it."""
        self._state.current = None
        self._state.other_parts = {}
        self._state.preparation = PreparationState()
        reasons = self._study.refusals
        raise refusal_of(party, known_code(code, reasons), reasons)

    def _enter(self, stage: type[Stage], part: PartState) -> None:
        part.answered = set()
        self._state.stage = stage.request_kind
        self._state.current = part

    def _enter_next_stage_of(self, part: PartState) -> None:
        """Go on with a part that the schedule has chosen: upload it if it is new, and otherwise open it."""
        if part.contributors is None:
            self._enter(Uploading, part)
            return
        self._state.cohort = part.contributors
        is_confirmed = len(self._state.confirmations) >= self._study.quorum
        if is_confirmation_needed(self._study, part.question, part.contributors) and not is_confirmed:
            self._enter(Confirming, part)
        else:
            self._enter(Opening, part)


class Preparing(Stage):
    """Relays one round of parcels between the sites and the key holder. See `preparation.py`."""

    request_kind = Kind.PREPARE

    @property
    def asked(self) -> tuple[str, ...]:
        return tuple(party.name for party in self._study.parties if party != self._study.coordinator)

    @property
    def needed(self) -> int:
        return len(self.asked)

    @property
    def request_hash(self) -> bytes:
        return messages.hash_of_round(self.part.question, self._state.preparation.round)

    def request(self, party: str) -> RequestContents:
        preparation = self._state.preparation
        parcels = [parcel for parcel in preparation.to_deliver if party in parcel.keys]
        return Prepare(self.part.question, preparation.round, parcels, preparation.from_coordinator.get(party, b"")), []

    def take(self, envelope: Envelope, relayed: list[Envelope]) -> None:
        if envelope.kind == Kind.REFUSAL:
            self._give_up(envelope.sender, self._mailbox.open(envelope, Refusal).code)
        parcels = self._mailbox.open(envelope, Prepared).parcels
        if any(parcel.sender != envelope.sender for parcel in parcels):
            raise MessageError(f"the message from {envelope.sender!r} is malformed: it has another party's parcel")
        self._state.preparation.collected += parcels

    def check_enough(self) -> None:
        if self.silent:
            raise CohortError(f"no answer from {quoted(self.silent)}: this sum needs every party; wait for them")

    def close(self) -> None:
        preparation = self._state.preparation
        # In a fixed order, so that a request which is sent again is recognised as the same.
        parcels = sorted(preparation.collected, key=lambda parcel: self._study.numbers[parcel.sender])
        self._state.preparation = PreparationState(preparation.round + 1, parcels)
        self._enter(Preparing if parcels else Uploading, self.part)


class Uploading(Stage):
    """Asks the sites for their inputs, adds up their summands, and keeps their sealed shares for the holders."""

    request_kind = Kind.ASK

    @property
    def asked(self) -> tuple[str, ...]:
        return self.part.asked or self._study.site_names

    @property
    def needed(self) -> int:
        return self._study.min_sites

    def request(self, party: str) -> RequestContents:
        question, state = self.part.question, self._state
        earlier_total = state.evidence.get(question.rests_on)
        if earlier_total is None:
            return Ask(question), []
        own_evidence = evidence.for_site(earlier_total, self._study.site_names.index(party))
        return Ask(question, own_evidence, state.secrets.get(party, b"")), []

    def take(self, envelope: Envelope, relayed: list[Envelope]) -> None:
        site = envelope.sender
        if envelope.kind == Kind.REFUSAL:
            self._take_refusal(site, self._mailbox.open(envelope, Refusal))
            return
        self._check_shares(envelope, relayed)
        upload = self._mailbox.open(envelope, Uploaded)
        if self.part.answers.get(site, upload.answer) != upload.answer:
            # The site was restored from a backup between two parts, and this part belongs to a different answer.
            self._state.excused[site] = NO_INPUT
            return
        messages.check_one_per_job(self.part.question.jobs(self._study), site, upload.summands, upload.notes)
        try:
            self.part.add_summands(self._study, self._study.backend.readable(upload.summands))
        except ProtocolError as error:
            raise MessageError(f"the upload of site {site!r} is malformed: {error}") from None
        self.part.keep_upload(envelope, upload, relayed)
        if upload.secrets and site == self._study.secret_giver:
            self._state.secrets = upload.secrets

    def check_enough(self) -> None:
        study, question, cohort = self._study, self.part.question, self._state.cohort
        contributors = study.in_order(self.part.notes)
        missing = set(cohort or ()) - set(contributors)
        if question.part > 0 and missing:
            raise CohortError(
                f"no input from {quoted(sorted(missing))} for part {question.part + 1} of {question.parts} of a long "
                "sum. The run's earlier totals include those sites, so this part must too; wait for them"
            )
        without_examples = [site for site, code in self._state.excused.items() if code == NO_EXAMPLES]
        if without_examples and len(contributors) < study.min_sites:
            raise CohortError(
                f"too few sites: {quoted(without_examples)} had examples in an earlier round and has none now, which "
                f"counts as absent, and {study.min_sites} of {len(study.sites)} must contribute; lower min_sites"
            )
        check_cohort(study, contributors, cohort)
        check_examples(study, contributors, self.part.idle)
        study.backend.check_cohort(question.jobs(study)[0], contributors)

    def close(self) -> None:
        self.part.contributors = self._study.in_order(self.part.notes)
        self._enter_next_stage_of(self._schedule.after_uploads(self._state, self.part))

    def _check_shares(self, envelope: Envelope, shares: list[Envelope]) -> None:
        """Require the upload to come with one share for each holder, where the protocol needs that."""
        site, study = envelope.sender, self._study
        holders = [holder for holder in study.holders if holder != site or not study.sites_keep_own_share]
        messages.check_shares(shares, envelope, [(site, holder) for holder in holders])
        if len(shares) < len(holders) and not study.needs_every_reply:
            raise MessageError(f"the upload of site {site!r} is malformed: it lacks the share for one of the holders")

    def _take_refusal(self, site: str, refusal: Refusal) -> None:
        """Count the site as absent if it merely has nothing to add. End the sum for any other reason.

        Going on without a site whose data are faulty would hide the fault. So that happens only if the caller has
        asked for it, and will then look at `Coordinator.excused`.
        """
        code = known_code(refusal.code, self._study.refusals)
        if code not in (NO_INPUT, NO_EXAMPLES) and not self._state.may_excuse:
            self._give_up(site, code)
        self._state.excused[site] = code


class Confirming(Stage):
    """Has the holders commit to the list of contributors, so that each can see that the others got the same list."""

    request_kind = Kind.CONFIRM

    @property
    def asked(self) -> tuple[str, ...]:
        return self._study.holders

    @property
    def needed(self) -> int:
        return self._study.quorum

    def request(self, party: str) -> RequestContents:
        return Confirm(self.part.question, self.part.contributors or ()), []

    def take(self, envelope: Envelope, relayed: list[Envelope]) -> None:
        tags = self._mailbox.open(envelope, Confirmed).tags
        if len(tags) != TAG_BYTES * len(self._study.holders):
            raise MessageError(
                f"the confirmation of {envelope.sender!r} is malformed: it must have one tag for each holder"
            )
        self._state.confirmations[envelope.sender] = tags

    def check_enough(self) -> None:
        confirmed = len(self._state.confirmations)
        if confirmed < self.needed:
            raise CohortError(
                f"no answer from {quoted(self.silent)}: with a site absent, {self.needed} holders must confirm who "
                f"contributed, and only {confirmed} have; wait for them"
            )

    def close(self) -> None:
        self._enter(Opening, self.part)


class Opening(Stage):
    """Relays the shares to the holders, collects their replies, and computes the total."""

    request_kind = Kind.COLLECT

    @property
    def asked(self) -> tuple[str, ...]:
        return self._study.holders

    @property
    def needed(self) -> int:
        return self._study.backend.replies_needed(len(self._study.sites))

    def request(self, party: str) -> RequestContents:
        part, contributors = self.part, self.part.contributors or ()
        body = Collect(
            question=part.question,
            contributors=contributors,
            summed=self._schedule.for_holders(part.summed or []),
            own_upload=part.stamps.get(party, b""),
            confirmations=tags_for(self._study, party, self._state.confirmations),
        )
        shares = part.shares.get(party, {})
        return body, [shares[site] for site in contributors if site in shares]

    def take(self, envelope: Envelope, relayed: list[Envelope]) -> None:
        replies = self._study.backend.readable(self._mailbox.open(envelope, Reply).replies)
        self.part.add_reply(self._study, envelope.sender, replies)

    def check_enough(self) -> None:
        replies = len(self.part.answered)
        if replies < self.needed:
            raise CohortError(
                f"no reply from {quoted(self.silent)}: opening the total needs a threshold of {self.needed} holders, "
                f"and only {replies} have replied; wait for them, or ask again"
            )

    def close(self) -> None:
        """Finish this part. After the last part, `current` is None and all the parts are in `other_parts`."""
        state, question = self._state, self.part.question
        state.current = None  # done first, so that the sum ends if the replies turn out not to fit together
        state.other_parts[question.part] = self.part.finished(self._study)
        if not question.is_last_part:
            self._enter_next_stage_of(self._schedule.after_opening(state, self.part))


_STAGES: dict[Kind, type[Stage]] = {stage.request_kind: stage for stage in (Preparing, Uploading, Confirming, Opening)}


def present_stage(mailbox: Mailbox, state: CoordinatorState) -> Stage | None:
    """Return the stage that the sum under way has reached, or None if no sum is under way."""
    if state.current is None:
        return None
    return _STAGES[state.stage](mailbox, state, state.current)
