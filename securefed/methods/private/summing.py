"""Asks for the noisy moments, reads them, and says what the noise, the clipping and the gaps have done to them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from securefed.advice import option, setting
from securefed.analysis.arrays import Matrix
from securefed.analysis.cells import cells, symmetric
from securefed.analysis.private_session import PrivateSession
from securefed.errors import InputError, quoted
from securefed.methods.private.moments import SITE_WEIGHT, PrivateMoments, Weights
from securefed.methods.private.noisy_covariance import NoisyCovariance
from securefed.methods.regression.design import Term

CLEAR = 4.0
"""In standard deviations of the noise: the size from which a number is taken to be more than noise."""

LESS_NOISE = "spend a larger " + setting("epsilon") + ", use fewer columns, or narrow their bounds"
NOTABLY_CLIPPED, _NOTABLY_DROPPED = 0.005, 0.5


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

    @cached_property
    def places(self) -> dict[str, list[int]]:
        """Of each column's terms."""
        columns = [term.column for term in self.terms]
        return {name: [at for at, own in enumerate(columns) if own == name] for name in columns}

    def of(self, names: Sequence[str]) -> list[int]:
        return [at for name in names for at in self.places[name]]


def sum_moments(session: PrivateSession, pooled: bool = False, third: bool = False) -> Moments:
    asked = PrivateMoments(**session.terms, pooled=pooled, third=third)
    total, weights = session.noisy_sum(asked), asked.weights(session.coverage)
    sums, noise_std, box = total.value, total.noise_std, weights.box
    session.count_rows(sums["rows"] / weights.count, noise_std / weights.count, box.spans)
    _count_sites(session, weights, round(sums["sites"][0] / SITE_WEIGHT))
    if session.rows < max(CLEAR * noise_std / weights.count, weights.size + session.sites_taking_part + 10):
        raise InputError(
            f"about {session.rows:,} complete rows of {quoted(session.variables)} are lost in the noise; use more rows "
            "or columns with fewer gaps, or spend a larger " + setting("epsilon"),
            "too-noisy",
        )
    _say_what_was_changed(session, sums["flow"] / weights.flow, noise_std / weights.flow)

    rows = session.rows - (1 if pooled else session.sites_taking_part)
    of_columns = dict(zip(box.variables, box.spans / session.scales.scale, strict=True))
    units = np.array([of_columns[term.column] for term in box.terms] + [1.0] * pooled)
    variance = noise_std**2 / 2 + max(sums["sites"][1] / SITE_WEIGHT - CLEAR * noise_std / SITE_WEIGHT, 0)
    noise = np.diag(units**2) * math.sqrt(variance) / weights.of_order(2) / rows
    covariance = NoisyCovariance.of(_tensor(sums, weights, 2, units) / rows, noise, rows)
    if pooled:
        covariance = covariance.of_combinations(covariance.residuals(range(len(box.terms)), [len(box.terms)]))
    return Moments(
        box.terms,
        covariance,
        _tensor(sums, weights, 3, units) / rows if third else np.zeros(0),
        np.diag(units**2) * ((noise_std / weights.of_order(3) / rows) ** (2 / 3) if third else 0),
        np.diag(units**2) * 2 * session.sites_taking_part * (weights.centring.noise_std(1) / rows) ** 2,
    )


def warn_if_swamped(session: PrivateSession, covariance: NoisyCovariance, names: Sequence[str]) -> None:
    if (swamped := covariance.swamped(CLEAR)).any():
        session.warnings.append(
            f"the noise is about as large as the variation of {quoted(np.compress(swamped, names).tolist())} given the "
            "other columns, so edges there may be missing or false; " + LESS_NOISE
        )


def _tensor(sums: dict[str, Any], weights: Weights, order: int, units: Matrix) -> Matrix:
    at = cells(weights.size, order)
    return symmetric(weights.size, at, sums[f"order {order}"] / weights.of_cells(order) * units[at].prod(axis=1))


def _count_sites(session: PrivateSession, weights: Weights, sitting_out: int) -> None:
    sites = session.sites_taking_part
    session.sitting_out = sitting_out = min(max(sitting_out, 0), sites)
    small = (
        f"{sitting_out} of the {sites} sites seemed to have fewer than {weights.fewest_rows:,.0f} complete rows, too "
        "few to find their own means at this ε, and added only noise; spend a larger "
        + setting("epsilon")
        + ("" if weights.third else ", or treat the tables as one with " + option("center", "pooled"))
    )
    if sitting_out == sites:
        raise InputError(small, "too-noisy")
    if sitting_out:
        session.warnings.append(small)


def _say_what_was_changed(session: PrivateSession, flow: Matrix, noise_std: float) -> None:
    *clipped, pulled, dropped = np.where(flow > CLEAR * noise_std, flow, 0) / session.rows
    if shares := {name: share for name, share in zip(session.variables, clipped, strict=True) if share}:
        said = ", ".join(f"{name} ({share:.1%})" for name, share in shares.items())
        if max(shares.values()) > NOTABLY_CLIPPED:
            session.warnings.append(
                f"rows are past the bounds of {said}, and clipping so many can bias the result by more than its errors "
                "allow for; widen the bounds, and check that every site uses the same units"
            )
        else:
            session.notes.append(f"Some rows were clipped to the bounds of {said}. Errors do not allow for that.")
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
