"""Asks for the noisy moments, reads them, and says what the noise, the clipping and the gaps have done to them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from securefed.analysis.private_session import PrivateSession
from securefed.array_types import Matrix
from securefed.errors import quoted
from securefed.methods.noisy.covariance import NoisyCovariance
from securefed.methods.noisy.statistic import SITE_WEIGHT, PrivateMoments, Weights
from securefed.methods.regression.model import Term, column_or_levels
from securefed.option_text import option, setting

CLEAR = 4.0
"""In standard deviations of the noise: the size from which a number is taken to be more than noise."""

LESS_NOISE = "spend a larger " + setting("epsilon") + ", use fewer columns, or narrow their bounds"
_NOTABLY_DROPPED = 0.5


@dataclass(frozen=True, eq=False)
class Moments:
    """Over the terms, each scaled as `Session.scales` says."""

    terms: Sequence[Term]
    covariance: NoisyCovariance
    third: Matrix
    """The whole tensor of third moments, if they were summed."""
    third_noise: Matrix
    """With N for this, the noise in the third moment of one combination a has variance (aNa)³."""
    centre_noise: Matrix
    """The covariance of the error in the sites' centres, taken together."""
    is_lost: bool
    """Whether no rows showed through the noise."""

    @cached_property
    def places(self) -> dict[str, list[int]]:
        """Of each column's terms."""
        columns = [term.column for term in self.terms]
        return {name: [at for at, own in enumerate(columns) if own == name] for name in columns}

    @cached_property
    def _clear(self) -> dict[str, Matrix]:
        """By column, one in each row: the combinations of its terms that show through the noise."""
        return {name: self.covariance.part(at).clear_combinations(CLEAR) for name, at in self.places.items()}

    def combinations(self, session: PrivateSession, names: Sequence[str], covariates: Sequence[str] = ()) -> Matrix:
        """Return one in each row: these columns' terms, and then what of the covariates is to be held fixed.

        A level that is too rare to show through the noise is left out, and a warning names it.
        """

        def terms(chosen: Sequence[str]) -> Matrix:
            return np.eye(len(self.terms))[[at for name in chosen for at in self.places[name]]]

        rows = [terms([*names, *(name for name in covariates if not session.is_discrete(name))])]
        rows += (self._clear[name] @ terms([name]) for name in filter(session.is_discrete, covariates))
        for name, hidden in self.hidden(session, covariates).items():
            rare = (
                f"{column_or_levels(name, hidden)} varies too little to show through the noise, and was not adjusted "
                "for; " + LESS_NOISE
            )
            if rare not in session.warnings:
                session.warnings.append(rare)
        return np.vstack(rows)

    def hidden(self, session: PrivateSession, covariates: Sequence[str]) -> dict[str, list[str]]:
        """Return those that cannot be held fixed in full, each with its rare levels, or with none if it is all lost."""
        found = {}
        for name in filter(session.is_discrete, covariates):
            clear, size = self._clear[name].shape
            if clear < size:
                own = self.covariance.part(self.places[name]).matrix
                # The first level has no term, and varies as the sum of the others does.
                variances = [own.sum(), *own.diagonal()]
                rarest = sorted(np.argsort(variances)[: size - clear]) if clear else []
                found[name] = [session.coverage.level_name(name, level) for level in rarest]
        return found

    def given(self, session: PrivateSession, names: Sequence[str], fixed: Sequence[str]) -> Moments:
        """Return the moments of these numbers and binary columns, once those other columns are held fixed."""
        weights, size = self.combinations(session, names, fixed), len(names)
        beside = self.covariance.of_combinations(weights)
        weights = (beside.mended() if fixed else beside).residuals(range(size), range(size, len(weights))) @ weights
        third = (
            np.einsum("abc,ia,jb,kc->ijk", self.third, *[weights] * 3, optimize=True) if self.third.size else self.third
        )
        of_third, of_centre = (weights @ own @ weights.T for own in (self.third_noise, self.centre_noise))
        return Moments(
            [*map(Term, names)], self.covariance.of_combinations(weights), third, of_third, of_centre, self.is_lost
        )


