"""What the statistics of linear causal models have in common, and the screening that they need."""

from dataclasses import replace

from securefed.analysis.screening.needs import Needs
from securefed.analysis.screening.scales import ColumnScales
from securefed.analysis.session import Session
from securefed.analysis.statistic import Statistic
from securefed.errors import InputError, quoted

FURTHER_EQUATIONS = (
    "regression",
    "residuals",
    "site fits",
    "weighted outcomes",
    "fit check",
    "entropies",
    "adjusted cumulants",
    "entropy moments",
    "spline products",
    "spline fit check",
)
"""The statistics that take coefficients from the coordinator.

With other coefficients, each gives new equations in the same rows. So the rule of released numbers adds up all their
answers over the whole study.
"""


class LinearStatistic(Statistic):
    """A statistic of numeric columns. A site that lacks some of them adds to the entries whose columns it holds."""

    kinds = ("number", "binary")
    needs_independent_rows = True

    def takes_partial_sites(self) -> bool:
        return True


def check_columns(variables: tuple[str, ...]) -> None:
    if len(variables) < 2:
        raise InputError(f"at least two numeric columns are needed, but the sites hold {quoted(variables) or 'none'}")


def screen(session: Session, needs: Needs, *, pooled: bool = False, sums_covariance: bool = True) -> None:
    """Screen the data for a `LinearStatistic`, with the sum of the columns' scales that it takes.

    Args:
        pooled: Measure values from the mean over all sites, and not from each site's own mean.
        sums_covariance: Whether the method goes on to sum a covariance.
    """
    coverage = session.coverage
    without_columns = [site for site in session.study.site_names if not coverage.held_by(site)]
    if without_columns:
        raise InputError(
            f"site {quoted(without_columns)} has no column of numbers among {quoted(coverage.variables)}; "
            "leave that site out"
        )
    # A covariance shows collinear columns by itself, if all its entries come from the same rows.
    # Otherwise each site has to look for them.
    covariance_shows_collinearity = sums_covariance and coverage.is_complete
    session.screen(replace(needs, scales=ColumnScales(pooled, collinear=not covariance_shows_collinearity)))
