"""`fed_ishc`: the screening, the sums from which a solver finds the graph, and a check of that graph."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from securefed.analysis.column_selection import Wanted
from securefed.analysis.opening import is_private, session_on
from securefed.analysis.private_session import PrivateSession
from securefed.analysis.screening.scales import Screening
from securefed.analysis.session import Session
from securefed.analysis.statistic import Statistic
from securefed.backends import Backend
from securefed.disclosure.rule import Moment
from securefed.errors import InputError, check_choice, whole_number
from securefed.methods.fit_check.statistics import FitSums
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Knowledge, named_in
from securefed.methods.ishc import directions, plan, private
from securefed.methods.ishc.conditioning import Levels, Roles
from securefed.methods.ishc.entropy_method import Entropies
from securefed.methods.ishc.result import Discovery, total_effects
from securefed.methods.ishc.review import Reviewer
from securefed.methods.ishc.solving import Graph, solve, units_of
from securefed.methods.ishc.statistics import MAX_REPLICATES, AdjustedCumulants, CumulantSums
from securefed.methods.linear import statistic as linear
from securefed.methods.noisy.statistic import PrivateMoments
from securefed.names import listed
from securefed.option_text import as_keywords, option
from securefed.privacy.guarantee import Privacy

_BY_ANY_NOISE = CumulantSums, AdjustedCumulants, Entropies, FitSums
STATISTICS_OF: dict[str, tuple[type[Statistic], ...]] = {
    "tensor": _BY_ANY_NOISE,
    "entropy": _BY_ANY_NOISE,
    "ishc": (CumulantSums, FitSums),
    "hc": (CumulantSums, FitSums),
}
METHODS = tuple(STATISTICS_OF)
_NOTABLE_TRIM = 0.1


def fed_ishc(
    sites: Any,
    backend: str | Backend | None = None,
    method: str = "tensor",
    *,
    knowledge: Knowledge | None = None,
    replicates: int = 12,
    given: str | Sequence[str] = (),
    outliers: str = "keep",
    check_fit: bool = True,
    privacy: Privacy | None = None,
    **options: Any,
) -> Discovery:
    """Find the causal graph of a linear model with non-Gaussian noise, from sums over the sites, and check its fit.

    Args:
        sites: A mapping or sequence of DataFrames, arrays or file paths; or a `Connection` to real sites.
        backend: "shamir" by default. A connection's study has its own.
        method: "tensor"; "entropy", which is DirectLiNGAM; or the paper's "ishc" or "hc", which depend on units.
        knowledge: Tiers, and forbidden and required edges.
        replicates: For "ishc" and "hc", the replicates behind the test for zero and the standard errors.
        given: Columns that come before all others, such as sex or a ward. They are held fixed, and may be categories.
        outliers: "keep", or "trim" to have each site set its stray rows aside.
        check_fit: False saves a sum, and leaves the fit and the directions unchecked.
        privacy: What it may spend under differential privacy. See docs/how-to/differential-privacy.md.
        options: How to read the tables, the disclosure rules, and the backend's options: see docs/reference/api.md.
    """
    check_choice("method", method, METHODS)
    check_choice("outliers", outliers, ("keep", "trim"))
    replicates = whole_number("replicates", replicates, plan.FEWEST_REPLICATES, MAX_REPLICATES)
    arguments = {"method": method, "knowledge": knowledge, **options}
    arguments |= {"given": given} if (given := list(listed(given))) else {}
    arguments |= {"outliers": outliers} if outliers == "trim" else {}
    arguments |= {} if check_fit else {"check_fit": False}
    arguments |= {"privacy": privacy} if privacy else {}
    statistics = STATISTICS_OF[method]
    if is_private(sites, privacy):
        private.check_settings(method, outliers)
        statistics = (PrivateMoments,)
    wanted = Wanted(
        [*given, *named_in(knowledge), *listed(options.get("categorical") or ())],
        kinds=("number", "binary"),
        if_left_out=", since it is a category; to hold it fixed, name it in " + option("given"),
    )
    with session_on(sites, statistics, backend, options | {"privacy": privacy}, wanted) as session:
        linear.check_columns(session.variables)
        session.command = f"securefed.fed_ishc(sites{as_keywords(arguments)})"
        roles = Roles.of(session, given, knowledge)
        if isinstance(session, PrivateSession):
            return private.discover_privately(session, roles)
        if outliers == "trim":
            session.trim()
        _screen(session, roles, method, replicates)
        levels = Levels.summed(session) if roles.is_category.any() else None
        graph = solve(session, method, roles.among_nodes, levels, replicates, check_fit)
        return _reviewed(session, roles, graph, levels, check_fit)


def _screen(session: Session, roles: Roles, method: str, replicates: int) -> None:
    highest = {"tensor": [Moment(4)], "entropy": []}.get(method, [Moment(3, replicates)])
    can_check, has_category = session.allows(FitSums), roles.is_category.any()
    moments = [Moment(3), *highest]
    if has_category and method in ("ishc", "hc"):
        raise InputError(
            f"the paper's methods cannot hold the category {session.coverage.names(roles.is_category)} fixed; leave it "
            "out, or use " + option("method", "tensor")
        )
    if has_category or method == "entropy":
        # A residual needs every column, so a site that lacks one adds nothing.
        kinds = [AdjustedCumulants if has_category else CumulantSums, *[Entropies] * (method == "entropy")]
        session.screen(kinds, Screening(False, False, False), False, moments, discrete=can_check)
    else:
        linear.screen(session, CumulantSums, moments=moments, discrete=can_check)
    if session.study.is_blurred:
        session.notes.append(
            f"Blurring moves each weight from the pooled one by about {math.sqrt(session.scales.blur.typical):.1g} "
            "standard errors, which its own standard error includes, so a faint edge may come or go."
        )
    if session.trimmed is not None:
        _count_trimmed(session, session.trimmed)


def _count_trimmed(session: Session, trimmed: int) -> None:
    share = trimmed / (session.rows + trimmed)
    session.notes.append(f"The sites set {trimmed:,} stray row{'s' * (trimmed != 1)} aside ({share:.1%}).")
    if share > _NOTABLE_TRIM:
        session.warnings.append(
            f"trimming set {share:.0%} of the rows aside, which is more than a few strays; the result is about the "
            "rest alone. If the columns have long tails, take logarithms"
        )
    if trimmed:
        session.caveats.append("Beside a total with the stray rows in it, this one shows something of those rows.")


def _reviewed(session: Session, roles: Roles, graph: Graph, levels: Levels | None, check_fit: bool) -> Discovery:
    names, fit, nodes = session.variables, graph.fit, pdag.members(~roles.is_category)
    forbidden = roles.of_nodes(roles.constraints.forbidden & ~roles.is_fixed)
    reviewer = Reviewer(session, graph.nodes, fit.order, fit.weights.T != 0, forbidden)
    review = reviewer.review(check_fit, graph.method, roles.is_fixed[nodes], graph.fourth)
    weights, std_errors = np.zeros((2, len(names), len(names)))
    weights[among := np.ix_(nodes, nodes)], std_errors[among] = fit.weights, fit.std_errors
    errors = "classical" if graph.mixing is None else "jackknife"
    if review.robust_errors is not None and graph.mixing is None:
        errors, std_errors[among] = "robust", review.robust_errors.T * units_of(session, graph.nodes)
    if graph.mixing is None:  # the paper's jackknife has the blur in it already
        # Rows that are far out have noisier weights, and also more say in a slope.
        std_errors *= math.sqrt((1 + session.scales.blur.typical) / graph.nodes.covariance.inflation)
    for category, effect in pdag.pairs(roles.is_category[:, None] & ~roles.constraints.forbidden & ~roles.is_category):
        assert levels is not None
        node = nodes.index(effect)
        causes = pdag.members(fit.weights[node] != 0)
        if roles.constraints.required[category, effect] or levels.has_effect(names[category], node, causes):
            weights[effect, category] = std_errors[effect, category] = np.nan  # each level has its own
    order, edges = [*pdag.members(roles.is_category), *(nodes[node] for node in fit.order)], weights.T != 0
    judged = directions.judge(session, roles, edges, review, graph.gaussian)
    directions.say_if_nearly_complete(session, edges[np.ix_(~roles.is_fixed, ~roles.is_fixed)], review.fit)
    return Discovery(
        method=graph.method,
        causal_order=[names[variable] for variable in order],
        adjacency_matrix=weights,
        std_errors=std_errors,
        mixing_matrix=total_effects(weights, order) if graph.mixing is None else graph.mixing,
        fit=review.fit,
        errors=errors,
        trimmed=session.trimmed,
        unplaced=directions.unplaced(session, judged),
        _judgements=judged,
        **session.facts(),
    )
