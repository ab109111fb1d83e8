"""Lets an audit watch the parties in this process. The events hold private keys and unprotected inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from securefed.arithmetic.integers import Integers
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.question import Question
from securefed.protocol.study import BaseStudy
from securefed.protocol.total import Total


@dataclass(frozen=True, repr=False)
class Contributed:
    """A site has turned its data into the integers that it will upload."""

    site: str
    question: Question
    integers: Sequence[Integers]
    source: object


@dataclass(frozen=True, repr=False)
class Answered:
    """A site or key holder has answered a request."""

    keys: PrivateKeys
    request: bytes
    answer: bytes


@dataclass(frozen=True, repr=False)
class Finished:
    """A coordinator has computed a total."""

    study: BaseStudy
    keys: PrivateKeys
    question: Question
    total: Total


Event = Contributed | Answered | Finished

# This is global, and not a context variable, so that a watcher also sees the sums that other threads make.
_watchers: list[Callable[[Event], None]] = []


def notify(event: Event) -> None:
    for watcher in tuple(_watchers):
        watcher(event)


@contextmanager
def watching(watcher: Callable[[Event], None], alone: bool = False) -> Iterator[None]:
    """Call `watcher` for each event in the block. With `alone`, the watchers of outer blocks miss those events."""
    outer = _watchers.copy()
    _watchers[:] = [watcher] if alone else [*outer, watcher]
    try:
        yield
    finally:
        _watchers[:] = outer
