"""Chooses AIPW's two models: whether they have splines, and whether the outcome's is logistic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from securefed.analysis.profile import Profile
from securefed.analysis.screening.needs import Needs
from securefed.analysis.session import Session
from securefed.analysis.term_columns import columns_of_terms
from securefed.errors import InputError
from securefed.methods.ece import wording
from securefed.methods.regression import aipw
from securefed.methods.regression.families import LOGISTIC
from securefed.methods.regression.fits import Fit
from securefed.methods.regression.model import Model
from securefed.methods.regression.statistics import Steps
from securefed.results.remarks import Remark
from securefed.tables.expressions.syntax import name_text
from securefed.tables.questions import Columns

_CURVED_PIECES = 2
"""A spline of four knots is the covariate itself, and so many pieces more."""
_PATIENTS_PER_TERM, _EVENTS_PER_TERM_OF_SPLINES, _EVENTS_PER_TERM = 10, 5, 2
"""What the smallest arm needs: the first two for splines, and the third for a logistic model of the outcome."""
_TYPICAL_STEPS = 6


class _Sizes(NamedTuple):
    """Roughly what the smallest arm of a subgroup has."""

    patients: float
    events: float
    """The patients with the rarer outcome, or all of them if the outcome is not known to be binary."""


def fit(
    session: Session,
    models: Sequence[Model],
    needs: Needs,
    *,
    uses_splines: bool,
    corrects: bool,
) -> tuple[list[Fit], list[Remark]]:
    """Fit with the most flexible models that the rows allow, and that can be fitted.

    Args:
        needs: Those with which the session was screened. The splines are screened in the same way.
    """
    profile, remarks = session.profile, []
    terms = max(len(model.for_arm(0).terms(profile.coverage)) for model in models)
    sizes = _Sizes(*map(min, zip(*(_smallest_arm(profile, model) for model in models), strict=True)))
    with_logistic = [_with_logistic_outcome(profile, model) for model in models]

    continuous = _continuous_covariates(profile, models) if uses_splines else []
    if continuous and _has_room_for_splines(session, models, terms + _CURVED_PIECES * len(continuous), sizes):
        try:
            wider, pieces = _session_with_splines(session, continuous, needs)
            curved = [_with_pieces(model, pieces) for model in with_logistic]
            wider.check_strictly(Steps(wider.profile.scales.exponents, _of_one_arm(curved)))
            fitted = aipw.fit_arms(wider, curved)
            aipw.check_errors_are_allowed(wider, fitted)
        except InputError as error:
            remarks.append(wording.splines_failed(error))
        else:
            return aipw.doubly_robust(wider, fitted, corrects=corrects), [wording.aipw_models(curved, continuous)]
    elif continuous:
        remarks.append(wording.too_few_rows_for_splines(continuous))

    if with_logistic != list(models) and sizes.events >= _EVENTS_PER_TERM * terms:
        try:
            fitted = aipw.fit_arms(session, with_logistic)
        except InputError as error:
            remarks.append(wording.logistic_outcome_failed(error))
        else:
            return aipw.doubly_robust(session, fitted, corrects=corrects), [
                *remarks,
                wording.aipw_models(with_logistic),
            ]
    fitted = aipw.fit_arms(session, models)
    return aipw.doubly_robust(session, fitted, corrects=corrects), [*remarks, wording.aipw_models(models)]


def _continuous_covariates(profile: Profile, models: Sequence[Model]) -> list[str]:
    """List the numeric covariates that have many values, and that the user has not shaped with a term."""
    coverage = profile.coverage
    shaped = coverage.sources_of(*coverage.derived)
    covariates = dict.fromkeys(name for model in models for name in model.covariates)
    return [
        name for name in covariates if not (name in coverage.derived or name in shaped or profile.is_discrete(name))
    ]


def _smallest_arm(profile: Profile, model: Model) -> _Sizes:
    patients = profile.patients * _smallest_share(profile, model.treatment)
    if model.subgroup:
        patients *= _smallest_share(profile, model.subgroup[0])
    is_binary = profile.is_binary(model.outcome) or model.event is not None
    return _Sizes(patients, patients * _smallest_share(profile, model.outcome) if is_binary else patients)


def _smallest_share(profile: Profile, name: str) -> float:
    """Return the share of a flag's rarer value, which its mean gives. A category's levels are taken to be equal."""
    if name in profile.coverage.categories:
        return 1 / len(profile.present_levels(name))
    mean, _ = profile.scales.mean_and_spread(profile.variables.index(name))
    return min(mean % 1, 1 - mean % 1)  # the flag may be coded as 1 and 2


def _has_room_for_splines(session: Session, models: Sequence[Model], terms: int, sizes: _Sizes) -> bool:
    if sizes.patients < _PATIENTS_PER_TERM * terms or sizes.events < _EVENTS_PER_TERM_OF_SPLINES * terms:
        return False
    fits = sum(2 * len(session.profile.present_levels(model.treatment)) - 1 for model in models)
    return session.may_release(None, more=fits * _TYPICAL_STEPS * (terms + 1) * (terms + 2) // 2)


def _session_with_splines(session: Session, names: Sequence[str], needs: Needs) -> tuple[Session, dict[str, Columns]]:
    """Return a screened session that also reads the curved pieces of each named column, and those pieces."""
    terms = {name: f"spline({name_text(name)})" for name in names}
    columns = columns_of_terms(list(terms.values()), session.variables, session.study, lambda _: session)
    pieces = {name: columns[term][-_CURVED_PIECES:] for name, term in terms.items()}
    wider = session.beside((*session.variables, *(piece for of_name in pieces.values() for piece in of_name)))
    wider.screen(needs)
    return wider, pieces


def _with_pieces(model: Model, pieces: dict[str, Columns]) -> Model:
    added = [piece for name in model.covariates for piece in pieces.get(name, ())]
    return replace(model, covariates=(*model.covariates, *added))


def _with_logistic_outcome(profile: Profile, model: Model) -> Model:
    if profile.is_binary(model.outcome) or model.event is not None:
        return replace(model, family=LOGISTIC.name)
    return model


def _of_one_arm(models: Sequence[Model]) -> list[Model]:
    return [model.for_arm(0) for model in models]
