"""Asks for the fit check's sum, if the study and its disclosure rules allow it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from securefed.analysis.session import Session
from securefed.array_types import Matrix
from securefed.errors import RefusalError
from securefed.methods.fit_check.statistics import FitSums, as_from_fewer_rows
from securefed.methods.linear.covariance import Covariance
from securefed.option_text import setting

_TOO_MUCH = "the fit check would break the rule of released numbers (" + setting("max_release_ratio") + ")"
EXTREME_ROW = "the fit check's sums would reveal an extreme row (" + setting("max_row_share") + ")"
REASON_FOR_REFUSAL = {
    "budget": "the study's budget of sums is spent",
    "too-much": "more would break the rule of released numbers (" + setting("max_release_ratio") + ")",
}
"""The refusals by a site that only say that a limit has been reached. An analysis can end with what it has."""


class NotCheckedError(Exception):
    """The fit check cannot run, and the analysis goes on without it. The message completes "..., since "."""


def check_possible(session: Session, covariance: Covariance, is_wanted: bool) -> None:
    """Raise `NotCheckedError` if it is already clear that the check cannot run."""
    if not is_wanted:
        raise NotCheckedError("the fit check was turned off")
    if not session.allows(FitSums):
        raise NotCheckedError("the study does not allow the fit check's sum")
    if not covariance.is_complete:
        raise NotCheckedError("the fit check needs every column at every site, and some sites lack one")
    if session.dominated(FitSums([[1]], [], [])).any():
        raise NotCheckedError(EXTREME_ROW)


def sum_first_allowed(session: Session, choices: Sequence[FitSums]) -> tuple[FitSums, Mapping[str, Matrix]]:
    """Sum the first choice that the rule of released numbers allows, and return it with its totals.

    The result can do without this sum if a site refuses it. But a refusal ends the run, so no other sum may follow.
    """
    asked = next(filter(session.may_release, choices), None)
    if asked is None:
        raise NotCheckedError(_TOO_MUCH)
    try:
        total = session.sum(asked)
    except RefusalError as refusal:
        if refusal.code not in REASON_FOR_REFUSAL:
            raise
        raise NotCheckedError(REASON_FOR_REFUSAL[refusal.code]) from None
    return asked, as_from_fewer_rows(total.value, 1 + session.profile.scales.blur.overall)
