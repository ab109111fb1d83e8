"""Checks that a backend adds exactly and fails cleanly. To check what it leaks, use `securefed.audit` too.

Call it from your own tests:

    from securefed.conformance import check_backend

    def test_my_backend():
        check_backend("my-backend")
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from securefed.aggregator.summing import SecureAggregator
from securefed.backends import Backend, load_backend
from securefed.backends.altering import altered
from securefed.errors import CohortError, ProtocolError, RefusalError

__all__ = ["CHECKS", "check_backend"]


def check_backend(backend: str | Backend, /, **options: Any) -> None:
    """Run all `CHECKS` on a backend with these options. Raise `AssertionError` at the first that fails."""
    loaded = load_backend(backend, **options)
    for check in CHECKS:
        try:
            check(loaded)
        except Exception as error:
            raise AssertionError(f"the {loaded.name} backend fails {check.__name__}: {error}") from error


def adds_integers_of_every_width(backend: Backend) -> None:
    generator = random.Random(0)
    for bits in (1, 29, 61, 62, 125, 300):
        bound = 2**bits
        rows = [[bound, -bound, 0, *(generator.randint(-bound, bound) for _ in range(20))] for _ in range(3)]
        _expect_total(_aggregator(backend, 3, bound=bound, resolution=1), rows)


def adds_values_at_the_bound(backend: Backend) -> None:
    for sites in (4, 17):
        aggregator = _aggregator(backend, sites)
        for sign in (1, -1):
            _expect_total(aggregator, [[sign * 10**15] * 70] * sites)


def adds_every_length(backend: Backend) -> None:
    aggregator, generator = _aggregator(backend, 3, bound=2**20, resolution=1), random.Random(1)
    for length in (0, 1, 2, 131, 132, 133, 4095, 4096, 4097):
        _expect_total(aggregator, [[generator.randint(-(2**20), 2**20) for _ in range(length)] for _ in range(3)])


def adds_weighted_structures(backend: Backend) -> None:
    inputs = [{"layer": np.array([[9.5, -1e-6]], np.float32) * k, "steps": np.int64(k)} for k in (1, 2, 3)]
    total = _aggregator(backend, 3).sum(inputs, weights=[250_000, 1, 0.5])
    _require(total.weight == 250_001.5 and total.value["steps"] == 250_003.5, "the weighted total is wrong")
    _require(total.value["layer"][0, 0] == 9.5 * 250_003.5, "the weighted total is wrong")


def works_after_a_refusal(backend: Backend) -> None:
    aggregator = _aggregator(backend, 3)
    with _raises(RefusalError, "NaN was not refused"):
        aggregator.sum([1.0, 2.0, math.nan])
    _expect_total(aggregator, [[1], [2], [3]])


def finishes_with_the_replies_it_needs(backend: Backend) -> None:
    """A sum must finish with exactly `replies_needed` holders, and must not finish with one fewer."""
    aggregator, rows = _aggregator(backend, 5), [[k, -k] for k in range(5)]
    holders = aggregator.study.holders
    spare = len(holders) - backend.replies_needed(5)
    _expect_total(aggregator, rows, dropouts=holders[:spare])
    if holders:
        with _raises(CohortError, "a sum finished with too few replies"):
            aggregator.sum(rows, dropouts=holders[: spare + 1])


def adds_a_partial_cohort_or_refuses(backend: Backend) -> None:
    """If some sites give no input, the backend must either add the others exactly or raise `CohortError`."""
    aggregator = _aggregator(backend, 5, min_sites=3)
    try:
        total = aggregator.sum({"0": 1, "2": 20, "3": 300})
    except CohortError:
        return
    _require(total.value == 321, "the total of three sites out of five is wrong")


def is_rebuilt_from_its_options(backend: Backend) -> None:
    """A study stores a backend as its dataclass fields, so those must be enough to make it again."""
    _require(type(backend)(**asdict(backend)) == backend, "it cannot be made again from its dataclass fields")
    _require(bool(backend.exposure(5)), "exposure() does not say who can learn an input")


def condenses_under_no_holders_name(backend: Backend) -> None:
    """`condense` must keep a running total under "", where the next holder's reply cannot overwrite it."""
    for (job, holder, *_), reply in _calls(backend)["reply"]:
        kept = backend.condense(job, {holder: reply})
        _require(set(kept) <= {"", holder}, "condense keeps a reply under a name that a later holder could have")


def rejects_bytes_of_the_wrong_size(backend: Backend) -> None:
    """A summand, share or reply that is too short or too long must raise `ProtocolError`."""
    calls = _calls(backend)
    (job, _, summand), _ = calls["add"][0]
    _rejects_damage("summand", summand, partial(backend.add, job, None))
    if not calls["reply"]:
        return
    (_, holder, summed, shares, secret), reply = calls["reply"][0]
    _rejects_damage("sum", summed, lambda bad: backend.reply(job, holder, bad, shares, secret))
    _rejects_damage("share", shares["2"], lambda bad: backend.reply(job, holder, summed, shares | {"2": bad}, secret))

    replies = {name: given for (_, name, *_), given in calls["reply"]}
    (_, final_sum, notes, _), _ = calls["finish"][0]
    _rejects_damage("reply", reply, lambda bad: backend.finish(job, final_sum, notes, replies | {holder: bad}))


CHECKS: tuple[Callable[[Backend], None], ...] = (
    adds_integers_of_every_width,
    adds_values_at_the_bound,
    adds_every_length,
    adds_weighted_structures,
    works_after_a_refusal,
    finishes_with_the_replies_it_needs,
    adds_a_partial_cohort_or_refuses,
    is_rebuilt_from_its_options,
    rejects_bytes_of_the_wrong_size,
    condenses_under_no_holders_name,
)


def _aggregator(backend: Backend, sites: int, **options: Any) -> SecureAggregator:
    return SecureAggregator(range(sites), backend, **options)


def _calls(backend: Backend) -> dict[str, list[tuple[Any, Any]]]:
    """Run one sum, and return the arguments and the result of each call that the parties made to the backend."""
    calls: dict[str, list[tuple[Any, Any]]] = {"add": [], "reply": [], "finish": []}

    def noting(step: str) -> Callable[..., Any]:
        def call(_: Backend, *arguments: Any) -> Any:
            result = getattr(backend, step)(*arguments)
            calls[step].append((arguments, result))
            return result

        return call

    watched = altered(backend, **{step: noting(step) for step in calls})
    _expect_total(_aggregator(watched, 3, bound=2**37, resolution=1), [range(5)] * 3)
    return calls


def _expect_total(aggregator: SecureAggregator, rows: Sequence[Sequence[int]], **options: Any) -> None:
    expected = [Fraction(sum(column)) for column in zip(*rows, strict=True)]
    total = aggregator.sum([np.array(row, object) for row in rows], **options)
    _require(list(total.exact) == expected, f"the total of {len(rows)} × {len(expected)} integers is wrong")


def _rejects_damage(what: str, data: bytes, use: Callable[[bytes], object]) -> None:
    """Check that `use` refuses the data when they are cut short or made longer."""
    if len(data) <= 4:
        return  # the backend does not use this part
    data = bytes(data)
    for damaged in (data[:4], data[:-1], data + bytes(8)):
        with _raises(ProtocolError, f"a {what} of the wrong size was accepted"):
            use(damaged)


@contextmanager
def _raises(expected: type[Exception], otherwise: str) -> Iterator[None]:
    try:
        yield
    except expected:
        return
    raise AssertionError(otherwise)


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)
