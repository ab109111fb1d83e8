"""The coordinator's side of curved effects: it places the knots, sums the splines' products, and reads the curves."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from securefed.analysis.session import Session
from securefed.array_types import Matrix
from securefed.methods.ishc.additive.regressions import Regression
from securefed.methods.ishc.additive.statistics import BIN_EDGES, KnotCounts, SplineProducts
from securefed.methods.ishc.conditioning import Levels
from securefed.methods.linear.combinations import Nodes, scaled_terms, terms_of
from securefed.methods.linear.splines import Spline
from securefed.results.sections import EffectCurve
from securefed.tables.tensor_cells import cells, symmetric

_TAIL_SHARE, FEWEST_IN_A_TAIL = 0.01, 20
"""At least this share of the rows, and this many, lie beyond each outer knot. With fewer, the curve's end would follow
single patients, and so show their values."""
_RIDGE = 1e-6
"""Added to each piece's variance, since the pieces are collinear if a column has few values between some knots."""
_CURVE_POINTS = 41


def place_knots(session: Session, names: Sequence[str], count: int) -> list[Spline]:
    """Return a spline for each named column, from a histogram. The session must have pooled scales."""
    means, spreads = zip(
        *(session.profile.scales.mean_and_spread(session.variables.index(name)) for name in names), strict=True
    )
    histograms = session.sum(KnotCounts(tuple(names), means, spreads)).value
    splines = []
    for name, mean, spread, counts in zip(names, means, spreads, histograms, strict=True):
        knots = mean + spread * _knots(counts, count)
        if (np.diff(knots) > 0).all():
            splines.append(Spline(name, tuple(knots.tolist())))
    return splines


def _knots(counts: Matrix, count: int) -> Matrix:
    """Place the knots halfway between equal steps and equal shares of the rows, so that a long tail gets some too."""
    below = np.maximum.accumulate(np.cumsum([0, *counts]))  # noise can make a count negative
    tail = max(_TAIL_SHARE * below[-1], FEWEST_IN_A_TAIL)
    low, high = np.interp([tail, below[-1] - tail], below, BIN_EDGES)
    values = np.linspace(low, high, 200)
    shares = (np.interp(values, BIN_EDGES, below) - tail) / (below[-1] - 2 * tail)
    return np.interp(np.linspace(0, 1, count), (shares + np.linspace(0, 1, len(values))) / 2, values)


def sum_products(session: Session, splines: Sequence[Spline]) -> Levels:
    """Return the sums of products of the columns, the pieces and the levels, with the nodes that follow from them."""
    profile, terms = session.profile, terms_of(session.coverage)
    scaled = scaled_terms(profile, terms, splines)
    sums = session.sum(SplineProducts(scaled.tolist(), "none", "none", splines)).value["order 2"]
    scatter = symmetric(len(scaled), cells(len(scaled), 2), sums)
    pieces = range(len(terms), len(scaled))
    scatter[pieces, pieces] += _RIDGE * profile.rows
    return Levels(terms, scatter, Nodes.given_levels(profile, terms, scatter, splines))


def curves_of(session: Session, nodes: Nodes, regression: Regression) -> list[EffectCurve]:
    """Return the curve of each cause whose effect in this regression is not straight, in the columns' own units."""
    profile, predictors = session.profile, list(regression.predictors)
    scale = dict(zip(profile.variables, profile.scales.scale, strict=True))
    effect, residual = nodes.names[regression.effect], nodes.residual(*regression)
    variance = nodes.spreads(residual[None])[0] ** 2 / (nodes.covariance.rows - len(predictors))
    curves = []
    for cause in range(nodes.column_count):
        spline, pieces = nodes.spline_of(cause), nodes.pieces_of(cause)
        if spline is None or pieces[0] not in predictors:
            continue
        reference = spline.knots[len(spline.knots) // 2]
        values = np.linspace(spline.knots[0], spline.knots[-1], _CURVE_POINTS)
        # How each node changes as the cause goes from the reference to each of the values.
        changes = np.zeros((len(nodes.names), len(values)))
        changes[cause] = (values - reference) / scale[spline.column]
        changes[pieces] = spline.pieces(values) - spline.pieces(np.array([reference]))
        changes = changes[predictors]
        heights = -residual[predictors] @ changes
        leverages = (changes * np.linalg.solve(nodes.covariance.part(predictors).matrix, changes)).sum(axis=0)
        errors = np.sqrt(variance * leverages)
        in_units = (heights * scale[effect]).tolist(), (errors * scale[effect]).tolist()
        curves.append(EffectCurve(spline.column, effect, reference, values.tolist(), *in_units))
    return curves
