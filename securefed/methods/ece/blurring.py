"""What blurring means for a question about effects: which are corrected, and how much noise is left in them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from securefed.analysis.session import Session
from securefed.methods.regression.correction import MOST_CORRECTED
from securefed.methods.regression.fits import Fit
from securefed.methods.regression.model import Model


def can_correct(session: Session, models: Sequence[Model]) -> bool:
    """A few effects are corrected, but no table of several treatments on several outcomes."""
    effects = sum(len(model.treatment_terms(session.coverage)) for model in models)
    is_table = len({model.treatment for model in models}) > 1 and len({model.outcome for model in models}) > 1
    return session.study.is_blurred and effects <= MOST_CORRECTED and not is_table


def with_remaining_noise(session: Session, models: Sequence[Model], fits: list[Fit]) -> list[Fit]:
    """Widen each fit's errors by the noise that is left in it, and say in a note how much that is."""
    if not session.study.is_blurred:
        return fits
    shares = [_remaining_share(session, model, fit) for model, fit in zip(models, fits, strict=True)]
    distance = f"about {math.sqrt(max(shares)):.1g} standard errors"
    if any(fit.remaining_blur is None for fit in fits):
        note = (
            f"Blurring moves an effect from the pooled one by {distance}, which its interval includes, since the "
            "correction is only for a few effects at a time, from sums over sites that hold all their columns."
        )
    elif any(fit.remaining_blur for fit in fits):
        note = (
            f"An effect may be {distance} from the pooled one, which its interval includes, since an exact correction "
            "was released before for nearly the same patients and a second one could show who differs."
        )
    else:
        note = f"Totals are blurred, but after its correction an effect is only {distance} from the pooled one."
    session.notes.append(note)
    if any(fit.has_blurred_counts for fit in fits):
        session.notes.append(
            "Counts of events, and the sizes of arms and subgroups, may be off by about 2 people, since exact ones "
            "were released before for nearly the same patients."
        )
    return [replace(fit, covariance=fit.covariance * (1 + share)) for fit, share in zip(fits, shares, strict=True)]


def _remaining_share(session: Session, model: Model, fit: Fit) -> float:
    """Return the variance that blurring leaves in an effect, as a share of its sampling variance."""
    uncorrected = session.scales.blur.of_slope(model.treatment, model.outcome)
    if fit.remaining_blur is None:
        return uncorrected
    # The correction uses the blurred information, which is itself off by about sqrt(uncorrected × terms / rows).
    terms, rows = len(model.terms(session.coverage)) + 2, max(fit.rows, 1)
    if model.family != "linear" and fit.events:
        rows = min(rows, 2 * math.ceil(fit.events))
    return fit.remaining_blur + (uncorrected**2 * terms + 0.01) / rows
