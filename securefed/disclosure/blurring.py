"""Blurred totals: each row has a secret weight near 1, so that the difference of two totals is mostly noise.

The noise has the shape of the data, needs no bounds, and selects nobody. It is no guarantee. Its size is given in
*people*: noise of 4 people has the variance of the sum of 4 random people's values, over all sites together.

The logarithm of a weight is a sum of independent Gaussian layers. Each layer has a key of its own, and comes back
unchanged in every question that has the same key, so that asking many related questions cannot average it away.

    layer           is the same in all questions that    hides
    each column     read that column                     a changed row; the people in whom two columns differ
    missing values  lose as many rows to that column     the few people who lack a value in it
    all rows        read the same rows                   people in third and fourth cumulants; a far value
    the question    read the same rows and columns       people who stand out in several columns together, or in a tail

Every key also depends on the site's private key and on every site's table, so any update draws all weights anew.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtri

from securefed.array_types import Flags, Matrix
from securefed.crypto.keyed import keyed_digests
from securefed.crypto.stream import Stream
from securefed.disclosure import subgroups
from securefed.disclosure.exact_numbers import ExactNumbers
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rule import AnalysisPlan
from securefed.disclosure.table_secret import TableSecret
from securefed.names import key
from securefed.tables.collinearity import leverages
from securefed.tables.noise import Blur, NoiseLabels, Weights
from securefed.tables.rows import Rows

# The noise of each layer, in people.
_FOR_EACH_LEVEL = 4.0
"""Of a flag or category, however few people have the level."""
_FOR_EACH_ARM = 3.0
"""More, for the means of a baseline table: one person who changes arms shows in both."""
_FOR_A_MEASUREMENT = 1.5
"""Times 1 + z², for a row that is z standard deviations from its site's mean."""
_FOR_A_MISSING_VALUE = 16.0
"""Divided by the number of rows that are dropped, since those people also hide each other."""
_FOR_THE_QUESTION = 1.5
"""Times a row's leverage among the question's columns, and so about this much for each column."""
_IN_THE_TAIL = 4.0
"""Under cumulants, a row this many standard deviations out in some column has a weight of variance 1."""
_MOST_COLUMNS = 12

CUMULANT_VARIANCE = 0.1
"""The variance that every row's weight has in an analysis of third or fourth cumulants."""
COUNT_NOISE = 1.5
"""The standard deviation of the noise that is added to a count of people, over all sites together."""
_PRESENCE_BITS = 26
"""A site's mark has a secret size of up to so many bits, so that the largest mark drowns the others."""
_MOST_LOG_VARIANCE = math.log(2)  # a weight's own variance is then 1

_Layer = tuple[object, Matrix | float]
"""What the layer's key is made from, and its variance for each row."""


