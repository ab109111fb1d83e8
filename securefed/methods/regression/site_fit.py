"""What a site works out from its own rows alone: its own fit, and how far its effect is from the common one."""

from typing import Any

import numpy as np

from securefed.array_types import Matrix
from securefed.methods.regression.families import Family
from securefed.methods.regression.sample import Evaluation, Sample

_MOST_STEPS, _MOST_HALVINGS = 100, 30
_UNDETERMINED = 1e-5


def fit_alone(family: Family, sample: Sample, ridge: float) -> tuple[Matrix, Evaluation]:
    """Return the slopes that fit one site's rows, by Newton's method, and the likelihood there.

    The ridge penalty keeps a slope finite if these rows do not determine it.
    """

    def penalised(evaluation: Evaluation, slopes: Matrix) -> float:
        return float(evaluation.likelihood - ridge * slopes @ slopes / 2)

    size = sample.design.shape[1]
    slopes = np.zeros(size)
    evaluation = family.evaluate(sample, slopes)
    for _ in range(_MOST_STEPS):
        gradient = evaluation.score - ridge * slopes
        step = np.linalg.solve(evaluation.information + ridge * np.eye(size), gradient)
        if step @ gradient < 1e-20:
            break
        before = penalised(evaluation, slopes)
        for halvings in range(_MOST_HALVINGS):
            moved = slopes + step / 2**halvings
            evaluation = family.evaluate(sample, moved)
            if penalised(evaluation, moved) >= before - 1e-12 * abs(before):
                break
        slopes = moved
    return slopes, evaluation


def disagreement(family: Family, sample: Sample, evaluation: Evaluation, treatment_terms: int) -> dict[str, Any]:
    """Test the site's own effect against the common one, by a score test.

    Return the test statistic "q" and its degrees of freedom "rank". Summed over the sites, "q" is Cochran's Q.
    """
    if not treatment_terms or len(sample.patients) <= sample.design.shape[1] + 2:
        return {"q": 0, "rank": 0}
    information, scores = for_treatment(evaluation, treatment_terms)
    inverse, rank = pseudo_inverse(information)
    if not rank:
        return {"q": 0, "rank": 0}
    total = sample.weights @ scores
    variance = sample.meat(scores, weight_power=2)
    if family.is_robust_by_default or sample.patients.has_repeats:
        inverse, _ = pseudo_inverse(variance, tolerance=0)
    elif variance.any():
        inverse = inverse * sample.meat(scores).trace() / variance.trace()
    return {"q": total @ inverse @ total, "rank": rank}


def for_treatment(evaluation: Evaluation, treatment_terms: int) -> tuple[Matrix, Matrix]:
    """Return the information and the rows' scores for the treatment's terms, with the covariates profiled out."""
    treatment, covariates = slice(treatment_terms), slice(treatment_terms, None)
    information, scores = evaluation.information, evaluation.scores
    on_covariates = np.linalg.lstsq(
        information[covariates, covariates], information[covariates, treatment], rcond=1e-12
    )[0]
    return (
        information[treatment, treatment] - information[treatment, covariates] @ on_covariates,
        scores[:, treatment] - scores[:, covariates] @ on_covariates,
    )


def pseudo_inverse(matrix: Matrix, tolerance: float = _UNDETERMINED) -> tuple[Matrix, int]:
    """Invert a symmetric matrix in the directions whose eigenvalue is above the tolerance. Also return their number."""
    values, vectors = np.linalg.eigh(matrix)
    kept = values > max(tolerance, 1e-10 * values.max(initial=0))
    return (vectors[:, kept] / values[kept]) @ vectors[:, kept].T, int(kept.sum())
