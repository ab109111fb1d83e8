"""The coordinator's side of curved effects: it places the knots, sums the splines' products, and reads the curves."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from securefed.analysis.session import Session
from securefed.analysis.terms import terms_of
from securefed.array_types import Matrix
from securefed.disclosure.blurring import COUNT_NOISE
from securefed.methods.ishc.additive.regressions import Regression
from securefed.methods.ishc.additive.statistics import BIN_EDGES, KnotCounts, SplineProducts
from securefed.methods.ishc.conditioning import Levels, sum_scatter
from securefed.methods.linear.combinations import Nodes, scaled_terms
from securefed.methods.linear.splines import KNOT_COUNTS, Spline
from securefed.results.sections import EffectCurve

_MOST_LEVERAGE = 0.1
"""The largest leverage that a spline may give one patient. It is low, since a histogram places rows only roughly."""
_TAIL_SHARE, _FEWEST_IN_A_TAIL = 0.01, 20
"""About this share of the rows, and at least this many, lie beyond each outer knot. With fewer, the curve's end would
follow single patients, and so show their values."""
_RIDGE = 1e-6
"""Added to each piece's variance, since the pieces are collinear if a column has few values between some knots."""
_CURVE_POINTS = 41


def place_knots(session: Session, names: Sequence[str], most_knots: int) -> list[Spline]:
    """Return a spline for each named column that can safely have one. The session must have pooled scales."""
    means, spreads = zip(
        *(session.profile.scales.mean_and_spread(session.variables.index(name)) for name in names), strict=True
    )
    histograms = session.sum(KnotCounts(tuple(names), means, spreads)).value
    splines = []
    for name, mean, spread, counts in zip(names, means, spreads, histograms, strict=True):
        if standardised := safe_spline(name, counts, most_knots):
            splines.append(Spline(name, tuple(mean + spread * knot for knot in standardised.knots)))
    return splines


def safe_spline(name: str, counts: Matrix, most_knots: int) -> Spline | None:
    """Return the most flexible spline of the standardised column that could not follow a single patient.

    If a column has only seven common values, a spline of nine knots has a combination that is 0 at all seven. The sums
    of its products would then give the row of the one patient who has another value. So too for a patient in a gap.
    """
    for knot_count in KNOT_COUNTS:
        knots = _knots(counts, knot_count)
        if knot_count <= most_knots and (np.diff(knots) > 0).all():
            spline = Spline(name, tuple(knots.tolist()))
            if _largest_leverage(spline, counts) <= _MOST_LEVERAGE:
                return spline
    return None


def _largest_leverage(spline: Spline, counts: Matrix) -> float:
    """Return the leverage that one more patient could have between the knots, if each bin's rows all had one value."""

    def design(values: Matrix) -> Matrix:
        return np.vstack([np.ones_like(values), values, spline.pieces(values)])

    at_bins = design((BIN_EDGES[1:] + BIN_EDGES[:-1]) / 2)
    surely_present = np.maximum(counts - 4 * COUNT_NOISE, 0)  # so that noise cannot make an empty bin look occupied
    products = (at_bins * surely_present) @ at_bins.T + _RIDGE * np.eye(len(at_bins))
    # The two outer intervals need no check, since `_knots` leaves many rows beyond each outer knot.
    inside = design(np.linspace(spline.knots[1], spline.knots[-2], 200))
    odds = float((inside * np.linalg.solve(products, inside)).sum(axis=0).max())
    return odds / (1 + odds)


def _knots(counts: Matrix, knot_count: int) -> Matrix:
    """Place the knots halfway between equal steps and equal shares of the rows, so that a long tail gets some too."""
    below = np.maximum.accumulate(np.cumsum([0, *counts]))  # noise can make a count negative
    tail = max(_TAIL_SHARE * below[-1], _FEWEST_IN_A_TAIL)
    low, high = np.interp([tail, below[-1] - tail], below, BIN_EDGES)
    values = np.linspace(low, high, 200)
    shares = (np.interp(values, BIN_EDGES, below) - tail) / (below[-1] - 2 * tail)
    return np.interp(np.linspace(0, 1, knot_count), (shares + np.linspace(0, 1, len(values))) / 2, values)


def sum_products(session: Session, splines: Sequence[Spline]) -> Levels:
    """Return the sums of products of the columns, the pieces and the levels, with the nodes that follow from them."""
    profile, terms = session.profile, terms_of(session.coverage)
    scaled = scaled_terms(profile, terms, splines)
    scatter = sum_scatter(session, SplineProducts(scaled.tolist(), third="none", fourth="none", splines=splines))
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
        curves.append(
            EffectCurve(
                cause=spline.column,
                effect=effect,
                reference=reference,
                values=values.tolist(),
                changes=(heights * scale[effect]).tolist(),
                std_errors=(errors * scale[effect]).tolist(),
            )
        )
    return curves
