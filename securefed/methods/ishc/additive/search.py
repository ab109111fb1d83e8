"""Improves a causal order by moving one variable at a time, and says how sure each direction is.

An order's score is the sum of its residuals' entropies, plus BIC's penalty for each coefficient. Apart from the penalty
that is the negative log-likelihood of one row, in nats, so a lower score is better. Each round of the search takes one
secure sum, which scores all the orders that are one move away.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from securefed.analysis.session import Session
from securefed.array_types import Flags, Matrix
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.ishc.additive import entropy
from securefed.methods.ishc.additive.regressions import Regression, Selector
from securefed.methods.ishc.additive.statistics import EntropyMoments
from securefed.methods.linear.combinations import MAX_WEIGHTS, Nodes

MOST_ROUNDS = 10
_UNSEEN_NEGENTROPY = 1.15
"""A few smooth moments miss about this much of the negentropy of noise with a sharp edge, such as exponential noise.
Uncorrected, a reversed curve with smoother residuals would beat a true straight edge."""
# A direction's log-odds are its lead over the best order that reverses it, in nats for each row, divided by
# _CHANCE / rows + a model error. The second term keeps many rows from making a small lead certain, since measurement
# error and rounding give such leads too. A curve can also mimic a hidden common cause, and so needs a larger lead.
# `benchmarks/discovery.py --only labels` measures the result.
_CHANCE, _MODEL_ERROR, _MODEL_ERROR_OF_A_CURVE = 4.0, 0.01, 0.03


class Found(NamedTuple):
    order: list[int]
    regressions: list[Regression]
    leads: Matrix
    """[earlier, later]: by how much the order's score beats that of the best move which reverses the two columns."""

    def certainty(self, rows: float, is_curved: Flags) -> Matrix:
        """Return [cause, effect]: the probability that an edge between the two columns runs this way."""
        model_error = np.where(is_curved, _MODEL_ERROR_OF_A_CURVE, _MODEL_ERROR)
        return np.asarray(expit(self.leads / (_CHANCE / rows + model_error)))


class _Move(NamedTuple):
    """Moves one variable. That rearranges a stretch of the order, and leaves the regressions outside it as they are."""

    start: int
    stretch: list[int]
    regressions: list[Regression]
    reversed_pairs: list[tuple[int, int]]
    """The pairs that change places, each as (earlier, later) before the move."""

    @property
    def positions(self) -> slice:
        return slice(self.start, self.start + len(self.stretch))


class Search:
    """Searches the causal orders of the nodes' columns."""

    def __init__(self, session: Session, nodes: Nodes, constraints: Constraints) -> None:
        self._session, self._nodes, self._constraints = session, nodes, constraints
        self._selector = Selector(nodes, constraints)
        self._scores: dict[Regression, float] = {}
        self._clear_gain = self._selector.penalty
        """The least gain for which the search changes the order. Smaller gains can be noise in the entropies."""

    def improve(self, order: list[int], rivals: Sequence[list[int]] = ()) -> Found:
        """Start from `order`, or from one of the `rivals` if that is clearly better."""
        of_rivals = [regression for rival in rivals for regression in self._selector.along(rival)]
        moves = self._scored_moves(order, of_rivals)
        best_rival = min(rivals, key=self._score_of_order, default=order)
        if self._score_of_order(best_rival) < self._score_of_order(order) - self._clear_gain:
            order = best_rival
            moves = self._scored_moves(order)
        for _ in range(MOST_ROUNDS - 2):  # the starting order and its rival may have taken one round each
            improved = self._with_best_moves(order, moves)
            if improved == order:
                break
            order = improved
            moves = self._scored_moves(order)
        return Found(order, self._selector.along(order), self._leads(moves))

    def _scored_moves(self, order: list[int], others: Iterable[Regression] = ()) -> list[tuple[float, _Move]]:
        """Return each possible move with the change in the score, from the best move to the worst."""
        present, moves = self._selector.along(order), list(self._moves(order))
        self._sum_scores([*present, *others, *(regression for move in moves for regression in move.regressions)])
        scored = [(self._score(move.regressions) - self._score(present[move.positions]), move) for move in moves]
        # Of moves that give the same graph, the shortest comes first, and so leaves the most room for other moves.
        return sorted(scored, key=lambda pair: (round(pair[0], 10), len(pair[1].stretch)))

    def _moves(self, order: list[int]) -> Iterator[_Move]:
        for home, variable in enumerate(order):
            for place in range(len(order)):
                if place > home:
                    passed = order[home + 1 : place + 1]
                    stretch, pairs = [*passed, variable], [(variable, other) for other in passed]
                else:
                    passed = order[place:home]
                    stretch, pairs = [variable, *passed], [(other, variable) for other in passed]
                if pairs and not any(self._constraints.precedes[pair] for pair in pairs):
                    start = min(home, place)
                    regressions = [
                        self._selector.select(effect, order[:start] + stretch[:position])
                        for position, effect in enumerate(stretch)
                    ]
                    yield _Move(start, stretch, regressions, pairs)

    def _with_best_moves(self, order: list[int], moves: list[tuple[float, _Move]]) -> list[int]:
        """Make the best move, and each next best whose stretch is still untouched. Such moves' gains add up."""
        improved, is_touched = list(order), np.zeros(len(order), bool)
        for change, move in moves:
            if change < -self._clear_gain and not is_touched[move.positions].any():
                improved[move.positions] = move.stretch
                is_touched[move.positions] = True
        return improved

    def _leads(self, moves: list[tuple[float, _Move]]) -> Matrix:
        leads = np.full(self._constraints.precedes.shape, np.inf)
        for change, move in moves:
            for pair in move.reversed_pairs:
                leads[pair] = min(leads[pair], change)
        # Knowledge about other columns can block every single move that reverses a pair. That pair gets no lead.
        leads[np.isinf(leads)] = 0
        return leads

    def _score_of_order(self, order: list[int]) -> float:
        return self._score(self._selector.along(order))

    def _score(self, regressions: Iterable[Regression]) -> float:
        return sum(self._scores[regression] for regression in regressions)

    def _sum_scores(self, regressions: Iterable[Regression]) -> None:
        nodes, profile = self._nodes, self._session.profile
        new = [regression for regression in dict.fromkeys(regressions) if regression not in self._scores]
        if not new:
            return
        residuals = np.array([nodes.residual(*regression) for regression in new])
        scores = np.log(nodes.spreads(residuals))
        scores += self._selector.penalty / 2 * np.array([len(regression.predictors) for regression in new])
        # A discrete column is far from Gaussian whatever its causes are. Only the variance that they explain counts.
        continuous = np.flatnonzero([not profile.is_discrete(nodes.names[effect]) for effect, _ in new])
        most_at_once = MAX_WEIGHTS // nodes.basis.shape[1]
        for start in range(0, len(continuous), most_at_once):
            batch = continuous[start : start + most_at_once]
            asked = EntropyMoments(nodes.standardised(residuals[batch]).tolist(), nodes.splines)
            scores[batch] -= _UNSEEN_NEGENTROPY * entropy.negentropies(self._session.sum(asked).value / profile.rows)
        self._scores.update(zip(new, scores.tolist(), strict=True))
