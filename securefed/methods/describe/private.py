"""A baseline table under differential privacy: every count and mean from one noisy sum, with the size of its noise."""

import math
from collections.abc import Sequence

import numpy as np

from securefed.analysis.private_session import PrivateSession
from securefed.array_types import Matrix
from securefed.methods.describe import wording
from securefed.methods.describe.private_statistic import OF_A_NUMBER, PrivateTallies, TallyWeights
from securefed.methods.describe.result import EVERYONE, MISSING, Cell, Described, arm_name
from securefed.methods.noisy.box import half_range
from securefed.methods.noisy.covariance import CLEAR
from securefed.methods.noisy.wording import noisy_row_count
from securefed.names import key
from securefed.tables.coverage import Coverage

_MISSING_OF_A_NUMBER, _CLIPPED_OF_A_NUMBER = 2, 3  # positions in `OF_A_NUMBER`
_USUAL_EXCESS = 1.0
"""How far past its bound a clipped value is taken to lie, in halves of the bounds' width."""


def describe(session: PrivateSession, by: str | None, first_columns: Sequence[str]) -> Described:
    """Make the table, with `first_columns` at the top in their order.

    The question does not depend on that order, so asking again with another order costs no budget.
    """
    asked = PrivateTallies(session.cost, session.release, by=by)
    total = session.noisy_sum(asked)
    coverage = session.coverage
    names = asked.listed(coverage)
    weights = TallyWeights(len(names))
    size_weight, cell_weight = weights.size / session.most_rows, weights.column / session.most_rows
    *sizes, in_no_arm = total.value["sizes"] / size_weight
    size_noise, cell_noise = total.noise_std / size_weight, total.noise_std / cell_weight

    session.set_noisy_profile(rows=sum(sizes))
    rows_noise = size_noise * math.sqrt(len(sizes))
    remarks = [noisy_row_count(rows_noise)]
    if sum(sizes) < CLEAR * rows_noise:
        remarks.append(wording.TOO_FEW_ROWS)
    if by and in_no_arm > CLEAR * size_noise:
        remarks.append(wording.rows_in_no_arm(in_no_arm, by))

    # Each column of the table adds up some levels of `by`: a single one for an arm, and all of them for everyone.
    levels_of_arm = {arm_name(coverage, by, level): [level] for level in range(len(sizes))} if by else {}
    levels_of_arm[EVERYONE] = list(range(len(sizes)))
    size_of_arm = {arm: sum(sizes[level] for level in levels) for arm, levels in levels_of_arm.items()}

    sums_of_column = dict(zip(names, total.value["columns"], strict=True))
    order = [key(name) for name in (*first_columns, *names)]
    cells: list[Cell] = []
    for name in sorted(names, key=lambda name: order.index(key(name))):
        arms = []
        for arm, levels in levels_of_arm.items():
            sums, growth = sums_of_column[name][levels].sum(axis=0) / cell_weight, math.sqrt(len(levels))
            arms.append(_Arm(coverage, name, arm, sums, size_of_arm[arm], size_noise * growth, cell_noise * growth))
        everyone = arms[-1]
        if everyone.share_clipped:
            remarks.append(wording.clipped(name, everyone.share_clipped))
        has_missing = any(arm.has_missing for arm in arms)
        for line in zip(*(arm.cells(has_missing) for arm in arms), strict=True):
            cells += line
    return Described({arm: _count(size) for arm, size in size_of_arm.items()}, cells, remarks)


class _Arm:
    """One column's noisy sums in one arm, or over everyone."""

    def __init__(
        self, coverage: Coverage, name: str, arm: str, sums: Matrix, size: float, size_noise: float, noise: float
    ) -> None:
        self._coverage, self._name, self._arm = coverage, name, arm
        self._size, self._size_noise = size, size_noise
        self._declared = coverage.schema.of(name)
        weights = OF_A_NUMBER if self._declared.bounds else np.ones(len(sums))
        self._sums, self._noise = sums / weights, noise / weights
        self._missing_at = _MISSING_OF_A_NUMBER if self._declared.bounds else -1

    @property
    def has_missing(self) -> bool:
        return bool(self._sums[self._missing_at] > CLEAR / 2 * self._noise[self._missing_at])

    @property
    def share_clipped(self) -> float:
        """The share of the values that were past their bounds, or 0 if none show through the noise."""
        if not self._declared.bounds:
            return 0
        clipped = self._sums[_CLIPPED_OF_A_NUMBER]
        if clipped <= CLEAR * self._noise[_CLIPPED_OF_A_NUMBER]:
            return 0
        return float(min(clipped / max(self._size, 1), 1))

    def cells(self, with_missing: bool) -> list[Cell]:
        if self._declared.bounds:
            cells = [self._mean()]
        else:
            cells = [self._level(self._coverage.level_name(self._name, at), at) for at in range(len(self._sums) - 1)]
        if with_missing:
            cells.append(self._level(MISSING, self._missing_at))
        return cells

    def _level(self, level: str, at: int) -> Cell:
        count = _count(self._sums[at])
        percent = min(100 * count / self._size, 100) if self._size > CLEAR * self._size_noise else None
        return Cell(self._name, level, self._arm, count, percent, count_noise=float(self._noise[at]))

    def _mean(self) -> Cell:
        """Work out the mean and the standard deviation, and their noise by the delta method."""
        assert self._declared.bounds is not None
        present = self._size - self._sums[_MISSING_OF_A_NUMBER]
        present_noise = math.hypot(self._size_noise, self._noise[_MISSING_OF_A_NUMBER])
        if present < CLEAR * present_noise:
            return Cell(self._name, None, self._arm, _count(present), count_noise=present_noise)
        # With u for the value scaled to lie between −1 and 1, these are the means of u and of 2u² − 1.
        mean, second = np.clip(self._sums[:2] / present, -1, 1)
        mean_noise = math.hypot(self._noise[0], mean * present_noise) / present
        variance = (second + 1) / 2 - mean**2
        of_count = (2 * mean**2 - second / 2) * present_noise
        variance_noise = math.hypot(self._noise[1] / 2, 2 * mean * self._noise[0], of_count) / present
        span = half_range(self._declared)
        # Allow for what was clipped, as if it were all past the farther bound.
        clipped_square, true_square = (1 + abs(mean)) ** 2, (1 + abs(mean) + _USUAL_EXCESS) ** 2
        mean_noise = math.hypot(mean_noise, self.share_clipped * _USUAL_EXCESS)
        variance_noise = math.hypot(variance_noise, self.share_clipped * (true_square - clipped_square))
        std = span * math.sqrt(variance) if variance > CLEAR * variance_noise else None
        return Cell(
            self._name,
            None,
            self._arm,
            _count(present),
            float(min(100 * present / max(self._size, 1), 100)),
            float(self._declared.bounds[0] + span * (1 + mean)),
            std,
            count_noise=present_noise,
            mean_noise=float(span * mean_noise),
            std_noise=std and float(std * variance_noise / variance / 2),
        )


def _count(noisy: float) -> int:
    return max(round(noisy), 0)
