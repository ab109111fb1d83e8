"""Lists the adjustment sets that give every effect which a partly directed graph allows. This is the IDA method.

The undirected edges at a treatment can be directed in several ways. Each way gives the treatment a set of parents, and
so gives the effect one value.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from securefed.array_types import Flags
from securefed.methods.ece.counting import count_dags
from securefed.methods.graphs import pdag
from securefed.methods.graphs.order_search import TooDenseError

ESTIMATORS = ("optimal", "local", "global")
MAX_PARENT_SETS = 5000
MAX_POSSIBILITIES = 500_000

Adjustment = tuple[int, ...] | None
"""The variables to adjust for, or None where the graph itself says that the effect is 0."""


@dataclass(frozen=True)
class Possibilities:
    """What the graph allows for the effect of one treatment on one outcome."""

    treatment: int
    outcome: int
    multiplicities: dict[Adjustment, int]
    """For each adjustment set: how many parent sets give it or, for the "global" estimator, how many DAGs."""
    open_neighbours: tuple[int, ...] = ()
    """The neighbours whose undirected edge to the treatment changes the effect."""
    open_elsewhere: tuple[tuple[int, int], ...] = ()
    """The other undirected edges that may change the effect. A CPDAG has none."""

    @property
    def open_edges(self) -> list[tuple[int, int]]:
        """With no open edge, the effect is identified."""
        return [*((self.treatment, neighbour) for neighbour in self.open_neighbours), *self.open_elsewhere]


def possibilities(
    graph: Flags, pairs: Sequence[tuple[int, int]], estimator: str, precedes: Flags, names: Sequence[str]
) -> list[Possibilities]:
    """Work out the possible adjustment sets for each pair of a treatment and an outcome."""
    outcomes: dict[int, list[int]] = {}
    for treatment, outcome in pairs:
        outcomes.setdefault(treatment, []).append(outcome)
    choices = {treatment: parent_choices(graph, treatment, names) for treatment in outcomes}
    check_count(sum(len(choices[treatment]) for treatment, _ in pairs))
    return [
        found
        for treatment, wanted in outcomes.items()
        for found in _for_treatment(graph, treatment, choices[treatment], wanted, estimator, precedes)
    ]


def check_count(possible_effects: int) -> None:
    if possible_effects > MAX_POSSIBILITIES:
        raise TooDenseError(
            f"the graph is too dense: these pairs have more than the limit of {MAX_POSSIBILITIES:,} possible effects; "
            "ask for fewer treatments or outcomes, or direct some edges with background knowledge"
        )


def too_many_parent_sets(treatment: str) -> TooDenseError:
    return TooDenseError(
        f"the graph is too dense: {treatment!r} has more than the limit of {MAX_PARENT_SETS:,} possible sets of "
        "parents; direct some of its edges with background knowledge, or state an adjustment set"
    )


def parent_choices(graph: Flags, treatment: int, names: Sequence[str]) -> list[frozenset[int]]:
    """List the sets of undirected neighbours that can all be parents, without making a new collider or a cycle."""
    siblings, joined = pdag.members(pdag.undirected(graph)[treatment]), pdag.adjacent(graph)
    cliques: list[frozenset[int]] = [frozenset()]
    for sibling in siblings:
        cliques += [clique | {sibling} for clique in cliques if joined[sibling, list(clique)].all()]
        if len(cliques) > MAX_PARENT_SETS:
            raise too_many_parent_sets(names[treatment])
    arrows = pdag.directed(graph)
    causes = {sibling: {other for other in siblings if arrows[other, sibling]} for sibling in siblings}
    return [clique for clique in cliques if all(causes[parent] <= clique for parent in clique)]


def _for_treatment(
    graph: Flags, treatment: int, choices: list[frozenset[int]], outcomes: list[int], estimator: str, precedes: Flags
) -> Iterator[Possibilities]:
    counted: dict[int, Counter[Adjustment]] = {outcome: Counter() for outcome in outcomes}
    optimal: dict[int, dict[frozenset[int], Adjustment]] = {outcome: {} for outcome in outcomes}
    for choice in choices:
        oriented = _with_parents(graph, treatment, choice)
        arrows = pdag.directed(oriented)
        below = pdag.reachable(arrows, treatment)
        if (below & precedes[:, treatment]).any():
            continue  # the treatment would affect an earlier tier, by way of variables that are in no tier
        parents = tuple(pdag.members(arrows[:, treatment]))
        weight = count_dags(oriented) if estimator == "global" else 1
        for outcome in outcomes:
            optimal[outcome][choice] = _optimal_set(arrows, below, treatment, outcome)
            if estimator == "optimal":
                adjustment = optimal[outcome][choice]
            elif outcome in parents:
                adjustment = None
            else:
                adjustment = parents
            counted[outcome][adjustment] += weight
    for outcome in outcomes:
        yield Possibilities(treatment, outcome, dict(counted[outcome]), _deciding(optimal[outcome]))


def _with_parents(graph: Flags, treatment: int, chosen: frozenset[int]) -> Flags:
    """Make the chosen neighbours parents and the others children, and direct every edge that follows from that.

    Only the edges that are connected to the treatment by undirected edges can change.
    """
    loose, oriented = pdag.undirected(graph), graph.copy()
    for sibling in pdag.members(loose[treatment]):
        oriented[(treatment, sibling) if sibling in chosen else (sibling, treatment)] = False
    connected = pdag.reachable(loose, treatment)
    part = np.ix_(connected, connected)
    oriented[part] = pdag.close(oriented[part])
    return oriented


def _optimal_set(arrows: Flags, below: Flags, treatment: int, outcome: int) -> Adjustment:
    """Return the adjustment set with the least variance (Witte et al., 2020), or None if there is no causal path.

    It is the parents of the variables on the causal paths, without the treatment and its descendants (`below`).
    """
    if not below[outcome]:
        return None
    on_paths = below & pdag.reachable(arrows.T, outcome)
    on_paths[treatment] = False
    return tuple(pdag.members((arrows[:, on_paths].sum(axis=1) > 0) & ~below))


def _deciding(optimal: dict[frozenset[int], Adjustment]) -> tuple[int, ...]:
    """Return the neighbours whose direction changes the optimal set, given that set for each choice of parents.

    The effect is identified if and only if every choice gives the same optimal set.
    """
    if len(set(optimal.values())) <= 1:
        return ()
    flips = {
        parent
        for choice, adjustment in optimal.items()
        for parent in choice
        if optimal.get(choice - {parent}, adjustment) != adjustment
    }
    return tuple(sorted(flips or frozenset.union(*optimal) - frozenset.intersection(*optimal)))
