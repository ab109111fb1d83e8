"""The fit check for a learned CPDAG. An edge fails only if it does under every way of directing its neighbours."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from securefed.analysis.session import Session
from securefed.array_types import Flags
from securefed.methods.ece.adjustment import parent_choices
from securefed.methods.fit_check import asking, features
from securefed.methods.fit_check.statistics import FitSums
from securefed.methods.graphs import pdag
from securefed.methods.linear.combinations import MAX_WEIGHTS, Nodes
from securefed.option_text import Advice, option
from securefed.results.sections import FitCheck

Family = tuple[int, frozenset[int]]
"""A node and its parents."""

# An end with more undirected edges has too many possible sets of parents to try.
_MOST_OPEN_EDGES = 4


def check(session: Session, nodes: Nodes | None, graph: Flags, is_wanted: bool) -> FitCheck:
    """Take the nodes, if a covariance about the sites' own means gave the graph."""
    try:
        if session.study.privacy:
            raise asking.NotCheckedError("it cannot be private yet")
        if nodes is None:
            raise asking.NotCheckedError("it needs a covariance about the sites' own means")
        asking.check_possible(session, nodes.covariance, is_wanted)
        return _check(session, nodes, graph)
    except asking.NotCheckedError as why:
        return asking.not_checked(session, why)


def _check(session: Session, nodes: Nodes, graph: Flags) -> FitCheck:
    is_tested = ~np.array([*map(session.is_discrete, nodes.names)])
    is_tested &= pdag.undirected(graph).sum(axis=0) <= _MOST_OPEN_EDGES
    trials = list(_trials(graph, is_tested, nodes.names))
    families = {family: at for at, family in enumerate(dict.fromkeys(one for trial in trials for one in trial))}
    if not trials:
        raise asking.NotCheckedError("no edge joins two continuous columns that have few undirected edges")
    if len(families) * nodes.basis.shape[1] > MAX_WEIGHTS:
        raise asking.NotCheckedError("the graph has too many undirected edges")
    weights = nodes.standardised(np.array([nodes.residual(node, sorted(parents)) for node, parents in families]))
    pairs = [(families[cause], families[effect]) for cause, effect in trials]
    asked, sums = asking.sum_first_allowed(session, [FitSums(weights.tolist(), pairs, [])])
    least: dict[tuple[str, str], float] = {}
    for ((a, _), (b, _)), value in zip(trials, features.dependence(asked, sums, nodes.covariance.rows), strict=True):
        edge = (nodes.names[b], nodes.names[a]) if graph[b, a] and b < a else (nodes.names[a], nodes.names[b])
        least[edge] = min(value, least.get(edge, value))
    failed = {edge: value for edge, value in least.items() if value > features.threshold(len(least))}
    advice = Advice("The graph may be wrong there, and the estimates with it; if you know what to adjust for, give ")
    return asking.conclude(session, len(least), failed, [], advice + option("adjustment_set"))


def _trials(graph: Flags, is_tested: Flags, names: list[str]) -> Iterator[tuple[Family, Family]]:
    """Yield each edge's cause and effect, with each choice of their parents that the graph allows."""
    arrows = pdag.directed(graph)
    choices = {
        node: [frozenset(pdag.members(arrows[:, node])) | more for more in parent_choices(graph, node, names)]
        for node in pdag.members(is_tested)
    }
    for cause, effect in pdag.pairs(graph & np.outer(is_tested, is_tested)):
        for of_cause, of_effect in product(choices[cause], choices[effect]):
            if cause in of_effect and effect not in of_cause:
                yield (cause, of_cause), (effect, of_effect)
