"""The site's side: its scatter matrix, or its votes and estimates."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from securefed.analysis.arrays import Flags, Matrix
from securefed.analysis.cells import cells
from securefed.analysis.rows import Exponents, SiteData, not_allowed, read_params
from securefed.encoding import Encoding
from securefed.methods.ece import independence
from securefed.methods.ece.regression import Position, Regression, fit

SCATTER, EDGE_VOTES, SET_VOTES, ESTIMATES = "scatter", "edge votes", "separating-set votes", "estimates"


class ScatterParams(msgspec.Struct, forbid_unknown_fields=True):
    exponents: Exponents
    centre: list[float] | None


class VoteParams(msgspec.Struct, forbid_unknown_fields=True):
    edges: list[tuple[Position, Position]]
    size: Position | None
    """Of the conditioning sets: exactly this for edge votes, and at most this for separating sets."""
    alpha: Annotated[float, msgspec.Meta(gt=0, lt=1)]


class EstimateParams(msgspec.Struct, forbid_unknown_fields=True):
    exponents: Exponents
    regressions: list[Regression]
    by_rows: bool


def scatter(data: SiteData, params: Mapping[str, Any]) -> dict[str, Matrix]:
    """Sum the products of the scaled columns, about the site's own means or about a common centre."""
    asked, at = read_params(params, ScatterParams), cells(len(data.held), 2)
    scale, matrix = 2 ** data.own(asked.exponents), data.scatter
    if asked.centre is not None:
        shift = data.mean - data.own(asked.centre)
        matrix = matrix + data.rows * np.outer(shift, shift)
    (mine, local), products = data.locate(at), np.zeros(len(at))
    products[mine] = (matrix / np.outer(scale, scale))[*local.T]
    return {"products": products, "rows": data.denominators(at)}


def edge_votes(data: SiteData, params: Mapping[str, Any]) -> dict[str, Any]:
    """Vote on keeping each edge, after one layer of PC-stable. Abstain where no test can be made."""
    asked = read_params(params, VoteParams)
    p_values = independence.largest_p_values(_correlation(data), data.rows, _skeleton(data, asked), asked.size or 0)
    largest = np.array([p_values[edge] for edge in asked.edges])
    return {"keep": largest < asked.alpha, "voters": ~np.isnan(largest)}


def set_votes(data: SiteData, params: Mapping[str, Any]) -> dict[str, Any]:
    """Vote for each set that separates the ends of an unshielded triple. P-values break ties."""
    asked = read_params(params, VoteParams)
    candidates = independence.separating_candidates(_skeleton(data, asked), asked.size)
    p_values = np.nan_to_num(independence.candidate_p_values(_correlation(data), data.rows, candidates))
    return {"votes": p_values >= asked.alpha, "p-values": p_values}


def estimates(data: SiteData, params: Mapping[str, Any]) -> dict[str, Any]:
    """Fit each regression on the scaled columns, or abstain from it."""
    asked = read_params(params, EstimateParams)
    _check_same_columns(data)
    if any(max(one.outcome, one.treatment, *one.adjustment) >= len(data.held) for one in asked.regressions):
        raise not_allowed("a regression names an unknown variable")
    scale, weight = 2 ** data.own(asked.exponents), float(data.rows if asked.by_rows else 1)
    found = fit(data.scatter / np.outer(scale, scale), data.rows - 1, asked.regressions)
    fitted = ~np.isnan(found.slopes)
    statistic = {
        "sites": fitted,
        "slopes": weight * np.nan_to_num(found.slopes),
        "variances": weight**2 * np.nan_to_num(found.variances),
    }
    return statistic | {"rows": weight * fitted} if asked.by_rows else statistic


def _check_same_columns(data: SiteData) -> None:
    if not data.coverage.is_complete:
        raise not_allowed("voting needs the same columns at every site")


def _correlation(data: SiteData) -> Matrix:
    """Return the site's own correlations, with 0 throughout for a constant column."""
    _check_same_columns(data)
    spread = np.sqrt(data.scatter.diagonal())
    spread[spread == 0] = np.inf
    return np.asarray(data.scatter / np.outer(spread, spread))


def _skeleton(data: SiteData, asked: VoteParams) -> Flags:
    skeleton = np.zeros((len(data.held), len(data.held)), bool)
    for a, b in asked.edges:
        if not a < b < len(skeleton):
            raise not_allowed("an edge names an unknown variable")
        skeleton[a, b] = skeleton[b, a] = True
    return skeleton


STATISTICS = {
    SCATTER: (scatter, Encoding(2.0**40, 2.0**-64)),
    EDGE_VOTES: (edge_votes, Encoding(1, 1)),
    SET_VOTES: (set_votes, Encoding(1, 2.0**-20)),
    ESTIMATES: (estimates, Encoding(2.0**140, 2.0**-100)),
}
