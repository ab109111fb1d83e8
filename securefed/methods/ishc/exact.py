"""The steps of `fed_ishc` on exact or blurred totals: screen the data, find the graph, and check it."""

from dataclasses import dataclass, replace

from securefed.analysis.analysis import Analysis
from securefed.analysis.screening.needs import Needs
from securefed.analysis.screening.scales import ColumnScales
from securefed.analysis.session import Session
from securefed.analysis.statistic import Statistic
from securefed.disclosure.extreme_values import ExtremeValues
from securefed.disclosure.rule import Moment
from securefed.errors import InputError
from securefed.methods.fit_check.statistics import FitSums
from securefed.methods.ishc import wording
from securefed.methods.ishc.concluding import Answer, conclude
from securefed.methods.ishc.conditioning import Levels, Roles
from securefed.methods.ishc.directions import JudgedGraph
from securefed.methods.ishc.entropy_method import Entropies
from securefed.methods.ishc.escalation import escalate
from securefed.methods.ishc.review import Reviewer
from securefed.methods.ishc.solving import PAPER_METHODS, solve
from securefed.methods.ishc.statistics import AdjustedCumulants, CumulantSums
from securefed.methods.linear import statistic as linear
from securefed.option_text import option


@dataclass(frozen=True)
class Settings:
    """The arguments of `fed_ishc` that say how to find the graph. See `fed_ishc` for each of them."""

    method: str
    replicates: int
    outliers: str
    check_fit: bool

    @property
    def trims(self) -> bool:
        """Whether the outliers are set aside from the first sum on."""
        return self.outliers == "trim"

    @property
    def first_method(self) -> str:
        return "tensor" if self.method == "auto" else self.method


def find_graph(analysis: Analysis, roles: Roles, settings: Settings) -> JudgedGraph:
    try:
        answer = _run_method(analysis.session, roles, settings)
    except InputError as error:
        if error.code != ExtremeValues.code or settings.trims:
            raise
        # A disclosure rule never decides who is in an analysis, so it is for the user to leave that person out.
        advice = error.advice + "; or have the sites set their outliers aside with " + option("outliers", "trim")
        raise InputError(advice, error.code) from None
    analysis.add()
    if settings.method == "auto":
        answer = escalate(answer, roles, may_trim=settings.outliers != "keep")
    analysis.session = answer.session
    analysis.add(answer.remarks)
    return answer.found


def _run_method(session: Session, roles: Roles, settings: Settings) -> Answer:
    _screen(session, roles, settings)
    levels = Levels.summed(session) if roles.is_category.any() else None
    solved = solve(session, settings.first_method, roles.among_nodes, levels, settings.replicates, settings.check_fit)

    advice: str = wording.DO_NOT_TRUST
    if settings.method != "auto":
        advice += "; " + option("method", "auto") + " also allows for outliers and curved effects"
    reviewer = Reviewer(session, roles, solved.nodes, solved.graph.order, solved.graph.edges)
    review = reviewer.review(advice, is_wanted=settings.check_fit, fourth=solved.fourth)
    return conclude(session, roles, solved, review, levels, solved.graph.edges)


def _screen(session: Session, roles: Roles, settings: Settings) -> None:
    method, has_category = settings.first_method, roles.is_category.any()
    if has_category and method in PAPER_METHODS:
        raise InputError(
            f"the paper's methods cannot hold the category {session.coverage.names(roles.is_category)} fixed; leave it "
            "out, or use " + option("method", "tensor")
        )
    moments = [Moment(3)]
    if method == "tensor":
        moments.append(Moment(4))
    elif method in PAPER_METHODS:
        moments.append(Moment(3, settings.replicates))
    statistics: list[type[Statistic]] = [AdjustedCumulants if has_category else CumulantSums]
    if method == "entropy":
        statistics.append(Entropies)
    needs = Needs(statistics, moments=moments, finds_discrete=session.allows(FitSums), trims=settings.trims)
    if has_category or method == "entropy":
        # These sum residuals. A residual needs every column, so a site that lacks one adds nothing.
        scales = ColumnScales(pooled=False, collinear=False, partial_sites=False)
        session.screen(replace(needs, scales=scales, partial_sites=False))
    else:
        linear.screen(session, needs)
