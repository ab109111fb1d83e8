"""Blurs totals by giving each row a secret weight near 1.

Two exact totals that differ by one patient give that patient's row. With the weights, the difference of two totals is
mostly noise. The noise has the shape of the data, needs no bounds, and leaves nobody out. It is not differential
privacy, and gives no guarantee.

The size of the noise is given in *people*. Noise of 4 people has the variance of the sum of 4 random people's values,
over all sites together. All the rows of one patient get the same weight, since separate weights would average out. If
some patient has many more rows than the average, the noise grows to hide that patient: see `heaviest_patient`.

The logarithm of a weight is a sum of independent Gaussian layers. Each layer has a key of its own, and comes back
unchanged in every question that has the same key, so that asking many related questions cannot average it away.

    layer           is the same in all questions that    hides
    each column     read that column                     a changed row; the people in whom two columns differ
    missing values  lose as many rows to that column     the few people who lack a value in it
    each variable   have that term, or the same filter   the people by whom two bands or two filters differ
    all rows        read the same rows                   people in third and fourth cumulants; a far value
    outliers        set as many outliers aside           the outliers, by whom totals with and without them differ
    the question    read the same rows and columns       people who stand out in several columns together, or in a tail

A term has the layers of the columns that it reads, and a filter keeps the layers of the whole table. Otherwise each new
term or filter would bring entirely new noise, which could be averaged away.

Every key also depends on the site's private key and on every site's table, so any update draws all weights anew.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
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
from securefed.disclosure.extreme_values import FAR
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rule import AnalysisPlan
from securefed.disclosure.table_secret import TableSecret
from securefed.forking import cached_property
from securefed.names import key
from securefed.tables.collinearity import leverages
from securefed.tables.noise import Blur, NoiseLabels, Weights
from securefed.tables.rows import Rows
from securefed.tables.table import Table

# The noise of each layer, in people.
_FOR_EACH_LEVEL = 4.0
"""The noise for each level of a flag or category, however few people have that level."""
_FOR_EACH_ARM = 3.0
"""Further noise for the means of a baseline table, since one person who changes arms shows in both arms."""
_FOR_A_MEASUREMENT = 1.5
"""The noise for a measurement. A row that is z standard deviations from its site's mean gets this × (1 + z²)."""
_FOR_A_MISSING_VALUE = 16.0
"""This is divided by the number of patients that a column drops, since those people also hide each other."""
_FOR_THE_QUESTION = 1.5
"""A row gets this times its leverage among the question's columns. That adds up to about this much per column."""
_FOR_OUTLIERS = 4.0 * FAR**2
"""The noise in totals without the outliers. It hides an outlier of up to `FAR` standard deviations. For a farther
outlier, the rule of extreme values has already added noise to the totals that include it."""
_IN_THE_TAIL = 4.0
"""Under cumulants, a row this many standard deviations out in some column has a weight of variance 1."""
_MOST_COLUMNS = 12
"""In a wider question, the columns share the noise of this many. Together they would add far more than is needed."""

CUMULANT_VARIANCE = 0.1
"""The variance that every row's weight has in an analysis of third or fourth cumulants."""
COUNT_NOISE = 1.5
"""The standard deviation of the noise that is added to a count of people, over all sites together."""
_PRESENCE_BITS = 26
"""A site says "yes" with a secret number of up to this many bits, so the total does not show how many sites did."""
_MOST_LOG_VARIANCE = math.log(2)  # a weight's own variance is then 1

_Layer = tuple[object, Matrix | float]
"""One layer of noise: the purpose from which its key is derived, and its variance for each patient."""


class CountNoise(Blur):
    """Draws only the noise for counts, for the sum that comes before the patients have been counted.

    Args:
        share: This site's share of the noise.
    """

    def __init__(self, secret: TableSecret, share: float) -> None:
        super().__init__(0)
        self._secret, self._share = secret, share

    def count_noise(self, labels: NoiseLabels, is_shared: bool = True) -> Matrix:
        return _count_noise([self._secret.key_of_table("groups")], labels, self._share if is_shared else 1)

    def presence(self, marks: Flags, labels: NoiseLabels) -> Matrix:
        return _presence(self._secret.key_of_table("presence in groups"), marks, labels)

    def rounded(self, counts: Matrix, labels: NoiseLabels) -> Matrix:
        return np.asarray(
            np.floor(counts + (keyed_digests(self._secret.key_of_table("rounding"), labels) >> 11) / 2**53)
        )


