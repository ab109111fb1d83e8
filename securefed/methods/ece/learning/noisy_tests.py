"""Independence tests on a noisy covariance, under differential privacy. Each allows for the variance of the noise."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from securefed.array_types import Flags, Indices, Matrix
from securefed.methods.ece.learning import independence
from securefed.methods.ece.learning.evidence import PooledEvidence
from securefed.methods.ece.learning.independence import Candidates
from securefed.methods.graphs import pdag
from securefed.methods.noisy.covariance import NoisyCovariance


@dataclass(frozen=True, eq=False)
class NoisyEvidence(PooledEvidence):
    covariance: NoisyCovariance

    def surviving_edges(self, skeleton: Flags, size: int) -> Flags:
        independence.check_layer(skeleton, size)
        is_separated = np.zeros_like(skeleton)
        for node, other in pdag.pairs(skeleton):
            for given in independence.subsets([at for at in pdag.members(skeleton[node]) if at != other], size):
                tests = np.column_stack([np.tile([node, other], (len(given), 1)), given])
                if is_separated[other, node] or (p_values(self.covariance, tests) >= self.alpha).any():
                    is_separated[node, other] = True
                    break
        return skeleton & ~pdag.adjacent(is_separated)

    def support(self, skeleton: Flags, candidates: Candidates, max_size: int | None) -> Matrix:
        found = independence.in_batches(candidates, lambda tests: p_values(self.covariance, tests))
        return np.asarray((found >= self.alpha) + found / 2)


def p_values(covariance: NoisyCovariance, tests: Indices) -> Matrix:
    """Test whether partial covariances are 0. Each row of `tests` has two variables, and then the conditioning set."""
    matrix, noise = (own[tests[:, :, None], tests[:, None, :]] for own in (covariance.matrix, covariance.noise))
    slopes = np.linalg.solve(matrix[:, 2:, 2:], matrix[:, 2:, :2])
    residuals = np.concatenate([np.broadcast_to(np.eye(2), (len(tests), 2, 2)), -slopes], axis=1)
    matrix, noise = (residuals.swapaxes(1, 2) @ own @ residuals for own in (matrix, noise))
    sampling = matrix[:, 0, 0] * matrix[:, 1, 1] / max(covariance.rows - tests.shape[1], 1)
    variance = sampling + noise[:, 0, 0] * noise[:, 1, 1] + noise[:, 0, 1] ** 2
    return np.asarray(2 * ndtr(-np.abs(matrix[:, 0, 1]) / np.sqrt(variance)))
