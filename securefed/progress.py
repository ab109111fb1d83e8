"""Lets a caller watch long work. The library itself prints nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int, int], None]
"""Takes what is going on, the steps done, and the steps in all."""

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def watching(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def is_watched() -> bool:
    return _listener.get() is not None


def report(activity: str, done: int = 0, total: int = 1) -> None:
    if (listener := _listener.get()) is not None:
        listener(activity, done, total)
