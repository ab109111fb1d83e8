"""`fed_ece`: find or take a graph, work out the adjustment sets, and regress."""

from collections.abc import Iterator, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy.special import stdtrit

from securefed.advice import Advice, option
from securefed.analysis.arrays import Flags
from securefed.analysis.extremes import Moment
from securefed.analysis.opening import session_on
from securefed.analysis.session import Session
from securefed.analysis.statistic import Statistic
from securefed.backends import Backend
from securefed.errors import InputError, check_choice, quoted, whole_number
from securefed.methods import linear
from securefed.methods.ece import given_graph, structure
from securefed.methods.ece.adjustment import ESTIMATORS, Possibilities, possibilities
from securefed.methods.ece.evidence import Evidence, PooledEvidence, VotedEvidence
from securefed.methods.ece.regression import Regression
from securefed.methods.ece.result import Conclusion, Effects, conclude, effects_frame
from securefed.methods.ece.statistics import EdgeVotes, Scatter, SetVotes, SiteEstimates
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints, Knowledge
from securefed.names import find, listed

STATISTICS_OF: dict[str, tuple[type[Statistic], ...]] = {
    "score": (Scatter,),
    "pc": (Scatter,),
    "vote": (EdgeVotes, SetVotes, SiteEstimates),
}
METHODS = tuple(STATISTICS_OF)
Names = str | Sequence[str]


def fed_ece(
    sites: Any,
    treatment: Names,
    outcome: Names,
    backend: str | Backend | None = None,
    method: str = "score",
    estimator: str = "optimal",
    graph: Any = None,
    center: str = "site",
    alpha: float = 0.01,
    *,
    adjustment_set: Names | None = None,
    knowledge: Knowledge | None = None,
    confidence: float = 0.95,
    beta: float = 0.3,
    site_weights: str = "equal",
    max_depth: int | None = None,
    restarts: int = 8,
    **options: Any,
) -> Effects:
    """Estimate total causal effects in a linear model, from sums over the sites.

    Args:
        sites: A mapping or sequence of DataFrames, arrays or file paths; or a `Connection` to real sites.
        treatment, outcome: A name or a list each. Every ordered pair of two different names is answered.
        backend: "shamir" by default. A connection's study has its own.
        method: "score" or "pc" on one summed covariance, or the paper's "vote".
        estimator: "optimal", "local" or "global".
        graph: A known DAG or CPDAG: a DiGraph with undirected edges in both directions, a result, or an edge list.
        center: "site" removes each site's means; "pooled" is exactly as if the tables were stacked.
        alpha: The level of the independence tests of "pc" and "vote".
        adjustment_set: Adjust for just these, and use no graph.
        knowledge: Tiers, and forbidden and required edges.
        confidence: The level of the intervals.
        beta: For "vote", how many sites must keep an edge: a share of those voting, or an integer count.
        site_weights: For "vote", "equal" as published, or by "rows".
        max_depth: For "pc" and "vote", the largest conditioning set.
        restarts: For "score", the further starts of the search.
        options: How to read the tables, the disclosure rules, and the backend's options: see docs/api.md.
    """
    check_choice("method", method, METHODS)
    check_choice("estimator", estimator, ESTIMATORS)
    check_choice("center", center, ("site", "pooled"))
    check_choice("site_weights", site_weights, ("equal", "rows"))
    alpha, confidence = _check_level("alpha", alpha), _check_level("confidence", confidence)
    restarts = whole_number("restarts", restarts, 0, 1000)
    max_depth = None if max_depth is None else whole_number("max_depth", max_depth, 0)
    if adjustment_set is not None and not (graph is None and knowledge is None):
        raise InputError(
            "a stated adjustment set uses no graph; give it, or else "
            + option("graph")
            + Advice(" and knowledge=", " and background knowledge")
        )
    given = None if graph is None else given_graph.as_digraph(graph)
    stated = None if adjustment_set is None else listed(adjustment_set)
    named = [*listed(treatment), *listed(outcome), *(stated or ()), *(given or ())]
    # With a graph or a set, nothing else is needed, so nothing else is released.
    only_named = stated is not None or given is not None

    with session_on(sites, STATISTICS_OF[method], backend, options, named, only_named) as session:
        linear.check_columns(session.variables)
        names = session.variables
        pairs, constraints = _pairs(treatment, outcome, names), Constraints.of(knowledge, names)
        known = None if given is None else given_graph.as_matrix(given, names, constraints)
        if given is not None and (absent := set(sum(pairs, ())) - {find(node, names) for node in given}):
            session.warnings.append(
                f"{quoted(names[node] for node in sorted(absent))} is not in the graph, and so counts as having no edge"
            )
        # What needs no data is worked out first, so that a mistake in it costs no release.
        allowed = None if stated is None else _stated(pairs, stated, names)
        if known is not None:
            allowed = possibilities(known, pairs, estimator, constraints.precedes, names)
        evidence = _gather(session, method, center, alpha, beta, site_weights)
        if allowed is None:
            known = _learn(session, evidence, method, constraints, max_depth, restarts)
            _warn_if_reversed(session, known, pairs, constraints)
            allowed = possibilities(known, pairs, estimator, constraints.precedes, names)
        rows, conclusions = _estimate(session, evidence, allowed, confidence, stated is not None)
        edges = np.zeros((0, 0), bool) if known is None else known
        return Effects(
            method=method,
            estimator=estimator,
            confidence=confidence,
            directed=[(names[a], names[b]) for a, b in pdag.pairs(pdag.directed(edges))],
            undirected=[(names[a], names[b]) for a, b in pdag.pairs(np.triu(pdag.undirected(edges)))],
            effects=effects_frame(rows),
            conclusions=conclusions,
            **session.facts(),
        )


