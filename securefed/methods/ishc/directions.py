"""Decides what each edge's direction rests on: the data, the user's knowledge, or nothing much."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from securefed.analysis.profile import Profile
from securefed.array_types import Flags, Matrix
from securefed.methods.graphs import pdag
from securefed.methods.ishc import wording
from securefed.methods.ishc.conditioning import Roles
from securefed.methods.ishc.pruning import WeightedGraph
from securefed.methods.ishc.result import Judgement, Judgements, Stage
from securefed.methods.ishc.review import Review
from securefed.results.remarks import Remark
from securefed.results.sections import EffectCurve, FitCheck

SURE = 0.95
"""A direction whose probability is lower counts as weak."""


@dataclass(frozen=True, eq=False, kw_only=True)
class JudgedGraph:
    """What the exact steps or the private steps found, over all the variables. It becomes a `Discovery`."""

    method: str
    graph: WeightedGraph
    judgements: Judgements
    fit: FitCheck
    errors: str
    """The kind of the standard errors."""
    discrete: Sequence[str]
    """The columns that are categories, are binary, or have few values."""
    swamped: Sequence[str] = ()
    """Under differential privacy: the columns that vary no more than the noise does."""
    mixing: Matrix | None = None
    """The paper's methods estimate total effects directly, before pruning."""
    curves: Sequence[EffectCurve] = ()
    stages: Sequence[Stage] = ()


def judge(
    profile: Profile, roles: Roles, edges: Flags, review: Review, doubted: Flags
) -> tuple[Judgements, list[Remark]]:
    """Judge each edge by what the fit check found.

    Args:
        edges: [cause, effect], over all the variables.
        doubted: Marks the nodes between which a warning already doubts the directions.
    """
    names, among_nodes = profile.variables, np.ix_(roles.nodes, roles.nodes)
    certainty, steepness = np.full(edges.shape, np.nan), np.zeros(edges.shape)
    certainty[among_nodes], steepness[among_nodes] = review.certainty, review.steepness
    is_misfit, is_doubted = np.zeros((2, len(names)), bool)
    is_misfit[roles.nodes], is_doubted[roles.nodes] = review.is_misfit, doubted

    has_discrete_end = _at_either_end(np.array([profile.is_discrete(name) for name in names]))
    has_misfit_end = _at_either_end(is_misfit)
    has_doubted_ends = np.outer(is_doubted, is_doubted)
    # If the check did not run, one doubt still shows: a relation so nearly exact that the reverse edge fits too,
    # within three standard errors.
    is_too_steep = np.isnan(certainty) & (abs(steepness) > math.sqrt(profile.rows) / 3)

    own_certainty = np.where(edges & ~has_discrete_end & ~has_misfit_end, np.nan_to_num(certainty), 0)
    is_stated = roles.stated & (edges | roles.constraints.precedes)
    best_certainty = _along_paths(np.where(is_stated, 1, own_certainty))

    judgements, weak, contradicted = {}, [], []
    for edge in pdag.pairs(edges):
        named = names[edge[0]], names[edge[1]]
        probability = None if math.isnan(certainty[edge]) else float(best_certainty[edge])
        is_unsure = probability is not None and probability < SURE
        if roles.stated[edge]:
            judgements[named] = Judgement("stated")
        elif has_discrete_end[edge]:
            judgements[named] = Judgement("open")
        elif has_misfit_end[edge]:
            judgements[named] = Judgement("misfit")
        elif is_unsure or has_doubted_ends[edge] or is_too_steep[edge]:
            judgements[named] = Judgement("weak", probability if is_unsure else None)
            if has_doubted_ends[edge]:
                continue  # there is already a warning about these two variables
            if probability is not None and probability < 1 - SURE:
                contradicted.append(named)
            else:
                weak.append(named)
        else:
            judgements[named] = Judgement("unchecked" if probability is None else "found", probability)
    return judgements, wording.about_directions(weak, contradicted)


def ends_of_open_edges(discrete: Sequence[str], judgements: Judgements) -> list[str]:
    """Return those of the discrete columns that have an edge whose direction is open."""
    ends = {name for edge, judgement in judgements.items() if judgement.direction == "open" for name in edge}
    return [name for name in discrete if name in ends]


def _at_either_end(marked: Flags) -> Flags:
    return marked[:, None] | marked


def _along_paths(certainty: Matrix) -> Matrix:
    """Raise each edge's certainty to that of the surest path from its cause to its effect.

    Reversing the edge would close a cycle with such a path. A path is as sure as its least sure edge.
    """
    for through in range(len(certainty)):
        certainty = np.maximum(certainty, np.minimum.outer(certainty[:, through], certainty[through]))
    return certainty
