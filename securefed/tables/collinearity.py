"""Finds collinear columns, and measures by its leverage how far each row stands out among several columns."""

import numpy as np

from securefed.array_types import Flags, Matrix
from securefed.tables.grouping import Patients

SINGULAR = 1e-10
"""An eigenvalue of a correlation matrix below this counts as 0. It is mostly rounding error."""
_FURTHER_CANDIDATES = 20


def correlation(covariance: Matrix) -> Matrix:
    spread = np.sqrt(covariance.diagonal())
    return np.asarray(covariance / np.outer(spread, spread))


def leverages(values: Matrix) -> Matrix:
    """Return each row's leverage in a regression on these columns and an intercept. Columns may be collinear."""
    whitened = _whitened(values)
    return np.asarray(np.einsum("ij,ij->j", whitened, whitened) + 1 / len(values))


def leading_patients(values: Matrix, patients: Patients, row_leverages: Matrix) -> dict[int, float]:
    """Return the patients who stand out the most, each with their leverage.

    A patient's leverage is their largest share of the variation in any combination of the columns. It is 1 if they
    alone vary in some combination, and for a patient with one row it is that row's leverage.
    """
    # The rows' leverages add up to the number of terms, and a patient's is at most the sum of their rows'. So everyone
    # with a leverage of 1 is among this many.
    sums, count = patients.sum(row_leverages), min(values.shape[1] + 1 + _FURTHER_CANDIDATES, len(patients))
    leading = np.argpartition(sums, -count)[-count:].tolist()
    if not patients.has_repeats:
        return {patient: float(sums[patient]) for patient in leading}
    basis = np.vstack([_whitened(values), np.full(len(values), len(values) ** -0.5)])
    return {patient: float(np.linalg.norm(basis[:, patients.rows_of(patient)], 2) ** 2) for patient in leading}


def _whitened(values: Matrix) -> Matrix:
    """Return [axis, row]: an orthonormal basis of the centred columns."""
    centred = values - values[0]  # so that a constant column centres to exactly 0
    centred -= centred.mean(axis=0)
    scatter = centred.T @ centred
    spread = np.sqrt(scatter.diagonal())
    spread[spread == 0] = np.inf
    sizes, axes = np.linalg.eigh(scatter / np.outer(spread, spread))
    whitening = axes[:, sizes > SINGULAR] / np.sqrt(sizes[sizes > SINGULAR]) / spread[:, None]
    return np.asarray(whitening.T @ centred.T)


def collinear(covariance: Matrix, tolerance: float = SINGULAR) -> Flags:
    """Mark the columns that take part in an exact linear relation. Constant columns are not marked."""
    marked = covariance.diagonal() > 0
    values, vectors = np.linalg.eigh(correlation(covariance[np.ix_(marked, marked)]))
    marked[marked] = (vectors[:, np.abs(values) < tolerance] ** 2).sum(axis=1) > tolerance
    return marked
