"""DirectLiNGAM's search for the causal order (Hyvärinen and Smith, 2013), with one secure sum for each source.

It measures non-Gaussianity with functions that grow slowly, so an outlier misleads it less than it does cumulants.
"""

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

# The constants of the maximum-entropy approximation of negentropy (Hyvärinen, 1998).
_EVEN_WEIGHT, _ODD_WEIGHT, _GAUSSIAN_LOG_COSH = 79.047, 7.4129, 0.37457


class Entropies(Combined):
    """The sums from which the entropies of residuals are estimated.

    Entry [a, b] has the sums of log cosh u ("even") and of u·exp(−u²/2) ("odd"), where u is the standardised residual
    of b on a. On the diagonal, u is a itself.
    """

    name = "entropies"
    sums_cumulants = True

    correlations: list[list[Annotated[float, msgspec.Meta(gt=-1, lt=1)]]]
    """The correlations between the combinations, with 0 on the diagonal."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if {len(self.correlations), *map(len, self.correlations)} != {len(self.weights)}:
            raise ValueError("'correlations' must be a square matrix with one row for each row of 'weights'")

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


def numbers_released(nodes: int) -> int:
    return sum(2 * size**2 for size in range(2, nodes + 1))


def obstacle(session: Session, nodes: int, before: Statistic | None) -> str | None:
    """Return the reason why the method could not finish, if that is known before its first sum.

    Args:
        before: Another sum that has to be made first.
    """
    numbers = numbers_released(nodes)
    if not session.may_release(before, numbers):
        return (
            f"its {numbers:,} numbers would break the rule of released numbers (" + setting("max_release_ratio") + ")"
        )
    if not session.can_afford(Entropies, nodes):
        return f"it takes {nodes} more sums, which the study's budget does not have"
    return None


def find_order(session: Session, nodes: Nodes, constraints: Constraints) -> tuple[list[int], Flags]:
    """Return the causal order, and a mark for each node whose noise could pass for Gaussian."""
    remaining, order = list(range(len(nodes.names))), []
    residuals = np.eye(len(remaining))
    noise_negentropy = np.full(len(remaining), np.inf)
    while remaining:
        matrix = residuals @ nodes.covariance.matrix @ residuals.T
        ready = constraints.ready(remaining)
        source = int(ready.argmax())
        if ready.sum() > 1:
            negentropies = _negentropies(session, nodes, residuals, matrix)
            source = best_source(negentropies.diagonal(), negentropies, constraints, remaining)
            noise_negentropy[remaining] = negentropies[source]
        order.append(remaining.pop(source))
        effects = matrix[source] / matrix[source, source]
        residuals = np.delete(residuals - np.outer(effects, residuals[source]), source, axis=0)
    effective_rows = session.profile.rows / nodes.covariance.inflation
    return order, 2 * effective_rows * noise_negentropy < chdtri(2, GAUSSIAN_LEVEL)


def _negentropies(session: Session, nodes: Nodes, residuals: Matrix, matrix: Matrix) -> Matrix:
    """Return [a, b]: how far the residual of b on a is from Gaussian. The diagonal has that of a itself."""
    rows = session.profile.rows
    rho = correlation(matrix)
    np.fill_diagonal(rho, 0)
    # DirectLiNGAM divides a variance by the rows, and not by the degrees of freedom.
    weights = nodes.standardised(residuals) * math.sqrt(rows / nodes.covariance.unblurred_rows)
    sums = session.sum(Entropies(weights.tolist(), rho.tolist())).value
    even, odd = sums["even"] / rows, sums["odd"] / rows
    return np.asarray(_EVEN_WEIGHT * (even - _GAUSSIAN_LOG_COSH) ** 2 + _ODD_WEIGHT * odd**2)
