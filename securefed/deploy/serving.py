"""A party's loop on a shared folder."""

import hashlib
import math
import time
from pathlib import Path

from securefed import progress
from securefed.deploy.party import Participant
from securefed.errors import CohortError, MessageError, OutOfStepError, ProtocolError, explain, quoted, warn
from securefed.files import PathLike
from securefed.protocol.envelopes import Header, Kind
from securefed.protocol.transports.folder import POLL_SECONDS, Folder
from securefed.protocol.transports.waiting import is_request

_IF_STUCK = "; if the analysis is stuck, as after a ledger was restored, its coordinator must run it with --restart"


def serve_folder(participant: Participant, folder: PathLike, timeout: float = math.inf) -> int:
    """Answer the coordinator until nothing has come for `timeout` seconds; 0 takes one step. Return how often."""
    files, answered, deadline = Folder(folder, participant.study, participant.name), set(), time.monotonic() + timeout
    sent: dict[Path, tuple[Path, bytes]] = {}  # by request
    while True:
        sent = {request: answer for request, answer in sent.items() if request.exists()}
        for lost in (answer for path, answer in sent.values() if files.has_lost(path)):
            files.put(lost)
        progress.report(f"waiting for {quoted([participant.study.coordinator.name])}")
        for path, message in files.arrivals():
            if not is_request(message):
                continue
            try:
                answer = participant.respond(message)
            except (MessageError, CohortError, ProtocolError) as error:
                files.pass_over(path, error.advice)
                continue
            sent[path] = files.put(answer), answer
            if isinstance(refusal := participant.last_error, OutOfStepError):
                files.pass_over(path, refusal.advice + _IF_STUCK)
                continue
            if refusal is not None:
                warn(f"{participant.name!r} refused a question: " + explain(refusal))
            elif Header.of(answer).kind == Kind.REFUSAL and hashlib.sha256(answer).digest() not in answered:
                warn(f"{participant.name!r} refused this question earlier, and that stands; it must be asked again")
            answered.add(hashlib.sha256(answer).digest())
            deadline = time.monotonic() + timeout
        if time.monotonic() >= deadline:
            return len(answered)
        time.sleep(POLL_SECONDS)
