"""Cox's partial likelihood at one site, which is one stratum."""

from dataclasses import dataclass

import numpy as np

from securefed.array_types import Flags, Indices, Matrix
from securefed.methods.regression.sample import Evaluation, Sample


class RiskSets:
    """The patients at risk at each of a site's events, with Efron's rule for ties.

    A row is at risk after its start, up to and including its time. If d events share a time, then for the k-th of them
    (from 0) a share k/d of each of the d patients has left the risk set. Each of the d events counts with the mean
    weight of those patients.
    """

    def __init__(self, sample: Sample, design: Matrix, predictor: Matrix) -> None:
        assert sample.time is not None
        self._design, self._predictor, self._weights = design, predictor, sample.weights
        self._is_event: Flags = sample.outcome > 0
        self._times, self._time_of_row = np.unique(sample.time, return_inverse=True)
        self._first_at_risk = None if sample.start is None else np.searchsorted(self._times, sample.start, "right")
        is_event, time_of_row = self._is_event, self._time_of_row

        # The events are listed in order of time.
        self._time_of_event = time_of_event = np.sort(time_of_row[is_event])
        self._ties = ties = np.bincount(time_of_event, minlength=len(self._times))
        place_among_ties = np.arange(len(time_of_event)) - (ties.cumsum() - ties)[time_of_event]
        self._share_gone = (place_among_ties / ties[time_of_event])[:, None]
        weight_by_time = np.bincount(time_of_row[is_event], sample.weights[is_event], len(self._times))
        self._event_weights = weight_by_time[time_of_event] / ties[time_of_event]

        # For each event: the totals of the risks, and of risk × term, over the patients at risk.
        self._risks = np.exp(predictor)
        weighted = np.column_stack([self._risks, design * self._risks[:, None]]) * sample.weights[:, None]
        leaving = self._sum_by_time(weighted, time_of_row)
        if self._first_at_risk is not None:
            is_late = self._first_at_risk > 0
            leaving -= self._sum_by_time(weighted[is_late], self._first_at_risk[is_late] - 1)
        at_risk = leaving[::-1].cumsum(axis=0)[::-1][time_of_event]
        at_risk -= self._share_gone * self._sum_by_time(weighted[is_event], time_of_row[is_event])[time_of_event]
        self._total_risks = at_risk[:, 0]
        self._means = at_risk[:, 1:] / at_risk[:, :1]

    def evaluate(self) -> Evaluation:
        is_event = self._is_event
        likelihood = self._weights[is_event] @ self._predictor[is_event]
        likelihood -= self._event_weights @ np.log(self._total_risks)
        scores, information = self._derivatives(np.ones(len(self._times)))
        return Evaluation(float(likelihood), information, scores, self._weights)

    def trend(self) -> "Trend":
        """Return what tests whether the slopes change with time, as measured by the share of the events so far.

        That measure has no outliers, needs no unit, and shows no time.
        """
        share_so_far = (self._ties.cumsum() - self._ties / 2) / self._ties.sum() - 0.5
        scores, with_slopes = self._derivatives(share_so_far)
        _, information = self._derivatives(share_so_far**2)
        return Trend(self._weights @ scores, with_slopes, information)

    def _derivatives(self, factor_by_time: Matrix) -> tuple[Matrix, Matrix]:
        """Return the rows' scores and the information, with each event multiplied by the factor of its time."""
        design, means, time_of_row = self._design, self._means, self._time_of_row
        event_weights = self._event_weights * factor_by_time[self._time_of_event]

        # For each row: its cumulative hazard, and then the same with each step multiplied by the terms' means at risk.
        steps = np.column_stack([np.ones(len(means)), means]) * (event_weights / self._total_risks)[:, None]
        cumulative = self._sum_by_time(steps, self._time_of_event).cumsum(axis=0)
        hazards = cumulative[time_of_row]
        if self._first_at_risk is not None:
            hazards -= (self._first_at_risk > 0)[:, None] * cumulative[self._first_at_risk - 1]
        ties_gone = self._sum_by_time(steps * self._share_gone, self._time_of_event)[time_of_row]
        hazards -= self._is_event[:, None] * ties_gone
        hazards *= self._risks[:, None]

        means_by_time = self._sum_by_time(means, self._time_of_event) / np.maximum(self._ties, 1)[:, None]
        observed = (self._is_event * factor_by_time[time_of_row])[:, None] * (design - means_by_time[time_of_row])
        expected = design * hazards[:, :1] - hazards[:, 1:]
        information = (design.T * (self._weights * hazards[:, 0])) @ design - (means.T * event_weights) @ means
        return observed - expected, information

    def _sum_by_time(self, values: Matrix, positions: Indices) -> Matrix:
        return np.column_stack([np.bincount(positions, column, len(self._times)) for column in values.T])


@dataclass(frozen=True, eq=False)
class Trend:
    """The score and the information for letting each slope change with time, at no change."""

    score: Matrix
    with_slopes: Matrix
    """The information between the changes and the slopes themselves."""
    information: Matrix

    def chi_squared(self, inverse_of_slopes: Matrix, tested: Flags) -> float:
        """Test that the marked slopes do not change, by the score test of Grambsch and Therneau (1994)."""
        variance = (self.information - self.with_slopes @ inverse_of_slopes @ self.with_slopes)[np.ix_(tested, tested)]
        return float(self.score[tested] @ np.linalg.pinv(variance, hermitian=True) @ self.score[tested])
