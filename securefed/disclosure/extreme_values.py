"""The rule of extreme values: no one may be so far from the rest that their row can be read from sums of products.

The attack. Suppose that one patient's x is huge. Then the sum of x·y over all rows, divided by the sum of x², is nearly
that patient's y / x. Higher powers single the patient out more sharply. The guess at y is off by
sqrt((1 − share) / share) standard deviations. For a covariance, share is the patient's share of the sum of x². For
products of three columns it is their share of the sum of x⁴, and for four columns of x⁶.

The check. No one's share may exceed `max_row_share`. A site knows only its own rows. So if a value stands out among
those, the sites sum a rough `Tail` of that column, and then count again.

A *far* value, which is one beyond 8 standard deviations, also stands out in the difference of two totals, as when a
typing error is corrected. So where totals are blurred, all rows get weights whose noise is twice that value's share of
the sum. If that would take a variance above 1, the sum is refused. Fourth cumulants magnify a far value, and so are
refused sooner.

A patient's several rows are added up first. And blurred sums are refused if one patient has so many rows that hiding
them would likewise take weights with a variance above 1.

What it does not stop. Up to `max_row_share`, cumulants still show something of the most extreme person's row. A value
of 6 to 8 standard deviations gets no extra noise, so correcting such a value shows part of its row.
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
"""A value is far if it lies more than this many standard deviations of the other rows from their mean."""
ROUGHNESS = 0.07
"""The relative noise in a blurred `Tail`, for each unit of the noise in a count."""
_VARIANCES = 2.0 ** np.arange(-7, 0.5, 0.5)
"""The variances that a site can ask for. It marks the least that hides its far value, and so keeps the value secret."""
_EXPONENTS = np.arange(1, 4)
"""The powers of a squared deviation that matter for products of two, three and four columns."""


class ExtremeValues(Rule):
    """Refuses sums of products of a column that one person dominates, and finds the noise that hides a far value."""

    name = title = "extreme values"
    code = "extreme-value"

    dominated: list[list[bool]]
    """For each of `AnalysisPlan.moments` and each column, whether one person's row could be read from the sums."""
    dominated_in_strata: list[bool] = msgspec.field(name="dominated_in_parts")
    """For each column, whether one person dominates it within some subgroup or arm."""
    in_combination: list[bool]
    """Marks the columns of a linear combination in which one person is far from the rest."""
    variances: list[float]
    """For each column, the variance that every row's weight needs in order to hide that column's farthest value."""

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        size = len(coverage.variables)
        choices = len(_VARIANCES) if _hides_far_values(coverage, plan) else 0
        return {
            "dominated": np.zeros((len(plan.moments), size)),
            "in parts": np.zeros(size),
            "in combination": np.zeros(size),
            "variances": np.zeros((size, choices)),
        }

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        counts = cls.shape(rows.coverage, plan)
        if not plan.moments:
            return counts
        strata = subgroups.members(rows, plan.strata_columns)
        for column, name in _measurements(rows):
            farthest = _farthest(rows, column, plan, flow)
            counts["dominated"][:, column] = [_dominates(rows, plan, farthest, moment) for moment in plan.moments]
            counts["in parts"][column] = any(_dominates_stratum(rows, name, members, plan, flow) for members in strata)
            if variance := _variance_to_ask_for(rows, plan, farthest):
                counts["variances"][column, np.searchsorted(_VARIANCES, variance)] = 1

        combination = None if plan.keeps_incomplete_rows else _far_combination(rows)
        if combination:
            columns, squared_distance = combination
            ratio = squared_distance / flow.patients
            counts["in combination"][columns] = _is_over_limit(rows, ratio)
            if _hides_far_values(rows.coverage, plan):
                counts["variances"][columns[0], np.searchsorted(_VARIANCES, min(2 * ratio, 1))] = 1
        return counts

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        asked_for = (sums["variances"] > 0) * _VARIANCES[: sums["variances"].shape[1]]
        return cls(
            dominated=(sums["dominated"] > 0).tolist(),
            dominated_in_strata=(sums["in parts"] > 0).tolist(),
            in_combination=(sums["in combination"] > 0).tolist(),
            variances=asked_for.max(axis=1, initial=0).tolist(),
        )

    def objection(self, proposal: Proposal) -> InputError | None:
        coverage, plan, moment = proposal.coverage, proposal.plan, proposal.moment
        if coverage.study.rules.max_row_share == 1:
            return None
        if proposal.numbers and proposal.flow and _has_patient_too_heavy_to_hide(proposal.flow):
            return self.refusal(
                f"one patient has about {proposal.flow.most_rows:,.0f} rows, so many more than the others that no "
                "weights could hide that patient; keep fewer of those rows, or switch this rule off by setting "
                + setting("max_row_share")
                + " to 1"
            )
        if moment is None:
            return None

        dominated = self.dominated_columns(plan, moment)
        if proposal.rows is not None and proposal.flow is not None:
            dominated |= self._dominated_at_this_site(proposal.rows, plan, proposal.flow, moment)
        dominated &= np.isin(coverage.variables, proposal.columns)
        if dominated.any():
            return self._too_far(coverage.names(dominated))

        in_strata = np.isin(coverage.variables, proposal.columns_in_strata) & self.dominated_in_strata
        if in_strata.any():
            return self._too_far(coverage.names(in_strata), where="in one subgroup or arm, ")
        if any(self.in_combination):
            return self._too_far(f"a combination of {coverage.names(np.array(self.in_combination))}")
        return None

    def dominated_columns(self, plan: AnalysisPlan, moment: Moment) -> Flags:
        """Mark the columns through which sums of these products would give one person's row away."""
        # Summing in fewer groups of rows is safer. So if this very moment was not counted, the next riskier stands in.
        counted = [other for other in plan.moments if other.order == moment.order and other.parts >= moment.parts]
        if not counted:
            return np.zeros(len(self.variances), bool)
        return np.array(self.dominated[plan.moments.index(min(counted))])

    def columns_needing_tails(self, variance: float) -> list[int]:
        """List the columns in which a value stands out at its own site, but may be ordinary among all the rows.

        Args:
            variance: What every row's weight has in any case. A far value that needs no more than this is harmless.
        """
        is_dominated = np.array([*self.dominated, self.dominated_in_strata]).any(axis=0)
        needs_more_noise = np.array(self.variances) > variance
        return [int(column) for column in np.flatnonzero(is_dominated | needs_more_noise)]

    def _dominated_at_this_site(self, rows: Rows, plan: AnalysisPlan, flow: PatientFlow, moment: Moment) -> Flags:
        """Repeat the check on the site's own rows, so as not to rely on what the coordinator chose to have counted."""
        dominated = np.zeros(len(rows.coverage.variables), bool)
        for column, _ in _measurements(rows):
            farthest = _farthest(rows, column, plan, flow)
            lacks_noise = _variance_to_ask_for(rows, plan, farthest) > max(self.variances)
            dominated[column] = lacks_noise or _dominates(rows, plan, farthest, moment)
        return dominated

    def _too_far(self, columns: str, where: str = "") -> InputError:
        return self.refusal(
            f"{where}one person is so far from the rest in {columns} that their row could be read from the sums; "
            "correct the value, use a term such as log(x), leave the column out, or switch this rule off by setting "
            + setting("max_row_share")
            + " to 1"
        )


