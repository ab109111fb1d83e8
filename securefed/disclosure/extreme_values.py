"""The rule of extreme values: no one may be so far from the rest that their row can be read from sums of products.

The sum of x³·y over all rows, divided by that of x⁴, is the y of the person with the most extreme x, with an error of
sqrt((1 − share) / share) standard deviations. Here share is that person's part of the sum of x⁶. For products of three
columns it is their part of the sum of x⁴, and for a covariance of x². The setting `max_row_share` limits that share.

A far value also stands out in the difference of two totals, as when it is corrected. So where totals are blurred, all
rows get weights whose noise is twice that value's part of the sum. If that takes a variance above 1, the sum is
refused. A value is far beyond 8 standard deviations. Fourth cumulants magnify it, and so are refused sooner.

A site knows only its own rows. If a value stands out among those, the sites sum rough `Tail`s and then count again.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from securefed.array_types import Flags, Matrix
from securefed.disclosure import subgroups
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rule import AnalysisPlan, Moment, Proposal, Rule, Tail
from securefed.errors import InputError
from securefed.option_text import setting
from securefed.tables.coverage import Coverage
from securefed.tables.noise import noise_labels
from securefed.tables.rows import Rows

FAR = 8
"""In standard deviations of the other rows."""
_VARIANCES = 2.0 ** np.arange(-7, 0.5, 0.5)
"""A site names the least of these that covers its far value, and not the value's exact size."""
ROUGHNESS = 0.07
"""The relative noise in a blurred tail, for each unit of the noise in a count."""
_EXPONENTS = np.arange(1, 4)
"""Of a squared deviation, for products of two, three and four columns."""


class ExtremeValues(Rule):
    name = "extreme values"

    dominated: list[list[bool]]
    """By moment of the plan, and by column: whether one person's row could be read through it."""
    dominated_in_strata: list[bool] = msgspec.field(name="dominated_in_parts")
    """By column: the same, in any subgroup or arm."""
    in_combination: list[bool]
    """The columns of a combination in which one person is far from the rest."""
    variances: list[float]
    """By column: the variance that all rows' weights need, to cover its farthest value."""

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        size = len(coverage.variables)
        return {
            "dominated": np.zeros((len(plan.moments), size)),
            "in parts": np.zeros(size),
            "in combination": np.zeros(size),
            "variances": np.zeros((size, len(_VARIANCES) if _is_covered(coverage, plan) else 0)),
        }

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        counts = cls.shape(rows.coverage, plan)
        if not plan.moments:
            return counts
        parts = subgroups.members(rows, plan.strata_columns)
        for column, name in _measurements(rows):
            farthest = _farthest(rows, column, plan, flow)
            counts["dominated"][:, column] = [_dominates(rows, plan, farthest, moment) for moment in plan.moments]
            counts["in parts"][column] = any(_dominates_part(rows, name, marked, plan, flow) for marked in parts)
            if variance := _variance_to_cover(rows, plan, farthest):
                counts["variances"][column, np.searchsorted(_VARIANCES, variance)] = 1
        if not plan.keeps_incomplete_rows and (combination := _far_combination(rows)):
            columns, ratio = combination[0], combination[1] / flow.rows
            limit = rows.coverage.study.rules.max_row_share
            counts["in combination"][columns] = ratio * (1 - limit) > limit
            if _is_covered(rows.coverage, plan):
                counts["variances"][columns[0], np.searchsorted(_VARIANCES, min(2 * ratio, 1))] = 1
        return counts

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        needed = (sums["variances"] > 0) * _VARIANCES[: sums["variances"].shape[1]]
        marks = ((sums[name] > 0).tolist() for name in ("dominated", "in parts", "in combination"))
        return cls(*marks, needed.max(axis=1, initial=0).tolist())  # type: ignore[call-arg]

    def objection(self, proposal: Proposal) -> InputError | None:
        coverage, plan, moment = proposal.coverage, proposal.plan, proposal.moment
        if moment is None or coverage.study.rules.max_row_share == 1:
            return None
        marked = self.dominated_columns(plan, moment)
        if proposal.rows is not None and proposal.flow is not None:
            marked |= self._own_rows_forbid(proposal.rows, plan, proposal.flow, moment)
        if (marked := marked & np.isin(coverage.variables, proposal.columns)).any():
            return _refusal(f"one person is so far from the rest in {coverage.names(marked)}")
        if (marked := np.isin(coverage.variables, proposal.columns_in_strata) & self.dominated_in_strata).any():
            return _refusal(f"in one subgroup or arm, one person is so far from the rest in {coverage.names(marked)}")
        if any(self.in_combination):
            names = coverage.names(np.array(self.in_combination))
            return _refusal(f"one person is so far from the rest in a combination of {names}")
        return None

    def dominated_columns(self, plan: AnalysisPlan, moment: Moment) -> Flags:
        """Mark the columns through which these products would give one person's row away."""
        # Fewer parts are safer, so the nearest moment that was counted stands in.
        counted = [one for one in plan.moments if one.order == moment.order and one.parts >= moment.parts]
        if not counted:
            return np.zeros(len(self.variances), bool)
        return np.array(self.dominated[plan.moments.index(min(counted))])

    def columns_needing_tails(self, variance: float) -> list[int]:
        """List the columns whose tails could clear them, given the variance that all rows have in any case."""
        marked = np.array([*self.dominated, self.dominated_in_strata]).any(axis=0) | (
            np.array(self.variances) > variance
        )
        return [int(column) for column in np.flatnonzero(marked)]

    def _own_rows_forbid(self, rows: Rows, plan: AnalysisPlan, flow: PatientFlow, moment: Moment) -> Flags:
        """A site can tell this from its own rows, and so does not take the coordinator's word."""
        marked = np.zeros(len(rows.held), bool)
        for column, _ in _measurements(rows):
            farthest = _farthest(rows, column, plan, flow)
            is_uncovered = _variance_to_cover(rows, plan, farthest) > max(self.variances)
            marked[column] = is_uncovered or _dominates(rows, plan, farthest, moment)
        return marked


