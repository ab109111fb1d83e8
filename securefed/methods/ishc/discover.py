"""`fed_ishc`: the screening, one sum of cumulants, then a solver."""

import math
from typing import Any

import numpy as np

from securefed.advice import Advice, as_keywords, option
from securefed.analysis.arrays import Matrix
from securefed.analysis.extremes import Moment
from securefed.analysis.opening import session_on
from securefed.analysis.session import Session
from securefed.backends import Backend
from securefed.errors import check_choice, whole_number
from securefed.methods import linear
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints, Knowledge
from securefed.methods.ishc import paper_methods, plan, tensor_method
from securefed.methods.ishc.pruning import Fit, prune
from securefed.methods.ishc.result import Discovery, total_effects
from securefed.methods.ishc.statistics import MAX_REPLICATES, CumulantSums

METHODS = ("tensor", "ishc", "hc")
STATISTICS_OF = dict.fromkeys(METHODS, (CumulantSums,))


def fed_ishc(
    sites: Any,
    backend: str | Backend | None = None,
    method: str = "tensor",
    *,
    knowledge: Knowledge | None = None,
    replicates: int = 12,
    **options: Any,
) -> Discovery:
    """Find the causal graph of a linear model with non-Gaussian noise, from sums over the sites.

    Args:
        sites: A mapping or sequence of DataFrames, arrays or file paths; or a `Connection` to real sites.
        backend: "shamir" by default. A connection's study has its own.
        method: "tensor", which no choice of units affects; or the paper's "ishc" or "hc".
        knowledge: Tiers, and forbidden and required edges.
        replicates: For "ishc" and "hc", the replicates behind the test for zero and the standard errors.
        options: How to read the tables, the disclosure rules, and the backend's options: see docs/api.md.
    """
    check_choice("method", method, METHODS)
    replicates = whole_number("replicates", replicates, plan.FEWEST_REPLICATES, MAX_REPLICATES)
    with session_on(sites, STATISTICS_OF[method], backend, options) as session:
        linear.check_columns(session.variables)
        given = {"method": method, "knowledge": knowledge, **options}
        session.command = f"securefed.fed_ishc(sites{as_keywords(given)})"
        constraints = Constraints.of(knowledge, session.variables)
        highest = Moment(4) if method == "tensor" else Moment(3, replicates)
        linear.screen(session, CumulantSums, moments=[Moment(3), highest])
        if session.study.edition == 1:
            session.caveats.append(
                "This study weights the sites' covariances otherwise than an analysis of effects does, and the two "
                "together can give a site's own away. A new study uses one weighting."
            )
        if method == "tensor":
            fit, mixing = _by_tensors(session, constraints)
        else:
            fit, mixing = _as_published(session, constraints, replicates, eliminate=method == "ishc")
        return Discovery(
            method=method,
            causal_order=[session.variables[variable] for variable in fit.order],
            adjacency_matrix=fit.weights,
            std_errors=fit.std_errors,
            mixing_matrix=mixing,
            **session.facts(),
        )


def _by_tensors(session: Session, constraints: Constraints) -> tuple[Fit, Matrix]:
    solution = tensor_method.solve(plan.sum_tensors(session), constraints)
    if solution.doubtful.any():
        session.warnings.append(
            f"the noise of {session.coverage.names(solution.doubtful)} is too close to Gaussian for the directions "
            "between them to be trusted; add rows or background knowledge, or use "
            + Advice("fed_ece", "`securefed effect`")
            + ", which leaves them open"
        )
    elif solution.rough.any():
        session.warnings.append(
            f"the noise of {session.coverage.names(solution.rough)} looks symmetric, so the directions between them "
            "rest on pairwise fourth cumulants, which are unreliable in dense graphs; use fewer columns or more rows"
        )
    fit, units = solution.fit, np.outer(session.scales.scale, 1 / session.scales.scale)
    weights = fit.weights * units
    return Fit(fit.order, weights, fit.std_errors * units), total_effects(weights, fit.order)


def _as_published(session: Session, constraints: Constraints, count: int, eliminate: bool) -> tuple[Fit, Matrix]:
    covariance, replicates = plan.sum_replicates(session, count)
    solution = paper_methods.solve(replicates, constraints, eliminate=eliminate)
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
    return fit, solution.mixing
