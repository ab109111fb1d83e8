"""FedCI (Vo, Lee, Hoang and Leong, UAI 2022): a Gaussian process of the two potential outcomes at each site.

At site s the outcomes have the mean L(μ(x) + g_s), with LLᵀ = Φ, and the covariance Φ ⊗ K + Σ ⊗ I. A person's unseen
outcome is imputed from the site's seen ones, their own included. It needs PyTorch.

Written from a description of the authors' code. Ours may differ here:

- One process adds up the sites' losses, which gives the gradient that the server would sum.
- The outcome is standardised, and the Wishart priors have the mean [[1, 0.5], [0.5, 1]] in those units. The posteriors
  keep the priors' degrees of freedom, and start at the priors.
- The network behind the offsets' posterior has one hidden layer. The kernels on the sites' moments have learned
  lengths, and the moments are the mean, spread, skewness and kurtosis, each passed through asinh.
- Each kernel's length starts at the median distance between its inputs.
"""

import numpy as np
import torch
from torch import nn
from torch.distributions import MultivariateNormal, kl_divergence

STEPS, RATE, DRAWS, WIDTH, FREEDOM = 2000, 0.001, 100, 200, 100
PRIOR_MEAN = ((1.0, 0.5), (0.5, 1.0))


def fed_ci(training, test, seed, steps=STEPS):
    """Return the effect on each test row, site by site. A site is a tuple of arrays: covariates, treatment, outcome.

    A test site of None asks for the effects on that site's training rows.
    """
    torch.manual_seed(seed)
    outcomes = np.concatenate([outcome for _, _, outcome in training])
    centre, spread = outcomes.mean(), outcomes.std()

    def as_tensors(covariates, treatment, outcome):
        return (
            torch.tensor(covariates, dtype=torch.float32),
            torch.tensor(treatment, dtype=torch.long),
            torch.tensor((outcome - centre) / spread, dtype=torch.float32),
        )

    sites = [as_tensors(*site) for site in training]
    model = Model(sites)
    optimiser = torch.optim.Adagrad(model.parameters(), RATE, fused=True)
    for _ in range(steps):
        optimiser.zero_grad()
        model.loss().backward()
        optimiser.step()

    effects = []
    with torch.no_grad():
        for number, (trained, tested) in enumerate(zip(sites, test, strict=True)):
            if tested is None:
                effects.append(model.effects(number, *trained))
            else:
                together = (torch.cat(pair) for pair in zip(trained, as_tensors(*tested), strict=True))
                effects.append(model.effects(number, *together)[len(trained[0]) :])
    return [own.numpy() * spread for own in effects]


class Model(nn.Module):
    def __init__(self, sites):
        super().__init__()
        self.sites = sites
        self.covariates = torch.cat([covariates for covariates, _, _ in sites])
        self.distances = [torch.cdist(covariates, covariates) for covariates, _, _ in sites]
        self.trunk = nn.Sequential(*_layers(self.covariates.shape[1], 3))
        self.heads = nn.ModuleList(nn.Sequential(*_layers(WIDTH, 2), nn.Linear(WIDTH, 1)) for _ in range(2))
        self.kernel = Matern(self.distances[0])
        self.signal, self.noise, self.offsets = Wishart(), Wishart(), Offsets(sites)

    def loss(self):
        signal, noise = self.signal.draw(), self.noise.draw()
        offsets, divergence = self.offsets.draw()
        divergence = divergence + self.signal.divergence() + self.noise.divergence()
        networks = self._network(self.covariates).split([len(distances) for distances in self.distances])
        total = 0
        for (_, arm, outcome), distances, network, offset in zip(
            self.sites, self.distances, networks, offsets, strict=True
        ):
            means = (network + offset) @ torch.linalg.cholesky(signal).T
            covariance = _covariance(signal, noise, self.kernel(distances), arm, arm)
            seen = MultivariateNormal(_of_arm(means, arm), covariance, validate_args=False)
            total = total + (divergence / len(self.sites) - seen.log_prob(outcome)) / len(outcome)
        return total

    def effects(self, site, covariates, arm, outcome):
        network, kernel = self._network(covariates), self.kernel(torch.cdist(covariates, covariates))
        unseen = torch.zeros_like(outcome)
        for _ in range(DRAWS):
            signal, noise, (offsets, _) = self.signal.draw(), self.noise.draw(), self.offsets.draw()
            means = (network + offsets[site]) @ torch.linalg.cholesky(signal).T
            weights = torch.linalg.solve(_covariance(signal, noise, kernel, arm, arm), outcome - _of_arm(means, arm))
            unseen += (_of_arm(means, 1 - arm) + _covariance(signal, noise, kernel, 1 - arm, arm) @ weights) / DRAWS
        return torch.where(arm == 1, outcome - unseen, unseen - outcome)

    def _network(self, covariates):
        shared = self.trunk(covariates)
        return torch.cat([head(shared) for head in self.heads], dim=1)