class _Farthest(NamedTuple):
    """A site's farthest value in one column, against all other rows that the site knows of."""

    ratios: Matrix
    """Its second, fourth and sixth power, each divided by the sum of that power over the other rows."""
    is_far: bool


def own_tail(rows: Rows, name: str) -> Matrix:
    """Return this site's part of a `Tail`'s power sums. The farthest value counts only as much as the next."""
    extremes = rows.extremes(name)
    noise = rows.blur.count_noise(noise_labels(name, _EXPONENTS.tolist(), "tail"), is_shared=False)
    return np.asarray((extremes.other_powers + extremes.second**_EXPONENTS) * np.exp(ROUGHNESS * noise))


def _measurements(rows: Rows) -> list[tuple[int, str]]:
    """List the site's columns that are no flags or categories, which the rule of rare values sees to."""
    named = enumerate(rows.coverage.variables)
    return [(column, name) for column, name in named if name in rows.columns and not rows.has_levels(name)]


def _farthest(rows: Rows, column: int, plan: AnalysisPlan, flow: PatientFlow) -> _Farthest:
    name, tail = rows.coverage.variables[column], _tail_of(plan, column)
    extremes = rows.extremes(name, tail.centre if tail else None)
    others, count = extremes.other_powers, len(rows.present(name)) - 1
    if tail:
        others, count = others + np.maximum(tail.power_sums - own_tail(rows, name), 0), flow.rows - 1
    elif count == 0 and needs_centre(plan):
        return _Farthest(np.full(3, np.inf), True)  # a site's only value may be anywhere
    if not extremes.first:
        return _Farthest(np.zeros(3), False)
    with np.errstate(divide="ignore", over="ignore"):
        ratios = extremes.first**_EXPONENTS / others
    return _Farthest(ratios, bool(ratios[0] * count > FAR**2))


def needs_centre(plan: AnalysisPlan) -> bool:
    return plan.is_pooled or plan.keeps_incomplete_rows or bool(plan.strata_columns)


def _tail_of(plan: AnalysisPlan, column: int) -> Tail | None:
    return next((tail for tail in plan.tails if tail.column == column), None)


