"""The rules on rare and extreme values, for columns at different sites. No site can check those by itself.

The coordinator opens the moments in stages, and checks each stage before it opens the next.

    counts of pairs of flags    Two flags that differ for only a few patients would show those patients' rows in the
                                covariance. Two that share only a few would show them in the third moments.
    counts of three flags       Likewise for the fourth moments.
    powers of residuals         One patient may be far from the rest only in a combination, such as a weight in pounds
                                at one site that does not fit the weight in kilograms at another.

The last check needs the covariance, which by then shows that patient's row to the coordinator's process. The check
keeps the higher moments closed, and keeps the row out of any result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

import numpy as np

from securefed.analysis.linked import own_columns
from securefed.analysis.linked.moments import LinkedMoments
from securefed.array_types import Flags, Matrix
from securefed.disclosure.differences import Differences
from securefed.errors import InputError, quoted
from securefed.option_text import setting
from securefed.tables.collinearity import correlation
from securefed.tables.study import Study

_NOBODY = 2e-3
"""A count below this is only rounding. No patient's weight is so small."""
_BLURRED_SHARE = 0.6
"""Under blurring, a patient with a larger share of a residual's squares would need more noise than weights can have."""


class FlagCounts:
    """Counts the patients at each combination of the levels of two or three flags or categories. Counts are weighted.

    Args:
        flags: The factors that have two values.
    """

    def __init__(self, moments: LinkedMoments, flags: Sequence[int], least: int) -> None:
        self._moments, self._least = moments, least
        self._factors: dict[str, list[int]] = {}
        for factor in flags:
            self._factors.setdefault(moments.terms[factor - 1].column, []).append(factor)

    @property
    def columns(self) -> list[str]:
        return list(self._factors)

    def indicators(self, name: str) -> Matrix:
        """Return [level, factor]: for each level that some patient has, the combination that is 1 at that level."""
        factors = np.array(self._factors[name])
        upper_values = self._moments.raw(np.column_stack([factors, factors])) / self._moments.raw(factors[:, None])
        levels = np.zeros((1 + len(factors), 1 + len(self._moments.terms)))
        levels[1 + np.arange(len(factors)), factors] = 1 / upper_values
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
                return Differences.refusal(
                    f"{quoted(names)} say the same for all but fewer than {self._least} patients, so the covariance "
                    "could give those patients' rows away; leave one of these columns out, or lower "
                    + setting("min_differing")
                )
        return None

    def _are_few(self, counts: Matrix) -> Flags:
        return np.asarray((counts > _NOBODY) & (counts < self._least - 0.5))


def far_combination(
    moments: LinkedMoments, mean_products: Callable[[Sequence[Matrix]], Matrix], order: int, is_full: bool, study: Study
) -> InputError | None:
    """Return the error of the rule of extreme values, if one patient makes up most of some term's residual.

    Args:
        order: 3 or 4: the power of the residuals whose means `mean_products` can give.
        is_full: Whether it can give them for a residual on all the other terms, or only for one on the closest term.
    """
    limit = study.rules.max_row_share
    if limit == 1:
        return None
    scatter = moments.scatter
    residuals = np.linalg.inv(scatter) if is_full else _on_closest_term(scatter)
    residuals /= np.sqrt(((residuals @ scatter) * residuals).sum(axis=1))[:, None]
    # The squares of each residual add up to 1. If one patient dominates a sum of higher powers, it gives their share.
    shares = np.abs(moments.rows * mean_products([moments.centred(residuals)] * order)) ** (2 / order)
    is_dominated = shares > (min(limit, _BLURRED_SHARE) if study.is_blurred else limit)
    columns = list(dict.fromkeys(moments.terms[at].column for at in np.flatnonzero(is_dominated)))
    return own_columns.too_far(f"a combination with {quoted(columns)}") if columns else None


def _on_closest_term(scatter: Matrix) -> Matrix:
    terms = np.arange(len(scatter))
    closest = (np.abs(correlation(scatter)) - 2 * np.eye(len(scatter))).argmax(axis=1)
    residuals = np.eye(len(scatter))
    residuals[terms, closest] = -scatter[terms, closest] / scatter[closest, closest]
    return residuals
