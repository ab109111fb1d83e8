"""The loop in which a site or key holder answers the requests that arrive in an exchange folder."""

import hashlib
import math
import time
from pathlib import Path
from typing import NamedTuple

from securefed import progress
from securefed.deploy.party import Participant
from securefed.errors import CohortError, MessageError, OutOfStepError, ProtocolError, explain, quoted, warn
from securefed.files import PathLike
from securefed.protocol.envelopes import Header, Kind
from securefed.protocol.transports.folder import POLL_SECONDS, Folder
from securefed.protocol.transports.waiting import is_request

_IF_STUCK = "; if the analysis is stuck, as after a ledger was restored, its coordinator must run it with --restart"


def serve_folder(participant: Participant, folder: PathLike, timeout: float = math.inf) -> int:
    """Answer the coordinator's requests in a folder, and return how many different answers were written.

    It stops when no request has been answered for `timeout` seconds. With 0, it goes through the folder once.
    """
    server = _Server(participant, Folder(folder, participant.study, participant.name))
    deadline = time.monotonic() + timeout
    while True:
        server.replace_lost_answers()
        progress.report(f"waiting for {quoted([participant.study.coordinator.name])}")
        for path, message in server.folder.arrivals():
            if is_request(message) and server.answer(path, message):
                deadline = time.monotonic() + timeout
        if time.monotonic() >= deadline:
            return len(server.answer_digests)
        time.sleep(POLL_SECONDS)


class _SentAnswer(NamedTuple):
    path: Path
    message: bytes


class _Server:
    def __init__(self, participant: Participant, folder: Folder) -> None:
        self.folder = folder
        self.answer_digests: set[bytes] = set()
        self._participant = participant
        self._sent: dict[Path, _SentAnswer] = {}  # by the path of the request

    def replace_lost_answers(self) -> None:
        """Write an answer again if its file was deleted or changed while its request is still in the folder."""
        self._sent = {request: answer for request, answer in self._sent.items() if request.exists()}
        for answer in self._sent.values():
            if self.folder.has_lost(answer.path):
                self.folder.put(answer.message)

    def answer(self, path: Path, request: bytes) -> bool:
        """Write the answer to one request. Return False, after a warning, if the request had to be passed over."""
        try:
            answer = self._participant.respond(request)
        except (MessageError, CohortError, ProtocolError) as error:
            self.folder.pass_over(path, error.advice)
            return False
        self._sent[path] = _SentAnswer(self.folder.put(answer), answer)

        name, refusal = self._participant.name, self._participant.last_error
        if isinstance(refusal, OutOfStepError):
            self.folder.pass_over(path, refusal.advice + _IF_STUCK)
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
