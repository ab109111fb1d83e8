"""The columns that discovery holds fixed: categories, and the columns named in `given`.

They are taken to come before all others. A category is not a node of the linear model: the other columns are regressed
on its levels first. In the result it appears as one variable, whose edges have no single weight.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from securefed.analysis.session import Session
from securefed.analysis.terms import MAX_TERMS, Term, terms_of
from securefed.array_types import Flags, Matrix
from securefed.errors import InputError
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints, Knowledge
from securefed.methods.ishc.pruning import WeightedGraph
from securefed.methods.ishc.statistics import AdjustedCumulants
from securefed.methods.linear.combinations import Nodes, scaled_terms
from securefed.names import find
from securefed.tables.coverage import Coverage
from securefed.tables.tensor_cells import cells, symmetric


@dataclass(frozen=True, eq=False)
class Roles:
    """Which variables are held fixed, and what is known of their order. Flags and matrices cover all the variables."""

    is_category: Flags
    is_fixed: Flags
    """Marks the categories, and the columns named in `given`."""
    constraints: Constraints
    stated: Flags
    """[cause, effect]: the user has said that an edge can run only this way."""

    @classmethod
    def of(cls, coverage: Coverage, given: Sequence[str], knowledge: Knowledge | None) -> Roles:
        names = coverage.variables
        known = Constraints.of(knowledge, names)
        is_category = coverage.is_category
        is_given = np.isin(range(len(names)), [find(name, names) for name in given])
        is_fixed = is_given | is_category
        if (~is_fixed).sum() < 2:
            raise InputError(
                f"beside {coverage.names(is_fixed)}, which would be held fixed, at least two numeric columns are "
                "needed for a graph; add a column, or hold fewer fixed"
            )
        follows_another = is_fixed & known.precedes[~is_fixed].any(axis=0)
        is_late = follows_another | (is_category & known.required.any(axis=0))
        if is_late.any():
            raise InputError(
                f"{coverage.names(is_late)} can be held fixed only as coming first, but the background knowledge "
                "has it follow another column; change that knowledge, or leave the column out"
            )
        terms = terms_of(coverage)
        if len(terms) > MAX_TERMS and is_category.any():
            raise InputError(
                f"there are {len(terms)} columns and levels, and the limit is {MAX_TERMS}; merge some levels"
            )
        # The graph has no edges into a fixed column, apart from any that the user requires.
        forbidden = known.forbidden | (is_fixed & ~known.required)
        constraints = Constraints(known.precedes | np.outer(is_fixed, ~is_fixed), forbidden, known.required)
        return cls(is_category, is_fixed, constraints, known.arrows | np.outer(is_given, ~is_fixed))

    @property
    def nodes(self) -> list[int]:
        """The positions of the variables of the linear model, which are all but the categories."""
        return pdag.members(~self.is_category)

    @property
    def categories(self) -> list[int]:
        return pdag.members(self.is_category)

    @property
    def among_nodes(self) -> Constraints:
        return self.constraints.among(self.nodes)

    def of_nodes(self, marks: Flags) -> Flags:
        return marks[np.ix_(self.nodes, self.nodes)]

    def with_categories(self, graph: WeightedGraph, has_effect: Callable[[int, int], bool]) -> WeightedGraph:
        """Extend a graph over the nodes to all the variables, with the categories first in the order.

        Args:
            has_effect: Says whether a category affects a node, beside that node's other causes. It gets the category's
                position among the variables, and the node's position among the nodes.
        """
        nodes, size = self.nodes, len(self.is_category)
        weights, std_errors = np.zeros((2, size, size))
        weights[np.ix_(nodes, nodes)] = graph.weights
        std_errors[np.ix_(nodes, nodes)] = graph.std_errors
        for category in self.categories:
            for node, effect in enumerate(nodes):
                if self.constraints.forbidden[category, effect]:
                    continue
                if self.constraints.required[category, effect] or has_effect(category, node):
                    # Each level has its own effect, so the edge has no single weight.
                    weights[effect, category] = std_errors[effect, category] = np.nan
        return WeightedGraph([*self.categories, *(nodes[node] for node in graph.order)], weights, std_errors)


def sum_scatter(session: Session, asked: AdjustedCumulants) -> Matrix:
    """Return the combinations' sums of products as a matrix. The statistic must ask for no higher cumulants."""
    size = len(asked.weights)
    return symmetric(size, cells(size, 2), session.sum(asked).value["order 2"])


@dataclass(frozen=True, eq=False)
class Levels:
    """The sums of products of the scaled columns and the categories' levels, and the nodes that follow from them."""

    terms: list[Term]
    scatter: Matrix
    """Its rows are the terms, and then the pieces of any splines."""
    nodes: Nodes

    @classmethod
    def summed(cls, session: Session) -> Levels:
        terms = terms_of(session.coverage)
        asked = AdjustedCumulants(scaled_terms(session.profile, terms).tolist(), third="none", fourth="none")
        scatter = sum_scatter(session, asked)
        return cls(terms, scatter, Nodes.given_levels(session.profile, terms, scatter))

    def has_effect(self, category: str, effect: int, causes: Sequence[int]) -> bool:
        """Say whether adding all the category's levels to a node's other causes improves the BIC."""
        all_levels = [at for at, term in enumerate(self.terms) if term.level is not None]
        other_levels = [at for at in all_levels if self.terms[at].column != category]
        term_of_node = [at for at in range(len(self.scatter)) if at not in all_levels]
        predictors = [term_of_node[cause] for cause in causes]
        squares, rank = self._regress(effect, [*predictors, *all_levels])
        squares_without, rank_without = self._regress(effect, [*predictors, *other_levels])
        if rank <= rank_without:
            return False
        rows = self.nodes.covariance.rows
        return rows * math.log(squares_without / squares) > (rank - rank_without) * math.log(rows)

    def _regress(self, effect: int, predictors: list[int]) -> tuple[float, int]:
        """Return the sum of squared residuals, and the number of predictors that are not collinear."""
        across = self.scatter[predictors, effect]
        slopes, _, rank, _ = np.linalg.lstsq(self.scatter[np.ix_(predictors, predictors)], across, rcond=1e-12)
        return self.scatter[effect, effect] - across @ slopes, int(rank)
