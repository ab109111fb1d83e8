"""What to adjust for, by name: from a stated set, a stated graph, or a learned one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Literal

import networkx as nx
import numpy as np

from securefed.array_types import Flags
from securefed.errors import InputError, quoted, unknown
from securefed.methods.ece import given_graph
from securefed.methods.ece.adjustment import Possibilities, possibilities
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints, Knowledge
from securefed.names import find, key
from securefed.option_text import option

Names = tuple[str, ...]

MOST_COMPARISONS = 50
"""With more pairs than this, one without a path does not also get its adjusted estimate."""


@dataclass(frozen=True)
class Pair:
    """A treatment and an outcome, with each set to adjust for that the graph allows. None stands for no effect."""

    treatment: str
    outcome: str
    multiplicities: dict[Names | None, int]
    open_neighbours: Names = ()
    if_it_had_an_effect: Names | None = None
    """What to adjust for if a learned graph is wrong to have no path."""
    is_ruled_out: bool = False
    """Whether the user's own graph or knowledge says that there is no effect."""

    @property
    def adjustments(self) -> list[Names]:
        return [names for names in (*self.multiplicities, self.if_it_had_an_effect) if names is not None]

    @property
    def columns(self) -> list[str]:
        return [self.treatment, self.outcome, *(name for names in self.adjustments for name in names)]


@dataclass(frozen=True, eq=False)
class Plan:
    basis: Literal["set", "tiers", "graph", "learned"]
    pairs: list[Pair]
    nodes: Names = ()
    graph: Flags = field(default_factory=lambda: np.zeros((0, 0), bool))
    warnings: Sequence[str] = ()
    held_fixed: Names = ()
    """The categories given which the graph was learned. Every set includes them."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for pair in self.pairs for name in pair.columns))

    def also_adjusting(self, more: Sequence[str]) -> Plan:
        def widened(names: Names | None) -> Names | None:
            return None if names is None else (*names, *more)

        pairs = [
            replace(
                pair,
                multiplicities={widened(names): count for names, count in pair.multiplicities.items()},
                if_it_had_an_effect=widened(pair.if_it_had_an_effect),
            )
            for pair in self.pairs
        ]
        return replace(self, pairs=pairs, held_fixed=tuple(more))


def positions(treatments: Sequence[str], outcomes: Sequence[str], names: Sequence[str]) -> list[tuple[int, int]]:
    causes, effects = (dict.fromkeys(find(name, names) for name in side) for side in (treatments, outcomes))
    if not (pairs := [(a, b) for a in causes for b in effects if a != b]):
        raise InputError(f"{names[next(iter(causes))]!r} is both the treatment and the outcome; name two variables")
    return pairs


def from_set(pairs: Sequence[tuple[int, int]], stated: Sequence[str], names: Sequence[str]) -> Plan:
    adjustment = tuple(dict.fromkeys(names[find(name, names)] for name in stated))
    if inside := sorted({node for pair in pairs for node in pair if names[node] in adjustment}):
        raise InputError(
            f"{quoted(names[node] for node in inside)} is a treatment or outcome and also in the adjustment "
            "set; remove it from one"
        )
    return Plan("set", [Pair(names[a], names[b], {adjustment: 1}) for a, b in pairs])


def from_graph(
    graph: Flags,
    nodes: Sequence[str],
    pairs: Sequence[tuple[int, int]],
    estimator: str,
    constraints: Constraints,
    is_learned: bool,
    hidden: Collection[int] = (),
) -> Plan:
    def named(adjustment: Sequence[int] | None) -> Names | None:
        return None if adjustment is None else tuple(nodes[node] for node in adjustment)

    def planned(found: Possibilities) -> Pair:
        treatment, outcome, counts = found.treatment, found.outcome, dict[Names | None, int]()
        for adjustment, count in found.multiplicities.items():
            if adjustment is not None and not set(adjustment).isdisjoint(hidden):
                adjustment = _observed_instead(graph, found, adjustment, hidden, nodes)
            counts[named(adjustment)] = counts.get(named(adjustment), 0) + count
        is_ruled_out = not is_learned or bool(constraints.precedes[outcome, treatment])
        has_doubt = [*counts] == [None] and not is_ruled_out and len(pairs) <= MOST_COMPARISONS
        return Pair(
            nodes[treatment],
            nodes[outcome],
            counts,
            named(found.open_neighbours) or (),
            named(_if_it_had_an_effect(graph, treatment, outcome, hidden)) if has_doubt else None,
            is_ruled_out,
        )

    allowed = possibilities(graph, pairs, estimator, constraints.precedes, nodes)
    return Plan("learned" if is_learned else "graph", list(map(planned, allowed)), tuple(nodes), graph)


@dataclass(eq=False)
class StatedGraph:
    """A graph that the user gave. Which of its nodes are columns is known only once the tables' names are."""

    graph: nx.DiGraph
    is_learned: bool
    """Whether it is an earlier result."""
    treatments: Sequence[str]
    outcomes: Sequence[str]
    estimator: str
    knowledge: Knowledge | None
    unobserved: Sequence[str]
    others: Sequence[str]
    """Further columns that the model reads."""
    held_fixed: Sequence[str] = ()
    plan: Plan = field(init=False)

    def columns(self, held: Sequence[str], seen: Sequence[str]) -> list[str]:
        """Make the plan, and return the only columns that it needs."""
        for name in (*self.treatments, *self.outcomes, *self.others, *self.held_fixed):
            if key(name) not in map(key, held):
                is_seen = key(name) in map(key, seen)
                raise InputError(
                    f"the column {name!r} is empty or left out" if is_seen else unknown("column", name, seen)
                )
        inside = {key(node): str(node) for node in self.graph}
        declared = {key(list(inside.values())[find(name, list(inside.values()))]) for name in self.unobserved}
        asked = set(map(key, (*self.treatments, *self.outcomes)))
        observed = [name for name in held if key(name) in asked or key(name) in inside.keys() - declared]
        hidden = [node for of, node in inside.items() if of not in map(key, observed)]
        warnings = self._check_hidden([node for node in hidden if key(node) not in declared], inside, seen)
        if absent := [name for name in observed if key(name) not in inside]:
            warnings.append(f"{quoted(absent)} is not in the graph, and so counts as having no edge")
        nodes = [*observed, *hidden]
        constraints = Constraints.of(self.knowledge, nodes)
        matrix = given_graph.as_matrix(self.graph, nodes, constraints)
        pairs, places = positions(self.treatments, self.outcomes, nodes), range(len(observed), len(nodes))
        plan = from_graph(matrix, nodes, pairs, self.estimator, constraints, self.is_learned, places)
        fixed = [held[find(name, held)] for name in self.held_fixed if key(name) not in asked]
        self.plan = replace(plan.also_adjusting(fixed), warnings=warnings)
        return [*self.plan.columns, *(held[find(name, held)] for name in self.others)]

    def _check_hidden(self, hidden: list[str], inside: Collection[str], seen: Sequence[str]) -> list[str]:
        """A slip of the keyboard must not pass for an unobserved node."""
        unused = {key(name): name for name in seen if key(name) not in inside}
        for node in hidden:
            if key(node) not in map(key, seen) and (near := get_close_matches(key(node), unused, 1, 0.65)):
                raise InputError(
                    f"the graph has the unknown column {node!r}; did you mean {unused[near[0]]!r}? If it was not "
                    "measured, say so with " + option("unobserved")
                )
        return [f"the graph's {quoted(hidden)} is in no table, and so counts as unobserved"] * bool(hidden)


