"""Makes the sums that the chosen method needs, and runs its search on them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from securefed.analysis.profile import Profile
from securefed.analysis.session import Session
from securefed.array_types import Flags, Matrix
from securefed.errors import InputError
from securefed.methods.fit_check.statistics import FitSums
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.ishc import entropy_method, paper_methods, summing, tensor_method, wording
from securefed.methods.ishc.conditioning import Levels
from securefed.methods.ishc.cumulants import Cumulants, Tensor
from securefed.methods.ishc.pruning import WeightedGraph, prune
from securefed.methods.ishc.sources import unsettled
from securefed.methods.linear.combinations import Nodes
from securefed.option_text import option
from securefed.results.remarks import Remark

PAPER_METHODS = ("ishc", "hc")


@dataclass(frozen=True, eq=False)
class Solved:
    """What a search found, before it is checked."""

    method: str
    """The method that ran, which is "entropy" if "tensor" had to step down."""
    nodes: Nodes
    graph: WeightedGraph
    """Over the nodes, in the columns' own units."""
    doubted: Flags
    """Marks the nodes between which one of the remarks doubts the directions, as it does for Gaussian noise."""
    remarks: list[Remark]
    fourth: Tensor | None = None
    """The fourth cumulants, if all of them were summed."""
    mixing: Matrix | None = None
    """The total effects, which the paper's methods estimate before pruning."""


def solve(
    session: Session, method: str, constraints: Constraints, levels: Levels | None, replicates: int, check_fit: bool
) -> Solved:
    """Find the graph over the nodes. `levels` is given if categories are held fixed."""
    if method in PAPER_METHODS:
        return _as_published(session, constraints, replicates, method)
    remarks: list[Remark] = []
    if method == "tensor":
        will_check = check_fit and session.allows(FitSums) and session.coverage.is_complete
        spare = FitSums.most_numbers(len(constraints.precedes)) if will_check else 0
        cumulants, remarks = summing.sum_tensors(session, levels.nodes if levels else None, spare)
        if cumulants is not None:
            solved = by_tensors(session.profile, cumulants, levels, constraints)
            return replace(solved, remarks=remarks + solved.remarks)
    else:
        extreme = summing.dominated_third(session)
        if extreme.any():
            remarks.append(wording.extreme_row(session.coverage.names(extreme), "the covariance and entropies"))
    solved = _by_entropy(session, levels, constraints)
    return replace(solved, remarks=remarks + solved.remarks)


def units_of(profile: Profile, nodes: Nodes) -> Matrix:
    """Return [effect, cause]: the factors that turn weights between the scaled columns into the columns' own units."""
    scale = profile.scales.scale[[profile.variables.index(name) for name in nodes.column_names]]
    return np.outer(scale, 1 / scale)


def by_tensors(profile: Profile, cumulants: Cumulants, levels: Levels | None, constraints: Constraints) -> Solved:
    nodes = levels.nodes if levels else Nodes.plain(profile, profile.variables, cumulants.covariance)
    solution = tensor_method.solve(cumulants, constraints)
    remarks = nodes.covariance.remarks
    if solution.doubtful.any():
        remarks.append(wording.near_gaussian(nodes.named(solution.doubtful)))
    elif solution.rough.any():
        remarks.append(wording.symmetric_noise(nodes.named(solution.rough)))
    graph = solution.graph.in_units(units_of(profile, nodes))
    return Solved("tensor", nodes, graph, solution.doubtful, remarks, solution.fourth)


def _by_entropy(session: Session, levels: Levels | None, constraints: Constraints) -> Solved:
    first_sum = None if levels else summing.covariance_alone(session)
    obstacle = entropy_method.obstacle(session, len(constraints.precedes), first_sum)
    if obstacle:
        raise InputError(
            "the entropy method cannot run: " + obstacle + "; use fewer columns, or " + option("method", "tensor")
        )
    nodes = levels.nodes if levels else Nodes.plain(session.profile, session.variables, summing.sum_covariance(session))
    order, gaussian = entropy_method.find_order(session, nodes, constraints)
    graph = prune(nodes.covariance, order, constraints)
    doubtful = unsettled(graph, gaussian, constraints)
    remarks = nodes.covariance.remarks
    if doubtful.any():
        remarks.append(wording.near_gaussian(nodes.named(doubtful)))
    return Solved("entropy", nodes, graph.in_units(units_of(session.profile, nodes)), doubtful, remarks)


def _as_published(session: Session, constraints: Constraints, count: int, method: str) -> Solved:
    replicates, remarks = summing.sum_replicates(session, count)
    nodes = Nodes.plain(session.profile, session.variables, replicates.covariance)
    remarks += nodes.covariance.remarks
    solution = paper_methods.solve(replicates.matrices, constraints, eliminate=method == "ishc")
    kept = prune(nodes.covariance, solution.order, constraints).weights != 0
    pairs = math.comb(len(kept), 2)
    if kept.sum() > pairs / 2 + math.sqrt(pairs):
        # If clearly most pairs are joined, an edge is more likely than not, and a large weight is evidence enough.
        kept |= (np.abs(solution.weights) >= paper_methods.NEGLIGIBLE) & ~constraints.forbidden.T
    kept &= solution.weights != 0
    doubtful = solution.symmetric & pdag.adjacent(kept).any(axis=0)
    if doubtful.any():
        remarks.append(wording.without_skewness(nodes.named(doubtful)))
    graph = WeightedGraph(solution.order, np.where(kept, solution.weights, 0), np.where(kept, solution.std_errors, 0))
    return Solved(method, nodes, graph, doubtful, remarks, mixing=solution.mixing)
