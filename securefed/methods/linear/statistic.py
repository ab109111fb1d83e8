"""What the methods for linear causal models ask of the columns."""

from collections.abc import Sequence

from securefed.analysis.screening.scales import Screening
from securefed.analysis.session import RangeChecks, Session
from securefed.analysis.statistic import Statistic
from securefed.disclosure.rule import Moment
from securefed.errors import InputError, quoted


class LinearStatistic(Statistic):
    """A statistic of numbers, to which each site contributes the cells whose columns it holds."""

    kinds = ("number", "binary")

    def takes_partial_sites(self) -> bool:
        return True


def check_columns(variables: tuple[str, ...]) -> None:
    if len(variables) < 2:
        raise InputError(f"at least two numeric columns are needed, but the sites hold {quoted(variables) or 'none'}")


def screen(
    session: Session,
    following: type[Statistic],
    pooled: bool = False,
    is_covariance: bool = True,
    moments: Sequence[Moment] = (),
    discrete: bool = False,
    ranges: RangeChecks | None = None,
    outcomes: tuple[str, ...] = (),
) -> None:
    coverage = session.coverage
    if idle := [site for site in session.study.site_names if not coverage.held_by(site)]:
        raise InputError(
            f"site {quoted(idle)} has no column of numbers among {quoted(coverage.variables)}; leave it out"
        )
    # Only a covariance whose cells all come from the same rows shows a collinearity by itself.
    screening = Screening(pooled, collinear=not (is_covariance and coverage.is_complete))
    session.screen([following], screening, moments=moments, ranges=ranges, discrete=discrete, outcomes=outcomes)
