"""Newton's method at the coordinator, for several models at once, on the sites' summed scores and information."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from securefed.analysis.session import Session
from securefed.array_types import Flags, Matrix
from securefed.errors import InputError, quoted
from securefed.methods.regression.model import MAX_TERMS, Model
from securefed.methods.regression.statistics import MAX_SLOPE, Steps

_MOST_SUMS = 12
_SOLVED = 3e-7
_NEARLY_SOLVED = 5e-4
"""Each step is about the square of the one before, so the sum after such a step should be the last."""
_DETERMINED = 1e-9


class Path:
    """One model's way to its solution.

    Attributes:
        coefficients: Of the scaled terms.
        inverse: Of the information, with zeros for the terms that others determine or that no one has.
        sums: The latest totals.
    """

    def __init__(self, session: Session, model: Model) -> None:
        self.model, self.terms, self._session = model, model.terms(session.coverage), session
        if len(self.terms) > MAX_TERMS:
            raise InputError(f"the model has {len(self.terms)} terms, and the limit is {MAX_TERMS}; merge levels")
        self.coefficients, self.inverse = np.zeros(len(self.terms)), np.zeros((len(self.terms),) * 2)
        self.sums: dict[str, Any] = {}
        self.kept: Flags = np.ones(len(self.terms), bool)
        self._steps, self._reached = list[Matrix](), -np.inf

    @property
    def left(self) -> float:
        """Estimate how far the solution still is, by the last step."""
        is_exact = self.model.family == "linear"
        return 0 if is_exact else float(np.abs(self._steps[-1]).max(initial=0))

    @property
    def contrasts(self) -> list[list[float]]:
        """The treatment's rows of `inverse`."""
        size = len(self.model.treatment_terms(self._session.coverage))
        return [row.tolist() for row in self.inverse[:size]]

    def take(self, sums: dict[str, Any]) -> None:
        likelihood = float(sums.get("likelihood", -np.inf))
        if self.model.family != "linear" and likelihood < self._reached - 1e-9 * abs(self._reached):
            self._steps[-1] /= 2  # it overshot
            self.coefficients -= self._steps[-1]
            return
        information = unpacked(sums["information"])
        if not self._steps:
            self.kept = self._determined(information)
        self.sums, self._reached = sums, likelihood
        try:
            self.inverse[np.ix_(self.kept, self.kept)] = np.linalg.inv(information[np.ix_(self.kept, self.kept)])
        except np.linalg.LinAlgError:
            raise self._separation(np.abs(self.coefficients)) from None
        self._steps.append(self.inverse @ sums["score"])
        self.coefficients += self._steps[-1]
        if self.model.family != "linear":
            self._check_divergence()

    def unsolved(self) -> InputError:
        slowest = self._named(np.abs(self._steps[-1]))
        return InputError(
            f"{self.subject} did not converge in {_MOST_SUMS} sums, mainly in {slowest}; leave that out, merge its "
            "levels, or take logarithms of a skewed column"
        )

    @property
    def subject(self) -> str:
        model, coverage = self.model, self._session.coverage
        outcome = model.treatment if model.arm is not None and model.family == "logistic" else model.outcome
        where = f" where {model.subgroup[0]} = {coverage.level_name(*model.subgroup)}" if model.subgroup else ""
        return f"the {model.family} model of {outcome!r}{where}"

    def _check_divergence(self) -> None:
        """Towards an infinite coefficient, the steps stay of one size. Stop early, since each costs a sum."""
        if np.abs(self.coefficients).max(initial=0) > MAX_SLOPE:
            raise self._separation(np.abs(self.coefficients))
        if len(self._steps) > 4:
            last = np.array(self._steps[-3:]) * np.sign(self.coefficients)
            if (steady := (last > 0.1).all(axis=0) & (last[-1] > 0.85 * last[0])).any():
                raise self._separation(steady * last[-1])

    def _separation(self, sizes: Matrix) -> InputError:
        if self.model.arm is not None:
            return InputError(
                f"no overlap: in {self.subject}, {self._named(sizes)} tells for some patients which arm they are in, "
                "so there is no one to compare them with; leave those patients or that column out"
            )
        return InputError(
            f"separation: in {self.subject}, {self._named(sizes)} predicts the outcome perfectly for some patients, "
            "or nearly so, as when a level has no events; merge levels, take logarithms if skewed, or leave it out"
        )

    def _determined(self, information: Matrix) -> Flags:
        """Keep each term that adds something to those before it. The treatment's are tried last."""
        size, kept = len(self.model.treatment_terms(self._session.coverage)), np.zeros(len(self.terms), bool)
        if size and not information.any() and self.model.family != "linear":
            raise InputError(f"no events: in {self.subject}, no site has patients both with and without an event")
        rest, own = information.copy(), information.diagonal()
        for at in (*range(size, len(own)), *range(size)):
            kept[at] = own[at] > 1e-12 and rest[at, at] > _DETERMINED * own[at]
            if kept[at]:
                rest -= np.outer(rest[:, at], rest[at]) / rest[at, at]
            elif at < size and (own[at] > 1e-12 or self.terms[at].level is None):
                raise self._no_overlap(information, kept, at)
            elif own[at] > 1e-12 and self.terms[at].level is None and self.model.arm is None:
                others = self._explaining(information, kept, at)
                raise InputError(f"{self.terms[at].column!r} is determined by {others}; leave one of them out")
        return kept

    def _no_overlap(self, information: Matrix, kept: Flags, at: int) -> InputError:
        treatment = self.model.treatment
        if information[at, at] <= 1e-12:
            return InputError(
                f"no overlap: in {self.subject}, {treatment!r} does not vary within any site that has events"
            )
        others = self._explaining(information, kept, at)
        return InputError(
            f"no overlap: in {self.subject}, {treatment!r} is determined by the site and {others}; "
            "leave such a column out, and see that someone has the treatment's first level"
        )

    def _explaining(self, information: Matrix, kept: Flags, at: int) -> str:
        weights = np.zeros(len(kept))
        weights[kept] = np.linalg.solve(information[np.ix_(kept, kept)], information[kept, at])
        return self._named(np.abs(weights) * np.sqrt(information.diagonal()), share=1e-3)

    def _named(self, sizes: Matrix, share: float = 0.5) -> str:
        coverage, marked = self._session.coverage, list(compress(self.terms, sizes >= share * sizes.max()))
        return quoted(name if at is None else f"{name} = {coverage.level_name(name, at)}" for name, at in marked)


