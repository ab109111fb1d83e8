"""What a transport needs in order to wait for answers: which are still of use, and for how long to wait."""

import time
from collections.abc import Mapping

from securefed.protocol.envelopes import Header, Kind
from securefed.protocol.messages import ANSWERS
from securefed.protocol.study import BaseStudy
from securefed.protocol.transports.outbox import Outbox


def is_request(message: bytes) -> bool:
    return Header.of(message).kind in ANSWERS


def is_for_a_holder(message: bytes) -> bool:
    """Say whether a request comes after the uploads."""
    return Header.of(message).kind in (Kind.CONFIRM, Kind.COLLECT)


class Patience:
    """How long an exchange waits: until the timeout, or until a grace period after enough parties have answered."""

    def __init__(self, requests: Mapping[str, bytes], timeout: float, grace: float | None) -> None:
        self._requests, self._grace, self._deadline = requests, grace, time.monotonic() + timeout
        if isinstance(requests, Outbox) and requests.kind == Kind.CONFIRM:
            self._grace = 0  # any quorum will do, and the absent site would be waited for again

    @property
    def is_over(self) -> bool:
        now = time.monotonic()
        if self._grace is not None and self._has_enough:
            self._deadline, self._grace = min(self._deadline, now + self._grace), None
        return now >= self._deadline

    @property
    def _has_enough(self) -> bool:
        return isinstance(self._requests, Outbox) and self._requests.has_enough()


class Awaited:
    """Picks the answers to some requests out of whatever arrives, so that a transport need not understand them."""

    def __init__(self, study: BaseStudy) -> None:
        self._study = study
        self._requests: dict[str, Header] = {}

    def expect(self, party: str, request: bytes) -> None:
        self._requests[party] = Header.of(request)

    @property
    def parties(self) -> list[str]:
        """Those whose answer is still of use."""
        return list(self._requests)

    def take(self, message: bytes) -> bool:
        """Say whether an authentic message is an answer that was still awaited."""
        study, answer = self._study, Header.of(message)
        sender = study.parties[answer.sender].name
        request = self._requests.get(sender)
        if request is None or answer.question != request.question or answer.kind not in ANSWERS[Kind(request.kind)]:
            return False
        del self._requests[sender]
        if answer.kind == Kind.REFUSAL and study.min_sites == len(study.sites):
            self._requests.clear()  # the sum is over
        return True
