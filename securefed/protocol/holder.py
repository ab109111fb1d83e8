"""What follows the uploads, as the key holder plays it and as sites do when they hold shares."""

from collections.abc import Sequence

import msgspec

from securefed.errors import MessageError, OutOfStepError, StudyError
from securefed.migrations import states as earlier_states
from securefed.protocol import confirmations, messages
from securefed.protocol.cohort import check_cohort, check_examples
from securefed.protocol.envelopes import Body, Envelope, Kind
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Collect, Confirm, Confirmed, Payload, Reply, Share
from securefed.protocol.question import Question
from securefed.protocol.study import BaseStudy
from securefed.protocol.watching import Answered, notify


class RunProgress(msgspec.Struct, array_like=True):
    """How far a party has come in one run."""

    asked: int = 0
    replied: int = 0
    cohort: tuple[str, ...] | None = None
    """The one list of contributors that it has confirmed or replied for."""
    own_shares: list[Payload] = msgspec.field(default_factory=list)
    upload: bytes = b""
    """The question's hash and the stamp of the upload that `own_shares` belong to."""
    asked_part: int = 0
    replied_part: int = 0
    is_idle: bool = False
    paid_for: int = 0
    """The number of a sum that an upgrade interrupted. It costs nothing when it is asked again."""

    def has_replied(self, question: Question) -> bool:
        return (question.number, question.part) <= (self.replied, self.replied_part)

    def was_asked(self, question: Question) -> bool:
        return (question.number, question.part) <= (self.asked, self.asked_part) or self.has_replied(question)


class _State(Body):
    kind = Kind.STATE
    runs: dict[bytes, RunProgress] = msgspec.field(default_factory=dict)
    uploads: int = 0
    parts: dict[bytes, list[Payload]] = msgspec.field(default_factory=dict)
    """In a saved site: the long answer that it is sending."""
    cost: float = 0
    """Of its private answers."""
    had_examples: dict[str, bool] = msgspec.field(default_factory=dict)
    """In its latest round of each task, such as training or evaluation."""


