"""What keeps securefed's objects safe when a program forks, as `multiprocessing` does on Linux.

A fork copies all memory, but only the thread that calls it. So the child has its own copy of every budget, and a lock
that another thread held at that moment stays locked for ever.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from threading import Lock
from typing import Any, TypeVar
from weakref import WeakSet

from securefed.errors import CopyError

Value = TypeVar("Value")


class cached_property(functools.cached_property[Value]):  # noqa: N801
    """The standard decorator as it is from Python 3.12 on. In 3.11 it holds a lock, on which a child could hang."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        super().__init__(compute)
        self.lock = nullcontext()


class OneThreadAtATime:
    """A lock for an object's state. In a child that was forked while the state was changing, it raises."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._lock = Lock()
        self._was_forked_in_use = False
        _locks.add(self)

    @contextmanager
    def held(self) -> Iterator[None]:
        if self._was_forked_in_use:
            raise CopyError(
                f"this process was forked while {self._what} was in the middle of a sum, so its copy is incomplete; "
                "make a new one in this process"
            )
        with self._lock:
            yield


_locks: WeakSet[OneThreadAtATime] = WeakSet()


def _note_held_locks() -> None:
    for lock in _locks:
        lock._was_forked_in_use = lock._lock.locked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_held_locks)
