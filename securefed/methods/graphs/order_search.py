"""A search for the order of variables whose graph has the best BIC, on a covariance matrix alone.

This is the best order score search (BOSS). An order defines a graph: each variable's parents are chosen among the
variables before it, by first adding every parent that improves the score and then removing any that no longer do
(grow-shrink). The search moves one variable at a time to its best place in the order. Sets of variables are bit masks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from securefed.array_types import Flags, Matrix
from securefed.errors import InputError
from securefed.methods.graphs.knowledge import Constraints

_TOLERANCE = 1e-6  # a smaller gain is rounding error between equivalent graphs

MAX_WORK = 600_000
"""The search's limit, in small regressions. A limit in seconds would make results depend on the machine."""


class TooDenseError(InputError):
    """The graph has so many edges that a search or a count would take too long."""


class _Growth:
    """One step of growing a set of parents: the parents so far, and the variables that would improve it, best first."""

    __slots__ = ("additions", "children", "parents", "shrunk")

    def __init__(self, parents: list[int], additions: list[int]) -> None:
        self.parents, self.additions = parents, additions
        self.children: dict[int, _Growth] = {}
        self.shrunk: tuple[float, list[int]] | None = None


class _ParentSelector:
    """Selects one variable's parents. It caches every step in a tree, because many orders lead to the same steps."""

    def __init__(self, search: OrderSearch, child: int) -> None:
        self._search, self._child = search, child
        self._required = np.flatnonzero(search.constraints.required[:, child]).tolist()
        self._root = self._grow(self._required)

    def best(self, before: int) -> tuple[float, list[int]]:
        """Return the cost and the parents that are chosen among the variables in the mask."""
        node = self._root
        while True:
            for addition in node.additions:
                if before >> addition & 1:
                    if addition not in node.children:
                        node.children[addition] = self._grow([*node.parents, addition])
                    node = node.children[addition]
                    break
            else:
                if node.shrunk is None:
                    node.shrunk = self._shrink(node.parents)
                return node.shrunk

    def _grow(self, parents: list[int]) -> _Growth:
        search, child = self._search, self._child
        search.work += 1 + len(parents) / 4
        if search.work > MAX_WORK:
            raise TooDenseError(
                "the graph is too dense for the score search, which has reached its limit of work; "
                "select fewer columns, or add tiers or forbidden edges"
            )
        rows = search.correlation[parents]
        solved = np.linalg.solve(rows[:, parents], rows)
        variances = 1 - (rows * solved).sum(axis=0)
        covariances = search.correlation[child] - solved[:, child] @ rows
        allowed = ~search.constraints.forbidden[:, child]
        allowed[[child, *parents]] = False
        explained = allowed * covariances**2 / np.maximum(variances * variances[child], 1e-300)
        useful = np.flatnonzero(explained > -math.expm1(-search.penalty / search.rows))
        return _Growth(parents, useful[np.argsort(-explained[useful], kind="stable")].tolist())

    def _shrink(self, grown: list[int]) -> tuple[float, list[int]]:
        search, parents, fixed = self._search, list(grown), len(self._required)
        while True:
            precision = np.linalg.inv(search.correlation[parents][:, parents])
            cross = search.correlation[parents, self._child]
            weights = precision @ cross
            variance = 1 - cross @ weights
            losses = search.rows * np.log1p(weights**2 / precision.diagonal() / variance)[fixed:]
            if not losses.size or losses.min() > search.penalty:
                return search.rows * math.log(variance) + search.penalty * len(parents), parents
            del parents[fixed + int(losses.argmin())]


class OrderSearch:
    """Minimises rows × the sum of log residual variances + `penalty` × edges."""

    def __init__(self, correlation: Matrix, rows: float, penalty: float, constraints: Constraints) -> None:
        self.correlation, self.rows, self.penalty, self.constraints = correlation, rows, penalty, constraints
        self.work = 0.0
        self._selectors = [_ParentSelector(self, child) for child in range(len(correlation))]
        self._cannot_pass = (constraints.precedes | constraints.precedes.T).tolist()

    def graph(self, order: Sequence[int]) -> tuple[float, Flags]:
        """Return the score of the best graph with this order (lower is better), and its matrix [cause, effect]."""
        edges, total, before = np.zeros(self.correlation.shape, bool), 0.0, 0
        for variable in order:
            cost, parents = self._selectors[variable].best(before)
            edges[parents, variable] = True
            total, before = total + cost, before | 1 << variable
        return total, edges

    def improve(self, start: Sequence[int]) -> list[int]:
        """Move variables until no single move helps. `start` must obey the constraints."""
        order, improved = list(start), True
        while improved:
            improved = False
            for variable in list(order):
                improved |= self._move(order, variable)
        return order

    def _move(self, order: list[int], variable: int) -> bool:
        """Move one variable to its best place in the order, and say whether that is a new place."""
        home, bit = order.index(variable), 1 << variable
        own, cannot_pass = self._selectors[variable].best, self._cannot_pass[variable]
        at_home = sum(1 << other for other in order[:home])
        best_place, best_cost = home, own(at_home)[0] - _TOLERANCE
        for places, sign in ((range(home - 1, -1, -1), 1), (range(home + 1, len(order)), -1)):
            before, others_change = at_home, 0.0
            for place in places:
                other = order[place]
                if cannot_pass[other]:
                    break
                # Passing `other` changes its candidates by this variable alone.
                passed, shared = self._selectors[other].best, before & ~(1 << other)
                others_change += sign * (passed(shared | bit)[0] - passed(shared)[0])
                before ^= 1 << other
                cost = own(before)[0] + others_change
                if cost < best_cost:
                    best_place, best_cost = place, cost - _TOLERANCE
        order.insert(best_place, order.pop(home))
        return best_place != home
