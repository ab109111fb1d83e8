"""Asks for the noisy moments, and reads them at the coordinator."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from securefed.analysis.private_session import PrivateSession
from securefed.analysis.profile import Profile
from securefed.analysis.terms import Term
from securefed.array_types import Matrix
from securefed.forking import cached_property
from securefed.methods.noisy import wording
from securefed.methods.noisy.covariance import CLEAR, NoisyCovariance
from securefed.methods.noisy.statistic import EXCESS_BANDS, SITE_WEIGHT, PrivateMoments
from securefed.results.remarks import Remark

_SEEMS_CLIPPED = np.array([2, CLEAR])
"""Errors allow for each of `EXCESS_BANDS` if its sum is this many standard deviations of the noise."""
_TIMES_THE_BIAS = np.array([2.5, 1])
"""The bias that the sites measure in each band is multiplied by this, and then counts as a standard deviation. The
narrow band also stands for whatever is lost in the noise of the wide one."""


@dataclass(frozen=True, eq=False)
class Moments:
    """The covariance and third moments that one private sum gave, with the size of their noise.

    Their variables are `terms`: each numeric or binary column divided by its scale, and an indicator for each level of
    a category but its first.
    """

    profile: Profile
    terms: Sequence[Term]
    covariance: NoisyCovariance
    third: Matrix
    """The whole tensor of third moments. It is empty if they were not summed."""
    third_noise: Matrix
    """A matrix N such that the noise in the third moment of any combination a has variance (aNa)³."""
    centre_noise: Matrix
    """The covariance of the combined error in the sites' noisy centres."""
    is_lost: bool
    """True if the rows are too few to show through the noise, so that the moments say nothing."""

    @cached_property
    def places(self) -> dict[str, list[int]]:
        """The positions of each column's terms."""
        places: dict[str, list[int]] = {}
        for at, term in enumerate(self.terms):
            places.setdefault(term.column, []).append(at)
        return places

    @cached_property
    def _clear(self) -> dict[str, Matrix]:
        """For each column, the combinations of its terms that show through the noise, one in each row."""
        return {name: self.covariance.part(at).clear_combinations(CLEAR) for name, at in self.places.items()}

    def combinations(self, names: Sequence[str], covariates: Sequence[str] = ()) -> Matrix:
        """Return the variables of a regression, as one combination of the terms in each row.

        First come the terms of `names`, then those of the continuous covariates, and then those of the discrete ones.
        A discrete covariate loses the levels that are too rare to show through the noise: see `unadjusted`.
        """

        def terms_of(columns: Sequence[str]) -> Matrix:
            return np.eye(len(self.terms))[[at for name in columns for at in self.places[name]]]

        discrete = [name for name in covariates if self.profile.is_discrete(name)]
        continuous = [name for name in covariates if name not in discrete]
        clear_levels = [self._clear[name] @ terms_of([name]) for name in discrete]
        return np.vstack([terms_of([*names, *continuous]), *clear_levels])

    def unadjusted(self, covariates: Sequence[str]) -> dict[str, list[str]]:
        """Return the covariates that `combinations` cannot hold fixed in full.

        Each has the names of its rare levels, or an empty list if the whole covariate is lost in the noise.
        """
        unadjusted = {}
        for name in filter(self.profile.is_discrete, covariates):
            clear, size = self._clear[name].shape
            if clear < size:
                covariance = self.covariance.part(self.places[name]).matrix
                # The first level has no term. It varies as much as the sum of the other levels does.
                variances = [covariance.sum(), *covariance.diagonal()]
                rarest = sorted(np.argsort(variances)[: size - clear]) if clear else []
                unadjusted[name] = [self.profile.coverage.level_name(name, level) for level in rarest]
        return unadjusted

    def given(self, names: Sequence[str], fixed: Sequence[str]) -> Moments:
        """Return the moments of these numeric and binary columns' residuals on the `fixed` columns."""
        weights, size = self.combinations(names, fixed), len(names)
        joint = self.covariance.of_combinations(weights)
        if fixed:
            joint = joint.regularised()
        weights = joint.residuals(range(size), range(size, len(weights))) @ weights
        third = self.third
        if third.size:
            third = np.einsum("abc,ia,jb,kc->ijk", third, weights, weights, weights, optimize=True)
        return replace(
            self,
            terms=[Term(name) for name in names],
            covariance=self.covariance.of_combinations(weights),
            third=third,
            third_noise=weights @ self.third_noise @ weights.T,
            centre_noise=weights @ self.centre_noise @ weights.T,
        )


