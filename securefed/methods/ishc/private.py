"""Private `fed_ishc`: the default solver on noisy second and third moments, with the noise in each judgement."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from securefed.analysis.private_session import PrivateSession, refuse_exact_only
from securefed.array_types import Flags, Matrix
from securefed.errors import quoted
from securefed.methods.graphs import pdag
from securefed.methods.ishc import directions, tensor_method
from securefed.methods.ishc.conditioning import Roles
from securefed.methods.ishc.cumulants import Cumulants, assemble
from securefed.methods.ishc.directions import Judgement, Judgements
from securefed.methods.ishc.pruning import Fit
from securefed.methods.ishc.result import Discovery, total_effects
from securefed.methods.noisy.moments import LESS_NOISE, Moments, name_swamped, sum_moments
from securefed.option_text import option
from securefed.results.sections import FitCheck
from securefed.tables.tensor_cells import cells

_DECISIVE = 2 * math.log(200)
"""By how much the reverse of an edge must fit worse, as a difference of χ², for its direction not to be weak."""
_NEARLY = 0.6
"""The share of a binary column's variance or third moment from which a number may be one."""


def check_settings(method: str, outliers: str) -> None:
    refuse_exact_only({option("method", method): method != "tensor", option("outliers", "trim"): outliers == "trim"})


def discover_privately(session: PrivateSession, roles: Roles) -> Discovery:
    names, nodes, categories = session.variables, pdag.members(~roles.is_category), pdag.members(roles.is_category)
    whole, of_nodes = sum_moments(session, third=True), [names[node] for node in nodes]
    moments = whole.given(session, of_nodes, [names[category] for category in categories])
    swamped = name_swamped(session, moments.covariance, of_nodes)
    session.take_as_discrete(name for name in of_nodes if _may_be_binary(session, whole, name))
    moments, at = replace(moments, covariance=moments.covariance.mended()), cells(len(nodes), 3)
    third = assemble(len(nodes), at, moments.third[*at.T], "full")
    fit = tensor_method.solve(Cumulants(moments.covariance, third, None), roles.among_nodes).fit

    weights, std_errors = np.zeros((2, len(names), len(names)))
    units = np.outer(scale := session.scales.scale[nodes], 1 / scale)
    weights[among := np.ix_(nodes, nodes)], std_errors[among] = fit.weights * units, fit.std_errors * units
    for category, effect in pdag.pairs(roles.is_category[:, None] & ~roles.constraints.forbidden & ~roles.is_category):
        others = [
            names[other]
            for other in (*np.compress(fit.weights[nodes.index(effect)] != 0, nodes), *categories)
            if other != category
        ]
        if roles.constraints.required[category, effect] or _has_effect(
            session, whole, names[category], names[effect], others
        ):
            weights[effect, category] = std_errors[effect, category] = np.nan  # each level has its own
    order = [*categories, *(nodes[node] for node in fit.order)]
    judged = _judge(session, roles, weights.T != 0, lambda *edge: _is_decisive(moments, fit, *map(nodes.index, edge)))
    unplaced = {*swamped, *directions.unplaced(session, judged)}
    session.notes.append(
        "Under privacy the model's fit is not checked, and directions rest on skewness alone. Standard errors include "
        "the noise."
    )
    return Discovery(
        method="tensor",
        causal_order=[names[variable] for variable in order],
        adjacency_matrix=weights,
        std_errors=std_errors,
        mixing_matrix=total_effects(weights, order),
        fit=FitCheck(reason="it cannot be private yet"),
        errors="classical",
        unplaced=[name for name in names if name in unplaced],
        _judgements=judged,
        **session.facts(),
    )


def _may_be_binary(session: PrivateSession, moments: Moments, name: str) -> bool:
    """Say whether a number whose bounds are 1 apart, such as 0 and 1, has the moments of one that is only at those."""
    bounds, (at,) = session.coverage.schema.of(name).bounds, moments.places[name]
    if not bounds or bounds[1] - bounds[0] != 1:
        return False
    scale = session.scales.scale[session.variables.index(name)]
    variance = min(max(moments.covariance.matrix[at, at] * scale**2, 0), 1 / 4)
    third = (abs(moments.third[at, at, at]) + 3 * moments.third_noise[at, at] ** 1.5) * scale**3
    # With variance v, a binary column's third moment has size v√(1 − 4v). Sites with other shares blur both.
    return bool(variance > _NEARLY / 4 or third > _NEARLY * variance * math.sqrt(1 - 4 * variance))


def _has_effect(session: PrivateSession, moments: Moments, category: str, effect: str, others: list[str]) -> bool:
    """Test all the category's levels at once, at the level at which edges are pruned."""
    first = len(moments.combinations(session, [effect], others))
    covariance = moments.covariance.of_combinations(moments.combinations(session, [effect], [*others, category]))
    slopes, sampling, noise = covariance.mended().errors(0, range(1, len(covariance.matrix)))
    own = slice(first - 1, None)
    statistic = slopes[own] @ np.linalg.solve((sampling + noise)[own, own], slopes[own])
    return bool(chdtrc(len(slopes[own]), statistic) < chdtrc(1, math.log(covariance.rows)))


def _judge(session: PrivateSession, roles: Roles, edges: Flags, is_decisive: Callable[[int, int], bool]) -> Judgements:
    names, judged = session.variables, {}
    for cause, effect in pdag.pairs(edges):
        if roles.stated[cause, effect]:
            judgement = Judgement("stated")
        elif session.is_discrete(names[cause]) or session.is_discrete(names[effect]):
            judgement = Judgement("open")
        else:
            judgement = Judgement("unchecked" if is_decisive(cause, effect) else "weak")
        judged[names[cause], names[effect]] = judgement
    if weak := [" → ".join(edge) for edge, judgement in judged.items() if judgement.direction == "weak"]:
        session.warnings.append(
            f"the noisy data hardly tell the direction of {quoted(weak, 8)}; give background knowledge, " + LESS_NOISE
        )
    directions.name_discrete(session, roles, judged)
    return judged


def _is_decisive(moments: Moments, fit: Fit, cause: int, effect: int) -> bool:
    others = [node for node in pdag.members((fit.weights[[cause, effect]] != 0).any(axis=0)) if node != cause]
    pair = moments.covariance.residuals([cause, effect], others)
    forward = _misfit(moments, *pair)
    # A model that fits neither way says nothing of the direction.
    return _misfit(moments, *pair[::-1]) > max(forward + _DECISIVE, 4 * forward)


def _misfit(moments: Moments, cause: Matrix, effect: Matrix) -> float:
    """Take two combinations. Return the χ² of the third moments that are 0 if the first causes the second."""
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
