"""Private `fed_describe`: every count and mean from one noisy sum, each with the size of its noise."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from securefed.analysis.private_session import PrivateSession
from securefed.array_types import Matrix
from securefed.methods.describe.private_statistic import OF_A_NUMBER, PrivateTallies, TallyWeights
from securefed.methods.describe.result import EVERYONE, MISSING, Baseline, Cell
from securefed.methods.noisy.box import half_range
from securefed.methods.noisy.moments import CLEAR
from securefed.names import key
from securefed.option_text import setting
from securefed.tables.schema import Column


def describe_privately(session: PrivateSession, by: str | None, first: Sequence[str]) -> Baseline:
    """Show the `first` columns in their order. The question does not depend on it, so another order is free."""
    asked = PrivateTallies(**session.terms, by=by)
    total, coverage = session.noisy_sum(asked), session.coverage
    names = asked.listed(coverage)
    weights = TallyWeights(len(names))
    *sizes, armless = total.value["sizes"] / weights.size
    size_noise, cell_noise = total.noise_std / weights.size, total.noise_std / weights.column
    arms = {_arm_name(session, by, arm): [arm] for arm in range(len(sizes)) if by} | {EVERYONE: [*range(len(sizes))]}
    session.count_rows(sum(sizes), size_noise * math.sqrt(len(sizes)))
    if sum(sizes) < CLEAR * size_noise * math.sqrt(len(sizes)):
        session.warnings.append("the rows are too few to show through the noise; spend a larger " + setting("epsilon"))
    if by and armless > CLEAR * size_noise:
        session.notes.append(f"About {armless:,.0f} rows are in no arm, for a gap or another value in {by}.")

    cells = list[Cell]()
    order = [*map(key, [*first, *names])]
    for name, sums in sorted(zip(names, total.value["columns"], strict=True), key=lambda own: order.index(key(own[0]))):
        by_arm = {
            arm: _Arm(
                session,
                name,
                arm,
                sums[at].sum(axis=0) / weights.column,
                sum(sizes[own] for own in at),
                size_noise * math.sqrt(len(at)),
                cell_noise * math.sqrt(len(at)),
            )
            for arm, at in arms.items()
        }
        by_arm[EVERYONE].say_if_clipped()
        has_missing = any(own.has_missing for own in by_arm.values())
        cells += (
            cell for line in zip(*(own.cells(has_missing) for own in by_arm.values()), strict=True) for cell in line
        )
    counted = {arm: _count(sum(sizes[own] for own in at)) for arm, at in arms.items()}
    return Baseline(method="describe", by=by, arms=counted, cells=cells, **session.facts())


class _Arm:
    """One column's noisy sums in one arm, or in all."""

    def __init__(
        self, session: PrivateSession, name: str, arm: str, sums: Matrix, size: float, size_noise: float, noise: float
    ) -> None:
        self._session, self._name, self._arm, self._size, self._size_noise = session, name, arm, size, size_noise
        self._declared: Column = session.coverage.schema.of(name)
        weights = OF_A_NUMBER if self._declared.bounds else np.ones(len(sums))
        self._sums, self._noise = sums / weights, noise / weights
        self._gaps_at = 2 if self._declared.bounds else -1

    @property
    def has_missing(self) -> bool:
        return bool(self._sums[self._gaps_at] > CLEAR / 2 * self._noise[self._gaps_at])

    def cells(self, with_gaps: bool) -> Iterator[Cell]:
        if self._declared.bounds:
            yield self._mean()
        else:
            coverage = self._session.coverage
            yield from (self._level(coverage.level_name(self._name, at), at) for at in range(len(self._sums) - 1))
        if with_gaps:
            yield self._level(MISSING, self._gaps_at)

    def say_if_clipped(self) -> None:
        if self._declared.bounds and (clipped := self._sums[3]) > CLEAR * self._noise[3]:
            share = min(clipped / max(self._size, 1), 1)
            self._session.warnings.append(
                f"about {share:.1%} of {self._name} is past its bounds, and its mean and SD are of the clipped values; "
                "widen the bounds, and check that every site uses the same units"
            )

    def _level(self, level: str, at: int) -> Cell:
        count = _count(self._sums[at])
        percent = min(100 * count / self._size, 100) if self._size > CLEAR * self._size_noise else None
        return Cell(self._name, level, self._arm, count, percent, count_noise=float(self._noise[at]))

    def _mean(self) -> Cell:
        assert self._declared.bounds is not None
        present, present_noise = self._size - self._sums[2], math.hypot(self._size_noise, self._noise[2])
        if present < CLEAR * present_noise:
            return Cell(self._name, None, self._arm, _count(present), count_noise=present_noise)
        mean, wave = np.clip(self._sums[:2] / present, -1, 1)
        mean_noise = math.hypot(self._noise[0], mean * present_noise) / present
        variance = (wave + 1) / 2 - mean**2
        of_count = (2 * mean**2 - wave / 2) * present_noise
        variance_noise = math.hypot(self._noise[1] / 2, 2 * mean * self._noise[0], of_count) / present
        span = half_range(self._declared)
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


def _arm_name(session: PrivateSession, by: str, arm: int) -> str:
    name = session.coverage.level_name(by, arm)
    return f"{by} = {name}" if name == EVERYONE else name


def _count(noisy: float) -> int:
    return max(round(noisy), 0)
