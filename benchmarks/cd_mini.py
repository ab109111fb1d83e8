"""CDMiNi (Huang, Zhang, Gong and Glymour, AAAI 2020): one linear model for sites that hold different columns.

The noises are e = Wx. Each is a mixture of two Gaussians, whose parameters each site has for itself. The likelihood is
maximised by EM. Written from a description of the authors' code. Ours may differ here:

- The authors add an observation noise of variance 1e-4, and update the mixing matrix by regression on E[e]. That update
  moves so little that they allow 30,000 steps. We set that noise to 0, take the columns that a site lacks as the
  missing data, and update W one row at a time in closed form. That needs only some hundreds of steps.
- Their example starts near the true model. We start from random rotations of the whitened columns, give each start a
  few steps, and go on with the likeliest. `THOROUGH` and `BRIEF` give the numbers of starts, steps and rows.
- A component's variance is at least 1% of its noise's, so that it cannot collapse on tied values.
- They give no pruning. We keep the standardised weights above 0.1, and of two opposite edges the stronger.

A site that lacks a column costs 2^d states for each row, so about 11 columns is the limit. Other sites have no limit.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

SMALLEST_WEIGHT, SMALLEST_VARIANCE, TOLERANCE, SWEEPS = 0.1, 0.01, 1e-6, 2


class Effort(NamedTuple):
    starts: int
    first_steps: int
    further_steps: int
    rows_per_site: int


# BRIEF is for more than eight columns of which some site lacks one.
THOROUGH, BRIEF = Effort(10, 50, 400, 2000), Effort(3, 30, 150, 500)


class Model(NamedTuple):
    """The mixtures' parameters are indexed [site, noise, component]."""

    unmixing: np.ndarray
    shares: np.ndarray
    means: np.ndarray
    variances: np.ndarray


def cdmini(sites, generator):
    """Return the directed edges among all the columns that any site holds."""
    stacked = pd.concat([site - site.mean() for site in sites])
    names, spreads = list(stacked), stacked.std()
    effort = BRIEF if len(names) > 8 and any(site.shape[1] < len(names) for site in sites) else THOROUGH
    data = []
    for site in sites:
        values = ((site - site.mean()) / spreads[site.columns]).to_numpy()
        held = [names.index(name) for name in site]
        data.append(Site(generator.permutation(values)[: effort.rows_per_site], held, len(names)))
    whitening = _whitening(stacked.corr().fillna(0).to_numpy())
    starts = (_random_start(whitening, len(sites), generator) for _ in range(effort.starts))
    _, likeliest = max((fit(data, start, effort.first_steps) for start in starts), key=lambda fitted: fitted[0])
    _, model = fit(data, likeliest, effort.further_steps)
    strength = np.abs(_weights(model.unmixing))
    is_edge = (strength > SMALLEST_WEIGHT) & (strength > strength.T)
    return {(names[cause], names[effect]) for effect, cause in np.argwhere(is_edge)}


def fit(sites, model, steps):
    """Run EM. Return the log likelihood of a row before the last step, and the model after it."""
    likelihood, rows = -np.inf, sum(len(site.values) for site in sites)
    for _ in range(steps):
        expected = [
            site.expect(model.unmixing, *mixtures)
            for site, *mixtures in zip(sites, model.shares, model.means, model.variances, strict=True)
        ]
        previous, likelihood = likelihood, sum(own for own, _ in expected) / rows
        model = _maximise(model, np.array([moments for _, moments in expected]), rows)
        if abs(likelihood - previous) < TOLERANCE:
            break
    return likelihood, model


