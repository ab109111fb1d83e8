"""The second and third stage of `method="auto"`: a search that resists outliers, and then one with curved effects."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from securefed.analysis.profile import Profile
from securefed.analysis.screening.needs import FEW_OUTLIERS, Needs
from securefed.analysis.screening.scales import ColumnScales
from securefed.analysis.session import Session
from securefed.analysis.statistic import Statistic
from securefed.array_types import Flags
from securefed.disclosure.released_numbers import KEPT_FROM_OPTIONAL_SUMS
from securefed.disclosure.rule import Moment
from securefed.errors import InputError
from securefed.methods.fit_check.statistics import FitSums, SplineFitSums
from securefed.methods.graphs import pdag
from securefed.methods.ishc import entropy_method, summing, wording
from securefed.methods.ishc.additive import entropy, splines
from securefed.methods.ishc.additive.search import MOST_ROUNDS, Found, Search
from securefed.methods.ishc.additive.statistics import EntropyMoments, KnotCounts, SplineProducts
from securefed.methods.ishc.concluding import Answer, conclude
from securefed.methods.ishc.conditioning import Levels, Roles
from securefed.methods.ishc.entropy_method import Entropies
from securefed.methods.ishc.pruning import WeightedGraph
from securefed.methods.ishc.review import Reviewer
from securefed.methods.ishc.solving import Solved, units_of
from securefed.methods.ishc.statistics import AdjustedCumulants, CumulantSums
from securefed.methods.linear.combinations import Nodes
from securefed.methods.linear.splines import KNOT_COUNTS
from securefed.option_text import setting

RESISTANT, CURVED = "resistant", "curved"
_FOR_RESISTANT = CumulantSums, AdjustedCumulants, Entropies, EntropyMoments, FitSums
_FOR_CURVED = KnotCounts, SplineProducts, SplineFitSums
STATISTICS: tuple[type[Statistic], ...] = (*_FOR_RESISTANT, *_FOR_CURVED)

_MOST_COLUMNS = {RESISTANT: 50, CURVED: 20}
"""The coordinator's work grows with about the fourth power of the number of columns."""
_ROWS_PER_KNOT = 60
_REGRESSIONS_PER_COLUMN = 8
"""About how many regressions a search scores, if the graph is sparse."""
_SCREENING_SUMS = 1
_FEW_WEAK = 0.1
"""If no larger share of a fitting graph's directions is weak, its order is a good enough start."""
# How much dependence, as a squared correlation, the fit check overlooks. With enough rows it would otherwise fail for
# the cut that trimming makes in a long tail, or for the difference between a spline and the true curve.
_TOLERATED_AFTER_TRIMMING, _TOLERATED_AT_A_CURVE = 0.005, 0.03


class NotAllowedError(Exception):
    """A stage cannot run. The message completes "..., since "."""


def resistant(first: Answer, roles: Roles, may_trim: bool) -> Answer:
    """Run DirectLiNGAM's search, and improve its order. Unless the first graph fitted, set the outliers aside first."""
    session, size = first.session, len(roles.nodes)
    _check_possible(session, RESISTANT, size, _FOR_RESISTANT, sums=size + 1)
    if not _has_room(session, size, math.comb(size + 1, 2) + entropy_method.numbers_released(size)):
        raise _too_much()
    has_category = roles.is_category.any()
    if may_trim and not first.found.fit.passed:
        covariance = AdjustedCumulants if has_category else CumulantSums
        session = _screen_again(session, [covariance, Entropies], pooled=False, trims=True)

    levels = Levels.summed(session) if has_category else None
    nodes = levels.nodes if levels else Nodes.plain(session.profile, session.variables, summing.sum_covariance(session))
    search, first_order = Search(session, nodes, roles.among_nodes), _order_of_nodes(first, roles)
    if _is_mostly_settled(first):
        found = search.improve(first_order)  # which saves a sum for each column
    else:
        order, _ = entropy_method.find_order(session, nodes, roles.among_nodes)
        found = search.improve(order, rivals=[first_order])
    return _checked(RESISTANT, session, roles, nodes, levels, found)


def curved(second: Answer, roles: Roles, may_trim: bool) -> Answer:
    """Go on from the second stage's order, and now let the effect of each continuous column be a spline."""
    session, size = second.session, len(roles.nodes)
    _check_possible(session, CURVED, size, _FOR_CURVED, sums=2)
    names = [name for name in session.variables if not session.profile.is_discrete(name)]
    knot_count = _knot_count(session, size, len(names))
    # A curve is a function of a column's own values, which must therefore be measured from one mean at all sites.
    session = _screen_again(session, [SplineProducts], pooled=True, trims=may_trim)
    levels = splines.sum_products(session, splines.place_knots(session, names, knot_count))
    found = Search(session, levels.nodes, roles.among_nodes).improve(_order_of_nodes(second, roles))
    return _checked(CURVED, session, roles, levels.nodes, levels, found)


def _is_mostly_settled(answer: Answer) -> bool:
    directions = [judgement.direction for judgement in answer.found.judgements.values()]
    return bool(answer.found.fit.passed) and directions.count("weak") <= _FEW_WEAK * len(directions)


def _check_possible(session: Session, method: str, size: int, needed: Sequence[type[Statistic]], sums: int) -> None:
    """Raise if a stage could not finish. `sums` are those that it makes before its search."""
    if not all(map(session.allows, needed)):
        raise NotAllowedError("the study does not list the method 'auto'")
    if size > _MOST_COLUMNS[method]:
        raise NotAllowedError(f"it takes at most {_MOST_COLUMNS[method]} columns")
    most_sums = _SCREENING_SUMS + sums + MOST_ROUNDS + 1
    if not session.can_afford(EntropyMoments, most_sums):
        raise NotAllowedError(f"it may take {most_sums} more sums, which the study's budget does not have")