def _if_it_had_an_effect(graph: Flags, treatment: int, outcome: int, hidden: Collection[int]) -> list[int]:
    """The neighbours of either that come after neither."""
    arrows = pdag.directed(graph)
    later = pdag.reachable(arrows, treatment) | pdag.reachable(arrows, outcome)
    return [node for node in pdag.members((graph[:, treatment] | graph[:, outcome]) & ~later) if node not in hidden]


def _observed_instead(
    graph: Flags, found: Possibilities, adjustment: Sequence[int], hidden: Collection[int], nodes: Sequence[str]
) -> tuple[int, ...]:
    """Find observed variables that block every back-door path (van der Zander, Liśkiewicz and Textor, 2014)."""
    treatment, outcome, arrows = found.treatment, found.outcome, pdag.directed(graph)
    if pdag.undirected(graph)[treatment].any():
        raise InputError(f"with unobserved nodes, every edge at the treatment {nodes[treatment]!r} needs a direction")
    dag = pdag.orient(pdag.adjacent(graph), arrows, range(len(graph)))
    on_paths = pdag.reachable(dag, treatment) & pdag.reachable(dag.T, outcome)
    allowed = set(pdag.members(~pdag.reachable(dag, treatment))) - {*hidden, outcome}
    dag[treatment, on_paths] = False
    back_doors, kept = nx.DiGraph(dag), allowed.intersection(adjustment)
    # The observed part of the best set is kept if it can be, since it makes the estimate more precise.
    for included in (kept, set()):
        blocking = nx.find_minimal_d_separator(back_doors, treatment, outcome, included=included, restricted=allowed)
        if blocking is not None:
            return tuple(sorted(blocking))
    raise InputError(
        f"the effect of {nodes[treatment]!r} on {nodes[outcome]!r} cannot be had by adjustment: no observed variables "
        f"block the confounding through {quoted(nodes[node] for node in adjustment if node in hidden)}; measure that"
    )
