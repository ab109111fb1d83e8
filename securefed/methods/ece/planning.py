"""The plan of an analysis: for each treatment and outcome, the columns to adjust for."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import networkx as nx
import numpy as np

from securefed.array_types import Flags
from securefed.errors import InputError, quoted
from securefed.methods.ece import unsettled
from securefed.methods.ece.adjustment import Possibilities, possibilities
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints
from securefed.names import find
from securefed.results.remarks import Remark

Names = tuple[str, ...]

MOST_COMPARISONS = 50
"""With more pairs than this, none gets `Pair.if_it_had_an_effect`, since each of those costs another fit."""


@dataclass(frozen=True)
class Pair:
    """A treatment and an outcome, and what to adjust for."""

    treatment: str
    outcome: str
    multiplicities: dict[Names | None, int]
    """Each adjustment set that the graph allows, with how often. The key None stands for no causal path."""
    open_edges: tuple[tuple[str, str], ...] = ()
    """The undirected edges whose direction changes the effect."""
    if_it_had_an_effect: Names | None = None
    """If a learned graph has no causal path: what to adjust for in case the graph is wrong about that."""
    is_ruled_out: bool = False
    """Whether a missing path is the user's own statement, in a graph or in tiers, and not a finding."""

    @property
    def adjustments(self) -> list[Names]:
        """Every set for which a model has to be fitted."""
        return [names for names in (*self.multiplicities, self.if_it_had_an_effect) if names is not None]

    @property
    def columns(self) -> list[str]:
        return [self.treatment, self.outcome, *(name for names in self.adjustments for name in names)]


@dataclass(frozen=True, eq=False)
class Plan:
    """What to adjust for in each effect, and the graph that says so, if there is one."""

    basis: Literal["set", "tiers", "graph", "learned"]
    """Where the adjustment sets come from: a stated set, tiers, a stated graph, or a learned graph."""
    pairs: list[Pair]
    nodes: Names = ()
    graph: Flags = field(default_factory=lambda: np.zeros((0, 0), bool))
    remarks: Sequence[Remark] = ()
    held_fixed: Names = ()
    """The categories that were held fixed while the graph was learned. Every adjustment set includes them."""
    is_unsettled: bool = False
    """Whether the undirected edges may point either way (`unsettled.py`). Otherwise the graph is a CPDAG."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for pair in self.pairs for name in pair.columns))

    def also_adjusting(self, more: Sequence[str]) -> Plan:
        """Return the plan with these categories added to every adjustment set."""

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
    """Pair each treatment with each other outcome, by their positions among `names`."""
    causes = dict.fromkeys(find(name, names) for name in treatments)
    effects = dict.fromkeys(find(name, names) for name in outcomes)
    pairs = [(cause, effect) for cause in causes for effect in effects if cause != effect]
    if not pairs:
        raise InputError(f"{names[next(iter(causes))]!r} is both the treatment and the outcome; name two variables")
    return pairs


def from_set(pairs: Sequence[tuple[int, int]], stated: Sequence[str], names: Sequence[str]) -> Plan:
    adjustment = tuple(dict.fromkeys(names[find(name, names)] for name in stated))
    inside = sorted({node for pair in pairs for node in pair if names[node] in adjustment})
    if inside:
        raise InputError(
            f"{quoted(names[node] for node in inside)} is a treatment or outcome and also in the adjustment "
            "set; remove it from one of the two"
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
    is_unsettled: bool = False,
) -> Plan:
    """Read the adjustment sets off a graph. `hidden` lists the unobserved nodes, which cannot be adjusted for."""

    def named(adjustment: Sequence[int] | None) -> Names | None:
        return None if adjustment is None else tuple(nodes[node] for node in adjustment)

    def planned(found: Possibilities) -> Pair:
        treatment, outcome = found.treatment, found.outcome
        counts: dict[Names | None, int] = {}
        for adjustment, count in found.multiplicities.items():
            if adjustment is not None and not set(adjustment).isdisjoint(hidden):
                _check_directed_enough(graph, found, nodes, is_unsettled)
                adjustment = _observed_instead(graph, found, adjustment, hidden, nodes)
            counts[named(adjustment)] = counts.get(named(adjustment), 0) + count
        is_ruled_out = not is_learned or bool(constraints.precedes[outcome, treatment])
        has_doubt = [*counts] == [None] and not is_ruled_out and len(pairs) <= MOST_COMPARISONS
        return Pair(
            nodes[treatment],
            nodes[outcome],
            counts,
            tuple((nodes[a], nodes[b]) for a, b in found.open_edges),
            named(_if_it_had_an_effect(graph, treatment, outcome, hidden)) if has_doubt else None,
            is_ruled_out,
        )

    if is_unsettled:
        allowed = unsettled.possibilities(graph, pairs, constraints.precedes, nodes)
    else:
        allowed = possibilities(graph, pairs, estimator, constraints.precedes, nodes)
    planned_pairs = list(map(planned, allowed))
    return Plan("learned" if is_learned else "graph", planned_pairs, tuple(nodes), graph, is_unsettled=is_unsettled)


def _if_it_had_an_effect(graph: Flags, treatment: int, outcome: int, hidden: Collection[int]) -> list[int]:
    """Return the observed neighbours of the treatment and of the outcome that are descendants of neither."""
    arrows = pdag.directed(graph)
    later = pdag.reachable(arrows, treatment) | pdag.reachable(arrows, outcome)
    return [node for node in pdag.members((graph[:, treatment] | graph[:, outcome]) & ~later) if node not in hidden]


def _check_directed_enough(graph: Flags, found: Possibilities, nodes: Sequence[str], is_unsettled: bool) -> None:
    """Raise unless a set that blocks the back-door paths of one DAG does so in every DAG that the graph allows."""
    loose, treatment = pdag.undirected(graph), nodes[found.treatment]
    between = pdag.between(graph, found.treatment, found.outcome)
    if loose[found.treatment].any():
        where = f"at the treatment {treatment!r}"
    elif is_unsettled and loose[np.ix_(between, between)].any():
        where = f"on a path between {treatment!r} and {nodes[found.outcome]!r}"
    else:
        return
    raise InputError(f"the graph has unobserved nodes, so every edge {where} needs a direction; direct those edges")


def _observed_instead(
    graph: Flags, found: Possibilities, adjustment: Sequence[int], hidden: Collection[int], nodes: Sequence[str]
) -> tuple[int, ...]:
    """Find observed variables that block every back-door path (van der Zander, Liśkiewicz and Textor, 2014)."""
    treatment, outcome, arrows = found.treatment, found.outcome, pdag.directed(graph)
    dag = pdag.orient(pdag.adjacent(graph), arrows, range(len(graph)))
    on_paths = pdag.reachable(dag, treatment) & pdag.reachable(dag.T, outcome)
    allowed = set(pdag.members(~pdag.reachable(dag, treatment))) - {*hidden, outcome}
    dag[treatment, on_paths] = False
    back_doors, kept = nx.DiGraph(dag), allowed.intersection(adjustment)
    # Keep the observed members of the optimal set if possible, since they make the estimate more precise.
    for included in (kept, set()):
        blocking = nx.find_minimal_d_separator(back_doors, treatment, outcome, included=included, restricted=allowed)
        if blocking is not None:
            return tuple(sorted(blocking))
    raise InputError(
        f"the effect of {nodes[treatment]!r} on {nodes[outcome]!r} cannot be found by adjustment: no observed "
        f"variables block the confounding through {quoted(nodes[node] for node in adjustment if node in hidden)}; "
        "measure that confounder"
    )
