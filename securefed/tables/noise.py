"""The weights and noise that a statistic gets through `rows.blur`.

`Blur` is the interface, and is also what exact totals use. `disclosure/blurring.py` has the subclass that blurs. A
statistic calls the same methods either way, and so need not know whether its totals are blurred.
"""

import hashlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from securefed.array_types import Flags, Matrix
from securefed.forking import cached_property
from securefed.names import key

NoiseLabels = NDArray[np.uint64]
"""For each count, a number that says what it is a count of. See `noise_label`."""


class Weights(NamedTuple):
    """A weight for each of a site's rows."""

    values: Matrix
    variances: Matrix
    """The variance with which each row's weight was drawn."""


class Blur:
    """Supplies weights for a site's rows, and noise for its counts. Here every weight is 1, and all noise is 0."""

    def __init__(self, rows: int) -> None:
        self._row_count = rows

    @cached_property
    def weights(self) -> Weights:
        """The weights for a statistic that reads all the question's columns."""
        return self._ones()

    def weights_of(self, names: Sequence[str]) -> Weights:
        """Return weights with less noise, for a mean that reads only these columns."""
        return self._ones()

    def for_exact_number(self, outcome: str, *others: str) -> Weights:
        """Return the weights for a number that the analysis wants exactly, such as a count of events.

        They are all 1, unless an earlier exact number about this outcome came from nearly the same rows. Then the two
        together would give a person away, so this number is blurred too.

        Args:
            others: The treatment, and then any column of times.
        """
        return self._ones()

    def for_exact_count(self, column: str, *others: str) -> Weights:
        """Return the weights for counts of a column's levels that the analysis wants exactly, such as the arms' sizes.

        This is like `for_exact_number`. But counts over all the rows stay exact if the column has not changed since an
        earlier exact number about it.
        """
        return self._ones()

    def count_noise(self, labels: NoiseLabels, is_shared: bool = True) -> Matrix:
        """Return noise to add to counts of people, one number for each label.

        Args:
            is_shared: Return only this site's share, so that the noise of all sites together has the intended size.
        """
        return np.zeros(np.shape(labels))

    def rounded(self, counts: Matrix, labels: NoiseLabels) -> Matrix:
        """Round noisy counts at random, which keeps the noise even if each site's share is far below one person."""
        return np.asarray(np.rint(counts))

    def presence(self, marks: Flags, labels: NoiseLabels) -> Matrix:
        """Turn yes-or-no answers into numbers whose total is positive if any site says yes.

        Under blurring a yes has a secret size, so the total does not show how many sites said yes.
        """
        return np.asarray(marks, float)

    def counts_as_site(self, column: str | None = None, level: int | None = None) -> bool:
        """Say whether this site should add itself to exact counts of sites: at all, or for one column or level.

        Under blurring it should not if such a count would nearly count a few people. See `TooRare`.
        """
        return True

    def hides_missing_values(self, column: str) -> bool:
        """Say whether a column's count of missing values needs noise too. See `filter_counts.py`."""
        return False

    def people_isolated(self, column: str) -> list[float]:
        """Count this site's people whom an exact number about a column would single out. See `IsolatedPeople`."""
        return []

    def _ones(self) -> Weights:
        return Weights(np.ones(self._row_count), np.zeros(self._row_count))


@lru_cache(maxsize=4096)
def noise_label(column: str, level: int | None, purpose: str = "") -> np.uint64:
    """Return a number that identifies a count, from which the count's noise is derived.

    Equal labels get equal noise. So asking for the same count again cannot average its noise away.
    """
    digest = hashlib.sha256(repr((key(column), level, purpose)).encode()).digest()
    return np.uint64(int.from_bytes(digest[:8]))


def noise_labels(column: str, levels: Iterable[int | None], purpose: str = "") -> NoiseLabels:
    """Return the `noise_label` of each of these levels of a column."""
    return np.array([noise_label(column, level, purpose) for level in levels], np.uint64)