class Holder:
    """Replies once to each sum, and keeps to one list of contributors in each run."""

    def __init__(self, study: BaseStudy, keys: PrivateKeys, state: bytes | None = None) -> None:
        self._mailbox = Mailbox(study, keys)
        self._state = _State() if state is None else self._mailbox.restore(state, _State, earlier_states.of_party)
        self.study, self.keys, self.name = study, keys, keys.name

    def receive(self, message: bytes) -> bytes:
        """Take a message from the coordinator, and return the answer to it."""
        envelope, relayed = self._mailbox.accept(message)
        answer = self._answer(open_request(self._mailbox, envelope), envelope, relayed)
        notify(Answered(self.keys, message, answer))
        return answer

    def save(self) -> bytes:
        """Return what `state=` needs to go on, sealed to this party's key.

        Store it before sending an answer: a party restored from an older state cannot see a replay.
        """
        return self._mailbox.save(self._state)

    def _save_run(self, run: bytes, with_shares: bool) -> bytes:
        """Return the state of one run alone, which does not grow with the number of runs."""
        progress = self._state.runs.get(run, RunProgress())
        return self._mailbox.save(_State({run: progress if with_shares else _without_shares(progress)}))

    def _has_own_shares(self, run: bytes) -> bool:
        return bool(self._state.runs.get(run, RunProgress()).own_shares)

    def _answer(self, request: messages.Request, envelope: Envelope, relayed: list[Envelope]) -> bytes:
        if self.name not in self.study.holders or not isinstance(request, Confirm | Collect):
            raise MessageError(f"an unexpected {envelope.kind.name} came from {envelope.sender!r}", "unexpected")
        answer = self._confirm(request) if isinstance(request, Confirm) else self._reply(request, envelope, relayed)
        return self._mailbox.write(envelope.sender, envelope.question, answer)

    def _confirm(self, request: Confirm) -> Confirmed:
        """Commit to one list of contributors for the whole run, and say so to the other holders."""
        name, contributors = request.question.run, request.contributors
        run = self._state.runs.get(name, RunProgress())
        self._check_list(request.question, contributors, run)
        self._state.runs[name] = msgspec.structs.replace(run, cohort=contributors)
        return Confirmed(confirmations.confirm(self._mailbox, name, contributors))

    def _reply(self, request: Collect, envelope: Envelope, relayed: list[Envelope]) -> Reply:
        study, question, contributors = self.study, request.question, request.contributors
        run, jobs = self._state.runs.get(question.run, RunProgress()), question.jobs(study)
        messages.check_shares(relayed, envelope, [(dealer, self.name) for dealer in contributors])
        if run.has_replied(question) or question.number < run.asked:
            raise self._replayed(question)
        self._check_list(question, contributors, run)
        shares = {share.sender: self._mailbox.open(share, Share) for share in relayed}
        if self.name in contributors and self.study.sites_keep_own_share:
            # A site that was restored and asked again holds a share of another polynomial than the others do.
            if envelope.question + request.own_upload != run.upload:
                raise OutOfStepError(f"{self.name!r} has no record of the upload in this sum; ask again", "unexpected")
            shares[self.name] = Share(run.own_shares, run.is_idle)
        self._check_contributed(contributors, shares)
        study.backend.check_cohort(jobs[0], contributors)
        if confirmations.is_confirmation_needed(study, question, contributors):
            confirmations.check_confirmed(self._mailbox, question.run, contributors, request.confirmations)

        messages.check_one_per_job(jobs, envelope.sender, request.summed, *(share.shares for share in shares.values()))
        # Even a failure to decrypt says something of the total, and so counts as this holder's one reply.
        self._state.runs[question.run] = msgspec.structs.replace(
            _without_shares(run), replied=question.number, replied_part=question.part, cohort=contributors
        )
        replies = [
            study.backend.reply(
                job,
                self.name,
                request.summed[index],
                {site: shares[site].shares[index] if site in shares else b"" for site in contributors},
                self.keys.backend_secret,
            )
            for index, job in enumerate(jobs)
        ]
        self._after_reply(question)
        return Reply(replies)

    def _check_list(self, question: Question, contributors: tuple[str, ...], run: RunProgress) -> None:
        study = self.study
        if contributors != study.in_order(contributors) or not set(contributors) <= set(question.asked(study)):
            raise MessageError("the coordinator's request does not fit the study's roster", "unexpected")
        check_cohort(study, contributors, run.cohort)

    def _check_contributed(self, contributors: Sequence[str], shares: dict[str, Share]) -> None:
        """Only a site's own share shows that it contributed, and whether it had examples."""
        if len(shares) < len(contributors) and not self.study.needs_every_reply:
            raise MessageError("the coordinator names a contributor, and relays no share of it", "altered")
        check_examples(self.study, contributors, {site for site, share in shares.items() if share.is_idle})

    def _after_reply(self, question: Question) -> None:
        """Called after each reply."""

    def _replayed(self, question: Question) -> MessageError:
        return OutOfStepError(f"the message is replayed: {self.name!r} is past sum {question.number}", "replayed")


def open_request(mailbox: Mailbox, envelope: Envelope) -> messages.Request:
    if envelope.sender != mailbox.study.coordinator.name:
        raise MessageError(f"a message came from {envelope.sender!r}, not the coordinator", "unexpected")
    request = mailbox.open(envelope, messages.REQUESTS.get(envelope.kind, Collect))
    messages.check_question(mailbox.study, request.question, envelope)
    return request


def _without_shares(run: RunProgress) -> RunProgress:
    return msgspec.structs.replace(run, own_shares=[], upload=b"")


class KeyHolder(Holder):
    """Decrypts totals, and removes the pads of their contributors."""

    def __init__(self, study: BaseStudy, keys: PrivateKeys, *, state: bytes | None = None) -> None:
        super().__init__(study, keys, state)
        if keys.public != study.key_holder:
            raise StudyError(f"{keys.name!r} is not the key holder of this study")
