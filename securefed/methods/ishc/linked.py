"""The steps of `fed_ishc` on linked tables: the search by tensors, on moments that the sites have multiplied."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from securefed.analysis.analysis import Analysis
from securefed.analysis.linked import wording as link_wording
from securefed.analysis.linked.plan import Opening
from securefed.analysis.linked.session import LinkedSession
from securefed.analysis.terms import terms_of
from securefed.array_types import Matrix
from securefed.methods.fit_check import asking
from securefed.methods.graphs import pdag
from securefed.methods.ishc import power_sums, solving, wording
from securefed.methods.ishc.concluding import conclude
from securefed.methods.ishc.conditioning import Levels, Roles
from securefed.methods.ishc.cumulants import Cumulants, Pairs, Tensor, assemble
from securefed.methods.ishc.directions import JudgedGraph
from securefed.methods.ishc.linked_opening import open_moments
from securefed.methods.ishc.result import Stage
from securefed.methods.ishc.review import MeanSquares, Reviewer
from securefed.methods.ishc.solving import Solved
from securefed.methods.linear.combinations import Nodes
from securefed.option_text import option
from securefed.results.remarks import Remark
from securefed.tables.tensor_cells import Extent, cells, symmetric


def check_settings(method: str, outliers: str) -> None:
    """Refuse the options that linked tables do not allow."""
    if method not in ("auto", "tensor"):
        raise link_wording.needs_more_than_moments(option("method", method), "use " + option("method", "tensor"))
    if outliers == "trim":
        raise link_wording.needs_more_than_moments(option("outliers", "trim"), "correct outliers in the sites' tables")


def find_graph(analysis: Analysis, session: LinkedSession, roles: Roles, method: str) -> JudgedGraph:
    session.match()
    analysis.add()
    opened, remarks = open_moments(session, has_categories=bool(roles.categories))
    profile, terms, scatter = session.profile, session.moments.terms, session.noise.scatter

    levels = Levels(terms, scatter, Nodes.given_levels(profile, terms, scatter))
    # Each node as a combination of the scaled terms.
    units = [1 if level else profile.scales.scale[profile.variables.index(name)] for name, level in terms]
    basis = levels.nodes.basis[:, list(map(terms_of(session.coverage).index, terms))] * units
    cumulants = Cumulants(
        levels.nodes.covariance,
        _cumulants(session, basis, 3, opened.third),
        None if opened.fourth == "none" else _cumulants(session, basis, 4, opened.fourth),
    )
    solved = solving.by_tensors(profile, cumulants, levels, roles.among_nodes)

    reviewer = Reviewer(session, roles, solved.nodes, solved.graph.order, solved.graph.edges)
    mean_squares, about_errors = _for_robust_errors(session, opened, basis, solved)
    review = reviewer.unchecked(asking.NotCheckedError(link_wording.NO_FIT_CHECK), mean_squares)
    answer = conclude(session, roles, solved, review, levels, solved.graph.edges)
    analysis.add([*remarks, *answer.remarks, *about_errors])
    if method != "auto":
        return answer.found
    analysis.add([wording.LINKED_LIMITS])
    return replace(answer.found, stages=[Stage("tensor", "was not checked, since " + link_wording.NO_FIT_CHECK)])


def _cumulants(session: LinkedSession, basis: Matrix, order: int, extent: Extent) -> Tensor | Pairs:
    """Return the nodes' unbiased cumulants of one order. `basis` is [node, term]."""
    moments, rows, size = session.moments, session.profile.rows, len(basis)
    at = cells(size, order, extent)
    if size == len(moments.terms):  # no category is held fixed, so the nodes are the terms
        sums = moments.central(at)
    else:
        of_terms = cells(len(moments.terms), order)
        tensor = symmetric(len(moments.terms), of_terms, moments.central(of_terms))
        for _ in range(order):
            tensor = np.tensordot(tensor, basis, axes=(0, 1))
        sums = tensor[*at.T]
    if order == 3:
        return assemble(size, at, power_sums.third(sums, rows) / rows, extent)
    return assemble(size, at, power_sums.fourth(sums, basis @ moments.scatter @ basis.T, at, rows) / rows, extent)


def _for_robust_errors(
    session: LinkedSession, opened: Opening, basis: Matrix, solved: Solved
) -> tuple[MeanSquares | None, list[Remark]]:
    """Return how to find the sums behind robust errors, or say why errors are classical."""
    if opened.fourth != "full":
        return None, [wording.CLASSICAL_WITHOUT_FOURTH]
    moments, names = session.moments, solved.nodes.names
    edges = [(names[cause], names[effect]) for cause, effect in pdag.pairs(solved.graph.edges)]

    def mean_squares(of_causes: Matrix, of_effects: Matrix) -> Matrix:
        causes, effects = of_causes @ basis, of_effects @ basis
        means = moments.mean_products([moments.centred(causes)] * 2 + [moments.centred(effects)] * 2)
        means = session.noise.on_squares(means, causes, effects, edges)
        return np.asarray(means * (moments.rows / solved.nodes.covariance.unblurred_rows) ** 2)

    return mean_squares, []
