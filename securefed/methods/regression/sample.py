"""One site's rows as a regression sees them, and that site's share of the likelihood."""

from dataclasses import dataclass

import numpy as np

from securefed.array_types import Flags, Matrix
from securefed.tables.grouping import Patients


@dataclass(frozen=True, eq=False, repr=False)
class Sample:
    """The rows of one site to which a model is fitted."""

    design: Matrix
    """[row, term]: the scaled terms, without an intercept."""
    outcome: Matrix
    weights: Matrix
    """The rows' secret weights, which are all 1 unless totals are blurred."""
    marked: Flags
    """Which of the site's rows are in the sample."""
    patients: Patients
    time: Matrix | None = None
    start: Matrix | None = None

    def meat(self, scores: Matrix, weight_power: int = 1) -> Matrix:
        """Return the weighted sum of the outer products of the patients' scores: the "meat" of a sandwich estimator.

        A patient's score is the sum of their rows' scores, so the errors are clustered by patient.

        Args:
            weight_power: 2 gives the variance of the weighted sum of the scores.
        """
        of_patients = self.patients.sum(scores)
        return np.asarray((of_patients.T * self.patients.first(self.weights) ** weight_power) @ of_patients)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """A site's log-likelihood and its derivatives at given slopes, with the site's own intercept at its best value."""

    likelihood: float
    """The log-likelihood. For a linear model, minus half the sum of squared residuals."""
    information: Matrix
    scores: Matrix
    """[row, term]: each row's part of the score, before it is multiplied by the row's weight."""
    weights: Matrix
    fitted: Matrix | None = None
    """Each row's outcome less its residual. For the logistic family that is the predicted probability."""
    centre: Matrix | None = None
    """The terms' means, with each row weighted as in the information."""

    @classmethod
    def of_rows(
        cls, sample: Sample, design: Matrix, likelihood: float, residuals: Matrix, curvatures: Matrix
    ) -> "Evaluation":
        """Build the score and the information from each row's derivatives by its linear predictor.

        Args:
            residuals: The first derivative of each row's log-likelihood.
            curvatures: Minus the second derivative.
        """
        working_weights = sample.weights * curvatures
        # Centring the terms under these weights is what profiles the intercept out.
        centre = working_weights @ design / max(working_weights.sum(), 1e-300)
        design = design - centre
        information = (design.T * working_weights) @ design
        scores = design * residuals[:, None]
        return cls(likelihood, information, scores, sample.weights, sample.outcome - residuals, centre)

    @property
    def score(self) -> Matrix:
        return np.asarray(self.weights @ self.scores)


def centred(values: Matrix, weights: Matrix) -> Matrix:
    """Subtract the weighted mean.

    The first row is subtracted first, so that a large offset costs no digits and a constant becomes exactly 0.
    """
    shifted = values - values[0]
    return np.asarray(shifted - weights @ shifted / weights.sum())
