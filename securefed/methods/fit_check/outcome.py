"""Turns the fit check's failures into its section of a result, and into remarks."""

from collections.abc import Mapping, Sequence

from securefed.errors import quoted
from securefed.methods.fit_check.asking import NotCheckedError
from securefed.option_text import Advice
from securefed.results.remarks import Remark, arrows, counted, note, warning
from securefed.results.sections import FitCheck

Pair = tuple[str, str]


def not_checked(why: NotCheckedError) -> tuple[FitCheck, list[Remark]]:
    reason = why.args[0]
    return FitCheck(reason=str(reason)), [note(Advice("The model's fit was not checked, since ") + reason + ".")]


def checked(
    tested: int, dependent: Mapping[Pair, float], disagreeing: Sequence[Pair], advice: str
) -> tuple[FitCheck, list[Remark]]:
    """Report a check that ran.

    Args:
        tested: How many pairs of variables were tested.
        dependent: The pairs whose residuals are not independent, each with its test statistic.
        disagreeing: The edges whose weight differs between the sites.
        advice: What the user can do about dependent pairs.
    """
    pairs = sorted(dependent, key=dependent.__getitem__, reverse=True)
    remarks = []
    if pairs:
        remarks.append(
            warning(
                f"the model does not fit {len(pairs)} of {counted(tested, 'pair')}: {quoted(pairs, 8)}. That can mean "
                "a hidden common cause, a nonlinear effect, outliers, or sites that differ. " + advice
            )
        )
    if disagreeing:
        remarks.append(
            warning(
                f"the sites disagree on the weight of {quoted(arrows(disagreeing), 8)}, so one weight does not "
                "describe them all; check that they measure these columns in the same way and in the same units"
            )
        )
    pairs += [pair for pair in disagreeing if pair not in dependent]
    return FitCheck(not pairs, pairs, list(disagreeing), tested, reason=""), remarks
