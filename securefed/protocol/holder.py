"""A holder: a party whose reply the coordinator needs before it can read a total.

Under Shamir, masking and SecAgg the holders are sites, which hold shares of the inputs. Under Paillier and CKKS the
one holder is the key holder. Either way, it is the holders who stop a cheating coordinator from opening two totals
that differ by one site's input.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

import msgspec

from securefed.errors import CopyError, MessageError, OutOfStepError, StudyError
from securefed.migrations.states import convert_holder_state
from securefed.protocol import confirmations, messages, preparation
from securefed.protocol.cohort import check_cohort, check_examples
from securefed.protocol.envelopes import Body, Envelope, Kind
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Collect, Confirm, Confirmed, Payload, Prepare, Prepared, Refusal, Reply, Share
from securefed.protocol.question import Question
from securefed.protocol.refusals import code_of
from securefed.protocol.study import BaseStudy
from securefed.protocol.watching import Answered, notify


class RunProgress(msgspec.Struct, array_like=True):
    """How far a site or key holder has come in one run of sums. From this record it recognises a replayed request."""

    asked: int = 0
    """The number of the latest question that asked this party for an input."""
    replied: int = 0
    """The number of the latest question for which it has replied as a holder."""
    cohort: tuple[str, ...] | None = None
    """The one list of contributors that it has confirmed or replied for."""
    own_shares: list[Payload] = msgspec.field(default_factory=list)
    """The shares of its latest input that a site dealt to itself."""
    upload: bytes = b""
    """The question's hash and the stamp of the upload to which `own_shares` belong."""
    asked_part: int = 0
    replied_part: int = 0
    is_idle: bool = False
    """Whether that upload came from no training examples."""
    paid_for: int = 0
    """The number of a question that an upgrade interrupted. That question costs nothing when it is asked again."""
    prepared: int = 0
    """The number of the latest question that this party has begun to prepare."""
    next_round: bytes = b""
    """The hash of the round of preparation that may follow."""
    workspace: bytes = b""
    """What the party has kept from the run's rounds of preparation."""

    def has_replied(self, question: Question) -> bool:
        return (question.number, question.part) <= (self.replied, self.replied_part)

    def was_asked(self, question: Question) -> bool:
        return (question.number, question.part) <= (self.asked, self.asked_part) or self.has_replied(question)

    def without_shares(self) -> "RunProgress":
        return msgspec.structs.replace(self, own_shares=[], upload=b"")

    def without_large_items(self) -> "RunProgress":
        return msgspec.structs.replace(self.without_shares(), workspace=b"")


class HolderState(Body):
    """All that a site or key holder saves."""

    kind = Kind.STATE
    runs: dict[bytes, RunProgress] = msgspec.field(default_factory=dict)
    uploads: int = 0
    """How many sums the site has answered."""
    parts: dict[bytes, list[Payload]] = msgspec.field(default_factory=dict)
    """The parts of a long answer that the site was sending when it was saved."""
    cost: float = 0
    """What the site has spent of the privacy budget."""
    had_examples: dict[str, bool] = msgspec.field(default_factory=dict)
    """Whether the site had examples in its latest round of each task, such as training or evaluation."""


