"""The steps of `fed_ishc` under differential privacy: the search by tensors, on noisy second and third moments."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from securefed.analysis.analysis import Analysis
from securefed.analysis.private_session import PrivateSession, cannot_be_private
from securefed.array_types import Matrix
from securefed.methods.graphs import pdag
from securefed.methods.ishc import tensor_method, wording
from securefed.methods.ishc.conditioning import Roles
from securefed.methods.ishc.cumulants import Cumulants, assemble
from securefed.methods.ishc.directions import JudgedGraph
from securefed.methods.ishc.pruning import WeightedGraph
from securefed.methods.ishc.result import Judgement
from securefed.methods.noisy import wording as noise_wording
from securefed.methods.noisy.moments import Moments, sum_moments
from securefed.option_text import option
from securefed.results.sections import FitCheck
from securefed.tables.tensor_cells import cells

_DECISIVE = 2 * math.log(200)
"""A direction is weak unless the reverse edge fits worse by at least this difference of χ²."""
_NEARLY = 0.6
"""A column may be binary if its variance or third moment is at least this share of what a binary column would have."""


def check_settings(method: str, outliers: str) -> None:
    """Refuse the options that have no private form."""
    if method not in ("auto", "tensor"):
        raise cannot_be_private(option("method", method))
    if outliers == "trim":
        raise cannot_be_private(option("outliers", "trim"))


def find_graph(analysis: Analysis, session: PrivateSession, roles: Roles) -> JudgedGraph:
    names = session.variables
    node_names, category_names = [names[at] for at in roles.nodes], [names[at] for at in roles.categories]
    whole, remarks = sum_moments(session, third=True)
    analysis.add([*remarks, *noise_wording.about_unadjusted(whole.unadjusted(category_names))])
    of_nodes = whole.given(node_names, category_names)
    swamped = of_nodes.covariance.swamped_among(node_names)
    analysis.add(noise_wording.about_swamped(swamped))

    of_nodes = replace(of_nodes, covariance=of_nodes.covariance.regularised())
    triples = cells(len(node_names), 3)
    third = assemble(len(node_names), triples, of_nodes.third[*triples.T], "full")
    found = tensor_method.solve(Cumulants(of_nodes.covariance, third, None), roles.among_nodes).graph

    # No screening has said which numbers are really binary, so judge that by their moments.
    binary = frozenset(name for name in node_names if _may_be_binary(whole, name))
    whole = replace(whole, profile=replace(whole.profile, discrete=binary))

    def has_effect(category: int, node: int) -> bool:
        causes = pdag.members(found.edges[:, node])
        others = [node_names[cause] for cause in causes] + [name for name in category_names if name != names[category]]
        analysis.add(noise_wording.about_unadjusted(whole.unadjusted(others)))
        return _has_effect(whole, names[category], node_names[node], others)

    scale = session.profile.scales.scale[roles.nodes]
    graph = roles.with_categories(found.in_units(np.outer(scale, 1 / scale)), has_effect)
    discrete = [name for name in names if whole.profile.is_discrete(name)]

    judgements: dict[tuple[str, str], Judgement] = {}
    for cause, effect in pdag.pairs(graph.edges):
        if roles.stated[cause, effect]:
            judgement = Judgement("stated")
        elif names[cause] in discrete or names[effect] in discrete:
            judgement = Judgement("open")
        elif _is_decisive(of_nodes, found, roles.nodes.index(cause), roles.nodes.index(effect)):
            judgement = Judgement("unchecked")
        else:
            judgement = Judgement("weak")
        judgements[names[cause], names[effect]] = judgement
    weak = [edge for edge, judgement in judgements.items() if judgement.direction == "weak"]
    if weak:
        analysis.add([wording.weak_in_noise(weak)])
    analysis.add([wording.PRIVATE_LIMITS])
    return JudgedGraph(
        method="tensor",
        graph=graph,
        judgements=judgements,
        fit=FitCheck(reason="the fit check cannot be private yet"),
        errors="classical",
        discrete=discrete,
        swamped=swamped,
    )


def _may_be_binary(moments: Moments, name: str) -> bool:
    """Say whether a number whose bounds are 1 apart, such as 0 and 1, seems to take only those two values."""
    profile = moments.profile
    bounds = profile.coverage.schema.of(name).bounds
    if not bounds or bounds[1] - bounds[0] != 1:
        return False
    (at,) = moments.places[name]
    scale = profile.scales.scale[profile.variables.index(name)]
    variance = min(max(moments.covariance.matrix[at, at] * scale**2, 0), 1 / 4)
    third = (abs(moments.third[at, at, at]) + 3 * moments.third_noise[at, at] ** 1.5) * scale**3
    # A binary column with variance v has a third moment of size v√(1 − 4v). That is only approximate if the share of
    # ones differs between the sites.
    return bool(variance > _NEARLY / 4 or third > _NEARLY * variance * math.sqrt(1 - 4 * variance))


def _has_effect(moments: Moments, category: str, effect: str, others: list[str]) -> bool:
    """Test all the category's levels at once, beside the other causes, at the significance level that prunes edges."""
    other_terms = len(moments.combinations([effect], others)) - 1
    covariance = moments.covariance.of_combinations(moments.combinations([effect], [*others, category]))
    slopes, sampling, noise = covariance.regularised().errors(0, range(1, len(covariance.matrix)))
    levels = slice(other_terms, None)
    statistic = slopes[levels] @ np.linalg.solve((sampling + noise)[levels, levels], slopes[levels])
    return bool(chdtrc(len(slopes[levels]), statistic) < chdtrc(1, math.log(covariance.rows)))


def _is_decisive(moments: Moments, graph: WeightedGraph, cause: int, effect: int) -> bool:
    """Say whether an edge fits clearly better than its reverse, given the other causes of both its ends."""
    others = [node for node in pdag.members(graph.edges[:, cause] | graph.edges[:, effect]) if node != cause]
    of_cause, of_effect = moments.covariance.residuals([cause, effect], others)
    forward = _misfit(moments, of_cause, of_effect)
    # If the edge itself fits badly, the reverse must fit far worse. A model that fits neither way says nothing.
    return _misfit(moments, of_effect, of_cause) > max(forward + _DECISIVE, 4 * forward)


def _misfit(moments: Moments, cause: Matrix, effect: Matrix) -> float:
    """Return χ² for the two mixed third moments that are 0 if the combination `cause` really causes `effect`."""
    covariance = moments.covariance
    residual = effect - cause * (cause @ covariance.matrix @ effect) / (cause @ covariance.matrix @ cause)
    pair = [own / math.sqrt(own @ covariance.matrix @ own) for own in (cause, residual)]
    total = 0.0
    for twice, once in (pair, pair[::-1]):
        skewness, squared = twice @ moments.third @ twice @ twice, twice @ moments.third @ twice
        (own, shared), (_, other) = np.array([twice, once]) @ moments.third_noise @ np.array([twice, once]).T
        (first, between), (_, second) = np.array([twice, once]) @ covariance.noise @ np.array([twice, once]).T
        variance = (
            (2 + skewness**2 / 2) / covariance.rows  # no fourth moment is known, so take that of a gamma distribution
            + (own**2 * other + 2 * own * shared**2) / 3
            + skewness**2 * (first * second + between**2)
            + once @ moments.centre_noise @ once
        )
        total += (squared @ once) ** 2 / variance
    return float(total)
