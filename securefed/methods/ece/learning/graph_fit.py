"""The fit check for a learned graph that has undirected edges.

An edge fails only if it fails under every orientation of the undirected edges next to it.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from securefed.analysis.linked.wording import NO_FIT_CHECK
from securefed.analysis.session import Session
from securefed.array_types import Flags
from securefed.methods.ece import wording
from securefed.methods.ece.adjustment import parent_choices
from securefed.methods.fit_check import asking, features, outcome
from securefed.methods.fit_check.statistics import FitSums
from securefed.methods.graphs import pdag
from securefed.methods.linear.combinations import MAX_WEIGHTS, Nodes
from securefed.results.remarks import Remark
from securefed.results.sections import FitCheck

# A node with more undirected edges has too many possible sets of parents to try.
_MOST_UNDIRECTED_EDGES = 4


class _Residual(NamedTuple):
    """What is left of a node after regression on one possible set of its parents."""

    node: int
    parents: frozenset[int]


def check(session: Session, nodes: Nodes | None, graph: Flags, is_wanted: bool) -> tuple[FitCheck, list[Remark]]:
    """Run the check, or say why it cannot run. `nodes` is None if the graph came from no suitable covariance."""
    try:
        if session.study.privacy:
            raise asking.NotCheckedError("the fit check cannot be private yet")
        if session.study.link:
            raise asking.NotCheckedError(NO_FIT_CHECK)
        if nodes is None:
            raise asking.NotCheckedError("the fit check does not work with voting or with pooled centring")
        asking.check_possible(session, nodes.covariance, is_wanted)
        return _check(session, nodes, graph)
    except asking.NotCheckedError as why:
        return outcome.not_checked(why)


def _check(session: Session, nodes: Nodes, graph: Flags) -> tuple[FitCheck, list[Remark]]:
    is_tested = ~np.array([session.profile.is_discrete(name) for name in nodes.names])
    is_tested &= pdag.undirected(graph).sum(axis=0) <= _MOST_UNDIRECTED_EDGES
    trials = list(_trials(graph, is_tested, nodes.names))
    if not trials:
        raise asking.NotCheckedError(
            "the fit check tests edges between continuous columns with few undirected edges, and the graph has none"
        )
    residuals = list(dict.fromkeys(residual for trial in trials for residual in trial))
    if len(residuals) * nodes.basis.shape[1] > MAX_WEIGHTS:
        raise asking.NotCheckedError("the graph has too many undirected edges for the fit check to try")

    position = {residual: at for at, residual in enumerate(residuals)}
    weights = nodes.standardised(np.array([nodes.residual(node, sorted(parents)) for node, parents in residuals]))
    pairs = [(position[cause], position[effect]) for cause, effect in trials]
    asked, sums = asking.sum_first_allowed(session, [FitSums(weights.tolist(), pairs, [])])

    least_dependence: dict[tuple[str, str], float] = {}
    for (cause, effect), value in zip(trials, features.dependence(asked, sums, nodes.covariance.rows), strict=True):
        ends = [cause.node, effect.node]
        if graph[effect.node, cause.node]:
            ends.sort()  # both directions of an undirected edge count for that one edge
        edge = nodes.names[ends[0]], nodes.names[ends[1]]
        least_dependence[edge] = min(value, least_dependence.get(edge, value))
    threshold = features.threshold(len(least_dependence))
    failed = {edge: value for edge, value in least_dependence.items() if value > threshold}
    return outcome.checked(len(least_dependence), failed, [], wording.ADVICE_ON_MISFIT)


def _trials(graph: Flags, is_tested: Flags, names: list[str]) -> Iterator[tuple[_Residual, _Residual]]:
    """Yield the residuals of each edge's cause and effect, for each choice of their parents that the graph allows."""
    arrows = pdag.directed(graph)
    parent_sets = {}
    for node in pdag.members(is_tested):
        certain_parents = frozenset(pdag.members(arrows[:, node]))
        parent_sets[node] = [certain_parents | more for more in parent_choices(graph, node, names)]
    for cause, effect in pdag.pairs(graph & np.outer(is_tested, is_tested)):
        for of_cause, of_effect in product(parent_sets[cause], parent_sets[effect]):
            if cause in of_effect and effect not in of_cause:
                yield _Residual(cause, of_cause), _Residual(effect, of_effect)
