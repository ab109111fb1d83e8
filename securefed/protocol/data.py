"""The data from which a site computes its answers."""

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
from securefed.protocol.evidence import CheckedTotal
from securefed.protocol.history import Charge
from securefed.protocol.policy import DataDigests, Policy
from securefed.protocol.question import Question, packed
from securefed.protocol.refusals import FAILED, NO_INPUT
from securefed.protocol.study import VALUES, BaseStudy

Function = Callable[[Mapping[str, Any]], Any]
"""Computes a site's arrays from the question's public parameters."""

_MOST_VECTORS = 300  # a wider matrix is digested as a whole
_LEAST_DISTINCT_VALUES = 10
_LONGEST_BLOCK = 2**24


@dataclass(frozen=True)
class AnswerContext:
    """What a source may consult while it answers one question."""

    policy: Policy
    """Has the study, the site's keys, and the history of the site's earlier answers."""
    charge: Charge
    """What the ledger will record of this answer. A source may add to it."""
    checked_total: CheckedTotal | None
    """The earlier total on which the question depends. The site has verified it against all sites' proofs."""
    workspace: bytes = b""
    """What the source has kept from the run's rounds of preparation, if there were any."""


class Source(Protocol):
    """Anything from which a site can answer questions, such as `Data` or `Update`."""

    def digests(self, question: Question) -> DataDigests:
        """Return hashes of the site's data, by which the site can tell in a later question whether they changed."""

    def answer(self, question: Question, context: AnswerContext) -> tuple[Any, Any]:
        """Return the values, and their weight or None. Raise to refuse the question."""


@dataclass(frozen=True, repr=False)
class Data:
    """A site's data, given either as functions that compute named statistics or as values with their weight."""

    statistics: Mapping[str, Function] = field(default_factory=dict)
    arrays: Iterable[Any] = ()
    """The arrays that the functions read, by which a ledger recognises the same data again. Without them, a
    `Participant` detects changed data by calling the functions again for the earlier questions of the analysis."""
    values: Any = None
    weight: Any = None

    def digests(self, question: Question) -> DataDigests:
        arrays = list(self.arrays)
        if self.values is not None:
            for array in flatten(self.values, question.layout):
                arrays += _blocks(array)
        if self.statistics:
            return DataDigests(digest_of_arrays(arrays), vectors=tuple(_digests_of_vectors(arrays)))
        weighted = None if self.values is None else self._values_and_weight(arrays, question)
        return DataDigests(digest_of_arrays(arrays), is_fixed=False, weighted=weighted)

    def answer(self, question: Question, context: AnswerContext | None = None) -> tuple[Any, Any]:
        if question.statistic in self.statistics:
            return self.statistics[question.statistic](question.params), None
        if question.statistic != VALUES:
            raise InputError(
                f"this site has no function for the statistic {question.statistic!r}; give it one in statistics=",
                FAILED,
            )
        if self.values is None:
            raise InputError("no values were offered for this question; call offer() before it is asked", NO_INPUT)
        return self.values, self.weight

    def _values_and_weight(self, arrays: list[Any], question: Question) -> tuple[bytes, bytes] | None:
        """Return a digest of the values and their weight as text, or None if another weight could reveal nothing."""
        digest = hashlib.sha256()
        some_nonzero_values: set[float] = set()
        for array in arrays:
            flat = np.ascontiguousarray(array, float).reshape(-1) + 0.0  # adding 0.0 turns -0.0 into 0.0
            digest.update(flat.data)
            some_nonzero_values.update(flat[np.flatnonzero(flat)[:100]].tolist())
        if not some_nonzero_values:
            return None  # zeros stay zeros under any weight
        if len(some_nonzero_values) == 1:
            # A single number, such as an accuracy, can recur by chance. So it counts only under the same parameters.
            digest.update(packed(question.params))
        weight = 1 if self.weight is None else as_number(self.weight)
        return digest.digest(), str(weight).encode()


class Update(ABC):
    """A source that answers by training a model for one round.

    The sites that take part may differ from round to round, and a model that has converged gives the same update
    again. So the policy does not refuse the same update with another cohort, and only warns the site's operator.
    """

    digest = b""
    """A digest of the update, which `train` sets."""

    @abstractmethod
    def train(self, study: BaseStudy, question: Question) -> tuple[Any, Any]:
        """Return the trained values, and their weight."""

    def digests(self, question: Question) -> DataDigests:
        return DataDigests(self.digest, is_fixed=False, is_update=True)

    def answer(self, question: Question, context: AnswerContext) -> tuple[Any, Any]:
        return self.train(context.policy.study, question)


def digest_of_arrays(arrays: Iterable[Any]) -> bytes:
    """Digest arrays whatever their order and the order of their values, so that shuffled data do not count as new."""
    digests = (hashlib.sha256(np.sort(np.asarray(array, float), axis=None).data).digest() for array in arrays)
    return b"".join(sorted(hashlib.sha256(digest).digest() for digest in digests))


def _digests_of_vectors(arrays: Iterable[Any]) -> Iterator[bytes]:
    """Digest each vector `matrix[:, j]`, and each other array whole.

    A vector with few distinct values is skipped, since unrelated data could have the same values by chance.
    """
    for array in map(np.asarray, arrays):
        is_narrow_matrix = array.ndim == 2 and array.shape[1] <= _MOST_VECTORS
        vectors = array.T if is_narrow_matrix else [array]
        for vector in vectors:
            if len(np.unique(vector)) >= _LEAST_DISTINCT_VALUES:
                yield digest_of_arrays([vector])


def _blocks(array: NDArray[Any]) -> list[NDArray[Any]]:
    """Cut up a long array, so that digesting it takes a bounded amount of memory."""
    if array.size <= _LONGEST_BLOCK:
        return [array]
    return np.split(array.reshape(-1), range(_LONGEST_BLOCK, array.size, _LONGEST_BLOCK))
