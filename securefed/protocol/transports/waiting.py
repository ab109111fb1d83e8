"""Helps a transport to wait for answers: which answers are still needed, and how long to wait for them."""

import time
from collections.abc import Mapping

from securefed.protocol.envelopes import Header, Kind
from securefed.protocol.messages import ANSWERS
from securefed.protocol.study import BaseStudy
from securefed.protocol.transports.outbox import Outbox


def is_for_a_holder(message: bytes) -> bool:
    """Say whether a request belongs to a stage after the uploads, and so is addressed to a holder."""
    return Header.of(message).kind in (Kind.CONFIRM, Kind.COLLECT)


class Patience:
    """Decides when a transport stops waiting for one round's answers.

    It stops after `timeout` seconds. With a `grace` period it stops earlier: that many seconds after enough parties
    have answered for the round to be closed.
    """

    def __init__(self, requests: Mapping[str, bytes], timeout: float, grace: float | None) -> None:
        self._requests = requests
        self._grace = grace
        self._deadline = time.monotonic() + timeout
        if isinstance(requests, Outbox) and requests.kind == Kind.CONFIRM:
            # Any quorum of confirmations will do. A grace period would be spent waiting for the absent site again.
            self._grace = 0

    @property
    def is_over(self) -> bool:
        now = time.monotonic()
        if self._grace is not None and self.has_enough:
            self._deadline = min(self._deadline, now + self._grace)
            self._grace = None
        return now >= self._deadline

    @property
    def has_enough(self) -> bool:
        return isinstance(self._requests, Outbox) and self._requests.has_enough()


class Awaited:
    """Picks the answers to a round's requests out of whatever arrives, going by the messages' headers alone."""

    def __init__(self, study: BaseStudy) -> None:
        self._study = study
        self._requests: dict[str, Header] = {}

    def expect(self, party: str, request: bytes) -> Header:
        """Wait for the party's answer to this request from now on. Return the request's header."""
        self._requests[party] = Header.of(request)
        return self._requests[party]

    @property
    def possible_answers(self) -> list[Header]:
        """A header for each kind of answer that each awaited party may give. Their lengths mean nothing."""
        return [
            request._replace(kind=kind, sender=request.recipient, recipient=request.sender)
            for request in self._requests.values()
            for kind in ANSWERS[Kind(request.kind)]
        ]

    @property
    def parties(self) -> list[str]:
        """The parties whose answer is still needed."""
        return list(self._requests)

    def take(self, message: bytes) -> bool:
        """Say whether an authenticated message is an awaited answer. If so, stop waiting for its sender."""
        study, answer = self._study, Header.of(message)
        sender = study.parties[answer.sender].name
        request = self._requests.get(sender)
        if request is None or answer.question != request.question or answer.kind not in ANSWERS[Kind(request.kind)]:
            return False
        del self._requests[sender]
        if answer.kind == Kind.REFUSAL and study.min_sites == len(study.sites):
            self._requests.clear()  # the sum needs every site, so one refusal ends it
        return True