def _is_covered(coverage: Coverage, plan: AnalysisPlan) -> bool:
    """A baseline table multiplies no columns, so there a far value shows nothing of the rest of its row."""
    return coverage.study.is_blurred and not plan.keeps_incomplete_rows


def _dominates(rows: Rows, plan: AnalysisPlan, farthest: _Farthest, moment: Moment) -> bool:
    limit = rows.coverage.study.rules.max_row_share
    if farthest.ratios[moment.order - 2] * moment.parts * (1 - limit) > limit:
        return True
    return _needed_variance(rows, plan, farthest, moment.order) > 1


def _needed_variance(rows: Rows, plan: AnalysisPlan, farthest: _Farthest, order: int) -> float:
    if not (_is_covered(rows.coverage, plan) and farthest.is_far):
        return 0
    # Under fourth cumulants, the noisy weights of the other rows in the tail supply half of the noise.
    return float(max(2 * farthest.ratios[0], farthest.ratios[2] if order == 4 else 0))


def _variance_to_cover(rows: Rows, plan: AnalysisPlan, farthest: _Farthest) -> float:
    """Return what the highest order needs that this value does not forbid."""
    if Moment(4) in plan.moments and (variance := _needed_variance(rows, plan, farthest, 4)) <= 1:
        return variance
    return min(_needed_variance(rows, plan, farthest, 2), 1)


def _dominates_part(rows: Rows, name: str, marked: Flags, plan: AnalysisPlan, flow: PatientFlow) -> bool:
    """No tail is summed for parts. The other sites are taken to have their share of ordinary people in the part."""
    rules, sites = rows.coverage.study.rules, len(rows.coverage.study.sites)
    if not len(values := rows.present(name, marked)):
        return False
    tail = _tail_of(plan, rows.coverage.variables.index(name))
    if tail and tail.centre is not None:
        centre, ordinary = tail.centre, tail.power_sums[0] / flow.rows
    else:
        centre = float(np.median(rows.present(name)))
        everyone = np.sort(np.square(rows.present(name) - centre))
        ordinary = everyone[: len(everyone) - min(rules.min_differing, len(everyone) // 10)].mean()
    elsewhere = ordinary * max(len(values) * (flow.rows / len(rows) - 1), rules.min_differing * (sites - 1))
    squares, limit = np.square(values - centre), rules.max_row_share
    return bool(squares.max() * (1 - limit) > limit * (squares.sum() - squares.max() + elsewhere))


def _far_combination(rows: Rows) -> tuple[list[int], float] | None:
    """If one person is far from the rest only in a combination of columns, return those and the squared distance.

    A weight in pounds that does not fit the same person's weight in kilograms is an example. No tail is summed for a
    combination: the other sites are taken to be like this one.
    """
    # In a column that is mostly one value, one person alone may differ at this site and many at the others.
    columns = [column for column, name in _measurements(rows) if len(np.unique(rows[name][:50])) >= 10]
    if len(columns) < 2 or len(rows) < 3 * len(columns) + 10:
        return None
    leverage = rows.leverages(columns)
    row, freedom = int(leverage.argmax()), len(rows) - len(columns) - 2
    # Mahalanobis's distance from the other rows, less what so many columns give by chance.
    squared_distance = freedom * leverage[row] / max(1 - leverage[row], 1e-15) - 3 * len(columns)
    if squared_distance <= FAR**2:
        return None
    values = rows.with_levels()[:, columns]
    others = np.delete(values, row, axis=0)
    distances = (values[row] - others.mean(axis=0)) / others.std(axis=0)
    if 2 * np.square(distances).max() > squared_distance:
        return None  # it is nearly as far out in one column, and is judged there with that column's tail
    correlation = np.corrcoef(others, rowvar=False) + 1e-12 * np.eye(len(columns))
    loadings = np.abs(np.linalg.solve(correlation, distances))
    return [columns[at] for at in np.flatnonzero(loadings > loadings.max() / 10)], float(squared_distance)


def _refusal(what: str) -> InputError:
    return InputError(
        f"rule of extreme values: {what} that their row could be read from the sums; correct the value, take "
        "logarithms or leave the column out, or allow it by setting " + setting("max_row_share") + " to 1",
        "extreme-value",
    )
