"""Runs the chosen method on its sums, and warns where it knows its own directions to be unreliable."""

import math
from dataclasses import dataclass

import numpy as np

from securefed.analysis.session import Session
from securefed.array_types import Flags, Matrix
from securefed.errors import InputError
from securefed.methods.fit_check.statistics import FitSums
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.ishc import entropy_method, paper_methods, plan, tensor_method
from securefed.methods.ishc.conditioning import Levels
from securefed.methods.ishc.cumulants import Cumulants, Tensor
from securefed.methods.ishc.pruning import Fit, prune
from securefed.methods.ishc.sources import unsettled
from securefed.methods.linear.combinations import Nodes
from securefed.option_text import Advice, option


@dataclass(frozen=True, eq=False)
class Graph:
    """What a solver found, over the nodes and in the columns' own units."""

    method: str
    nodes: Nodes
    fit: Fit
    gaussian: Flags
    """The nodes that a warning has called too close to Gaussian."""
    fourth: Tensor | None = None
    mixing: Matrix | None = None
    """The paper's, from before pruning."""


def solve(
    session: Session, method: str, constraints: Constraints, levels: Levels | None, replicates: int, check_fit: bool
) -> Graph:
    if method in ("ishc", "hc"):
        return _as_published(session, constraints, replicates, method)
    can_check = check_fit and session.allows(FitSums) and session.coverage.is_complete
    spare = FitSums.most_numbers(len(constraints.precedes)) * can_check
    if method == "tensor" and (cumulants := plan.sum_tensors(session, levels.nodes if levels else None, spare)):
        return _by_tensors(session, cumulants, levels, constraints)
    graph = _by_entropy(session, levels, constraints)
    if method == "entropy" and (extreme := plan.dominated_third(session)).any():
        plan.warn_of_extremes(session, extreme, "the covariance and entropies")
    return graph


def _by_tensors(session: Session, cumulants: Cumulants, levels: Levels | None, constraints: Constraints) -> Graph:
    nodes = levels.nodes if levels else Nodes.plain(session, session.variables, cumulants.covariance)
    solution = tensor_method.solve(cumulants, constraints)
    if solution.doubtful.any():
        _warn_of_gaussian(session, nodes, solution.doubtful)
    elif solution.rough.any():
        session.warnings.append(
            f"the noise of {nodes.quote(solution.rough)} looks symmetric, so the directions between them "
            "rest on pairwise fourth cumulants, which are unreliable in dense graphs; use fewer columns or more rows"
        )
    return Graph("tensor", nodes, _in_units(session, nodes, solution.fit), solution.doubtful, solution.fourth)


def _by_entropy(session: Session, levels: Levels | None, constraints: Constraints) -> Graph:
    size, covariance = len(constraints.precedes), plan.covariance_alone(session)
    if obstacle := entropy_method.obstacle(session, size, None if levels else covariance):
        raise InputError(
            "the entropy method cannot run: " + obstacle + "; use fewer columns, or " + option("method", "tensor")
        )
    nodes = levels.nodes if levels else Nodes.plain(session, session.variables, plan.sum_covariance(session))
    order, gaussian = entropy_method.find_order(session, nodes, constraints)
    if (doubtful := unsettled(fit := prune(nodes.covariance, order, constraints), gaussian, constraints)).any():
        _warn_of_gaussian(session, nodes, doubtful)
    return Graph("entropy", nodes, _in_units(session, nodes, fit), doubtful)


def _warn_of_gaussian(session: Session, nodes: Nodes, doubtful: Flags) -> None:
    session.warnings.append(
        f"the noise of {nodes.quote(doubtful)} is too close to Gaussian for the directions between them to be "
        "trusted; add rows or background knowledge, or use "
        + Advice("fed_ece", "`securefed effect`")
        + ", which leaves them open"
    )


def _as_published(session: Session, constraints: Constraints, count: int, method: str) -> Graph:
    covariance, replicates = plan.sum_replicates(session, count)
    solution = paper_methods.solve(replicates, constraints, eliminate=method == "ishc")
    edges = prune(covariance, solution.order, constraints).weights != 0
    pairs = math.comb(len(edges), 2)
    if edges.sum() > pairs / 2 + math.sqrt(pairs):
        # Where clearly most pairs are joined, the odds favour an edge, and a large weight is evidence enough.
        edges |= (np.abs(solution.weights) >= paper_methods.NEGLIGIBLE) & ~constraints.forbidden.T
    edges &= solution.weights != 0
    if (doubtful := solution.symmetric & pdag.adjacent(edges).any(axis=0)).any():
        session.warnings.append(
            f"the noise of {session.coverage.names(doubtful)} is too close to Gaussian, or to symmetric, for third "
            "cumulants to give trustworthy directions and weights; try " + option("method", "tensor")
        )
    fit = Fit(solution.order, np.where(edges, solution.weights, 0), np.where(edges, solution.std_errors, 0))
    return Graph(method, Nodes.plain(session, session.variables, covariance), fit, doubtful, mixing=solution.mixing)


def units_of(session: Session, nodes: Nodes) -> Matrix:
    """Return [effect, cause]: what turns a weight between the scaled columns into one in their own units."""
    scale = session.scales.scale[[*map(session.variables.index, nodes.names)]]
    return np.outer(scale, 1 / scale)


def _in_units(session: Session, nodes: Nodes, fit: Fit) -> Fit:
    units = units_of(session, nodes)
    return Fit(fit.order, fit.weights * units, fit.std_errors * units)
