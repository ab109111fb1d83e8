"""The loop in which a site or key holder answers the requests that arrive in an exchange folder."""

import hashlib
import math
import time
from typing import NamedTuple

from securefed import progress
from securefed.deploy.party import Participant
from securefed.errors import CohortError, MessageError, OutOfStepError, ProtocolError, explain, quoted, warn
from securefed.files import PathLike
from securefed.protocol.envelopes import Header, Kind
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.transports.folder import storage_at
from securefed.protocol.transports.message_files import SUFFIX, MessageFiles, file_name
from securefed.protocol.transports.storage import Storage

_IF_STUCK = "; if the analysis is stuck, as after a ledger was restored, its coordinator must run it with --restart"


def serve_folder(participant: Participant, folder: PathLike | Storage, timeout: float = math.inf) -> int:
    """Answer the coordinator's requests in a folder, and return how many different answers were written.

    It stops when no request has been answered for `timeout` seconds. With 0, it goes through the folder once. The
    folder is given as for `FolderTransport`.
    """
    study = participant.study
    files = MessageFiles(storage_at(folder), study)
    server = _Server(participant, files)
    route = f"-{study.numbers[study.coordinator.name]}-to-{study.numbers[participant.name]}{SUFFIX}"
    mailbox = Mailbox(study, participant.keys)
    deadline = time.monotonic() + timeout
    while True:
        progress.report(f"waiting for {quoted([study.coordinator.name])}")
        with files.one_pass():
            files.refresh()
            server.keep_answers()
            for name, request in files.arrivals(lambda name: name.endswith(route), mailbox.accept):
                if server.answer(name, request):
                    deadline = time.monotonic() + timeout
        if time.monotonic() >= deadline:
            break
        files.pause()
    if files.outage:
        raise files.outage
    return len(server.answer_digests)


class _SentAnswer(NamedTuple):
    request_name: str
    message: bytes


class _Server:
    def __init__(self, participant: Participant, files: MessageFiles) -> None:
        self.answer_digests: set[bytes] = set()
        self._participant = participant
        self._files = files
        self._sent: dict[str, _SentAnswer] = {}  # by the name of the answer's file

    def keep_answers(self) -> None:
        """Write an answer again if its file was lost or damaged while its request is still in the folder."""
        for name, sent in list(self._sent.items()):
            if sent.request_name in self._files:
                self._keep(name)
            else:
                self._files.forget(name)
                del self._sent[name]

    def answer(self, request_name: str, request: bytes) -> bool:
        """Write the answer to one request. Return False, after a warning, if the request had to be passed over."""
        try:
            answer = self._participant.respond(request)
        except (MessageError, CohortError, ProtocolError) as error:
            self._files.pass_over(request_name, error.advice)
            return False
        name = file_name(Header.of(answer))
        self._sent[name] = _SentAnswer(request_name, answer)
        self._files.forget(name)
        try:
            self._keep(name)
        finally:  # in an outage the answer is written later, but a refusal is still reported now
            counts = self._report(request_name, answer)
        return counts

    def _keep(self, name: str) -> None:
        answer = self._sent[name].message
        self._files.keep(name, lambda: answer, lambda found: found == answer)

    def _report(self, request_name: str, answer: bytes) -> bool:
        """Tell the operator of any refusal. Return whether the answer counts as one."""
        name, refusal = self._participant.name, self._participant.last_error
        if isinstance(refusal, OutOfStepError):
            self._files.pass_over(request_name, refusal.advice + _IF_STUCK)
            return False
        digest = hashlib.sha256(answer).digest()
        if refusal is not None:
            warn(f"{name!r} refused a question: " + explain(refusal))
        elif Header.of(answer).kind == Kind.REFUSAL and digest not in self.answer_digests:
            warn(
                f"{name!r} refused this question earlier, and that stands even if the cause has been fixed; the "
                "coordinator must ask the question again"
            )
        self.answer_digests.add(digest)
        return True