class Holder:
    """Replies once to each sum, and only ever for one list of contributors in each run."""

    def __init__(self, study: BaseStudy, keys: PrivateKeys, state: bytes | None = None) -> None:
        self._mailbox = Mailbox(study, keys)
        self.study, self.keys, self.name = study, keys, keys.name
        self.last_error: Exception | None = None
        self._state = HolderState()
        if state is not None:
            self._state = self._mailbox.restore(state, HolderState, convert_holder_state)

    def __reduce__(self) -> NoReturn:
        raise CopyError(
            f"the party {self.name!r} cannot be pickled or copied, since each copy would answer and spend its budget "
            "anew; to move it, pass what save() returns as state=, and stop using the original"
        )

    def receive(self, message: bytes) -> bytes:
        """Take a message from the coordinator, and return the answer to it."""
        envelope, relayed = self._mailbox.accept(message)
        request = open_request(self._mailbox, envelope)
        answer = self._answer(request, envelope, relayed)
        notify(Answered(self.keys, message, answer))
        return answer

    def save(self) -> bytes:
        """Return this party's state, sealed to its own key. Pass those bytes as `state=` to go on after a restart.

        Store the state before you send an answer: a party that is restored from an older state cannot detect a replay.
        """
        return self._mailbox.save(self._state)

    def _answer(self, request: messages.Request, envelope: Envelope, relayed: list[Envelope]) -> bytes:
        if isinstance(request, Prepare) and self.study.is_prepared(request.question.statistic):
            return self._play_round(request, envelope)
        if self.name not in self.study.holders or not isinstance(request, Confirm | Collect):
            raise MessageError(
                f"an unexpected {envelope.kind.name} request came from {envelope.sender!r}: {self.name!r} has no such "
                "role in this study",
                "unexpected",
            )
        answer = self._confirm(request) if isinstance(request, Confirm) else self._reply(request, envelope, relayed)
        return self._mailbox.write(envelope.sender, envelope.question, answer)

    def _play_round(self, request: Prepare, envelope: Envelope) -> bytes:
        """Play each round of preparation once, and in order. A round that was played twice would reuse its masks."""
        question = request.question
        run = self._progress(question.run)
        is_first = request.round == 0 and question.number > run.prepared and not run.was_asked(question)
        if not (is_first or envelope.question == run.next_round):
            raise self._replayed(question)
        this_round = preparation.open_round(self._mailbox, request, run.workspace)
        self._state.runs[question.run] = run
        run.prepared, run.next_round = question.number, b""

        def play() -> bytes:
            if is_first:
                self._before_preparing(question)
            self._preparer(question).prepare(this_round)
            answer = Prepared(preparation.seal_parcels(self._mailbox, this_round))
            run.workspace = this_round.workspace
            run.next_round = messages.hash_of_round(question, request.round + 1)
            return self._mailbox.write(envelope.sender, envelope.question, answer)

        return self._answer_or_refuse(envelope, play)

    def _answer_or_refuse(self, envelope: Envelope, answer: Callable[[], bytes]) -> bytes:
        self.last_error = None
        try:
            return answer()
        except Exception as error:  # the error's text could hold a data value, so only a known code is sent
            self.last_error = error
            refusal = Refusal.of(code_of(error, self.study.refusals))
            return self._mailbox.write(envelope.sender, envelope.question, refusal)

    def _confirm(self, request: Confirm) -> Confirmed:
        """Commit to one list of contributors for the whole run, and prove that commitment to the other holders."""
        run_name, contributors = request.question.run, request.contributors
        run = self._progress(run_name)
        self._check_list(request.question, contributors, run)
        self._state.runs[run_name] = msgspec.structs.replace(run, cohort=contributors)
        return Confirmed(confirmations.confirm(self._mailbox, run_name, contributors))

    def _reply(self, request: Collect, envelope: Envelope, relayed: list[Envelope]) -> Reply:
        """Check that the request would open a total that may be released, and then help to open it."""
        study, question, contributors = self.study, request.question, request.contributors
        run, jobs = self._progress(question.run), question.jobs(study)
        messages.check_shares(relayed, envelope, [(site, self.name) for site in contributors])
        if run.has_replied(question) or question.number < run.asked:
            raise self._replayed(question)
        self._check_list(question, contributors, run)
        shares = self._open_shares(request, envelope, relayed, run)
        self._check_contributed(contributors, shares)
        study.backend.check_cohort(jobs[0], contributors)
        if confirmations.is_confirmation_needed(study, question, contributors):
            confirmations.check_confirmed(self._mailbox, question.run, contributors, request.confirmations)
        messages.check_one_per_job(jobs, envelope.sender, request.summed, *(share.shares for share in shares.values()))

        # The reply is recorded before it is made, since even a failure to decrypt reveals something of the total.
        self._state.runs[question.run] = msgspec.structs.replace(
            run.without_shares(), replied=question.number, replied_part=question.part, cohort=contributors
        )
        replies: list[Payload] = []
        for index, job in enumerate(jobs):
            held = {site: shares[site].shares[index] if site in shares else b"" for site in contributors}
            replies.append(study.backend.reply(job, self.name, request.summed[index], held, self.keys.backend_secret))
        self._after_reply(question)
        return Reply(replies)

    def _check_list(self, question: Question, contributors: tuple[str, ...], run: RunProgress) -> None:
        """Require enough contributors, all of them invited, and the same ones as earlier in the run."""
        study = self.study
        if contributors != study.in_order(contributors) or not set(contributors) <= set(question.asked(study)):
            raise MessageError(
                "the coordinator's list of contributors does not fit the study's roster: it names a site that was not "
                "asked, repeats a site, or is out of order",
                "unexpected",
            )
        check_cohort(study, contributors, run.cohort)

    def _open_shares(
        self, request: Collect, envelope: Envelope, relayed: list[Envelope], run: RunProgress
    ) -> dict[str, Share]:
        """Return the share that each contributor dealt to this holder, including any that it kept for itself."""
        shares = {share.sender: self._mailbox.open(share, Share) for share in relayed}
        for share in shares.values():
            share.shares = self.study.backend.readable(share.shares)
        if self.name in request.contributors and self.study.sites_keep_own_share:
            # A site that was restored and asked again has uploaded twice. Its kept share fits only the later upload.
            if envelope.question + request.own_upload != run.upload:
                raise OutOfStepError(
                    f"{self.name!r} has no record of the upload that this sum holds from it, as happens when a site "
                    "is restored from an older state; ask for the sum again",
                    "unexpected",
                )
            shares[self.name] = Share(run.own_shares, run.is_idle)
        return shares

    def _check_contributed(self, contributors: Sequence[str], shares: dict[str, Share]) -> None:
        """Require a share from each contributor. Only that proves that the site took part, and had examples."""
        if len(shares) < len(contributors) and not self.study.needs_every_reply:
            raise MessageError(
                "the coordinator lists a site as a contributor, but has not relayed the share that would prove it",
                "altered",
            )
        check_examples(self.study, contributors, {site for site, share in shares.items() if share.is_idle})

    def _before_preparing(self, question: Question) -> None:
        """Raise if this party may not begin to prepare the question."""
        self.study.check_allows(question.statistic)

    def _preparer(self, question: Question) -> preparation.Preparer:
        """Return what plays this party's rounds of preparation."""
        raise NotImplementedError

    def _after_reply(self, question: Question) -> None:
        """Let a subclass free whatever it kept for the question."""

    def _progress(self, run: bytes) -> RunProgress:
        return self._state.runs.get(run, RunProgress())

    def _replayed(self, question: Question) -> MessageError:
        return OutOfStepError(
            f"the message is replayed: {self.name!r} is past sum {question.number} of this run, and answers each "
            "request only once. If the coordinator lost its state, start a new run",
            "replayed",
        )

    # For a ledger, which stores each run apart so that a saved state does not grow with the number of runs

    def _save_run(self, run: bytes, with_large_items: bool) -> bytes:
        progress = self._progress(run)
        if not with_large_items:
            progress = progress.without_large_items()
        return self._mailbox.save(HolderState({run: progress}))

    def _has_large_items(self, run: bytes) -> bool:
        progress = self._progress(run)
        return bool(progress.own_shares or progress.workspace)


class KeyHolder(Holder):
    """The party that decrypts totals under Paillier and CKKS. It also removes the pads that hide the contributions.

    Args:
        dealer: In a study that has a dealer: what plays that role.
    """

    def __init__(
        self, study: BaseStudy, keys: PrivateKeys, *, state: bytes | None = None, dealer: object = None
    ) -> None:
        super().__init__(study, keys, state)
        if keys.public != study.key_holder:
            raise StudyError(f"{keys.name!r} is not the key holder of this study; give KeyHolder that party's keys")
        self._dealer = dealer

    def _preparer(self, question: Question) -> preparation.Preparer:
        return preparation.as_preparer(self._dealer)


def open_request(mailbox: Mailbox, envelope: Envelope) -> messages.Request:
    """Open an envelope, and require it to be a well-formed request from the coordinator."""
    if envelope.sender != mailbox.study.coordinator.name:
        raise MessageError(
            f"a message came from {envelope.sender!r}, not the coordinator, which alone may send requests", "unexpected"
        )
    # For a kind that is no request, any request's type will do: `open` rejects the mismatch.
    request = mailbox.open(envelope, messages.REQUESTS.get(envelope.kind, Collect))
    messages.check_question(mailbox.study, request, envelope)
    return request
