"""Newton's method at the coordinator. Each step is one secure sum of the sites' scores and information."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from securefed.analysis.session import Session
from securefed.analysis.terms import MAX_TERMS
from securefed.array_types import Flags, Matrix
from securefed.errors import InputError, quoted
from securefed.methods.regression.families import COX
from securefed.methods.regression.model import Model
from securefed.methods.regression.statistics import MAX_SLOPE, Steps
from securefed.tables.coverage import Coverage
from securefed.tables.expressions.syntax import MERGE_LEVELS

_MOST_SUMS = 12
_SOLVED = 3e-7
_NEARLY_SOLVED = 5e-4
"""Each step is about the square of the step before, so the sum after a step this small should be the last."""
_CONSTANT = 1e-12
"""A term with no more information than this does not vary."""
_DETERMINED = 1e-9
"""A term is collinear with earlier terms if they leave less than this share of its information."""


class Iteration:
    """The state of Newton's method for one model.

    Attributes:
        coefficients: The present slopes of the scaled terms.
        kept: Marks the terms that can be estimated. A level that no one has is dropped, for example.
        inverse: The inverse of the information, with zeros for the terms that are dropped.
        sums: The latest totals.
    """

    def __init__(self, model: Model, coverage: Coverage) -> None:
        self.model, self._coverage = model, coverage
        self._terms = model.terms(coverage)
        self._treatment_terms = len(model.treatment_terms(coverage))
        size = len(self._terms)
        if size > MAX_TERMS:
            raise InputError(f"the model has {size} terms, and the limit is {MAX_TERMS}; merge levels of a category")
        self.coefficients = np.zeros(size)
        self.kept: Flags = np.ones(size, bool)
        self.inverse = np.zeros((size, size))
        self.sums: dict[str, Any] = {}
        self._steps: list[Matrix] = []
        self._likelihood = -np.inf

    @property
    def distance(self) -> float:
        """Estimate how far the solution still is, by the size of the last step. One step solves least squares."""
        if self.model.kind.is_least_squares:
            return 0
        return float(np.abs(self._steps[-1]).max(initial=0))

    @property
    def contrasts(self) -> list[list[float]]:
        """The treatment's rows of `inverse`."""
        return [row.tolist() for row in self.inverse[: self._treatment_terms]]

    @property
    def subject(self) -> str:
        """Name the model for a message, as in "the logistic model of 'died'"."""
        model = self.model
        outcome = model.treatment if model.is_propensity_model else model.outcome
        subject = f"the {model.kind.label} model of {outcome!r}"
        if model.subgroup:
            subject += f" where {self._coverage.label(*model.subgroup)}"
        return subject

    def step(self, sums: dict[str, Any]) -> None:
        """Move the coefficients, given the totals at the present ones."""
        is_iterative = not self.model.kind.is_least_squares
        likelihood = float(sums.get("likelihood", -np.inf))
        if is_iterative and likelihood < self._likelihood - 1e-9 * abs(self._likelihood):
            # The last step overshot, so go back halfway.
            self._steps[-1] /= 2
            self.coefficients -= self._steps[-1]
            return
        information = unpacked(sums["information"])
        if not self._steps:
            self.kept = self._estimable_terms(information)
        self.sums, self._likelihood = sums, likelihood
        kept = np.ix_(self.kept, self.kept)
        try:
            self.inverse[kept] = np.linalg.inv(information[kept])
        except np.linalg.LinAlgError:
            raise self._separation(np.abs(self.coefficients)) from None
        self._steps.append(self.inverse @ sums["score"])
        self.coefficients += self._steps[-1]
        if is_iterative:
            self._check_divergence()

    def unsolved(self) -> InputError:
        slowest = self._largest_terms(np.abs(self._steps[-1]))
        return InputError(
            f"{self.subject} did not converge in {_MOST_SUMS} sums, mainly in {slowest}; leave that column out, merge "
            "its levels or, if it is skewed, take its logarithm"
        )

    def _check_divergence(self) -> None:
        """Stop early if a coefficient is heading for infinity, since every further step would cost a sum.

        On the way to infinity the steps keep their size, where they would otherwise shrink fast.
        """
        if np.abs(self.coefficients).max(initial=0) > MAX_SLOPE:
            raise self._separation(np.abs(self.coefficients))
        if len(self._steps) > 4:
            outward = np.array(self._steps[-3:]) * np.sign(self.coefficients)
            is_steady = (outward > 0.1).all(axis=0) & (outward[-1] > 0.85 * outward[0])
            if is_steady.any():
                raise self._separation(is_steady * outward[-1])

    def _separation(self, sizes: Matrix) -> InputError:
        culprits = self._largest_terms(sizes)
        if self.model.is_propensity_model:
            return InputError(
                f"no overlap: in {self.subject}, {culprits} tells for some patients which arm they are in, so there "
                "is no one in another arm to compare them with; leave those patients or that column out"
            )
        return InputError(
            f"separation: in {self.subject}, {culprits} predicts the outcome perfectly for some patients, or nearly "
            f"so, as when a level has no events; {MERGE_LEVELS}, take the logarithm of a skewed column as in log(crp), "
            "or leave the column out"
        )

    def _estimable_terms(self, information: Matrix) -> Flags:
        """Mark the terms that vary and are not collinear with earlier terms. The others are dropped.

        Raise if the treatment, or a numeric covariate that varies, would have to be dropped.

        The covariates are tried before the treatment, so that a treatment which they determine is noticed.
        """
        size, treatment_terms = len(self._terms), self._treatment_terms
        if treatment_terms and not information.any() and not self.model.kind.is_least_squares:
            raise InputError(
                f"no events: in {self.subject}, no site has patients both with and without an event; check the "
                "outcome's coding"
            )
        kept = np.zeros(size, bool)
        unexplained = information.copy()
        for at in (*range(treatment_terms, size), *range(treatment_terms)):
            varies = information[at, at] > _CONSTANT
            is_level = self._terms[at].level is not None
            kept[at] = varies and unexplained[at, at] > _DETERMINED * information[at, at]
            if kept[at]:
                unexplained -= np.outer(unexplained[:, at], unexplained[at]) / unexplained[at, at]
            elif at < treatment_terms and (varies or not is_level):
                raise self._no_overlap(information, kept, at)
            elif varies and not is_level and self.model.arm is None:
                others = self._determining_terms(information, kept, at)
                raise InputError(f"{self._terms[at].column!r} is determined by {others}; leave one of them out")
        return kept

    def _no_overlap(self, information: Matrix, kept: Flags, at: int) -> InputError:
        treatment = self.model.treatment
        if information[at, at] <= _CONSTANT:
            return InputError(
                f"no overlap: in {self.subject}, {treatment!r} does not vary within any site that has events, so no "
                "site can compare its values; check the treatment's coding"
            )
        others = self._determining_terms(information, kept, at)
        return InputError(
            f"no overlap: in {self.subject}, {treatment!r} is determined by the site and {others}, so its effect "
            "cannot be told from theirs; do not adjust for that column. This also happens if no patient has the "
            "treatment's first level, with which the other levels are compared"
        )

    def _determining_terms(self, information: Matrix, kept: Flags, at: int) -> str:
        """Name the kept terms that determine the term at this position."""
        slopes = np.zeros(len(kept))
        slopes[kept] = np.linalg.solve(information[np.ix_(kept, kept)], information[kept, at])
        return self._largest_terms(np.abs(slopes) * np.sqrt(information.diagonal()), share=1e-3)

    def _largest_terms(self, sizes: Matrix, share: float = 0.5) -> str:
        """Name the terms whose size is at least this share of the largest size."""
        largest = compress(self._terms, sizes >= share * sizes.max())
        return quoted(self._coverage.label(*term) for term in largest)


