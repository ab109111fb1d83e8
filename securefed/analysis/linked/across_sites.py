"""The rules on rare and extreme values, for columns at different sites. No site can check those by itself.

The coordinator opens the moments in stages, and checks each stage before it opens the next.

    counts of pairs of flags    Two flags that differ for only a few patients would show those patients' rows in the
                                covariance. Two that share only a few would show them in the third moments.
    counts of three flags       Likewise for the fourth moments.
    powers of residuals         A few patients may stand out only in a combination, such as a weight in pounds at one
                                site that does not fit the weight in kilograms at another.

The last check needs the covariance, which by then shows that patient's row to the coordinator's process. The check
keeps the higher moments closed, and keeps the row out of any result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, compress
from typing import NamedTuple

import numpy as np

from securefed.analysis.linked import own_columns
from securefed.analysis.linked.moments import LinkedMoments
from securefed.array_types import Flags, Matrix
from securefed.disclosure.differences import Differences
from securefed.errors import InputError, quoted
from securefed.option_text import setting
from securefed.tables.collinearity import correlation
from securefed.tables.study import Study

_NOBODY = 1e-3
"""A count below this is only rounding. No patient's weight is so small."""
_NEARLY_DETERMINED = 0.1
"""Columns nearly determine each other if they leave less than this share of one's variance unexplained."""
_ORDINARY_KURTOSIS = 9
"""That of an exponential distribution."""
_BLURRED_SHARE = 0.6
"""Under blurring, a patient with a larger share of a residual's squares would need more noise than weights can have."""


class FlagCounts:
    """Counts the patients at each combination of the levels of two or three flags or categories. Counts are weighted.

    Args:
        flags: The factors that have two values.

    Attributes:
        upper_values: For each scaled term: if it is a flag, the value that it has besides 0. Otherwise 0.
    """

    def __init__(self, moments: LinkedMoments, flags: Sequence[int], least: int) -> None:
        self._moments, self._least = moments, least
        at = np.array(flags, np.intp)[:, None]
        self.upper_values = np.zeros(len(moments.terms))
        self.upper_values[at[:, 0] - 1] = moments.raw(np.hstack([at, at])) / moments.raw(at)
        self._factors: dict[str, list[int]] = {}
        for factor in flags:
            self._factors.setdefault(moments.terms[factor - 1].column, []).append(factor)

    @property
    def columns(self) -> list[str]:
        return list(self._factors)

    def indicators(self, name: str) -> Matrix:
        """Return [level, factor]: for each level that some patient has, the combination that is 1 at that level."""
        factors = np.array(self._factors[name])
        levels = np.zeros((1 + len(factors), 1 + len(self._moments.terms)))
        levels[1 + np.arange(len(factors)), factors] = 1 / self.upper_values[factors - 1]
        levels[0] = -levels.sum(axis=0)
        levels[0, 0] = 1
        return levels

    def table(self, *names: str) -> Matrix:
        """Return the counts, with one axis for each named column."""
        factors = [[0, *self._factors[name]] for name in names]
        at = np.stack(np.meshgrid(*factors, indexing="ij"), axis=-1)
        counts = self._moments.rows * self._moments.raw(at.reshape(-1, len(names))).reshape(at.shape[:-1])
        for name, own in zip(names, factors, strict=True):
            counts = np.tensordot(counts, self.indicators(name)[:, own], axes=(0, 1))
        return counts

    def with_rare_combination(self, size: int) -> Iterator[tuple[str, ...]]:
        """Yield each set of so many columns in which a few patients have some combination of the levels."""
        return (names for names in combinations(self._factors, size) if self._are_few(self.table(*names)).any())

    def objection(self) -> InputError | None:
        """Return the error of the rule of differences, if two levels say the same for all but a few patients."""
        for names in combinations(self._factors, 2):
            both = self.table(*names)
            unequal = both.sum(axis=1, keepdims=True) + both.sum(axis=0) - 2 * both
            if self._are_few(np.minimum(unequal, self._moments.rows - unequal)).any():
                return _few_exceptions(f"{quoted(names)} say the same", self._least)
        return None

    def _are_few(self, counts: Matrix) -> Flags:
        return np.asarray((counts > _NOBODY) & (counts < self._least - 0.5))


class Residuals(NamedTuple):
    """How far each term's residual on the other terms rests on a few patients."""

    columns: list[str]
    unexplained: Matrix
    """The residual's share of the term's variance."""
    patients: Matrix
    """If a few patients had equal residuals and all others had none: how many they would be."""
    largest_share: Matrix
    """If one patient stands out: their share of the residual's squares."""

    @classmethod
    def of(
        cls, moments: LinkedMoments, mean_products: Callable[[Sequence[Matrix]], Matrix], order: int, is_full: bool
    ) -> Residuals:
        """Measure the residuals by their third or fourth powers.

        Args:
            is_full: Whether `mean_products` works for a residual on all the other terms, or only on the closest one.
        """
        scatter = moments.scatter
        residuals = np.linalg.inv(scatter) if is_full else _on_closest_term(scatter)
        residuals /= residuals.diagonal()[:, None].copy()
        squares = ((residuals @ scatter) * residuals).sum(axis=1)
        scaled = moments.centred(residuals / np.sqrt(squares)[:, None])
        powers = np.maximum(np.abs(moments.rows * mean_products([scaled] * order)), 1e-30)
        columns = [term.column for term in moments.terms]
        return cls(columns, squares / scatter.diagonal(), powers ** (2 / (2 - order)), powers ** (2 / order))

    def objection(self, study: Study) -> InputError | None:
        """Return the error of the rule of extreme values or of differences, if one applies."""
        limit, least = study.rules.max_row_share, study.rules.min_differing
        is_dominated = self.largest_share > (min(limit, _BLURRED_SHARE) if study.is_blurred else limit)
        if limit < 1 and is_dominated.any():
            return own_columns.too_far(f"a combination with {self._named(is_dominated)}")
        has_few_exceptions = (self.unexplained < _NEARLY_DETERMINED) & (self.patients < least - 0.5)
        if has_few_exceptions.any():
            return _few_exceptions(f"{self._named(has_few_exceptions)} nearly determine each other", least)
        return None

    def shares_of_outliers(self, rows: int) -> dict[str, float]:
        """Return for each column the part of `largest_share` that an ordinary long tail does not explain."""
        shares = np.sqrt(np.maximum(self.largest_share**2 - _ORDINARY_KURTOSIS / rows, 0))
        return dict(zip(self.columns, shares.tolist(), strict=True))

    def _named(self, marked: Flags) -> str:
        return quoted(dict.fromkeys(compress(self.columns, marked)))


def _few_exceptions(relation: str, least: int) -> InputError:
    return Differences.refusal(
        f"{relation} for all but fewer than {least} patients, so the covariance could give those patients' rows away; "
        "leave one of these columns out, or lower " + setting("min_differing")
    )


def _on_closest_term(scatter: Matrix) -> Matrix:
    terms = np.arange(len(scatter))
    closest = (np.abs(correlation(scatter)) - 2 * np.eye(len(scatter))).argmax(axis=1)
    residuals = np.eye(len(scatter))
    residuals[terms, closest] = -scatter[terms, closest] / scatter[closest, closest]
    return residuals
