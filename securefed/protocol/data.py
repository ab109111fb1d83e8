"""What a site answers from."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.nested import flatten
from securefed.errors import InputError
from securefed.protocol.answer import as_number
from securefed.protocol.messages import NO_INPUT, Question, packed
from securefed.protocol.policy import Basis, Policy
from securefed.protocol.study import VALUES, Study

Function = Callable[[Mapping[str, Any]], Any]
"""Computes a site's arrays from the question's public parameters."""


_MOST_COLUMNS, _TELLING_VALUES = 300, 10
_LONGEST_BLOCK = 2**24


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
        offered = () if self.values is None else flatten(self.values, question.layout)
        # A long vector is cut up, so that its digest takes bounded memory.
        arrays = [*self.arrays, *(block for array in offered for block in _blocks(array))]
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
            values.update((flat := np.ascontiguousarray(array, float).reshape(-1) + 0.0).data)
            seen.update(flat[np.flatnonzero(flat)[:100]].tolist())
        if not seen:
            return None  # zeros are zeros under any weight
        if len(seen) == 1:  # a lone number, such as an accuracy, can recur by chance in another round
            values.update(packed(question.params))
        return values.digest(), str(1 if self.weight is None else as_number(self.weight)).encode()


class Update(ABC):
    """A model after a round of training.

    Rounds are meant to differ in their sites, and a model that has converged gives the same update again. So the
    ledger does not refuse that, and only warns the site's operator.
    """

    digest = b""
    """Of the update, once it is trained."""

    @abstractmethod
    def train(self, study: Study, question: Question) -> tuple[Any, Any]:
        """Return the values, and their weight."""

    def basis(self, question: Question) -> Basis:
        return Basis(self.digest, is_fixed=False, is_update=True)

    def answer(self, question: Question, policy: Policy) -> tuple[Any, Any]:
        return self.train(policy.study, question)


def _telling_columns(arrays: Iterable[Any]) -> Iterator[bytes]:
    """Digest each column that has enough different values for other data not to share it by chance."""
    for array in map(np.asarray, arrays):
        for column in array.T if array.ndim == 2 and array.shape[1] <= _MOST_COLUMNS else [array]:
            if len(np.unique(column)) >= _TELLING_VALUES:
                yield digest_of_arrays([column])


def digest_of_arrays(arrays: Iterable[Any]) -> bytes:
    """Sorted, so that saving a table with its rows or columns in another order does not make it new data."""
    digests = (hashlib.sha256(np.sort(np.asarray(array, float), axis=None).data).digest() for array in arrays)
    return b"".join(sorted(hashlib.sha256(digest).digest() for digest in digests))


def _blocks(array: NDArray[Any]) -> list[NDArray[Any]]:
    if array.size <= _LONGEST_BLOCK:
        return [array]
    return np.split(array.reshape(-1), range(_LONGEST_BLOCK, array.size, _LONGEST_BLOCK))