def _has_room(session: Session, size: int, numbers: int) -> bool:
    """Say whether the rule of released numbers allows so many numbers, and then a search and its fit check."""
    numbers += entropy.MOMENTS * _REGRESSIONS_PER_COLUMN * size + FitSums.most_numbers(size)
    if not session.shows_everything:
        limit = (session.study.rules.max_release_ratio or 0) * session.profile.rows * len(session.variables)
        numbers += round(KEPT_FROM_OPTIONAL_SUMS * limit)
    return session.may_release(None, more=session.numbers_released + numbers)


def _knot_count(session: Session, size: int, continuous: int) -> int:
    """Return the most knots for which there are enough rows."""
    counts = [count for count in KNOT_COUNTS if session.profile.rows >= _ROWS_PER_KNOT * count]
    if not counts:
        raise NotAllowedError(f"it needs at least {_ROWS_PER_KNOT * min(KNOT_COUNTS)} rows")
    for count in counts:
        terms = size + continuous * (count - 2)
        if _has_room(session, size, math.comb(terms + 1, 2)):
            return count
    raise _too_much()


def _too_much() -> NotAllowedError:
    return NotAllowedError("the rule of released numbers leaves too little room (" + setting("max_release_ratio") + ")")


def _screen_again(session: Session, statistics: Sequence[type[Statistic]], pooled: bool, trims: bool) -> Session:
    """Return a newly screened session. Every rule is checked again, since trimming can make a rare value rarer."""
    scales = ColumnScales(pooled, collinear=False, partial_sites=False)
    needs = Needs(statistics, scales=scales, partial_sites=False, moments=[Moment(3)], finds_discrete=True)
    # Between parties, exact totals with and without a few outliers would give their rows, so a few stay in.
    can_subtract = not (session.study.is_blurred or session.shows_everything)
    fewest = session.study.rules.min_differing if can_subtract else 0
    screened = session.again()
    try:
        screened.screen(replace(needs, trims=trims, fewest_trimmed=fewest))
    except InputError as error:
        if error.code != FEW_OUTLIERS:
            raise
        screened = session.again()
        screened.screen(needs)
    return screened


def _order_of_nodes(answer: Answer, roles: Roles) -> list[int]:
    return [roles.nodes.index(variable) for variable in answer.found.graph.order if variable in roles.nodes]


def _checked(method: str, session: Session, roles: Roles, nodes: Nodes, levels: Levels | None, found: Found) -> Answer:
    """Fit the regressions that the search has found, and check them."""
    size, profile = nodes.column_count, session.profile
    slopes, variances = np.zeros((2, len(nodes.names), len(nodes.names)))
    for effect, predictors in found.regressions:
        if predictors:
            slopes[effect, predictors], variances[effect, predictors] = nodes.covariance.regress(effect, predictors)
    is_curved = np.column_stack([slopes[:size, nodes.pieces_of(cause)].any(axis=1) for cause in range(size)])
    weights = np.where(is_curved, np.nan, slopes[:size, :size])
    std_errors = np.where(is_curved, np.nan, np.sqrt(variances[:size, :size]))
    graph = WeightedGraph(found.order, weights, std_errors).in_units(units_of(profile, nodes))
    lone = _lone_edges(profile, roles, nodes, graph.edges)
    remarks = wording.about_lone_edges([(nodes.names[a], nodes.names[b]) for a, b in pdag.pairs(lone)])
    solved = Solved(method, nodes, graph, pdag.adjacent(lone).sum(axis=0) > 0, remarks)

    tolerances = np.full(size, _TOLERATED_AFTER_TRIMMING if profile.trimmed else 0.0)
    tolerances[is_curved.any(axis=1)] = _TOLERATED_AT_A_CURVE
    edges = slopes.T != 0
    reviewer = Reviewer(session, roles, nodes, _with_pieces(found.order, nodes, edges), edges)
    review = reviewer.review(wording.DO_NOT_TRUST, tolerances=tolerances)
    review = replace(review, certainty=found.certainty(nodes.covariance.rows, is_curved.T))

    answer = conclude(session, roles, solved, review, levels, edges)
    curves = [curve for regression in found.regressions for curve in splines.curves_of(session, nodes, regression)]
    return replace(answer, found=replace(answer.found, curves=curves))


def _with_pieces(order: list[int], nodes: Nodes, edges: Flags) -> list[int]:
    """Put each piece that the graph uses right after its column, and the unused pieces last."""
    used = pdag.members(edges.sum(axis=1) > 0)
    extended = []
    for column in order:
        extended += [column, *(piece for piece in nodes.pieces_of(column) if piece in used)]
    return extended + [node for node in range(len(nodes.names)) if node not in extended]


def _lone_edges(profile: Profile, roles: Roles, nodes: Nodes, edges: Flags) -> Flags:
    """Mark the edges that the data would have to direct, although their two ends have no other edge.

    On real pairs of columns, neither these stages' scores nor their checks told the direction.
    """
    is_continuous = [not profile.is_discrete(name) for name in nodes.column_names]
    has_one_edge = (pdag.adjacent(edges).sum(axis=0) == 1) & is_continuous
    return np.asarray(edges & np.outer(has_one_edge, has_one_edge) & ~roles.of_nodes(roles.stated))
