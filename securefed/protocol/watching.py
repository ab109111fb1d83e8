"""Lets an audit watch the parties in this process. What it is shown is as secret as their keys and data."""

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
    keys: PrivateKeys
    request: bytes
    answer: bytes


@dataclass(frozen=True, repr=False)
class Finished:
    study: BaseStudy
    keys: PrivateKeys
    question: Question
    total: Total


Event = Contributed | Answered | Finished

# Not a context variable: a pipeline's threads must be seen too.
_watchers: list[Callable[[Event], None]] = []


def notify(event: Event) -> None:
    for watcher in tuple(_watchers):
        watcher(event)


@contextmanager
def watching(watcher: Callable[[Event], None], alone: bool = False) -> Iterator[None]:
    """Show each event to the watcher and, unless it is `alone`, to those outside it."""
    outer = _watchers.copy()
    _watchers[:] = [watcher] if alone else [*outer, watcher]
    try:
        yield
    finally:
        _watchers[:] = outer