def _check_level(name: str, value: object) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise InputError(f"{name} must be between 0 and 1, not {value!r}")
    return float(value)


def _pairs(treatment: Names, outcome: Names, names: Sequence[str]) -> list[tuple[int, int]]:
    treatments, outcomes = (dict.fromkeys(find(name, names) for name in listed(side)) for side in (treatment, outcome))
    if not (treatments and outcomes):
        raise InputError("give at least one treatment and one outcome")
    if not (pairs := [(a, b) for a in treatments for b in outcomes if a != b]):
        raise InputError(f"{names[next(iter(treatments))]!r} is both the treatment and the outcome; name two variables")
    return pairs


def _stated(pairs: list[tuple[int, int]], stated: list[str], names: Sequence[str]) -> list[Possibilities]:
    adjustment = tuple(dict.fromkeys(find(name, names) for name in stated))
    if inside := {node for pair in pairs for node in pair}.intersection(adjustment):
        raise InputError(
            f"{quoted(names[node] for node in sorted(inside))} is a treatment or outcome and also in the adjustment "
            "set; remove it from one"
        )
    return [Possibilities(*pair, {adjustment: 1}) for pair in pairs]


def _gather(session: Session, method: str, center: str, alpha: float, beta: float, site_weights: str) -> Evidence:
    if method != "vote":
        linear.screen(session, Scatter, pooled=center == "pooled", moments=[Moment(2)])
        if center == "pooled":
            session.caveats.append(
                "With a covariance about the sites' own means, this one shows how those means spread."
            )
        return PooledEvidence.summed(session, alpha)
    coverage, sites = session.coverage, len(session.study.sites)
    if not coverage.is_complete:
        partial = coverage.names(coverage.held.sum(axis=0) < sites)
        raise InputError(
            f"voting needs the same columns at every site, but not all hold {partial}"
            "; leave those out, or use " + option("method", "score")
        )
    if isinstance(beta, Integral):
        beta = whole_number("beta", beta, 1, sites) / sites
    elif beta != 1:
        beta = _check_level("beta", beta)
    if center == "pooled":
        session.warnings.append(
            option("center", "pooled") + " does not apply to voting, where each site tests and fits alone"
        )
    linear.screen(session, SiteEstimates, is_covariance=False)
    session.caveats.append("A unanimous vote shows each site's vote.")
    session.caveats.append(
        "With a covariance of the same rows, the mean of the sites' slopes can show a small site's own."
    )
    return VotedEvidence(session, alpha, beta, site_weights == "rows")


def _learn(
    session: Session, evidence: Evidence, method: str, constraints: Constraints, max_depth: int | None, restarts: int
) -> Flags:
    if method == "score" and isinstance(evidence, PooledEvidence):
        return structure.by_score(evidence.covariance, constraints, restarts).graph
    learned = structure.by_tests(evidence, constraints, max_depth)
    if learned.overruled:
        session.warnings.append(
            f"the tests gave no valid CPDAG at {quoted(session.variables[node] for node in learned.overruled)}; the "
            "better supported colliders were kept and the rest directed without a cycle, so treat those edges with care"
        )
    return learned.graph


def _warn_if_reversed(session: Session, graph: Flags, pairs: list[tuple[int, int]], constraints: Constraints) -> None:
    """Whoever names one variable the treatment and another the outcome seldom expects the reverse."""
    treatments, outcomes = map(set, zip(*pairs, strict=True))
    if treatments & outcomes:
        return
    names, arrows = session.variables, pdag.directed(graph)
    for treatment, outcome in pairs:
        if pdag.reachable(arrows, outcome)[treatment] and not constraints.precedes[outcome, treatment]:
            session.warnings.append(
                f"the learned graph makes the outcome {names[outcome]!r} a cause of the treatment "
                f"{names[treatment]!r}; if you know which came first, say so with tiers"
            )


def _estimate(
    session: Session, evidence: Evidence, allowed: list[Possibilities], confidence: float, is_stated: bool
) -> tuple[list[tuple[Any, ...]], list[Conclusion]]:
    names, scale = session.variables, session.scales.scale
    regressions = [
        Regression(pair.outcome, pair.treatment, adjustment)
        for pair in allowed
        for adjustment in pair.multiplicities
        if adjustment is not None
    ]
    fits: Iterator[tuple[Any, ...]] = iter(())
    if regressions:
        found = evidence.estimate(regressions)
        units = np.array([scale[regression.outcome] / scale[regression.treatment] for regression in regressions])
        errors = np.sqrt(found.variances) * units
        fits = zip(found.slopes * units, errors, errors * stdtrit(found.freedom, (1 + confidence) / 2), strict=True)
    rows, conclusions = [], []
    for pair in allowed:
        treatment, outcome, own = names[pair.treatment], names[pair.outcome], []
        for adjustment, multiplicity in pair.multiplicities.items():
            effect, error, margin = (0.0, 0.0, 0.0) if adjustment is None else next(fits)
            adjusted = tuple(names[node] for node in adjustment or ())
            own.append((treatment, outcome, effect, error, multiplicity, adjusted, effect - margin, effect + margin))
        rows += sorted(own, key=lambda row: row[2])
        neighbours = [names[node] for node in pair.open_neighbours]
        basis = "that the adjustment set is valid" if is_stated else "the graph"
        conclusions.append(conclude(treatment, outcome, [row[2] for row in own], neighbours, basis))
    return rows, conclusions