class Site:
    """One site's rows, and its E step. Below, z is the vector of all d columns followed by a 1."""

    def __init__(self, values, held, size):
        self.values = np.c_[values, np.ones(len(values))]
        self.known = [*held, size]
        self.lacking = [column for column in range(size) if column not in held]
        self.upper = np.triu_indices(len(self.known))
        self.products = self.values[:, self.upper[0]] * self.values[:, self.upper[1]]
        if self.lacking:
            states = np.array(list(product((0, 1), repeat=size)))
            self.components_of_state = np.eye(2)[states].reshape(len(states), 2 * size)

    def expect(self, unmixing, shares, means, variances):
        """Return the log likelihood, and for each noise and component the sum of E[z zᵀ; that component]."""
        size, order = len(unmixing), [*self.known, *self.lacking]
        # A component's z-score is a linear form in z.
        forms = np.concatenate([np.stack([unmixing] * 2, axis=1), -means[..., None]], axis=2)
        forms = (forms / np.sqrt(variances)[..., None])[..., order]
        log_heights = np.log(shares / np.sqrt(2 * np.pi * variances))
        if self.lacking:
            likelihood, moments = self._over_joint_states(forms.reshape(2 * size, -1), log_heights.ravel())
        else:
            likelihood, moments = self._noise_by_noise(forms, log_heights)
        back = np.argsort(order)
        moments = moments.reshape(size, 2, size + 1, size + 1)[:, :, back][:, :, :, back]
        return likelihood + len(self.values) * np.linalg.slogdet(unmixing)[1], moments

    def _noise_by_noise(self, forms, log_heights):
        """With every column known, the noises are known, and their components are independent."""
        likelihood, posterior = _normalised(log_heights[..., None] - (forms @ self.values.T) ** 2 / 2)
        return likelihood, self._known_moments(posterior.reshape(-1, len(self.values)))

    def _over_joint_states(self, forms, log_heights):
        """Given the components of all the noises, the columns are Gaussian, so the lacking ones integrate out."""
        known, states = len(self.known), self.components_of_state
        quadratic = np.tensordot(states, forms[:, :, None] * forms[:, None, :], 1)
        precision = quadratic[:, known:, known:]
        covariance = np.linalg.inv(precision)
        slopes = -covariance @ quadratic[:, known:, :known]
        marginal = quadratic[:, :known, :known] + quadratic[:, :known, known:] @ slopes
        log_priors = states @ log_heights - np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
        # A product of two different columns stands for two entries of the quadratic form. The last product is 1.
        coefficients = marginal[:, *self.upper] * np.where(self.upper[0] == self.upper[1], -0.5, -1)
        coefficients[:, -1] += log_priors
        likelihood, posterior = _normalised(coefficients @ self.products.T)

        moments = np.empty_like(quadratic)
        moments[:, :known, :known] = of_known = self._known_moments(posterior)
        moments[:, known:, :known] = crossed = slopes @ of_known
        moments[:, :known, known:] = crossed.mT
        moments[:, known:, known:] = crossed @ slopes.mT + covariance * of_known[:, -1:, -1:]
        return likelihood, np.tensordot(states.T, moments, 1)

    def _known_moments(self, posterior):
        moments = np.empty((len(posterior), len(self.known), len(self.known)))
        moments[:, *self.upper] = moments[:, *self.upper[::-1]] = posterior @ self.products
        return moments


def _normalised(log_joint):
    """From log densities [..., state, row], return the log likelihood and the states' posterior. Overwrites them."""
    largest = log_joint.max(axis=-2, keepdims=True)
    log_joint -= largest
    # The floor keeps every component alive, and avoids the slow arithmetic of subnormal numbers.
    posterior = np.exp(np.maximum(log_joint, -50, out=log_joint), out=log_joint)
    total = posterior.sum(axis=-2, keepdims=True)
    posterior /= total
    return np.sum(largest + np.log(total)), posterior


def _maximise(model, moments, rows):
    """The M step: first W, with the components' means profiled out, and then the mixtures."""
    counts = moments[..., -1, -1]
    centres = moments[..., -1, :-1] / counts[..., None]
    covariances = moments[..., :-1, :-1] / counts[..., None, None] - centres[..., :, None] * centres[..., None, :]
    scatters = np.einsum("snc,sncij->nij", counts / model.variances / rows, covariances)
    # This bounds the likelihood where a component has too few rows, or the columns are collinear.
    scatters += 1e-12 * np.trace(scatters, axis1=1, axis2=2)[:, None, None] * np.eye(len(scatters))
    inverses, unmixing = np.linalg.inv(scatters), model.unmixing.copy()
    for _, noise in product(range(SWEEPS), range(len(unmixing))):
        # The row w that maximises log |det W| − wᵀ S w / 2, for the noise's scatter S.
        mixing = np.linalg.inv(unmixing)[:, noise]
        row = inverses[noise] @ mixing
        unmixing[noise] = row / np.sqrt(row @ mixing)
    shares = counts / counts.sum(axis=2, keepdims=True)
    means = np.einsum("snci,ni->snc", centres, unmixing)
    variances = np.einsum("sncij,nij->snc", covariances, unmixing[:, :, None] * unmixing[:, None, :])
    # Each noise is scaled to variance 1, which leaves the likelihood as it is.
    spreads = np.sqrt(np.sum(shares * (variances + means**2), axis=2).mean(axis=0))[:, None]
    return Model(unmixing / spreads, shares, means / spreads, np.maximum(variances / spreads**2, SMALLEST_VARIANCE))


def _whitening(correlations):
    """Correlations from different sites' rows may have negative eigenvalues, whose size then shows their error."""
    values, vectors = np.linalg.eigh(correlations)
    return (vectors / np.sqrt(np.maximum(np.abs(values), 1e-14))).T


def _random_start(whitening, sites, generator):
    size = len(whitening)
    rotation = np.linalg.qr(generator.normal(size=(size, size)))[0]
    # Each noise's two components start apart by a random distance, and one is the wider by a random factor.
    means = generator.uniform(0, 0.9, (size, 1)) * [-1, 1]
    variances = (1 - means**2) * (1 + generator.uniform(-0.6, 0.6, (size, 1)) * [-1, 1])
    mixtures = (np.tile(values, (sites, 1, 1)) for values in (np.full((size, 2), 0.5), means, variances))
    return Model(rotation @ whitening, *mixtures)


def _weights(unmixing):
    """Return B, indexed [effect, cause], from the order of W's rows that has the least Σ 1 / |diagonal|."""
    _, rows = linear_sum_assignment(1 / np.maximum(np.abs(unmixing.T), 1e-12))
    ordered = unmixing[rows]
    return np.eye(len(ordered)) - ordered / np.diag(ordered)[:, None]
