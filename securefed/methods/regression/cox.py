"""Cox's partial likelihood at one site, which is one stratum."""

import numpy as np

from securefed.array_types import Flags, Indices, Matrix
from securefed.methods.regression.sample import Evaluation


def partial_likelihood(design: Matrix, is_event: Flags, time: Matrix, predictor: Matrix, weights: Matrix) -> Evaluation:
    """Evaluate the likelihood with Efron's rule for ties.

    If d events share a time, then for the k-th of them (from 0) a share k/d of each of the d patients has left the
    risk set. Each of the d events counts with the mean weight of those patients.
    """
    times, time_of_row = np.unique(time, return_inverse=True)

    def sum_by_time(values: Matrix, positions: Indices) -> Matrix:
        return np.column_stack([np.bincount(positions, column, len(times)) for column in values.T])

    # For each event, in order of time: the totals of the risks, and of risk × term, over the patients at risk.
    risks = np.exp(predictor)
    weighted = np.column_stack([risks, design * risks[:, None]]) * weights[:, None]
    time_of_event = np.sort(time_of_row[is_event])
    ties = np.bincount(time_of_event, minlength=len(times))
    place_among_ties = np.arange(len(time_of_event)) - (ties.cumsum() - ties)[time_of_event]
    share_gone = (place_among_ties / ties[time_of_event])[:, None]
    at_risk = sum_by_time(weighted, time_of_row)[::-1].cumsum(axis=0)[::-1][time_of_event]
    at_risk -= share_gone * sum_by_time(weighted[is_event], time_of_row[is_event])[time_of_event]
    means_at_risk = at_risk[:, 1:] / at_risk[:, :1]
    weight_by_time = np.bincount(time_of_row[is_event], weights[is_event], len(times))
    event_weights = weight_by_time[time_of_event] / ties[time_of_event]

    # For each row: its cumulative hazard, and then the same with each step multiplied by the terms' means at risk.
    steps = np.column_stack([np.ones(len(time_of_event)), means_at_risk]) * event_weights[:, None] / at_risk[:, :1]
    hazards = sum_by_time(steps, time_of_event).cumsum(axis=0)[time_of_row]
    hazards -= is_event[:, None] * sum_by_time(steps * share_gone, time_of_event)[time_of_row]
    hazards *= risks[:, None]

    means_by_time = sum_by_time(means_at_risk, time_of_event) / np.maximum(ties, 1)[:, None]
    observed = is_event[:, None] * (design - means_by_time[time_of_row])
    expected = design * hazards[:, :1] - hazards[:, 1:]
    likelihood = weights[is_event] @ predictor[is_event] - event_weights @ np.log(at_risk[:, 0])
    information = (design.T * (weights * hazards[:, 0])) @ design - (means_at_risk.T * event_weights) @ means_at_risk
    return Evaluation(float(likelihood), information, observed - expected, weights)
