"""DirectLiNGAM's search (Hyvärinen and Smith, 2013), with one sum of bounded influence for each source."""

from __future__ import annotations

import math
from typing import Annotated, Any

import msgspec
import numpy as np

from securefed.advice import setting
from securefed.analysis.arrays import Matrix
from securefed.analysis.collinearity import correlation
from securefed.analysis.coverage import Coverage
from securefed.analysis.rows import Rows
from securefed.analysis.session import Session
from securefed.analysis.statistic import Statistic
from securefed.methods.combinations import Combined, Nodes
from securefed.methods.graphs.knowledge import Constraints

# Of the maximum-entropy approximation (Hyvärinen, 1998).
_EVEN_WEIGHT, _ODD_WEIGHT, _GAUSSIAN_LOG_COSH = 79.047, 7.4129, 0.37457


class Entropies(Combined):
    """[a, b]: the sums of log cosh u and u·exp(−u²/2), where u is b's standardised residual on a, or a itself."""

    name = "entropies"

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
        for values in self.chunks(rows, len(rho)):
            for a, regressor in enumerate(values):
                residuals = (values - rho[a] * regressor) / np.sqrt(1 - rho[a] ** 2)
                size = np.abs(residuals)
                # log cosh, in a form that cannot overflow.
                sums["even"][a] += (size + np.log1p(np.exp(-2 * size)) - math.log(2)).sum(axis=1)
                sums["odd"][a] += (residuals * np.exp(-0.5 * size * size)).sum(axis=1)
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


def find_order(session: Session, nodes: Nodes, constraints: Constraints) -> list[int]:
    remaining, order = list(range(len(nodes.names))), []
    residuals = np.eye(len(remaining))
    while remaining:
        matrix, ready = residuals @ nodes.covariance.matrix @ residuals.T, constraints.ready(remaining)
        source = int(ready.argmax())
        if ready.sum() > 1:
            evidence = _evidence(session, nodes, residuals, matrix)
            against = np.minimum(evidence, 0) * ~constraints.precedes[np.ix_(remaining, remaining)]
            source = int(np.where(ready, (against**2).sum(axis=1), np.inf).argmin())
        order.append(remaining.pop(source))
        residuals = np.delete(
            residuals - np.outer(matrix[source] / matrix[source, source], residuals[source]), source, 0
        )
    return order


def _evidence(session: Session, nodes: Nodes, residuals: Matrix, matrix: Matrix) -> Matrix:
    """Return [a, b]: the log-likelihood ratio of a → b to b → a, for each row."""
    rho = correlation(matrix)
    np.fill_diagonal(rho, 0)
    # DirectLiNGAM divides a variance by the rows, and not by the degrees of freedom.
    weights = nodes.standardised(residuals) * math.sqrt(session.rows / nodes.covariance.rows)
    sums = session.sum(Entropies(weights.tolist(), rho.tolist())).value
    even, odd = sums["even"] / session.rows, sums["odd"] / session.rows
    negentropy = _EVEN_WEIGHT * (even - _GAUSSIAN_LOG_COSH) ** 2 + _ODD_WEIGHT * odd**2
    forward = negentropy.diagonal()[:, None] + negentropy
    return np.asarray(forward - forward.T)
