"""The second round, as the key holder plays it and as sites do when they hold shares."""

import msgspec

from securefed.errors import MessageError, OutOfStepError, StudyError
from securefed.federation import messages
from securefed.federation.envelopes import Body, Envelope, Kind
from securefed.federation.keys import PrivateKeys
from securefed.federation.mailbox import Mailbox
from securefed.federation.messages import Collect, Payload, Question, Reply, Share
from securefed.federation.policy import check_cohort, check_examples
from securefed.federation.study import Study
from securefed.federation.watching import Answered, tell


class Run(msgspec.Struct, array_like=True):
    """How far a party has come in one run."""

    asked: int = 0
    replied: int = 0
    cohort: tuple[str, ...] | None = None
    own_shares: list[Payload] = msgspec.field(default_factory=list)
    upload: bytes = b""
    """The question's hash and the stamp of the upload that `own_shares` belong to."""
    asked_part: int = 0
    replied_part: int = 0
    is_idle: bool = False

    def has_replied(self, question: Question) -> bool:
        return (question.number, question.part) <= (self.replied, self.replied_part)

    def was_asked(self, question: Question) -> bool:
        return (question.number, question.part) <= (self.asked, self.asked_part) or self.has_replied(question)


class _State(Body):
    kind = Kind.STATE
    runs: dict[bytes, Run] = msgspec.field(default_factory=dict)
    uploads: int = 0
    parts: dict[bytes, list[Payload]] = msgspec.field(default_factory=dict)
    """In a saved site: the long answer that it is sending."""
    cost: float = 0
    """Of its private answers."""


class Holder:
    """Replies once to each sum, and only for a cohort that the study allows."""

    def __init__(self, study: Study, keys: PrivateKeys, state: bytes | None = None) -> None:
        self._mailbox = Mailbox(study, keys, state)
        self._state = _State() if state is None else self._mailbox.restore(state, _State)
        self.study, self.keys, self.name = self._mailbox.study, keys, keys.name

    def receive(self, message: bytes) -> bytes:
        """Take a message from the coordinator, and return the answer to it."""
        envelope, relayed = self._mailbox.accept(message)
        if envelope.sender != self.study.coordinator.name:
            raise MessageError(f"a message came from {envelope.sender!r}, not the coordinator", "unexpected")
        answer = self._answer(envelope, relayed)
        tell(Answered(self.keys, message, answer))
        return answer

    def save(self) -> bytes:
        """Return what `state=` needs to go on, sealed to this party's key.

        Store it before sending an answer: a party restored from an older state cannot see a replay.
        """
        return self._mailbox.save(self._state)

    def _save_run(self, run: bytes, with_shares: bool) -> bytes:
        """Return the state of one run alone, which does not grow with the number of runs."""
        progress = self._state.runs[run]
        return self._mailbox.save(_State({run: progress if with_shares else _without_shares(progress)}))

    def _answer(self, envelope: Envelope, relayed: list[Envelope]) -> bytes:
        study, request = self.study, self._mailbox.open(envelope, Collect)
        question, contributors = request.question, request.contributors
        messages.check_question(study, question, envelope)
        if self.name not in study.holders or contributors != study.in_order(contributors):
            raise MessageError("the coordinator's request does not fit the study's roster", "unexpected")
        messages.check_shares(study, relayed, envelope, [(dealer, self.name) for dealer in contributors])
        messages.check_receipt(study, request.receipt, envelope, relayed)
        run = self._state.runs.get(question.run, Run())
        if run.has_replied(question) or question.number < run.asked:
            raise self._replayed(question)
        jobs, opened = question.jobs(study), {share.sender: self._mailbox.open(share, Share) for share in relayed}
        check_cohort(study, contributors, run.cohort)
        idle = {site for site, share in opened.items() if share.is_idle}
        check_examples(
            study, contributors, idle | ({self.name} if run.is_idle and self.name in contributors else set())
        )
        study.backend.check_cohort(jobs[0], contributors)

        shares = {site: share.shares for site, share in opened.items()}
        if self.name in contributors and not study.backend.holders_unmask:
            # A site that was restored and asked again holds a share of another polynomial than the others do.
            if envelope.question + request.own_upload != run.upload:
                raise OutOfStepError(f"{self.name!r} has no record of the upload in this sum; ask again", "unexpected")
            shares[self.name] = run.own_shares
        messages.check_parts(jobs, envelope.sender, request.summed, *shares.values())
        replies = [
            study.backend.reply(
                job,
                self.name,
                request.summed[index],
                {site: shares[site][index] if site in shares else b"" for site in contributors},
                self.keys.backend_secret,
            )
            for index, job in enumerate(jobs)
        ]
        answer = self._mailbox.write(envelope.sender, envelope.question, Reply(replies))
        self._state.runs[question.run] = msgspec.structs.replace(
            _without_shares(run), replied=question.number, replied_part=question.part, cohort=contributors
        )
        self._has_replied(question)
        return answer

    def _has_replied(self, question: Question) -> None:
        """Called after each reply."""

    def _replayed(self, question: Question) -> MessageError:
        return OutOfStepError(f"the message is replayed: {self.name!r} is past sum {question.number}", "replayed")


def _without_shares(run: Run) -> Run:
    return msgspec.structs.replace(run, own_shares=[], upload=b"")


class KeyHolder(Holder):
    """Decrypts totals. It is never sent one site's ciphertext."""

    def __init__(self, study: Study, keys: PrivateKeys, *, state: bytes | None = None) -> None:
        super().__init__(study, keys, state)
        if keys.public != study.key_holder:
            raise StudyError(f"{keys.name!r} is not the key holder of this study")
