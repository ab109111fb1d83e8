"""The coordinator's side of AIPW: fit both models, then ask for the arms' means, then for their errors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from securefed.analysis.session import Session
from securefed.array_types import Matrix
from securefed.errors import InputError, quoted
from securefed.methods.regression.fits import Fit, counted, heterogeneity
from securefed.methods.regression.model import Model
from securefed.methods.regression.newton import Path, solve
from securefed.methods.regression.weighting import Slopes, WeightedOutcomes

_POOR_OVERLAP, _NO_OVERLAP, _IMBALANCE = 0.01, 0.25, 0.1


def doubly_robust(session: Session, models: Sequence[Model], corrects: bool) -> list[Fit]:
    """Estimate the average effect over all patients. Each arm has a linear model and a logistic one."""
    models = [replace(model, arms=tuple(session.present_levels(model.treatment))) for model in models]
    # Of two arms, the chance of the first is the mirror of the second's.
    parts = {
        model: (
            [replace(model, arm=arm) for arm in model.arms],
            [replace(model, family="logistic", arm=arm) for arm in model.arms[len(model.arms) == 2 :]],
        )
        for model in models
    }
    wanted = list(dict.fromkeys(part for outcomes, chances in parts.values() for part in outcomes + chances))
    paths = dict(zip(wanted, solve(session, wanted, robust=False, with_errors=False), strict=True))
    fitted = [tuple([paths[part] for part in side] for side in parts[model]) for model in models]

    slopes = [
        Slopes([path.coefficients.tolist() for path in outcomes], _chance_slopes(chances))
        for outcomes, chances in fitted
    ]
    means = session.sum(asked := WeightedOutcomes(session.scales.exponents, models, slopes)).value
    for model, sums in zip(models, means, strict=True):
        _check_overlap(session, model, sums)
    effects = [(sums["means"][1:] - sums["means"][0]) / sums["weighted people"].sum() for sums in means]
    through_slopes = [
        Slopes(
            _through_slopes(outcomes, sums["outcome"]),
            _through_slopes(chances * (2 if len(chances) == 1 else 1), sums["chance"]),
        )
        for (outcomes, chances), sums in zip(fitted, means, strict=True)
    ]
    listed = [each.tolist() for each in effects]
    errors = session.sum(replace(asked, through_slopes=through_slopes, effects=listed, corrects=corrects)).value
    return [_fit(session, *each) for each in zip(models, effects, means, errors, strict=True)]


def _chance_slopes(paths: list[Path]) -> list[list[float]]:
    slopes = [path.coefficients for path in paths]
    return [each.tolist() for each in ([-slopes[0], slopes[0]] if len(slopes) == 1 else slopes)]


def _through_slopes(paths: list[Path], gradients: Matrix) -> list[list[float]]:
    return [(path.inverse @ gradient).tolist() for path, gradient in zip(paths, gradients, strict=True)]


def _check_overlap(session: Session, model: Model, sums: dict[str, Any]) -> None:
    sites, treatment = session.sites_taking_part, model.treatment
    if sums["sites"] < sites:
        session.warnings.append(
            f"{sites - sums['sites']:.0f} of the sites lacked a level of {treatment!r}, and sat out"
        )
    share = sums["clipped"].sum() / sums["rows"]
    problem = f"{quoted(model.covariates)} all but decide {treatment!r} for {share:.0%} of the patients"
    if share > _NO_OVERLAP:
        raise InputError(f"no overlap: {problem}; restrict the study to patients who could get either treatment")
    if share > _POOR_OVERLAP:
        session.warnings.append(
            f"poor overlap: {problem}, so their part of the effect rests on the outcome's model alone"
        )


def _fit(session: Session, model: Model, effects: Matrix, means: dict[str, Any], errors: dict[str, Any]) -> Fit:
    coverage, rows = session.coverage, float(means["weighted people"].sum())
    unit, terms = model.outcome_unit(coverage, session.scales.exponents), replace(model, arm=0).terms(coverage)
    arms = [coverage.level_name(model.treatment, arm) for arm in model.arms]
    *spreads, spread = np.sqrt(means["squares"] / (rows - means["sites"]))
    before, after = (
        means[sums] / means[of][:, None] for sums, of in (("plain", "weighted people"), ("weighted", "weights"))
    )
    balance = [
        (
            term.column if term.level is None else f"{term.column} = {coverage.level_name(*term)}",  # type: ignore[arg-type]
            arms[arm],
            float((before[arm, at] - before[0, at]) / spreads[at]),
            float((after[arm, at] - after[0, at]) / spreads[at]),
        )
        for arm in range(1, len(arms))
        for at, term in enumerate(terms)
        if spreads[at] > 0
    ]
    effective = means["weights"] ** 2 / means["squared weights"]
    # Beyond what chance alone gives, at this effective size.
    limit = max(_IMBALANCE, 2 * np.sqrt(1 / effective.min() + 1 / effective.max()))
    if uneven := dict.fromkeys(name for name, _, _, difference in balance if abs(difference) > limit):
        session.warnings.append(f"after weighting, the arms of {model.treatment!r} still differ in {quoted(uneven)}")
    is_category, is_binary = coverage.schema.of(model.treatment).kind == "category", session.is_binary(model.outcome)
    return Fit(
        list(model.arms[1:]) if is_category else [None],
        (effects + errors.get("correction", 0) / rows) * unit,
        errors["meat"] * (unit / rows) ** 2 * rows / max(rows - len(arms) * (len(terms) + means["sites"]), rows / 2),
        round(float(means["rows"])),
        **counted(means | errors, rows),
        risk=float(means["means"][0] / rows * unit) if is_binary else None,
        spread=float(spread * unit),
        balance=balance,
        overlap=list(
            zip(
                arms,
                np.rint(means["people"]).astype(int).tolist(),
                effective.tolist(),
                np.rint(means["unlikely"].clip(0)).astype(int).tolist(),
                strict=True,
            )
        ),
        **heterogeneity(session, errors["q"], means["sites"] * len(effects), len(effects)),
    )