class _Farthest(NamedTuple):
    """Compares a site's farthest value in one column with all the other rows that the site knows of."""

    ratios: Matrix
    """The second, fourth and sixth power of its deviation, each divided by that power's sum over the other rows."""
    is_far: bool


def own_tail(rows: Rows, name: str) -> Matrix:
    """Return what this site adds to `Tail.power_sums`.

    The farthest value counts only as much as the second farthest, so that the total does not show how large it is.
    """
    extremes = rows.extremes(name)
    noise = rows.blur.count_noise(noise_labels(name, _EXPONENTS.tolist(), "tail"), is_shared=False)
    return np.asarray((extremes.other_powers + extremes.second**_EXPONENTS) * np.exp(ROUGHNESS * noise))


def needs_centre(plan: AnalysisPlan) -> bool:
    """Say whether extreme values are measured from the mean over all sites, which a `Tail` must then hold."""
    return plan.is_pooled or plan.keeps_incomplete_rows or bool(plan.strata_columns)


def _measurements(rows: Rows) -> list[tuple[int, str]]:
    """List the position and name of each of the site's measurements. The rule of rare values covers other columns."""
    named = enumerate(rows.coverage.variables)
    return [(column, name) for column, name in named if name in rows.columns and not rows.has_levels(name)]


def _farthest(rows: Rows, column: int, plan: AnalysisPlan, flow: PatientFlow) -> _Farthest:
    name = rows.coverage.variables[column]
    tail = _tail_of(plan, column)
    extremes = rows.extremes(name, tail.centre if tail else None)
    other_powers = extremes.other_powers
    other_patients = len(rows.patients_present(name)) - 1
    if tail:
        other_powers = other_powers + np.maximum(tail.power_sums - own_tail(rows, name), 0)
        other_patients = flow.patients - 1
    elif other_patients == 0 and needs_centre(plan):
        return _Farthest(np.full(3, np.inf), is_far=True)  # a site's only value may be anywhere
    if not extremes.first:
        return _Farthest(np.zeros(3), is_far=False)
    with np.errstate(divide="ignore", over="ignore"):
        ratios = extremes.first**_EXPONENTS / other_powers
    return _Farthest(ratios, is_far=bool(ratios[0] * other_patients > FAR**2))


def _tail_of(plan: AnalysisPlan, column: int) -> Tail | None:
    return next((tail for tail in plan.tails if tail.column == column), None)


def _hides_far_values(coverage: Coverage, plan: AnalysisPlan) -> bool:
    """Say whether a far value gets extra noise. A baseline table multiplies no columns, and so needs none."""
    return coverage.study.is_blurred and not plan.keeps_incomplete_rows