def sum_moments(
    session: PrivateSession, *, pooled: bool = False, third: bool = False, predictors: Collection[str] = ()
) -> tuple[Moments, list[Remark]]:
    """Make the analysis's one noisy sum. That also fills in the session's profile.

    Args:
        predictors: The columns that are a treatment or a covariate in every regression that will be fitted.
    """
    schema, most_rows = session.coverage.schema, session.most_rows
    bounded = tuple(name for name in session.variables if name in predictors and schema.of(name).bounds)
    asked = PrivateMoments(session.cost, session.release, pooled=pooled, third=third, predictors=bounded)
    total = session.noisy_sum(asked)
    sums, weights = total.value, asked.weights(session.coverage)
    count_noise = total.noise_std / weights.count
    profile = session.set_noisy_profile(
        rows=most_rows * sums["rows"] / weights.count,
        spans=weights.box.spans,
        sites_without_rows=round(sums["sites"][0] / SITE_WEIGHT),
    )
    remarks = [wording.noisy_row_count(most_rows * count_noise)]
    if profile.sites_without_rows:
        remarks.append(wording.small_sites(profile, most_rows * weights.fewest_rows, could_pool=not third))

    least_freedom = weights.size + 10
    # A patient's rows may be as alike as copies, and then `most_rows` of them are worth only one.
    freedom = max(profile.rows // most_rows - (1 if pooled else profile.sites), least_freedom)
    is_lost = freedom <= max(CLEAR * count_noise, least_freedom)
    if is_lost:
        # The budget is already spent, so the user gets a result that says so, and no error.
        remarks.append(wording.too_few_rows(profile.variables))
    flow_noise = most_rows * total.noise_std / weights.flow
    shares = _clear_shares(
        most_rows * sums["flow"] / weights.flow, flow_noise, profile.rows, bounded, profile.variables
    )
    remarks += wording.about_changed_rows(profile, shares, bounded)
    return _read(profile, asked, sums, total.noise_std, freedom, shares, is_lost), remarks


def _clear_shares(
    counts: Matrix, noise_std: float, rows: int, predictors: Sequence[str], variables: Sequence[str]
) -> Matrix:
    """Turn the counts under "flow" into shares of the complete rows. A count that may be only noise gives 0."""
    clear = np.where(counts > CLEAR * noise_std, counts, 0)
    left_out = clear[: len(variables)][np.isin(variables, predictors)].sum()
    return np.asarray(clear / max(rows + left_out, clear[:-1].sum(), 1))


def _read(
    profile: Profile,
    asked: PrivateMoments,
    sums: dict[str, Any],
    noise_std: float,
    freedom: int,
    shares: Matrix,
    is_lost: bool,
) -> Moments:
    """Divide the totals by the rows, undo the weights, and work out how much noise each moment has."""
    weights = asked.weights(profile.coverage)
    box = weights.box
    unit_of_column = dict(zip(box.variables, box.spans / profile.scales.scale, strict=True))
    units = np.array([unit_of_column[term.column] for term in box.terms])
    all_units = np.append(units, 1.0) if weights.pooled else units  # pooled rows end with a constant term

    # The sites report how much variance their noisy centres add. Only what is clearly more than noise is counted.
    from_centres = max(sums["sites"][1] / SITE_WEIGHT - CLEAR * noise_std / SITE_WEIGHT, 0)
    noise = np.diag(all_units**2) * math.sqrt(noise_std**2 / 2 + from_centres) / weights.of_order(2) / freedom
    matrix = noise if is_lost else weights.tensor(sums, 2) * np.outer(all_units, all_units) / freedom
    of_clipped = sums["clipped"] * all_units / weights.of_order(2) / freedom
    clipping = []
    for term, total, products in zip(asked.clipped_terms(box), sums["clipped"], of_clipped, strict=True):
        is_seen = total[:, term] > _SEEMS_CLIPPED * noise_std
        cut_off = products * (units[term] * is_seen * EXCESS_BANDS * _TIMES_THE_BIAS)[:, None]
        share = shares[box.variables.index(box.terms[term].column)]
        clipping += _errors_from_clipping(matrix, term, cut_off, share, noise[term, term])
    covariance = NoisyCovariance.of(matrix, noise, freedom, np.reshape(clipping, (-1, 2, len(matrix))))
    if weights.pooled:
        constant = len(box.terms)
        covariance = covariance.of_combinations(covariance.residuals(range(constant), [constant]))

    third, third_noise = np.zeros(0), 0.0
    if weights.third:
        third = weights.tensor(sums, 3) * np.outer(units, units) * units[:, None, None] / freedom
        third_noise = (noise_std / weights.of_order(3) / freedom) ** (2 / 3)
    centre_noise = np.diag(units**2) * 2 * profile.sites * (weights.centring.noise_std(1) / freedom) ** 2
    return Moments(profile, box.terms, covariance, third, np.diag(units**2) * third_noise, centre_noise, is_lost)


def _errors_from_clipping(
    matrix: Matrix, term: int, cut_off: Matrix, share: float, least_variance: float
) -> list[tuple[Matrix, Matrix]]:
    """Return what clipping one term may have done to the covariance, in the form of `NoisyCovariance.clipping`.

    Args:
        cut_off: For each band, the covariance of each term with what was cut off this term, as far as it counts.
        share: The share of the rows that were clipped in this term.
    """
    errors, along = [], np.eye(len(matrix))[term]
    # A clipped row follows no other column, which flattens the slopes by about the share of such rows.
    flattening = share / max(1 - share, 0.01)
    if cut_off.any():
        errors.append((cut_off.sum(axis=0), along))
        # Those covariances rest on few rows, and may be near 0 by chance. The variance that was cut off is steadier.
        flattening += cut_off[0, term] / max(matrix[term, term], least_variance)
    if flattening:
        errors.append((matrix[term], along * flattening))
    return errors
