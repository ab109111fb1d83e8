"""Spreads long work over the processor's cores.

Threads are enough for that, because AES, NumPy and GMP release Python's global interpreter lock while they work on a
long vector. The threads last only as long as the call that needs them, so none is running when a program forks.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextvars import ContextVar, copy_context
from functools import cache, partial
from itertools import pairwise
from typing import TypeVar

from securefed.errors import StudyError, whole_number

Item = TypeVar("Item")
Result = TypeVar("Result")

LIMIT_VARIABLE = "SECUREFED_THREADS"
BYTES_WORTH_A_THREAD = 1 << 20
"""Starting a thread takes about as long as going through this many bytes."""

_MOST_BY_DEFAULT = 8  # more threads would mostly wait for the interpreter lock, and each needs memory for its work

_limit: int | None = None
_is_in_worker = ContextVar("is_in_worker", default=False)


def limit_threads(count: int | None) -> None:
    """Let each sum in this process use at most `count` threads. The total is the same with any number.

    None restores the default: the environment variable SECUREFED_THREADS, or else one thread for each core, up to 8.
    """
    global _limit
    _limit = None if count is None else whole_number("threads", count, 1)


def available() -> int:
    """Return how many threads the caller may use. Work that is already spread over threads gets no more of them."""
    if _is_in_worker.get():
        return 1
    if _limit is not None:
        return _limit
    setting = os.environ.get(LIMIT_VARIABLE, "").strip()
    if not setting:
        return min(_cores(), _MOST_BY_DEFAULT)
    if not setting.isdecimal() or int(setting) < 1:
        raise StudyError(f"{LIMIT_VARIABLE} must be a whole number of at least 1, not {setting!r}")
    return int(setting)


def in_order(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Do as `map` does, but on several threads. Only a few results are computed ahead, which bounds the memory."""
    _keep_freed_memory()
    count = available()
    if count == 1 or not threading.main_thread().is_alive():  # Python makes no pool once the main thread has ended
        yield from map(work, items)
        return
    pool = futures.ThreadPoolExecutor(count, "securefed")
    try:
        started: deque[Callable[[], Result]] = deque()
        for item in items:
            started.append(_start(pool, partial(work, item)))
            if len(started) > count + 1:
                yield started.popleft()()
        while started:
            yield started.popleft()()
    finally:
        pool.shutdown(cancel_futures=True)


def over_positions(work: Callable[[slice], None], length: int, bytes_each: int) -> None:
    """Cut the positions of a vector into one span for each thread, and call `work` on every span.

    `bytes_each` is a rough cost of one position: how many bytes the work reads and writes for it, temporary arrays
    included. It only decides how many threads are worth starting. A short vector is not cut at all.
    """
    worthwhile = length * bytes_each // BYTES_WORTH_A_THREAD
    if worthwhile < 2:
        work(slice(0, length))
        return
    count = min(worthwhile, length, available())
    ends = [length * number // count for number in range(count + 1)]
    list(in_order(work, [slice(start, stop) for start, stop in pairwise(ends)]))


def blocks(span: slice, size: int) -> Iterator[slice]:
    """Cut a span into blocks of `size` positions. Working on one block at a time keeps it in the processor's cache."""
    return (slice(start, min(start + size, span.stop)) for start in range(span.start, span.stop, size))


def _start(pool: futures.Executor, work: Callable[[], Result]) -> Callable[[], Result]:
    """Start the work, and return a function that waits for its result."""
    context = copy_context()  # carries NumPy's error settings, and the listener for progress
    context.run(_is_in_worker.set, True)
    try:
        return pool.submit(context.run, work).result
    except RuntimeError:  # the main thread has just ended, so the caller does the work
        return partial(context.run, work)


@cache
def _keep_freed_memory() -> None:
    """Have the C library reuse the memory of long vectors, rather than hand it back and fetch it again page by page.

    glibc keeps up to twice the size of the largest block that it has seen freed, if that is below 32 MiB: see
    mallopt(3). So we free such a block once. It is never written to, and so costs nothing, also on other systems.
    """
    bytes(31 << 20)


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))  # a container or a batch job may be given only some of the cores
    return os.cpu_count() or 1