def _is_over_limit(rows: Rows, own: float, others: float = 1) -> bool:
    """Say whether one person's share of a sum, own / (own + others), exceeds `max_row_share`."""
    limit = rows.coverage.study.rules.max_row_share
    return bool(own * (1 - limit) > limit * others)


def _dominates(rows: Rows, plan: AnalysisPlan, farthest: _Farthest, moment: Moment) -> bool:
    """Say whether the farthest value has too large a share of these sums, or needs more noise than weights can have."""
    # In one of several groups of rows, the value has that many times fewer other rows to hide among.
    if _is_over_limit(rows, farthest.ratios[moment.order - 2] * moment.parts):
        return True
    return _needed_variance(rows, plan, farthest, moment.order) > 1


def _needed_variance(rows: Rows, plan: AnalysisPlan, farthest: _Farthest, order: int) -> float:
    """Return the variance of the weights that would hide the farthest value in products of `order` columns."""
    if not (_hides_far_values(rows.coverage, plan) and farthest.is_far):
        return 0
    # Under fourth cumulants, the noisy weights of the other rows in the tail supply half of the noise.
    return float(max(2 * farthest.ratios[0], farthest.ratios[2] if order == 4 else 0))


def _variance_to_ask_for(rows: Rows, plan: AnalysisPlan, farthest: _Farthest) -> float:
    """Return enough variance for fourth cumulants, if they are planned and possible, or else for the lower orders."""
    if Moment(4) in plan.moments:
        variance = _needed_variance(rows, plan, farthest, 4)
        if variance <= 1:
            return variance
    return min(_needed_variance(rows, plan, farthest, 2), 1)


def _dominates_stratum(rows: Rows, name: str, members: Flags, plan: AnalysisPlan, flow: PatientFlow) -> bool:
    """Say whether one of this site's people dominates a column's squares within a subgroup or arm.

    No `Tail` is summed for a stratum. The other sites are assumed to have their share of ordinary people in it.
    """
    values = rows.present(name, members)
    if not len(values):
        return False
    study, patients = rows.coverage.study, rows.patients_present(name, members)
    tail = _tail_of(plan, rows.coverage.variables.index(name))
    if tail and tail.centre is not None:
        centre = tail.centre
        ordinary_square = tail.power_sums[0] / flow.patients
    else:
        centre = float(np.median(rows.present(name)))
        all_squares = np.sort(rows.patients_present(name).sum(np.square(rows.present(name) - centre)))
        trimmed = min(study.rules.min_differing, len(all_squares) // 10)
        ordinary_square = all_squares[: len(all_squares) - trimmed].mean()
    people_elsewhere = max(
        len(patients) * (flow.patients / len(rows.patients) - 1), study.rules.min_differing * (len(study.sites) - 1)
    )
    squares = patients.sum(np.square(values - centre))
    return _is_over_limit(rows, squares.max(), squares.sum() - squares.max() + ordinary_square * people_elsewhere)


def _far_combination(rows: Rows) -> tuple[list[int], float] | None:
    """Find a person who is far from the rest only in a combination of columns. Return those and the squared distance.

    An example is a weight in pounds that does not fit the same person's weight in kilograms. No `Tail` is summed for a
    combination: the other sites are assumed to be like this one.
    """
    # Skip a column that is mostly one value: one person alone may differ at this site, and many at the other sites.
    patients = rows.patients
    columns = [column for column, name in _measurements(rows) if len(np.unique(patients.first(rows[name])[:50])) >= 10]
    if len(columns) < 2 or len(patients) < 3 * len(columns) + 10:
        return None
    patient, leverage = max(rows.leading_patients(columns).items(), key=lambda item: item[1])
    degrees_of_freedom = len(patients) - len(columns) - 2
    # The Mahalanobis distance from the other rows, less what so many columns give by chance.
    squared_distance = degrees_of_freedom * leverage / max(1 - leverage, 1e-15) - 3 * len(columns)
    if squared_distance <= FAR**2:
        return None

    values = rows.with_levels()[:, columns]
    own_rows = patients.rows_of(patient)
    row = own_rows[rows.leverages(columns)[own_rows].argmax()]
    others = np.delete(values, own_rows, axis=0)
    distances = (values[row] - others.mean(axis=0)) / others.std(axis=0)
    if 2 * np.square(distances).max() > squared_distance:
        return None  # the person is nearly as far out in one column, and is judged there with that column's tail
    correlation = np.corrcoef(others, rowvar=False) + 1e-12 * np.eye(len(columns))
    loadings = np.abs(np.linalg.solve(correlation, distances))
    return [columns[at] for at in np.flatnonzero(loadings > loadings.max() / 10)], float(squared_distance)


def _has_patient_too_heavy_to_hide(flow: PatientFlow) -> bool:
    """Say whether the patient with the most rows moves a sum as far as over half of all the patients together."""
    return flow.all_patients > 2 and flow.heaviest_patient > flow.all_patients / 2
