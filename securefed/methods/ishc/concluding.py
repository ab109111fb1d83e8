"""Turns what a search found, and what its check says, into a graph over all the variables."""

import math
from dataclasses import dataclass, replace

import numpy as np

from securefed.analysis.profile import Profile
from securefed.analysis.session import Session
from securefed.array_types import Flags
from securefed.methods.graphs import pdag
from securefed.methods.ishc import directions, wording
from securefed.methods.ishc.conditioning import Levels, Roles
from securefed.methods.ishc.directions import JudgedGraph
from securefed.methods.ishc.pruning import WeightedGraph
from securefed.methods.ishc.review import Review
from securefed.methods.ishc.solving import PAPER_METHODS, Solved, units_of
from securefed.results.remarks import Remark


@dataclass(frozen=True, eq=False)
class Answer:
    """What one method or stage found. Its remarks reach the result only if the result is this answer."""

    session: Session
    """The session whose rows it rests on."""
    found: JudgedGraph
    remarks: list[Remark]


def conclude(
    session: Session, roles: Roles, solved: Solved, review: Review, levels: Levels | None, edges: Flags
) -> Answer:
    """Add the categories to the graph, and judge each direction.

    Args:
        levels: Needed if categories are held fixed.
        edges: [cause, effect] over all the nodes, including any pieces of splines.
    """
    profile = session.profile

    def has_effect(category: int, node: int) -> bool:
        assert levels is not None
        return levels.has_effect(profile.variables[category], node, pdag.members(edges[:, node]))

    errors, graph = _with_best_errors(profile, solved, review)
    graph = roles.with_categories(graph, has_effect)
    judgements, about_directions = directions.judge(profile, roles, graph.edges, review, solved.doubted)
    about_density = wording.about_density(graph.edges[np.ix_(~roles.is_fixed, ~roles.is_fixed)], review.fit)
    found = JudgedGraph(
        method=solved.method,
        graph=graph,
        judgements=judgements,
        fit=review.fit,
        errors=errors,
        discrete=[name for name in profile.variables if profile.is_discrete(name)],
        mixing=solved.mixing,
    )
    remarks = [*wording.about_rows(profile), *solved.remarks, *review.remarks, *about_directions, *about_density]
    return Answer(session, found, remarks)


def _with_best_errors(profile: Profile, solved: Solved, review: Review) -> tuple[str, WeightedGraph]:
    """Return the kind of standard errors, and the graph with those errors, widened for any blurring."""
    if solved.method in PAPER_METHODS:
        return "jackknife", solved.graph  # the replicates already vary with the blurring
    kind, std_errors = "classical", solved.graph.std_errors
    if review.robust_errors is not None:
        kind, std_errors = "robust", review.robust_errors.T * units_of(profile, solved.nodes)
        std_errors[np.isnan(solved.graph.weights)] = np.nan  # a curved edge has no weight
    # The errors allow for the mean variance of the secret weights. But rows that are far out have noisier weights,
    # and also more influence on a slope.
    widening = math.sqrt((1 + profile.scales.blur.typical) / solved.nodes.covariance.inflation)
    return kind, replace(solved.graph, std_errors=std_errors * widening)
