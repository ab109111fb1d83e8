"""Lets a caller, such as the command line's progress bar, follow long work. The library itself prints nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int, int], None]
"""Is called with a description of the activity, the number of steps done, and the total number of steps."""

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def watching(listener: Listener) -> Iterator[None]:
    """Send every progress report that is made inside the block to this listener."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def is_watched() -> bool:
    """Say whether anyone is listening, so that a caller can skip preparing a costly report."""
    return _listener.get() is not None


def report(activity: str, done: int = 0, total: int = 1) -> None:
    """Tell the current listener, if there is one, what is going on and how far it has got."""
    listener = _listener.get()
    if listener is not None:
        listener(activity, done, total)
