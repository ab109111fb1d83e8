"""What a site answers from, and how an answer becomes integers."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Protocol

import numpy as np

from securefed.encoding import Encoding, exact
from securefed.errors import InputError
from securefed.federation.layout import ArrayLayout, flatten
from securefed.federation.messages import NO_INPUT, Question, packed
from securefed.federation.policy import Basis, Policy
from securefed.federation.study import VALUES, Study
from securefed.integers import Integers

Function = Callable[[Mapping[str, Any]], Any]
"""Computes a site's arrays from the question's public parameters."""


_MOST_COLUMNS, _TELLING_VALUES = 300, 10


class Source(Protocol):
    """A site's data: `Data`, or a table."""

    def basis(self, question: Question) -> Basis: ...

    def answer(self, question: Question, policy: Policy) -> tuple[Any, Any]:
        """Return the values, and their weight or None."""


@dataclass(frozen=True, repr=False)
class Data:
    """What a site answers from: functions for named statistics, or values with their weight."""

    statistics: Mapping[str, Function] = field(default_factory=dict)
    arrays: Iterable[Any] = ()
    """What the functions read, by which a ledger recognises the same data again. Without them, a `Participant`
    notices a change by calling the functions again for the earlier questions of the analysis."""
    values: Any = None
    weight: Any = None

    def basis(self, question: Question) -> Basis:
        arrays = [*self.arrays, *(() if self.values is None else flatten(self.values, question.layout))]
        if self.statistics:
            return Basis(digest_of_arrays(arrays), parts=tuple(_telling_columns(arrays)))
        weighted = None if self.values is None else self._weighted(arrays, question)
        return Basis(digest_of_arrays(arrays), is_fixed=False, weighted=weighted)

    def answer(self, question: Question, policy: Policy) -> tuple[Any, Any]:
        if question.statistic in self.statistics:
            return self.statistics[question.statistic](question.params), None
        if question.statistic != VALUES:
            raise InputError(f"it has no function for the statistic {question.statistic!r}", "failed")
        if self.values is None:
            raise InputError("no values were offered for this question", NO_INPUT)
        return self.values, self.weight

    def _weighted(self, arrays: list[Any], question: Question) -> tuple[bytes, bytes] | None:
        values, seen = hashlib.sha256(), set[float]()
        for array in arrays:
            values.update(flat := np.ascontiguousarray(array, float).reshape(-1) + 0.0)
            seen.update(flat[np.flatnonzero(flat)[:100]].tolist())
        if not seen:
            return None  # zeros are zeros under any weight
        if len(seen) == 1:  # a lone number, such as an accuracy, can recur by chance in another round
            values.update(packed(question.params))
        return values.digest(), str(1 if self.weight is None else _as_number(self.weight)).encode()


def _telling_columns(arrays: Iterable[Any]) -> Iterator[bytes]:
    """Digest each column that has enough different values for other data not to share it by chance."""
    for array in map(np.asarray, arrays):
        for column in array.T if array.ndim == 2 and array.shape[1] <= _MOST_COLUMNS else [array]:
            if len(np.unique(column)) >= _TELLING_VALUES:
                yield digest_of_arrays([column])


def digest_of_arrays(arrays: Iterable[Any]) -> bytes:
    """Sorted, so that saving a table with its rows or columns in another order does not make it new data."""
    digests = (hashlib.sha256(np.sort(np.asarray(array, float), axis=None).tobytes()).digest() for array in arrays)
    return b"".join(sorted(hashlib.sha256(digest).digest() for digest in digests))


def encode(study: Study, question: Question, values: Any, weight: Any) -> list[Integers]:
    """Round an answer onto the study's grid: one vector for each job of the question."""
    if question.weighted != (weight is not None):
        raise InputError("a weight must be offered if, and only if, the sum is weighted", "weight")
    jobs, encodings, arrays = question.jobs(study), question.encodings(study), list(flatten(values, question.layout))
    if not question.weighted:
        return [encodings[0].encode(arrays, jobs[0].bits)]
    weight = _exact_weight(weight, encodings[1])
    steps = Integers.from_ints([round(weight / encodings[1].step)], jobs[1].bits)
    return [encodings[0].encode(arrays, jobs[0].bits, weight), steps]


def _as_number(weight: Any) -> Fraction:
    try:
        (array,) = flatten(weight, ArrayLayout(()))
        return exact(array[()])
    except InputError:
        raise InputError("the weight must be one finite number, not NaN, infinity or text", "weight") from None


def _exact_weight(weight: Any, encoding: Encoding) -> Fraction:
    if (number := _as_number(weight)) < 0:
        raise InputError("the weight is negative; weights must be 0 or more", "weight")
    # From this size on, the grid holds every float64 exactly.
    least = encoding.step * 2**52
    if number and not least <= number <= encoding.bound:
        raise InputError(
            f"the weight is outside the bounds {float(least):.2g} to {encoding.bound:.2g}; rescale it",
            "weight",
        )
    return number
