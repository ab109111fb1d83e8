"""Opens the most informative moments of linked tables that the traffic and the disclosure rules allow."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from securefed.analysis.linked import own_columns
from securefed.analysis.linked.plan import Opening
from securefed.analysis.linked.session import LinkedSession
from securefed.disclosure.rare_values import RareValues
from securefed.errors import InputError, RefusalError, SecureFedError, quoted
from securefed.methods.fit_check.asking import REASON_FOR_REFUSAL
from securefed.methods.ishc import summing, wording
from securefed.option_text import setting
from securefed.results.remarks import Remark


class _Obstacle(NamedTuple):
    reason: str
    """Completes "Stepped down to ..., because "."""
    error: SecureFedError
    """What to raise if there is nothing to step down to."""


class _Choices:
    """The moments that may yet be opened, from the most informative choice to the least."""

    def __init__(self, has_categories: bool) -> None:
        self._remaining = [Opening(*extents) for extents in summing.EXTENTS]
        if has_categories:  # even the pairwise moments of residuals on levels need the full tensors
            self._remaining = [choice for choice in self._remaining if "pairs" not in (choice.third, choice.fourth)]
        self.reasons: list[str] = []

    @property
    def best(self) -> Opening:
        return self._remaining[0]

    def step_down(self, obstacle_to: Callable[[Opening], _Obstacle | None]) -> None:
        while obstacle := obstacle_to(self.best):
            if len(self._remaining) == 1:
                raise obstacle.error
            del self._remaining[0]
            if obstacle.reason not in self.reasons:
                self.reasons.append(obstacle.reason)


def open_moments(session: LinkedSession, has_categories: bool) -> tuple[Opening, list[Remark]]:
    """Return the moments that the search may use, and say why there are no more."""
    choices = _Choices(has_categories)
    choices.step_down(partial(_before_multiplying, session))
    session.multiply(session.plan(choices.best.order, allows_combinations=False))
    choices.step_down(partial(_rare_combination, session, 3))

    session.open(Opening("pairs", "none" if choices.best.fourth == "none" else "pairs"))
    session.check_combinations(session.moments.mean_products, session.opened.order, is_full=False)
    try:
        if choices.best.fourth == "full" and len(session.flags.columns) >= 3:
            session.open(Opening("full"))  # the counts of three flags are third moments
        choices.step_down(partial(_rare_combination, session, 4))
        session.open(choices.best)
    except RefusalError as refusal:  # only the sites know how much the study has released before
        if refusal.code not in REASON_FOR_REFUSAL:
            raise
        obstacle = _Obstacle(REASON_FOR_REFUSAL[refusal.code], refusal)
        choices.step_down(lambda choice: None if session.opened.includes(choice) else obstacle)

    best = choices.best
    if best.third == "full":
        session.check_combinations(session.moments.mean_products, 4 if best.fourth == "full" else 3, is_full=True)
    return best, [wording.stepped_down(best.label(), choices.reasons)] if choices.reasons else []


def _before_multiplying(session: LinkedSession, choice: Opening) -> _Obstacle | None:
    plan = session.plan(choice.order, allows_combinations=False)
    if choice.third == "full" and not plan.is_full:
        reason, advice = session.why_not_full(plan), "; leave the categories out, or use fewer columns"
        error = InputError("holding a category fixed needs the full tensors, but " + reason + advice)
        return _Obstacle(reason, error)
    if too_many := session.too_many_numbers(plan, choice):
        return _Obstacle(REASON_FOR_REFUSAL[too_many.code], too_many)
    objection = own_columns.objection_to_order(session.findings, choice.order, session.study)
    if objection and not session.waives(objection):
        return _Obstacle("more would break the " + objection.advice.partition(";")[0], objection)
    return None


def _rare_combination(session: LinkedSession, order: int, choice: Opening) -> _Obstacle | None:
    """If a few patients have some combination of two flags, their product with a third column shows those patients."""
    if (choice.third if order == 3 else choice.fourth) != "full" or not session.study.rules.min_differing:
        return None
    sparse = [name for name, found in session.findings.items() if found.is_sparse]
    # The moments cannot count the patients who differ from the rest in such a column, so there may be few.
    if sparse and len(sparse) + len(session.flags.columns) >= order - 1:
        columns = [*sparse, *session.flags.columns]
    else:
        columns = list(next(session.flags.with_rare_combination(order - 1), ()))
    if not columns:
        return None
    few = f"a combination of {quoted(columns)} may single out fewer than {session.study.rules.min_differing} patients"
    error = RareValues.refusal(
        f"{few}, whose rows the higher moments would give away; leave one of these columns out, merge rare levels in "
        "the site's table, or lower " + setting("min_differing")
    )
    return None if session.waives(error) else _Obstacle(few, error)