def sum_moments(session: PrivateSession, pooled: bool = False, third: bool = False) -> Moments:
    asked = PrivateMoments(**session.terms, pooled=pooled, third=third)
    total, weights = session.noisy_sum(asked), asked.weights(session.coverage)
    sums, noise_std, box = total.value, total.noise_std, weights.box
    session.count_rows(sums["rows"] / weights.count, noise_std / weights.count, box.spans)
    _count_sites(session, weights, round(sums["sites"][0] / SITE_WEIGHT))
    rows = max(session.rows - (1 if pooled else session.sites_taking_part), fewest := weights.size + 10)
    if is_lost := rows <= max(CLEAR * noise_std / weights.count, fewest):
        # The budget is spent, so this is a result that says so, and no error.
        session.warnings.append(
            f"the complete rows of {quoted(session.variables)} are too few to show through the noise, so nothing can "
            "be learned; use more rows or columns with fewer gaps, or spend a larger " + setting("epsilon")
        )
    _say_what_was_changed(session, sums["flow"] / weights.flow, noise_std / weights.flow)

    of_columns = dict(zip(box.variables, box.spans / session.scales.scale, strict=True))
    units = np.array([of_columns[term.column] for term in box.terms] + [1.0] * pooled)
    variance = noise_std**2 / 2 + max(sums["sites"][1] / SITE_WEIGHT - CLEAR * noise_std / SITE_WEIGHT, 0)
    noise = np.diag(units**2) * math.sqrt(variance) / weights.of_order(2) / rows
    covariance = NoisyCovariance.of(
        noise if is_lost else weights.tensor(sums, 2) * np.outer(units, units) / rows, noise, rows
    )
    if pooled:
        covariance = covariance.of_combinations(covariance.residuals(range(len(box.terms)), [len(box.terms)]))
        units = units[:-1]
    return Moments(
        box.terms,
        covariance,
        weights.tensor(sums, 3) * np.outer(units, units) * units[:, None, None] / rows if third else np.zeros(0),
        np.diag(units**2) * ((noise_std / weights.of_order(3) / rows) ** (2 / 3) if third else 0),
        np.diag(units**2) * 2 * session.sites_taking_part * (weights.centring.noise_std(1) / rows) ** 2,
        is_lost,
    )


def name_swamped(session: PrivateSession, covariance: NoisyCovariance, names: Sequence[str]) -> list[str]:
    """Warn of the columns that the noise swamps, and return them."""
    if swamped := list(compress(names, covariance.swamped(CLEAR))):
        session.warnings.append(
            f"the noise is about as large as the variation of {quoted(swamped)} given the other columns, so edges "
            "there may be missing or false; " + LESS_NOISE
        )
    return swamped


def _count_sites(session: PrivateSession, weights: Weights, sitting_out: int) -> None:
    sites = session.sites_taking_part
    session.sites_without_rows = sitting_out = min(max(sitting_out, 0), sites)
    small = (
        f"{sitting_out} of the {sites} sites seemed to have fewer than {weights.fewest_rows:,.0f} complete rows, too "
        "few to find their own means at this ε, and added only noise; spend a larger "
        + setting("epsilon")
        + ("" if weights.third else ", or treat the tables as one with " + option("center", "pooled"))
    )
    if sitting_out:
        session.warnings.append(small)


def _say_what_was_changed(session: PrivateSession, flow: Matrix, noise_std: float) -> None:
    *clipped, pulled, dropped = np.where(flow > CLEAR * noise_std, flow, 0) / max(session.rows, flow[:-1].sum(), 1)
    if shares := {name: share for name, share in zip(session.variables, clipped, strict=True) if share}:
        # A row counts for its first clipped column alone.
        said = ", ".join(f"{name} ({share:.1%}{' more' * bool(at)})" for at, (name, share) in enumerate(shares.items()))
        session.warnings.append(
            f"rows are past the bounds of {said}, and clipping them can bias the result by more than its errors allow "
            "for; widen the bounds, and check that every site uses the same units"
        )
    elif any(session.coverage.schema.of(name).bounds for name in session.variables):
        session.notes.append(
            "The result is of the numbers as clipped to their bounds, and its errors allow for no bias from that. Up "
            f"to about {CLEAR * noise_std:,.0f} clipped rows in a column would not show through the noise."
        )
    if pulled:
        session.warnings.append(
            f"about {pulled:.1%} of the rows were near the ends of so many columns that they were given less weight, "
            "which can bias the result; declare any column of 0 and 1 as binary, or widen the bounds"
        )
    if dropped:
        share = dropped / (1 + dropped)
        said = f"about {share:.0%} of the rows were dropped for gaps, or for cells that could not be read"
        if share > _NOTABLY_DROPPED:
            session.warnings.append(said + "; leave out the columns with the most")
        else:
            session.notes.append(f"A{said[1:]}.")