def solve(
    session: Session, models: Sequence[Model], robust: bool, with_errors: bool = True, corrects: bool = False
) -> list[Path]:
    """Return each model's finished path. With errors, its `sums` have all that `Steps` sends at the last."""
    paths, is_last = [Path(session, model) for model in models], False
    for number in range(_MOST_SUMS):
        # A linear model is solved by its first sum, and needs another only for its errors.
        asked = [path for path in paths if not number or path.left > _SOLVED or (is_last and with_errors)]
        coefficients = [path.coefficients.tolist() for path in asked] if number else None
        steps = Steps(
            session.scales.exponents,
            [path.model for path in asked],
            coefficients,
            is_last and with_errors,
            robust,
            [path.contrasts for path in asked] if is_last and corrects else None,
        )
        for path, sums in zip(asked, session.sum(steps).value, strict=True):
            path.take(sums)
        left = max(path.left for path in paths)
        if left <= _SOLVED and (is_last or not with_errors):
            return paths
        is_last = left <= _NEARLY_SOLVED
    raise max(paths, key=lambda path: path.left).unsolved()


def unpacked(upper: Matrix) -> Matrix:
    """Fill a symmetric matrix from its upper triangle."""
    size = int(np.sqrt(2 * len(upper)))
    matrix = np.zeros((size, size))
    matrix[np.triu_indices(size)] = upper
    return np.asarray(matrix + np.triu(matrix, 1).T)