class SecretBlur(Blur):
    """Draws the secret weights of one site's rows in one analysis, and the noise for its counts.

    `Blur` says what each public method is for.

    Args:
        seen: The table from which the rows were picked. See `QuestionTable`.
        least_variance: The variance that every row's weight needs in order to hide a far value.

    Attributes:
        exact_numbers: Decides which numbers may go without weights. The site sets it anew for each answer.
    """

    def __init__(
        self, rows: Rows, seen: Table, secret: TableSecret, flow: PatientFlow, plan: AnalysisPlan, least_variance: float
    ) -> None:
        super().__init__(len(rows))
        self._rows = rows
        self._seen = seen
        self._secret = secret
        self._flow = flow
        self._plan = plan
        self._least_variance = max(least_variance, CUMULANT_VARIANCE if plan.has_cumulants else 0)
        # If a filter selects other rows at one site, every site draws anew.
        self._which_filter = (flow.filtered.fingerprint,) if flow.filtered else ()
        self._which_rows = hashlib.sha256(np.packbits(rows.used).data).digest()
        self._which_rows += b"".join(fingerprint.to_bytes(8) for fingerprint in self._which_filter)
        self._share = len(rows.patients) / max(flow.patients, len(rows.patients))
        # A baseline table counts each patient once, however many rows they have.
        self._for_heaviest = 1 if plan.keeps_incomplete_rows else flow.heaviest_patient
        # The same draws at two scales would reveal the noise, so each scale has its own.
        self._at_scale = () if self._for_heaviest == 1 else (self._for_heaviest,)
        self._patients_in_use = rows.patients.first(secret.table.patients.of_row[rows.used])
        self.exact_numbers: ExactNumbers | None = None

    @cached_property
    def weights(self) -> Weights:
        names = sorted(map(key, self._rows.columns))
        each_site = self._plan.split.each_site if self._plan.split else None
        question = ("question", self._which_rows, names, self._plan.strata_columns, each_site)
        scale = min(_MOST_COLUMNS / len(names), 1)
        layers = list(self._column_layers(self._rows.columns, scale))
        if self._plan.has_cumulants:
            layers.append((question, scale * self._question_variances() + self._tail_variances()))
        else:
            layers.append((question, self._question_variances()))
        if self._least_variance:
            layers.append((("all rows", self._which_rows, self._least_variance), math.log1p(self._least_variance)))
        if self._flow.trimmed:
            # Every site adds this layer, also one that has no outlier of its own.
            variance = _FOR_OUTLIERS * self._one_person(self._flow.patients)
            layers.append((("outliers", self._which_rows, self._flow.trimmed), math.log1p(variance)))
        return self._combined(layers)

    def weights_of(self, names: Sequence[str]) -> Weights:
        layers = list(self._column_layers(names))
        for name in names:
            if name in self._plan.strata_columns:
                variances = _FOR_EACH_ARM / _FOR_EACH_LEVEL * self._variances_as_seen(name)
                layers.append((("arms", key(name), *self._which_filter), variances))
        return self._combined(layers)

    def for_exact_number(self, outcome: str, *others: str) -> Weights:
        assert self.exact_numbers is not None
        columns, by = (outcome, *others), self._subgroups_of(outcome)
        if self._flow.allows_exact_numbers and self.exact_numbers.allow(self._rows, self._flow, columns, by):
            return super().for_exact_number(outcome, *others)
        # This number gets layers of its own, since the usual layers can be estimated from the earlier exact number.
        variances = np.max([self._variances_as_seen(name) for name in (outcome, *others[:1])], axis=0)
        # Exact numbers about many outcomes amount to a covariance, in which one person is harder to hide.
        least = self._rows.coverage.study.rules.min_differing
        outcomes = self.exact_numbers.exact_outcomes(self._flow, least, with_sizes=not others)
        # Half of the noise is the same in all sets of rows, so that questions on many sets cannot average it away.
        purposes = [("nearly exact", outcomes, rows) for rows in (None, self._which_rows)]
        return self._combined((purpose, max(outcomes, 1) * variances / 2) for purpose in purposes)

    def for_exact_count(self, column: str, *others: str) -> Weights:
        assert self.exact_numbers is not None
        is_plain = self._flow.allows_exact_numbers and not self._subgroups_of(column)
        if is_plain and self.exact_numbers.is_unchanged(self._rows, self._flow, column):
            return self._ones()
        return self.for_exact_number(column, *others)

    def count_noise(self, labels: NoiseLabels, is_shared: bool = True) -> Matrix:
        # Half of the variance is the same in all questions. The other half hides the rows by which two of them differ.
        keys = [self._key("count"), self._key("count", self._which_rows)]
        return _count_noise(keys, labels, self._share if is_shared else 1)

    def presence(self, marks: Flags, labels: NoiseLabels) -> Matrix:
        return _presence(self._key("presence", self._flow.rows), marks, labels)

    def counts_as_site(self, column: str | None = None, level: int | None = None) -> bool:
        too_rare = self._plan.too_rare
        is_small = len(self._rows.patients) < self._rows.coverage.study.rules.min_rows
        if too_rare is None or (too_rare.small_sites and is_small):
            return False
        return all((column, level) != self._rows.coverage.columns_and_levels[place] for place in too_rare.places)

    def hides_missing_values(self, column: str) -> bool:
        if not (self._flow.groups and self._flow.is_missing_blurred):
            return False
        sources = self._rows.coverage.sources_of(column)
        return column not in self._rows.columns or any(name in self._flow.groups.incomplete for name in sources)

    def people_isolated(self, column: str) -> list[float]:
        assert self.exact_numbers is not None
        if not self._flow.allows_exact_numbers:
            return []
        return self.exact_numbers.people_isolated(self._rows, self._flow, column, self._subgroups_of(column))

    def _subgroups_of(self, column: str) -> str | None:
        """Return the column whose levels are the subgroups in which exact numbers about `column` are sent, if any."""
        return None if column == self._plan.by else self._plan.by

    def _column_layers(self, names: Sequence[str], scale: float = 1) -> Iterator[_Layer]:
        """Yield a layer for each named column, and for each column of the question whose missing values drop rows."""
        coverage, flow = self._rows.coverage, self._flow
        for name in sorted(coverage.sources_of(*names), key=key):
            yield ("column", key(name)), scale * self._column_variances(self._secret.table, name, flow.all_patients)
        for name in sorted(names, key=key):
            if coverage.row_filter or name in coverage.derived:
                yield ("variable", key(name), *self._which_filter), scale * self._variances_as_seen(name)
        dropped_only_for = dict(zip(coverage.sources, flow.dropped_only_for, strict=True))
        # A site that lacks the column, or has no missing value in it, adds its share of this layer too.
        for name in sorted(dropped_only_for, key=key):
            if dropped := dropped_only_for[name]:
                variance = _FOR_A_MISSING_VALUE / dropped * self._one_person(flow.selected_patients)
                yield ("missing", key(name), dropped, *self._which_filter), variance

    def _one_person(self, patients: int) -> float:
        """Return the variance of weights whose noise is one person, in a sum over so many patients."""
        return self._for_heaviest / patients

    def _variances_as_seen(self, name: str) -> Matrix:
        """Return the variances for one of the question's variables, as if the filter's rows were the whole table."""
        return self._column_variances(self._seen, name, self._flow.selected_patients)

    def _column_variances(self, table: Table, name: str, patients: int) -> Matrix:
        """Return each patient's variance in one column's layer, which is the mean over their rows.

        The variances depend on the whole column, and not on the rows that a question uses. Otherwise two questions
        would have the same draws at different scales, and comparing them would reveal the noise.
        """
        column = table.column(name)
        is_present = ~np.isnan(column) if table.has_missing(name) else slice(None)
        values = column[is_present]
        people = np.zeros(len(column))
        if len(values) and (table.has_levels(name) or _has_two_values(values)):
            level, _ = pd.factorize(values)
            people[is_present] = (_FOR_EACH_LEVEL * len(values) / np.bincount(level))[level]
        elif len(values):
            squares = np.square(values - values.mean())
            people[is_present] = _FOR_A_MEASUREMENT + squares * (_FOR_A_MEASUREMENT / squares.mean())
        of_patients = table.patients.sum(people) / table.patients.sizes
        return np.asarray(self._in_use(of_patients) * self._one_person(patients))

    def _in_use(self, for_whole_table: NDArray[Any]) -> NDArray[Any]:
        """Take an entry for each patient of the table, and pick those of the patients that the question uses."""
        if len(for_whole_table) == len(self._patients_in_use):
            return for_whole_table
        return for_whole_table.take(self._patients_in_use)

    def _question_variances(self) -> Matrix:
        """Return each patient's variance in the question's layer, which is in proportion to their rows' leverage.

        Leverage is taken within each subgroup or arm, since each is summed by itself.
        """
        rows = self._rows
        if not self._plan.strata_columns:
            leverage = rows.leverages(range(len(rows.coverage.columns_and_levels)))
        else:
            leverage = np.zeros(len(rows))
            for marked in subgroups.members(rows, self._plan.strata_columns):
                if marked.any():
                    leverage[marked] = leverages(rows.with_levels(marked))
        return np.asarray(_FOR_THE_QUESTION * self._for_heaviest * self._share * rows.patients.sum(leverage))

    def _tail_variances(self) -> Matrix:
        """Return further variance for the rows that are far out in some column, for an analysis of cumulants.

        A few such rows make up most of a sum of sixth powers, so only their noise can hide another such row.
        """
        largest = np.zeros(len(self._rows))
        for name in self._rows.columns:
            if not self._rows.has_levels(name):
                squares = np.square(self._rows[name] - self._rows[name].mean())
                np.maximum(largest, squares / (squares.mean() or 1), out=largest)
        largest = np.minimum(largest / _IN_THE_TAIL**2, 1)
        largest = self._rows.patients.reduce(np.maximum, largest)
        return np.asarray(largest * largest * largest * _MOST_LOG_VARIANCE)

    def _combined(self, layers: Iterable[_Layer]) -> Weights:
        """Draw each layer, and turn their sum into lognormal weights whose variance is at most 1."""
        patients = self._rows.patients
        logarithms, variances = np.zeros((2, len(patients)))
        for purpose, variance in layers:
            # One draw for each patient of the table, so that they keep their draw whichever others are dropped.
            draws = Stream(self._key(purpose, *self._at_scale)).read(2 * len(self._secret.table.patients)).view("<u2")
            logarithms += np.sqrt(variance) * _normal_values().take(self._in_use(draws))
            variances += variance
        capped = np.minimum(variances, _MOST_LOG_VARIANCE)
        weights = patients.spread(np.exp(logarithms * np.sqrt(capped / np.maximum(variances, 1e-300)) - capped / 2))
        # With a mean of exactly 1, a weighted sum is still divided by the number of rows.
        return Weights(
            weights / weights.mean() * (self._rows.count / len(self._rows)), patients.spread(np.expm1(capped))
        )

    def _key(self, *purpose: object) -> bytes:
        return self._secret.key_of_table(self._flow.seed, *purpose)


def _count_noise(keys: Sequence[bytes], labels: NoiseLabels, share: float) -> Matrix:
    """Return this share of the variance of a count's noise. Each key supplies an equal part."""
    noise = np.zeros(labels.size)
    for noise_key in keys:
        noise += _normal_values()[keyed_digests(noise_key, labels.ravel()) >> np.uint64(48)]
    return np.asarray(noise.reshape(labels.shape) * COUNT_NOISE * math.sqrt(share / len(keys)))


def _presence(secret_key: bytes, marks: Flags, labels: NoiseLabels) -> Matrix:
    digests = keyed_digests(secret_key, labels.ravel()).reshape(labels.shape)
    return np.asarray(marks * 2 ** (_PRESENCE_BITS * (digests / 2**64)))


def _has_two_values(values: Matrix) -> bool:
    # The first 100 values rule out most columns without a full pass.
    return all(((part == part.min()) | (part == part.max())).all() for part in (values[:100], values))


@cache
def _normal_values() -> Matrix:
    """The standard normal distribution's quantiles, to be picked by 16 random bits."""
    return np.asarray(ndtri((np.arange(2**16) + 0.5) / 2**16))