class SecretBlur(Blur):
    """The weights and noise of one site's rows, in one analysis.

    Args:
        least_variance: What every row needs to cover a far value.
    """

    def __init__(
        self, rows: Rows, secret: TableSecret, flow: PatientFlow, plan: AnalysisPlan, least_variance: float
    ) -> None:
        super().__init__(len(rows))
        self._rows, self._secret, self._flow, self._plan = rows, secret, flow, plan
        self._least_variance = max(least_variance, CUMULANT_VARIANCE if plan.has_cumulants else 0)
        self._which_rows = hashlib.sha256(np.packbits(rows.used).data).digest()
        self._share = len(rows) / max(flow.rows, len(rows))
        self.exact_numbers: ExactNumbers | None = None

    @cached_property
    def weights(self) -> Weights:
        names = sorted(map(key, self._rows.columns))
        split = self._plan.split
        question = ("question", self._which_rows, names, self._plan.strata_columns, split and split.each_site)
        # In a wide question, the layers of all its columns together would be far more than any one of them needs.
        scale = min(_MOST_COLUMNS / len(names), 1)
        layers = list(self._column_layers(self._rows.columns, scale))
        if self._plan.has_cumulants:
            layers.append((question, scale * self._question_variances() + self._tail_variances()))
        else:
            layers.append((question, self._question_variances()))
        if self._least_variance:
            layers.append((("all rows", self._which_rows, self._least_variance), math.log1p(self._least_variance)))
        return self._combined(layers)

    def weights_of(self, names: Sequence[str]) -> Weights:
        arms = [name for name in names if name in self._plan.strata_columns]
        of_arms = [
            (("arms", key(name)), _FOR_EACH_ARM / _FOR_EACH_LEVEL * self._column_variances(name)) for name in arms
        ]
        return self._combined([*self._column_layers(names), *of_arms])

    def for_exact_number(self, outcome: str, *others: str) -> Weights:
        assert self.exact_numbers is not None
        if self.exact_numbers.allow(self._rows, self._flow, (outcome, *others), self._subgroups_of(outcome)):
            return super().for_exact_number(outcome, *others)
        # A layer of its own, since the others can be estimated from the exact number that was sent earlier.
        variances = np.max([self._column_variances(name) for name in (outcome, *others[:1])], axis=0)
        # Exact numbers about many outcomes amount to a covariance, in which one person is harder to hide.
        outcomes = self.exact_numbers.exact_outcomes(self._flow, self._rows.coverage.study.rules.min_differing)
        # Half of it is the same in all sets of rows, so that questions on many sets cannot average it away.
        purposes = [("nearly exact", outcomes, rows) for rows in (None, self._which_rows)]
        return self._combined((purpose, max(outcomes, 1) * variances / 2) for purpose in purposes)

    def for_exact_count(self, column: str, *others: str) -> Weights:
        assert self.exact_numbers is not None
        if not self._subgroups_of(column) and self.exact_numbers.is_unchanged(self._rows, self._flow, column):
            return self._ones()
        return self.for_exact_number(column, *others)

    def count_noise(self, labels: NoiseLabels, is_shared: bool = True) -> Matrix:
        # Half of the variance is the same in all questions. The other half hides the rows by which two of them differ.
        keys = self._key("count"), self._key("count", self._which_rows)
        noise = sum(_normal_values()[keyed_digests(one, labels.ravel()) >> np.uint64(48)] for one in keys)
        return np.asarray(
            np.reshape(noise, labels.shape) * COUNT_NOISE * math.sqrt((self._share if is_shared else 1) / 2)
        )

    def presence(self, marks: Flags, labels: NoiseLabels) -> Matrix:
        digests = keyed_digests(self._key("presence", self._flow.rows), labels.ravel()).reshape(labels.shape)
        return np.asarray(marks * 2 ** (_PRESENCE_BITS * (digests / 2**64)))

    def counts_as_site(self, column: str | None = None, level: int | None = None) -> bool:
        too_rare = self._plan.too_rare
        if too_rare is None or (too_rare.small_sites and len(self._rows) < self._rows.coverage.study.rules.min_rows):
            return False
        return all((column, level) != self._rows.coverage.columns_and_levels[place] for place in too_rare.places)

    def people_isolated(self, column: str) -> list[float]:
        assert self.exact_numbers is not None
        return self.exact_numbers.people_isolated(self._rows, self._flow, column, self._subgroups_of(column))

    def _subgroups_of(self, column: str) -> str | None:
        """Return the column by whose levels an exact number about this one is split, if any."""
        return None if column == self._plan.by else self._plan.by

    def _column_layers(self, names: Sequence[str], scale: float = 1) -> Iterator[_Layer]:
        dropped_only_for = dict(zip(self._rows.coverage.variables, self._flow.dropped_only_for, strict=True))
        for name in sorted(names, key=key):
            yield ("column", key(name)), scale * self._column_variances(name)
        # A site that lacks the column, or has no missing value in it, adds its share of this layer too.
        for name in sorted(dropped_only_for, key=key):
            if dropped := dropped_only_for[name]:
                yield ("missing", key(name), dropped), _FOR_A_MISSING_VALUE / dropped / self._flow.all_rows

    def _column_variances(self, name: str) -> Matrix:
        """These depend on the whole column, and not on the question. Else the noise could be told by how it grows."""
        table = self._secret.table
        column = table.column(name)
        is_present = ~np.isnan(column) if table.has_missing(name) else slice(None)
        values, people = column[is_present], np.zeros(len(column))
        if len(values) and (table.has_levels(name) or _has_two_values(values)):
            level, _ = pd.factorize(values)
            people[is_present] = (_FOR_EACH_LEVEL * len(values) / np.bincount(level))[level]
        elif len(values):
            squares = np.square(values - values.mean())
            people[is_present] = _FOR_A_MEASUREMENT + squares * (_FOR_A_MEASUREMENT / squares.mean())
        return np.asarray(self._in_use(people) / self._flow.all_rows)

    def _in_use(self, for_whole_table: NDArray[Any]) -> NDArray[Any]:
        return for_whole_table if len(for_whole_table) == len(self._rows) else for_whole_table[self._rows.used]

    def _question_variances(self) -> Matrix:
        """Leverage is taken within each subgroup or arm, since each is summed by itself."""
        rows = self._rows
        if not self._plan.strata_columns:
            leverage = rows.leverages(range(len(rows.coverage.columns_and_levels)))
        else:
            leverage = np.zeros(len(rows))
            for marked in subgroups.members(rows, self._plan.strata_columns):
                if marked.any():
                    leverage[marked] = leverages(rows.with_levels(marked))
        return _FOR_THE_QUESTION * self._share * leverage

    def _tail_variances(self) -> Matrix:
        """A few rows make up most of a sum of sixth powers, so only their noise can hide another such row."""
        largest = np.zeros(len(self._rows))
        for name in self._rows.columns:
            if not self._rows.has_levels(name):
                squares = np.square(self._rows[name] - self._rows[name].mean())
                np.maximum(largest, squares / (squares.mean() or 1), out=largest)
        largest = np.minimum(largest / _IN_THE_TAIL**2, 1)
        return np.asarray(largest * largest * largest * _MOST_LOG_VARIANCE)

    def _combined(self, layers: Iterable[_Layer]) -> Weights:
        logarithms, variances = np.zeros((2, len(self._rows)))
        for purpose, variance in layers:
            # One draw for each row of the whole table, so that a row keeps its draw whichever others are dropped.
            draws = Stream(self._key(purpose)).read(2 * len(self._rows.used)).view("<u2")
            logarithms += np.sqrt(variance) * _normal_values().take(self._in_use(draws))
            variances += variance
        capped = np.minimum(variances, _MOST_LOG_VARIANCE)
        weights = np.exp(logarithms * np.sqrt(capped / np.maximum(variances, 1e-300)) - capped / 2)
        # With a mean of exactly 1, a weighted sum is still divided by the number of rows.
        return Weights(weights / weights.mean(), np.expm1(capped))

    def _key(self, *purpose: object) -> bytes:
        return self._secret.key_of_table(self._flow.seed, *purpose)


def _has_two_values(values: Matrix) -> bool:
    return all(((part == part.min()) | (part == part.max())).all() for part in (values[:100], values))


@cache
def _normal_values() -> Matrix:
    """The standard normal distribution's quantiles, to be picked by 16 random bits."""
    return np.asarray(ndtri((np.arange(2**16) + 0.5) / 2**16))