def solve(
    session: Session, models: Sequence[Model], *, robust: bool, with_errors: bool = True, corrects: bool = False
) -> list[Iteration]:
    """Fit all the models together, so that they share each sum, and return their finished iterations.

    Args:
        robust: Sum what robust standard errors need.
        with_errors: End with a step that has `Steps.last` set, whose totals are then in each iteration's `sums`.
        corrects: Ask for the correction for blurring in that step.
    """
    iterations = [Iteration(model, session.coverage) for model in models]
    is_last = False
    for number in range(_MOST_SUMS):
        is_first = number == 0
        active = iterations
        if not is_first and not (is_last and with_errors):
            active = [iteration for iteration in iterations if iteration.distance > _SOLVED]
        steps = Steps(
            session.profile.scales.exponents,
            [iteration.model for iteration in active],
            coefficients=None if is_first else [iteration.coefficients.tolist() for iteration in active],
            last=is_last and with_errors,
            robust=robust,
            tests_hazards=is_last and with_errors and all(model.kind is COX for model in models),
            contrasts=[iteration.contrasts for iteration in active] if is_last and corrects else None,
        )
        for iteration, sums in zip(active, session.sum(steps).value, strict=True):
            iteration.step(sums)
        distance = max(iteration.distance for iteration in iterations)
        if distance <= _SOLVED and (is_last or not with_errors):
            return iterations
        is_last = distance <= _NEARLY_SOLVED
    raise max(iterations, key=lambda iteration: iteration.distance).unsolved()


def unpacked(upper: Matrix) -> Matrix:
    """Fill a symmetric matrix from its upper triangle."""
    size = int(np.sqrt(2 * len(upper)))
    matrix = np.zeros((size, size))
    matrix[np.triu_indices(size)] = upper
    return np.asarray(matrix + np.triu(matrix, 1).T)
