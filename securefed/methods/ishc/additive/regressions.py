"""Chooses each variable's causes among the variables before it, and whether each effect is straight or curved."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from securefed.array_types import Flags, Indices, Matrix
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.linear.combinations import Nodes
from securefed.tables.collinearity import correlation


class Regression(NamedTuple):
    """One column's regression on some columns and pieces of splines. All are given as positions among the nodes."""

    effect: int
    predictors: tuple[int, ...]


class Selector:
    """Selects regressions by backward elimination with BIC, on the covariance of the nodes.

    A cause starts with its whole spline. It can lose its detail, then its gentle curve, and then its straight part.
    """

    def __init__(self, nodes: Nodes, constraints: Constraints) -> None:
        self._constraints = constraints
        self.penalty = math.log(nodes.covariance.rows) / nodes.covariance.rows
        """BIC's price of one coefficient, as a change in the logarithm of the residual variance."""
        self._selected: dict[tuple[int, frozenset[int]], Regression] = {}
        # One more node, which is independent of all others, pads the removals to one length.
        self._padding = len(nodes.names)
        self._correlation = np.eye(self._padding + 1)
        self._correlation[:-1, :-1] = correlation(nodes.covariance.matrix)
        self._removals = [self._removals_of(nodes, column) for column in range(nodes.column_count)]
        self._width = max(len(removals[0]) for removals in self._removals)

    def along(self, order: Sequence[int]) -> list[Regression]:
        """Return the regression of each column in this causal order."""
        return [self.select(effect, order[:position]) for position, effect in enumerate(order)]

    def select(self, effect: int, earlier: Sequence[int]) -> Regression:
        key = effect, frozenset(earlier)
        if key not in self._selected:
            causes = [cause for cause in sorted(earlier) if not self._constraints.forbidden[cause, effect]]
            self._selected[key] = Regression(effect, self._eliminate(effect, causes))
        return self._selected[key]

    @staticmethod
    def _removals_of(nodes: Nodes, column: int) -> list[list[int]]:
        """List the sets of nodes that a cause can lose at once: all of them, all its pieces, or just the detail."""
        spline, pieces = nodes.spline_of(column), nodes.pieces_of(column)
        if spline is None:
            return [[column]]
        return [[column, *pieces], pieces, pieces[spline.gentle_size :]]

    def _eliminate(self, effect: int, causes: list[int]) -> tuple[int, ...]:
        predictors = [node for cause in causes for node in self._removals[cause][0]]
        removals = []
        for cause in causes:
            is_required = self._constraints.required[cause, effect]
            removals += self._removals[cause][1:] if is_required else self._removals[cause]
        if not removals:
            return tuple(predictors)

        involved = np.array([*predictors, self._padding, effect])
        place = np.empty(self._padding + 1, np.intp)
        place[involved] = np.arange(len(involved))
        places = place[[removal + [self._padding] * (self._width - len(removal)) for removal in removals]]
        precision = np.linalg.inv(self._correlation[np.ix_(involved, involved)])
        is_kept = np.arange(len(involved)) < len(predictors)
        while True:
            sizes = is_kept[places].sum(axis=1)
            gains = (self.penalty * sizes - _losses(precision, places, is_kept[places])) / np.maximum(sizes, 1)
            best = int(gains.argmax())
            if gains[best] <= 0:
                return tuple(involved[is_kept].tolist())
            for removed in places[best][is_kept[places[best]]]:
                # The inverse matrix of the remaining nodes follows from the present one, without a new inversion.
                precision -= np.outer(precision[removed], precision[removed] / precision[removed, removed])
                is_kept[removed] = False


def _losses(precision: Matrix, places: Indices, is_kept: Flags) -> Matrix:
    """Return by how much each removal would raise the log of the residual variance. The effect is the last node."""
    across = precision[-1, places] * is_kept
    are_both_kept = is_kept[:, :, None] & is_kept[:, None, :]
    blocks = np.where(are_both_kept, precision[places[:, :, None], places[:, None, :]], np.eye(places.shape[1]))
    explained = (across * np.linalg.solve(blocks, across[:, :, None])[:, :, 0]).sum(axis=1) / precision[-1, -1]
    return np.asarray(-np.log1p(-np.minimum(explained, 1 - 1e-15)))
