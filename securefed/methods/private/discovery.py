"""Private `fed_ishc`: the default solver on noisy second and third moments, with the noise in each judgement."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from securefed.advice import Advice, option
from securefed.analysis.arrays import Matrix
from securefed.analysis.cells import cells
from securefed.analysis.private_session import PrivateSession, refuse_exact_only
from securefed.analysis.sections import FitCheck
from securefed.errors import quoted
from securefed.methods.graphs import pdag
from securefed.methods.ishc import directions, tensor_method
from securefed.methods.ishc.conditioning import Roles
from securefed.methods.ishc.cumulants import Cumulants, assemble
from securefed.methods.ishc.directions import Judgement, Judgements
from securefed.methods.ishc.pruning import Fit
from securefed.methods.ishc.result import Discovery, total_effects
from securefed.methods.private.summing import LESS_NOISE, Moments, sum_moments, warn_if_swamped

_DECISIVE = 2 * math.log(200)
"""By how much the reverse of an edge must fit worse, as a difference of χ², for its direction not to be weak."""


def check_settings(method: str, outliers: str) -> None:
    refuse_exact_only({option("method", method): method != "tensor", option("outliers", "trim"): outliers == "trim"})


def discover_privately(session: PrivateSession, roles: Roles) -> Discovery:
    if roles.is_category.any():
        refuse_exact_only({Advice(f"holding the category {session.coverage.names(roles.is_category)} fixed"): True})
    names, moments = session.variables, sum_moments(session, third=True)
    warn_if_swamped(session, moments.covariance, names)
    moments = replace(moments, covariance=moments.covariance.mended())
    at = cells(len(names), 3)
    third = assemble(len(names), at, moments.third[*at.T], "full")
    fit = tensor_method.solve(Cumulants(moments.covariance, third, None), roles.constraints).fit
    judged, check = _judge(session, roles, moments, fit), FitCheck(reason="it cannot be private yet")
    directions.name_discrete(session, roles, judged)
    session.notes.append(
        "Under privacy the model's fit is not checked, and directions rest on skewness alone. Standard errors include "
        "the noise."
    )
    units = np.outer(session.scales.scale, 1 / session.scales.scale)
    return Discovery(
        method="tensor",
        causal_order=[names[variable] for variable in fit.order],
        adjacency_matrix=fit.weights * units,
        std_errors=fit.std_errors * units,
        mixing_matrix=total_effects(fit.weights * units, fit.order),
        fit=check,
        errors="classical",
        unplaced=directions.unplaced(session, judged),
        _judgements=judged,
        **session.facts(),
    )


def _judge(session: PrivateSession, roles: Roles, moments: Moments, fit: Fit) -> Judgements:
    names, edges = session.variables, fit.weights.T != 0
    judged = {}
    for cause, effect in pdag.pairs(edges):
        others = [node for node in pdag.members(edges[:, cause] | edges[:, effect]) if node != cause]
        pair = moments.covariance.residuals([cause, effect], others)
        if roles.stated[cause, effect]:
            judgement = Judgement("stated")
        elif session.is_discrete(names[cause]) or session.is_discrete(names[effect]):
            judgement = Judgement("open")
        else:
            is_clear = _misfit(moments, *pair[::-1]) - _misfit(moments, *pair) > _DECISIVE
            judgement = Judgement("unchecked" if is_clear else "weak")
        judged[names[cause], names[effect]] = judgement
    if weak := [" → ".join(edge) for edge, judgement in judged.items() if judgement.direction == "weak"]:
        session.warnings.append(
            f"the noisy data hardly tell the direction of {quoted(weak, 8)}; give background knowledge, " + LESS_NOISE
        )
    return judged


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
