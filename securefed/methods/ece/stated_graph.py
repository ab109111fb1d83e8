"""Checks a graph that the user gives, and makes the plan from it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

import numpy as np

from securefed.array_types import Flags
from securefed.errors import InputError, quoted, unknown
from securefed.files import concerning
from securefed.methods.ece import planning, wording
from securefed.methods.ece.given_graph import GivenGraph
from securefed.methods.ece.planning import Plan
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints, Knowledge
from securefed.names import find, key
from securefed.option_text import option


@dataclass(eq=False, kw_only=True)
class StatedGraph:
    """A graph that the user gave, and the effects that are asked of it.

    The plan depends on which nodes are columns of the tables. So it is made when the tables' headers have been read,
    by `choose_columns`, and the other columns never need to be read or released.
    """

    graph: GivenGraph
    treatments: Sequence[str]
    outcomes: Sequence[str]
    estimator: str
    knowledge: Knowledge | None
    unobserved: Sequence[str]
    other_columns: Sequence[str]
    """The columns that the model reads apart from the graph: a time, or the subgroups."""
    plan: Plan = field(init=False)

    def choose_columns(self, available: Sequence[str], seen: Sequence[str]) -> list[str]:
        """Make the plan, and return the columns that it needs.

        Args:
            available: The columns that can be analysed.
            seen: All the columns of the tables, including any that are empty or excluded.
        """
        self._check_available(available, seen)
        node_of_key = {key(node): node for node in self.graph.nodes}
        graph_nodes = list(node_of_key.values())
        declared_unobserved = {key(graph_nodes[find(name, graph_nodes)]) for name in self.unobserved}
        asked = set(map(key, (*self.treatments, *self.outcomes)))
        usable = asked | (node_of_key.keys() - declared_unobserved)
        observed = [name for name in available if key(name) in usable]
        hidden = [node for node in graph_nodes if key(node) not in map(key, observed)]
        undeclared = [node for node in hidden if key(node) not in declared_unobserved]
        _check_not_misspelt(undeclared, node_of_key, seen)

        nodes = [*observed, *hidden]
        constraints = Constraints.of(self.knowledge, nodes)
        matrix = as_matrix(self.graph, nodes, constraints)
        plan = planning.from_graph(
            matrix,
            nodes,
            planning.positions(self.treatments, self.outcomes, nodes),
            self.estimator,
            constraints,
            self.graph.is_learned,
            hidden=range(len(observed), len(nodes)),
            is_unsettled=bool(self.graph.unsettled and pdag.undirected(matrix).any()),
        )
        held_fixed = [available[find(name, available)] for name in self.graph.held_fixed if key(name) not in asked]
        not_in_graph = [name for name in observed if key(name) not in node_of_key]
        remarks = wording.about_stated_nodes(undeclared, not_in_graph)
        self.plan = replace(plan.also_adjusting(held_fixed), remarks=remarks)
        return [*self.plan.columns, *(available[find(name, available)] for name in self.other_columns)]

    def _check_available(self, available: Sequence[str], seen: Sequence[str]) -> None:
        for name in (*self.treatments, *self.outcomes, *self.other_columns, *self.graph.held_fixed):
            if key(name) in map(key, available):
                continue
            if key(name) in map(key, seen):
                raise InputError(f"the column {name!r} is empty or left out, but this analysis needs it; include it")
            raise InputError(unknown("column", name, seen))


def _check_not_misspelt(hidden: list[str], keys_in_graph: Collection[str], seen: Sequence[str]) -> None:
    """Refuse a node that is in no table but resembles a column, so that a typo does not pass for an unobserved node."""
    unused = {key(name): name for name in seen if key(name) not in keys_in_graph}
    for node in hidden:
        similar = get_close_matches(key(node), unused, 1, 0.65)
        if similar and key(node) not in map(key, seen):
            raise InputError(
                f"the graph has the unknown column {node!r}; did you mean {unused[similar[0]]!r}? If it was not "
                "measured, say so with " + option("unobserved")
            )


def as_matrix(given: GivenGraph, variables: Sequence[str], constraints: Constraints) -> Flags:
    """Return the graph with every direction that follows from it and the knowledge. Refuse any contradiction."""
    graph = np.zeros((len(variables), len(variables)), bool)
    with concerning("the graph"):
        position = {node: find(node, variables) for node in given.nodes}
    for cause, effect, _ in given.edges:
        graph[position[cause], position[effect]] = True
    for cause, effect, _ in given.unsettled:
        graph[position[effect], position[cause]] = True
    skeleton = pdag.adjacent(graph)
    _check_acyclic(pdag.directed(graph) | np.diag(graph.diagonal()), variables, "the graph has a cycle")

    original, graph = graph, graph & ~constraints.forbidden
    is_wholly_forbidden = original & ~pdag.adjacent(graph)
    contradictions = pdag.pairs(is_wholly_forbidden | (constraints.required & ~graph))
    if contradictions:
        a, b = contradictions[0]
        raise InputError(
            f"the graph contradicts the background knowledge on {variables[a]!r} → {variables[b]!r}; change one of them"
        )
    before = pdag.directed(graph) | constraints.precedes
    _check_acyclic(before, variables, "the graph contradicts the background knowledge, with which it has a cycle")
    if given.unsettled:
        return graph & ~pdag.transitive(before).T
    added = pdag.collider_edges(pdag.orient(skeleton, before, range(len(graph)))) & pdag.undirected(graph)
    if added.any():
        raise InputError(
            "the graph is no DAG or CPDAG: its undirected edges at "
            f"{quoted(variables[node] for node in pdag.members(pdag.adjacent(added).sum(axis=0) > 0))} cannot be "
            "directed without a cycle or a new collider; direct them yourself, or give them the direction "
            "'undirected' to allow any collider"
        )
    return pdag.close(graph)


def _check_acyclic(arrows: Flags, variables: Sequence[str], problem: str) -> None:
    cycle = pdag.find_cycle(arrows)
    if cycle:
        path = " → ".join(repr(variables[node]) for node in [*cycle, cycle[0]])
        raise InputError(f"{problem}: {path}; remove an edge")
