"""From a model to its treatment's effects, in the columns' own units."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from securefed.analysis.session import Session
from securefed.array_types import Flags, Matrix
from securefed.errors import InputError
from securefed.methods.regression.model import Model
from securefed.methods.regression.newton import Path, solve, unpacked
from securefed.methods.regression.statistics import SiteFits
from securefed.option_text import option


@dataclass(frozen=True, eq=False)
class Fit:
    """The effect of each level of a treatment against the first, or of one unit of it."""

    levels: Sequence[int | None]
    effects: Matrix
    covariance: Matrix
    rows: int
    freedom: float = np.inf
    sites: int | None = None
    """That add to it, if that may be fewer than have rows."""
    events: float | None = None
    """Of no meaning, unless the outcome is binary or a count."""
    has_blurred_counts: bool = False
    """Whether `events`, or the rows of a subgroup or arm, are blurred."""
    remaining_blur: float | None = None
    """If it was corrected: the variance that the correction itself has, as a share of the sampling variance."""
    q: float = np.nan
    """Cochran's, with `q_freedom` degrees of freedom; NaN if too few sites could add to it."""
    q_freedom: int = 0
    classical_errors: Matrix | None = None
    """Of a linear model, whose robustness value rests on them."""
    risk: float | None = None
    """The share of patients with an event; under AIPW, in the reference arm."""
    spread: float | None = None
    """Under AIPW, the outcome's standard deviation."""
    balance: Sequence[tuple[str, str, float, float]] = ()
    """Under AIPW, for each covariate and arm: the standardised difference from the reference, before and after."""
    overlap: Sequence[tuple[str, int, float, int]] = field(default=())
    """Under AIPW, for each arm: its rows, their effective number, and the patients who were unlikely to be in it."""
    unadjusted: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Under privacy, the covariates that the noise hid: each with the levels that it hid, or with none if all."""


def by_newton(session: Session, models: Sequence[Model], robust: bool, corrects: bool) -> list[Fit]:
    """Fit each model as on the stacked rows."""
    return [_fit(session, path, robust) for path in solve(session, models, robust, corrects=corrects)]


def in_one_sum(session: Session, models: Sequence[Model], corrects: bool) -> list[Fit]:
    """Average the sites' own fits, by their precision."""
    fits, least = [], session.study.min_contributors
    totals = session.sum(SiteFits(session.scales.exponents, list(models), corrects)).value
    for model, sums in zip(models, totals, strict=True):
        if sums["sites"] < least:
            raise InputError(
                f"only {sums['sites']:.0f} sites could fit the {model.family} model of {model.outcome!r} on "
                f"{model.treatment!r} alone, and {least} must; leave "
                + option("one_sum")
                + " out, which needs no site to"
            )
        kept = sums["precision"].diagonal() > 1e-9 * sums["precision"].max()
        precision = sums["precision"][np.ix_(kept, kept)]
        if np.linalg.matrix_rank(precision, rtol=1e-9) < kept.sum():
            raise InputError(
                f"no overlap: no site that could fit has the first level of {model.treatment!r}; merge levels"
            )
        covariance = np.linalg.inv(precision)
        effects = covariance @ sums["weighted"][kept]
        q = max(sums["square"] - effects @ sums["weighted"][kept], 0)
        fits.append(_in_own_units(session, model, kept, effects, covariance, sums | {"q": q}))
        if (abstained := session.sites_taking_part - int(sums["sites"])) > 0:
            session.warnings.append(
                f"{abstained} of the sites could not fit the model of {model.outcome!r} alone, and abstained"
            )
    return fits


def heterogeneity(session: Session, q: float, rank: float, terms: int) -> dict[str, Any]:
    """Take the summed Q, and how many effects the sites' rows determine, all told."""
    is_enough = rank >= max(session.study.min_contributors, 2) * terms or (terms > 1 and rank > 2 * terms)
    return {"q": float(q), "q_freedom": round(rank) - terms} if is_enough else {}


def counted(sums: Mapping[str, Any], rows: float) -> dict[str, Any]:
    """Return those fields of a `Fit` that these totals have, on its counts and its correction."""
    return {
        "sites": int(sums["sites"]) if "sites" in sums else None,
        "events": float(sums["events"]) if "events" in sums else None,
        "has_blurred_counts": bool(sums.get("blurred counts")),
        "remaining_blur": float(sums["remaining blur"] / rows) if "remaining blur" in sums else None,
    }


def _fit(session: Session, path: Path, robust: bool) -> Fit:
    sums, size = path.sums, len(path.model.treatment_terms(session.coverage))
    classical, more, inflation = path.inverse, dict[str, Any](), 1.0
    if path.model.family == "linear":
        if (freedom := float(sums["rows"] - sums["sites"] - path.kept.sum())) < 1:
            raise InputError(f"{sums['rows']:.0f} rows are too few for {path.subject}; use fewer covariates")
        classical, inflation = classical * -2 * sums["likelihood"] / freedom, sums["rows"] / freedom
        more = {"freedom": freedom, "classical_errors": np.sqrt(classical.diagonal())[:size][path.kept[:size]]}
    covariance = path.inverse @ unpacked(sums["meat"]) @ path.inverse * inflation if robust else classical
    kept = np.flatnonzero(path.kept[:size])
    effects = (path.coefficients[:size] + sums.get("correction", 0))[kept]
    return _in_own_units(session, path.model, path.kept[:size], effects, covariance[np.ix_(kept, kept)], sums, **more)


def _in_own_units(
    session: Session, model: Model, kept: Flags, effects: Matrix, covariance: Matrix, sums: dict[str, Any], **more: Any
) -> Fit:
    coverage, exponents = session.coverage, session.scales.exponents
    terms = [term for term, is_kept in zip(model.treatment_terms(coverage), kept, strict=True) if is_kept]
    if not terms:
        raise InputError(
            f"no overlap: {model.treatment!r} does not vary within any site of a subgroup; merge subgroups"
        )
    units = model.outcome_unit(coverage, exponents) / model.units(coverage, exponents, terms)
    if "classical_errors" in more:
        more["classical_errors"] = more["classical_errors"] * units
    return Fit(
        [term.level for term in terms],
        effects * units,
        covariance * np.outer(units, units),
        round(float(sums["rows"])),
        risk=None if model.family == "linear" else float(sums["events"] / sums["rows"]),
        **counted(sums, sums["rows"]),
        **heterogeneity(session, sums["q"], sums["rank"], len(terms)),
        **more,
    )
