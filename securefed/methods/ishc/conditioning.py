"""The columns that discovery holds fixed. They come before all others, and a category is one node."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from securefed.analysis.session import Session
from securefed.array_types import Flags, Matrix
from securefed.errors import InputError
from securefed.methods.graphs.knowledge import Constraints, Knowledge
from securefed.methods.ishc.statistics import AdjustedCumulants
from securefed.methods.linear.combinations import Nodes, scaled_terms, terms_of
from securefed.methods.regression.model import MAX_TERMS, Term
from securefed.names import find
from securefed.tables.tensor_cells import cells, symmetric


@dataclass(frozen=True, eq=False)
class Roles:
    """Flags and matrices are over all the session's variables."""

    is_category: Flags
    is_fixed: Flags
    """Named in `given`, or a category."""
    constraints: Constraints
    stated: Flags
    """[cause, effect]: the user has said that an edge can run only this way."""

    @classmethod
    def of(cls, session: Session, given: Sequence[str], knowledge: Knowledge | None) -> Roles:
        names, known = session.variables, Constraints.of(knowledge, session.variables)
        is_category = np.array([session.coverage.schema.of(name).kind == "category" for name in names])
        is_given = np.isin(range(len(names)), [find(name, names) for name in given])
        is_fixed = is_given | is_category
        if (~is_fixed).sum() < 2:
            raise InputError(
                f"beside {session.coverage.names(is_fixed)}, which would be held fixed, at least two numeric columns "
                "are needed"
            )
        if (late := is_fixed & known.precedes[~is_fixed].any(axis=0) | is_category & known.required.any(axis=0)).any():
            raise InputError(
                f"{session.coverage.names(late)} can be held fixed only as coming first, but the background knowledge "
                "has it follow another column; change that, or leave it out"
            )
        if len(terms := terms_of(session.coverage)) > MAX_TERMS and is_category.any():
            raise InputError(
                f"the columns and levels are {len(terms)}, and the limit is {MAX_TERMS}; merge some levels"
            )
        # How the fixed columns bear on each other is not asked.
        forbidden = known.forbidden | (is_fixed & ~known.required)
        constraints = Constraints(known.precedes | np.outer(is_fixed, ~is_fixed), forbidden, known.required)
        return cls(is_category, is_fixed, constraints, known.arrows | np.outer(is_given, ~is_fixed))

    @property
    def among_nodes(self) -> Constraints:
        """The constraints on the variables that are no categories."""
        return Constraints(*(self.of_nodes(marks) for marks in vars(self.constraints).values()))

    def of_nodes(self, marks: Flags) -> Flags:
        return marks[np.ix_(~self.is_category, ~self.is_category)]


@dataclass(frozen=True, eq=False)
class Levels:
    """The sums of products of the scaled columns and the categories' levels."""

    terms: list[Term]
    scatter: Matrix
    nodes: Nodes

    @staticmethod
    def question(session: Session) -> AdjustedCumulants:
        return AdjustedCumulants(scaled_terms(session, terms_of(session.coverage)).tolist(), "none", "none")

    @classmethod
    def summed(cls, session: Session) -> Levels:
        terms = terms_of(session.coverage)
        scatter = symmetric(len(terms), cells(len(terms), 2), session.sum(cls.question(session)).value["order 2"])
        return cls(terms, scatter, Nodes.given_levels(session, terms, scatter))

    def has_effect(self, category: str, effect: int, causes: Sequence[int]) -> bool:
        """Say whether BIC keeps all the category's levels, as one block, beside a node's other causes."""
        levels = [at for at, term in enumerate(self.terms) if term.level is not None]
        others = [at for at in levels if self.terms[at].column != category]
        (left, rank), (left_without, rank_without) = (self._left(effect, [*causes, *own]) for own in (levels, others))
        rows = self.nodes.covariance.rows
        return rank > rank_without and rows * math.log(left_without / left) > (rank - rank_without) * math.log(rows)

    def _left(self, effect: int, predictors: list[int]) -> tuple[float, int]:
        across = self.scatter[predictors, effect]
        slopes, _, rank, _ = np.linalg.lstsq(self.scatter[np.ix_(predictors, predictors)], across, rcond=1e-12)
        return self.scatter[effect, effect] - across @ slopes, int(rank)
