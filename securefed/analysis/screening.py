"""The site's side of the first, small sum: counts and scales."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import msgspec
import numpy as np

from securefed.analysis.arrays import Matrix
from securefed.analysis.cells import cells
from securefed.analysis.collinearity import collinear
from securefed.analysis.rows import SiteData, read_params
from securefed.encoding import Encoding

NAME = "screening"
# Wide enough for the squares of values from 1e-30 to 1e30, since no scale is known yet.
ENCODING = Encoding(2.0**240, 2.0**-260)


class Params(msgspec.Struct, forbid_unknown_fields=True):
    pooled: bool
    collinear: bool


def screening(data: SiteData, params: Mapping[str, Any]) -> dict[str, Any]:
    asked = read_params(params, Params)
    singles = cells(len(data.held), 1)
    data.locate(singles)
    squares = [Fraction(square) for square in data.scatter.diagonal()]
    statistic = {"rows": data.rows, "column_rows": data.denominators(singles)}
    if asked.pooled:
        # As fractions, so that a large offset cancels exactly at the coordinator.
        means = [Fraction(mean) for mean in data.mean]
        statistic["sums"] = data.spread([data.rows * mean for mean in means])
        squares = [square + data.rows * mean**2 for square, mean in zip(squares, means, strict=True)]
    statistic["squares"] = data.spread(squares)
    if limit := data.study.rules.min_differing:
        statistic["differing"] = data.spread([_differing(data.column(k), limit) for k in range(len(squares))])
    if asked.collinear:
        statistic["collinear"] = data.spread(collinear(data.scatter) & (data.rows > len(squares) + 3))
    return statistic


def _differing(column: Matrix, limit: int) -> int:
    """Count the rows without the column's commonest value, up to `limit`: the rule needs no more."""
    if len(set(column[: 2 * limit].tolist())) > limit:
        return limit
    return min(limit, len(column) - int(np.unique(column, return_counts=True)[1].max()))
