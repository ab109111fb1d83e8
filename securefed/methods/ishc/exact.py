"""The steps of `fed_ishc` on exact or blurred totals: screen the data, find the graph, and check it."""

import math
from dataclasses import dataclass, replace

import numpy as np

from securefed.analysis.analysis import Analysis
from securefed.analysis.profile import Profile
from securefed.analysis.screening.needs import Needs
from securefed.analysis.screening.scales import ColumnScales
from securefed.analysis.session import Session
from securefed.analysis.statistic import Statistic
from securefed.disclosure.rule import Moment
from securefed.errors import InputError
from securefed.methods.fit_check.statistics import FitSums
from securefed.methods.ishc import directions, wording
from securefed.methods.ishc.conditioning import Levels, Roles
from securefed.methods.ishc.directions import JudgedGraph
from securefed.methods.ishc.entropy_method import Entropies
from securefed.methods.ishc.pruning import WeightedGraph
from securefed.methods.ishc.review import Review, Reviewer
from securefed.methods.ishc.solving import PAPER_METHODS, Solved, solve, units_of
from securefed.methods.ishc.statistics import AdjustedCumulants, CumulantSums
from securefed.methods.linear import statistic as linear
from securefed.option_text import option


@dataclass(frozen=True)
class Settings:
    """The arguments of `fed_ishc` that say how to find the graph. See `fed_ishc` for each of them."""

    method: str
    replicates: int
    trims: bool
    check_fit: bool


def find_graph(analysis: Analysis, roles: Roles, settings: Settings) -> JudgedGraph:
    session = analysis.session
    _screen(session, roles, settings)
    profile = session.profile
    analysis.add(wording.about_rows(profile))

    levels = Levels.summed(session) if roles.is_category.any() else None
    solved = solve(session, settings.method, roles.among_nodes, levels, settings.replicates, settings.check_fit)
    analysis.add(solved.remarks)

    forbidden = roles.of_nodes(roles.constraints.forbidden & ~roles.is_fixed)
    reviewer = Reviewer(session, solved.nodes, solved.graph.order, solved.graph.edges, forbidden)
    review = reviewer.review(settings.check_fit, solved.method, roles.is_fixed[roles.nodes], solved.fourth)
    analysis.add(review.remarks)

    def has_effect(category: int, node: int, causes: list[int]) -> bool:
        assert levels is not None
        return levels.has_effect(profile.variables[category], node, causes)

    errors, graph = _with_best_errors(profile, solved, review)
    graph = roles.with_categories(graph, has_effect)
    judgements, remarks = directions.judge(profile, roles, graph.edges, review, solved.gaussian)
    analysis.add(remarks)
    analysis.add(wording.about_density(graph.edges[np.ix_(~roles.is_fixed, ~roles.is_fixed)], review.fit))
    return JudgedGraph(
        method=solved.method,
        graph=graph,
        judgements=judgements,
        fit=review.fit,
        errors=errors,
        discrete=[name for name in profile.variables if profile.is_discrete(name)],
        mixing=solved.mixing,
    )


def _screen(session: Session, roles: Roles, settings: Settings) -> None:
    method, has_category = settings.method, roles.is_category.any()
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


def _with_best_errors(profile: Profile, solved: Solved, review: Review) -> tuple[str, WeightedGraph]:
    """Return the kind of standard errors, and the graph with those errors, widened for any blurring."""
    if solved.method in PAPER_METHODS:
        return "jackknife", solved.graph  # the replicates already vary with the blurring
    kind, std_errors = "classical", solved.graph.std_errors
    if review.robust_errors is not None:
        kind, std_errors = "robust", review.robust_errors.T * units_of(profile, solved.nodes)
    # The errors allow for the mean variance of the secret weights. But rows that are far out have noisier weights,
    # and also more influence on a slope.
    widening = math.sqrt((1 + profile.scales.blur.typical) / solved.nodes.covariance.inflation)
    return kind, replace(solved.graph, std_errors=std_errors * widening)
