"""The states through which the coordinator takes a sum, and which message answers which."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from securefed.federation.envelopes import Header, Kind, split
from securefed.federation.outbox import Outbox
from securefed.federation.study import Study


class State(Enum):
    IDLE = auto()
    UPLOADING = auto()
    REPLYING = auto()


@dataclass(frozen=True)
class Round:
    request: Kind | None
    asked: Callable[[Study], tuple[str, ...]]
    answers: tuple[Kind, ...]
    needed: Callable[[Study], int]
    """How many of those asked must answer."""


# `ask` leads from any state to UPLOADING, and `advance` to the next row, or from the last to IDLE. A round that asks
# no one is passed through. A refusal that is not excused leads to IDLE. A long vector takes both rounds for each part
# in turn or, where the holders only unmask, the first for all parts and then the second.
ROUNDS = {
    State.IDLE: Round(request=None, asked=lambda study: (), answers=(), needed=lambda study: 0),
    State.UPLOADING: Round(
        request=Kind.ASK,
        asked=lambda study: study.site_names,
        answers=(Kind.UPLOAD, Kind.REFUSAL, Kind.LOST),
        needed=lambda study: study.min_sites,
    ),
    State.REPLYING: Round(
        request=Kind.COLLECT,
        asked=lambda study: study.holders,
        answers=(Kind.REPLY, Kind.LOST),
        needed=lambda study: study.backend.replies_needed(len(study.sites)),
    ),
}

_ANSWERS = {round_.request: round_.answers for round_ in ROUNDS.values()}


def is_request(message: bytes) -> bool:
    return Header.of(message).kind in _ANSWERS


def opens_a_sum(message: bytes) -> bool:
    return Header.of(message).kind == ROUNDS[State.UPLOADING].request


class Patience:
    """How long an exchange waits: until the timeout, or until a grace period after enough parties have answered."""

    def __init__(self, requests: Mapping[str, bytes], timeout: float, grace: float | None) -> None:
        self._requests, self._grace, self._deadline = requests, grace, time.monotonic() + timeout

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

    def __init__(self, study: Study) -> None:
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
        study = self._study
        first, *shares = split(study, message, verify=False)
        request = self._requests.get(first.sender)
        if request is None or first.question != request.question or first.kind not in _ANSWERS[Kind(request.kind)]:
            return False
        if first.digest and first.kind == Kind.UPLOAD and len(shares) != len(set(study.holders) - {first.sender}):
            return False  # a copy that stopped between two envelopes has only good signatures
        del self._requests[first.sender]
        if first.kind == Kind.REFUSAL and study.min_sites == len(study.sites):
            self._requests.clear()  # the sum is over
        return True
