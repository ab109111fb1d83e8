"""DirectLiNGAM's search (Hyvärinen and Smith, 2013), with one sum of bounded influence for each source."""

from __future__ import annotations

import math
from typing import Annotated, Any

import msgspec
import numpy as np
from scipy.special import chdtri

from securefed.analysis.session import Session
from securefed.analysis.statistic import Statistic
from securefed.array_types import Flags, Matrix
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.ishc.sources import GAUSSIAN_LEVEL, best_source
from securefed.methods.linear.combinations import Combined, Nodes
from securefed.option_text import setting
from securefed.tables.collinearity import correlation
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows

# Of the maximum-entropy approximation (Hyvärinen, 1998).
_EVEN_WEIGHT, _ODD_WEIGHT, _GAUSSIAN_LOG_COSH = 79.047, 7.4129, 0.37457


class Entropies(Combined):
    """[a, b]: the sums of log cosh u and u·exp(−u²/2), where u is b's standardised residual on a, or a itself."""

    name = "entropies"
    sums_cumulants = True

    correlations: list[list[Annotated[float, msgspec.Meta(gt=-1, lt=1)]]]
    """Of the combinations, with 0 on the diagonal."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if {len(self.correlations), *map(len, self.correlations)} != {len(self.weights)}:
            raise ValueError("it takes a correlation for each pair of combinations")

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        size = len(coverage.variables)
        return f"two sums for each residual of one column on another (up to {2 * size**2:,}), once for each column"

    def label(self) -> str:
        return "the entropies of residuals"

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        return {name: np.zeros((len(self.weights),) * 2) for name in ("even", "odd")}

    def compute(self, rows: Rows) -> dict[str, Any]:
        sums, rho = self.shape(rows.coverage), np.array(self.correlations)[:, :, None]
        for values, weights in self.chunks(rows, len(rho)):
            for a, regressor in enumerate(values):
                residuals = (values - rho[a] * regressor) / np.sqrt(1 - rho[a] ** 2)
                size = np.abs(residuals)
                # log cosh, in a form that cannot overflow.
                sums["even"][a] += (size + np.log1p(np.exp(-2 * size)) - math.log(2)) @ weights
                sums["odd"][a] += (residuals * np.exp(-0.5 * size * size)) @ weights
        return sums


def obstacle(session: Session, nodes: int, before: Statistic | None) -> str | None:
    """Say why the sums could not all be made, if that shows before the first. `before` is one that precedes them."""
    numbers = sum(2 * size**2 for size in range(2, nodes + 1))
    if not session.may_release(before, numbers):
        return (
            f"its {numbers:,} numbers would break the rule of released numbers (" + setting("max_release_ratio") + ")"
        )
    if not session.can_afford(Entropies, nodes):
        return f"it takes {nodes} more sums, which the study's budget does not have"
    return None


def find_order(session: Session, nodes: Nodes, constraints: Constraints) -> tuple[list[int], Flags]:
    """Take out one source after another. Return the order, and whose noise could pass for Gaussian."""
    remaining, order = list(range(len(nodes.names))), []
    residuals, own = np.eye(len(remaining)), np.full(len(remaining), np.inf)
    while remaining:
        matrix, ready = residuals @ nodes.covariance.matrix @ residuals.T, constraints.ready(remaining)
        source = int(ready.argmax())
        if ready.sum() > 1:
            negentropies = _negentropies(session, nodes, residuals, matrix)
            source = best_source(negentropies.diagonal(), negentropies, constraints, remaining)
            own[remaining] = negentropies[source]
        order.append(remaining.pop(source))
        residuals = np.delete(
            residuals - np.outer(matrix[source] / matrix[source, source], residuals[source]), source, 0
        )
    return order, 2 * session.rows / nodes.covariance.inflation * own < chdtri(2, GAUSSIAN_LEVEL)


def _negentropies(session: Session, nodes: Nodes, residuals: Matrix, matrix: Matrix) -> Matrix:
    """Return [a, b]: how far b's residual on a, or a itself, is from Gaussian."""
    rho = correlation(matrix)
    np.fill_diagonal(rho, 0)
    # DirectLiNGAM divides a variance by the rows, and not by the degrees of freedom.
    weights = nodes.standardised(residuals) * math.sqrt(session.rows / nodes.covariance.unblurred_rows)
    sums = session.sum(Entropies(weights.tolist(), rho.tolist())).value
    even, odd = sums["even"] / session.rows, sums["odd"] / session.rows
    return np.asarray(_EVEN_WEIGHT * (even - _GAUSSIAN_LOG_COSH) ** 2 + _ODD_WEIGHT * odd**2)
