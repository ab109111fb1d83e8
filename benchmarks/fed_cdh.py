"""The two statistics of FedCDH (Li et al., ICLR 2024), on stacked rows. `rivals.fed_cdh` runs the search.

The site's number is one more variable, C. Written from a description of the authors' code. Ours may differ here:

- The test of independence is RCIT, with 25 random features for each side and 100 for the conditioning set, as in the
  released code. It is not the paper's summed test, which has only a few features for each column.
- The gamma null has RCIT's mean. Its variance treats the two sides' residuals as independent, which is much faster.
- At most 2,000 random rows are used, and conditioning sets have at most three members.
- The score of changing mechanisms uses random Fourier features and covariances over the rows. The released code uses
  Nyström features, and covariances over the features.
"""

from functools import lru_cache

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.spatial.distance import pdist
from scipy.special import gammaincc

MOST_ROWS, BANDWIDTH_ROWS = 2000, 200
SIDE_FEATURES, CONDITIONING_FEATURES, RIDGE = 25, 100, 1e-10


class KernelStatistics:
    """Statistics of the stacked columns, which are known by their positions. C comes last."""

    def __init__(self, sites, generator):
        names = list(sites[0])
        stacked = np.vstack([np.c_[site[names], np.full(len(site), number)] for number, site in enumerate(sites)])
        stacked = generator.permutation(stacked.astype(float))[:MOST_ROWS]
        self.site_of_row = stacked[:, -1].astype(int)
        self.columns = _standardised(stacked).astype(np.float32)
        self.frequencies = generator.normal(size=(stacked.shape[1], CONDITIONING_FEATURES)).astype(np.float32)
        self.phases = generator.uniform(0, 2 * np.pi, CONDITIONING_FEATURES).astype(np.float32)
        # The search meets the same sets of columns many times.
        self._features = lru_cache(maxsize=512)(self._features)
        self._basis = lru_cache(maxsize=300)(self._basis)

    def p_value(self, a, b, given):
        """Test whether columns a and b are independent given the others named."""
        given = tuple(sorted(given))
        first = self._features((a,), SIDE_FEATURES)
        second = self._features(tuple(sorted((b, *given))), SIDE_FEATURES)
        if given:
            basis = self._basis(given)
            first = first - basis @ (basis.T @ first)
            second = second - basis @ (basis.T @ second)
        rows = len(first)
        statistic = np.sum((first.T @ second) ** 2) / rows
        mean = np.mean(np.sum(first**2, axis=1) * np.sum(second**2, axis=1))
        if mean == 0:  # a constant column, such as C with one site
            return 1.0
        freedom = _effective_rank(first) * _effective_rank(second)
        return gammaincc(freedom / 2, freedom / 2 * statistic / mean)

    def dependence_of_changes(self, cause, effect):
        """Measure how the cause's distribution changes with the pair's across sites. The smaller direction wins."""
        of_cause, of_pair = self._site_means((cause,)), self._site_means(tuple(sorted((cause, effect))))
        return np.sum((of_cause.T @ of_pair) ** 2) / np.sum(of_cause**2) / len(of_cause)

    def _features(self, members, count):
        """Return standardised Fourier features of a Gaussian kernel whose bandwidth is the median distance."""
        values = self.columns[:, members]
        distances = pdist(values[:BANDWIDTH_ROWS])
        bandwidth = float(np.median(distances[distances > 0])) if distances.any() else 1.0
        return _standardised(np.cos(values @ self.frequencies[members, :count] / bandwidth + self.phases[:count]))

    def _basis(self, given):
        """Return B such that B Bᵀ y is the ridge regression of y on the features of the conditioning set."""
        features = self._features.__wrapped__(given, CONDITIONING_FEATURES).astype(float)
        identity = np.eye(CONDITIONING_FEATURES)
        factor = cholesky(features.T @ features + RIDGE * len(features) * identity)
        return (features @ solve_triangular(factor, identity)).astype(np.float32)

    def _site_means(self, members):
        """Return each row's features as predicted from its site."""
        features = self._features(members, SIDE_FEATURES)
        sites, position = np.unique(self.site_of_row, return_inverse=True)
        return np.array([features[self.site_of_row == site].mean(axis=0) for site in sites])[position]


def _standardised(values):
    is_constant = (values == values[0]).all(axis=0)
    centred = values - values.mean(axis=0)
    return centred / np.where(is_constant, np.inf, np.sqrt(np.mean(centred**2, axis=0))).astype(values.dtype)


def _effective_rank(residuals):
    covariance = (residuals.T @ residuals).astype(float)
    return np.trace(covariance) ** 2 / np.sum(covariance**2)