class Matern(nn.Module):
    """The Matérn 5/2 kernel, with a learned length."""

    def __init__(self, distances):
        super().__init__()
        typical = distances[distances > 0].median() if distances.any() else torch.tensor(1.0)
        self.log_length = nn.Parameter(typical.log())

    def forward(self, distances):
        scaled = 5**0.5 * distances / self.log_length.exp()
        return (1 + scaled + scaled**2 / 3) * torch.exp(-scaled)


class Wishart(nn.Module):
    """The posterior of a 2 × 2 covariance. Its mean's factor is the prior's times a learned lower triangle."""

    def __init__(self):
        super().__init__()
        self.prior_factor = torch.linalg.cholesky(torch.tensor(PRIOR_MEAN))
        self.change = nn.Parameter(torch.eye(2))

    def draw(self):
        root = self.prior_factor @ self.change.tril() @ torch.randn(2, FREEDOM)
        return root @ root.T / FREEDOM

    def divergence(self):
        return FREEDOM / 2 * (self.change.tril().square().sum() - 2 - self.change.diag().square().log().sum())


class Offsets(nn.Module):
    """The two offsets of each site. Sites with like moments have like offsets."""

    def __init__(self, sites):
        super().__init__()
        of_covariates = torch.stack([_moments(covariates) for covariates, _, _ in sites])
        of_the_rest = [
            torch.cat([_moments(values) for values in (arm.float(), outcome[arm == 0], outcome[arm == 1])])
            for _, arm, outcome in sites
        ]
        self.moments = torch.cat([of_covariates, torch.stack(of_the_rest)], dim=1)
        self.prior_distances = torch.cdist(of_covariates, of_covariates)
        self.posterior_distances = torch.cdist(self.moments, self.moments)
        self.prior_kernel, self.posterior_kernel = Matern(self.prior_distances), Matern(self.posterior_distances)
        self.mean = nn.Sequential(*_layers(self.moments.shape[1], 1), nn.Linear(WIDTH, 2))

    def draw(self):
        """Return a draw from the posterior, indexed [site, arm], and the posterior's divergence from the prior."""
        jitter = 1e-4 * torch.eye(len(self.moments))
        prior = MultivariateNormal(torch.zeros(len(jitter)), self.prior_kernel(self.prior_distances) + jitter)
        covariance = self.posterior_kernel(self.posterior_distances) + jitter
        posterior = MultivariateNormal(self.mean(self.moments).T, covariance)
        return posterior.rsample().T, kl_divergence(posterior, prior).sum()


def _layers(inputs, count):
    return [layer for size in (inputs, *[WIDTH] * (count - 1)) for layer in (nn.Linear(size, WIDTH), nn.ReLU())]


def _of_arm(values, arm):
    return values.gather(1, arm[:, None])[:, 0]


def _covariance(signal, noise, kernel, first_arm, second_arm):
    """Return the covariance of the people's outcomes in the first arms with their outcomes in the second arms."""
    first, second = torch.eye(2)[first_arm], torch.eye(2)[second_arm]
    return first @ signal @ second.T * kernel + torch.diag(noise[first_arm, second_arm])


def _moments(values):
    """Return each column's mean, spread, skewness and kurtosis, compressed so that a rare flag's do not dominate."""
    mean = values.mean(dim=0)
    spread = (values - mean).square().mean(dim=0).sqrt()
    scores = (values - mean) / spread
    return torch.stack([mean, spread, (scores**3).mean(dim=0), (scores**4).mean(dim=0)]).nan_to_num().asinh().ravel()
