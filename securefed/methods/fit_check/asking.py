"""Asks for the fit check's sum where the study and its rules allow it, and words what it found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from securefed.analysis.session import Session
from securefed.array_types import Matrix
from securefed.errors import RefusalError, quoted
from securefed.methods.fit_check.statistics import FitSums, as_from_fewer_rows
from securefed.methods.linear.covariance import Covariance
from securefed.option_text import Advice, setting
from securefed.results.sections import FitCheck

_TOO_MUCH = "it would break the rule of released numbers (" + setting("max_release_ratio") + ")"
_EXTREME = "its sums would show an extreme row (" + setting("max_row_share") + ")"
_REFUSALS = {"budget": "the study's budget of sums is spent", "too-much": _TOO_MUCH}


class NotCheckedError(Exception):
    """Says why, to follow the word "since". The analysis goes on."""


def check_possible(session: Session, covariance: Covariance, is_wanted: bool) -> None:
    obstacles = {
        "the check was turned off": not is_wanted,
        "the study does not allow its sum": not session.allows(FitSums),
        "a residual needs all the columns, and some sites lack one": not covariance.is_complete,
        _EXTREME: session.dominated(FitSums([[1]], [], [])).any(),
    }
    for obstacle in (obstacle for obstacle, applies in obstacles.items() if applies):
        raise NotCheckedError(obstacle)


def sum_first_allowed(session: Session, ladder: Sequence[FitSums]) -> tuple[FitSums, Mapping[str, Matrix]]:
    """This must be an analysis's last sum: a site's refusal ends the run, though the result can do without it."""
    if (asked := next(filter(session.may_release, ladder), None)) is None:
        raise NotCheckedError(_TOO_MUCH)
    try:
        return asked, as_from_fewer_rows(session.sum(asked).value, 1 + session.scales.blur.overall)
    except RefusalError as refusal:
        if refusal.code not in _REFUSALS:
            raise
        raise NotCheckedError(_REFUSALS[refusal.code]) from None


def not_checked(session: Session, why: NotCheckedError) -> FitCheck:
    fit = FitCheck(reason=str(why))
    session.notes.append(Advice("The model's fit was not checked, since ") + why.args[0] + ".")
    return fit


def conclude(
    session: Session,
    tested: int,
    dependent: Mapping[tuple[str, str], float],
    disagreeing: Sequence[tuple[str, str]],
    advice: str,
) -> FitCheck:
    """Take the pairs that failed, with their statistics, and the edges on which the sites disagree."""
    pairs = sorted(dependent, key=dependent.__getitem__, reverse=True)
    if pairs:
        session.warnings.append(
            f"the model does not fit {len(pairs)} of {tested} pair{'s' * (tested != 1)}: {quoted(pairs, 8)}. "
            "That can mean a hidden common cause, a nonlinear effect, stray values, or sites that differ. " + advice
        )
    if disagreeing:
        session.warnings.append(
            f"the sites disagree on the weight of {quoted([f'{a} → {b}' for a, b in disagreeing], 8)}, so one weight "
            "does not describe them all; check that they measure these alike, in the same units"
        )
    pairs += [pair for pair in disagreeing if pair not in dependent]
    return FitCheck(not pairs, pairs, list(disagreeing), tested, "")
