"""CausalRFF (Vo, Bhattacharyya, Lee and Leong, NeurIPS 2022): a hidden confounder, modelled with random features.

A confounder z generates the covariates x, the treatment w and the outcome y. Every function is linear in random Fourier
features, and each site borrows from the others' coefficients by learned factors. It needs PyTorch.
The covariates are only noisy signs of z, so with few of them it removes only a part of the confounding.

Written from a description of the authors' code. Ours may differ here:

- One process adds up the sites' losses, which gives the gradient that the server would sum.
- The features' scale starts at 1 / √inputs, not at 1, and the latent model learns at the rate 0.01, not 0.1. With the
  authors' two settings, our decoder often lost the confounder and gave effects near 0.
- Each model takes 1,000 steps unless told otherwise, not 10,000. The sampler makes 20 proposals, not 100.
- The encoder's noise is Gaussian, as its KL term assumes. The authors' code draws it uniformly on (0, 1).
- The outcome is centred, and the three decoders share their features and their factors of borrowing.
"""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

STEPS, FREQUENCIES, CONFOUNDERS, DRAWS, PROPOSALS = 1000, 400, 80, 100, 20
RATE = 0.01


def causal_rff(training, test, seed, steps=STEPS):
    """Return the effect on each test row, site by site.

    A training site is a tuple of arrays: covariates, treatment, outcome. A test site is an array of covariates.
    """
    torch.manual_seed(seed)
    covariates, treatment, outcome = (_tensor(np.concatenate(arrays)) for arrays in zip(*training, strict=True))
    outcome = outcome - outcome.mean()
    counts, sites, size = [len(arm) for _, arm, _ in training], len(training), covariates.shape[1]
    is_binary = ((covariates == 0) | (covariates == 1)).all(dim=0)
    models = TreatmentModel(sites, size), OutcomeModel(sites, size), LatentModel(sites, is_binary)
    for model in models:
        optimiser = _optimiser(model)
        for _ in range(steps):
            optimiser.zero_grad()
            model.loss(counts, covariates, treatment, outcome).backward()
            optimiser.step()

    treatment_model, outcome_model, latent_model = models
    counts, covariates = [len(own) for own in test], _tensor(np.concatenate(test))
    effects = torch.zeros(len(covariates))
    with torch.no_grad():
        for _ in range(DRAWS):
            treatment = treatment_model.draw(counts, covariates)
            outcome = outcome_model.draw(counts, covariates, treatment)
            effects += latent_model.draw_effects(counts, covariates, treatment, outcome) / DRAWS
    return [own.numpy() for own in effects.split(counts)]


class Function(nn.Module):
    """A function that is linear in random features. The rows come site by site, and `counts` says how many of each."""

    def __init__(self, sites, inputs, outputs):
        super().__init__()
        self.frequencies = torch.randn(inputs, FREQUENCIES)
        self.log_scale = nn.Parameter(torch.tensor(inputs**-0.5).log())
        self.coefficients = nn.Parameter(torch.zeros(sites, 2 * FREQUENCIES, outputs))
        self.borrowing_logits = nn.Parameter(torch.zeros(sites, sites))

    def forward(self, counts, inputs):
        angles = (self.log_scale.exp() * inputs) @ self.frequencies
        features = torch.cat([angles.cos(), angles.sin()], dim=1)
        borrowing = self.borrowing_logits.sigmoid().triu(1)
        mixed = torch.tensordot(torch.eye(len(counts)) + borrowing + borrowing.T, self.coefficients, dims=1)
        values = [own @ coefficients for own, coefficients in zip(features.split(counts), mixed, strict=True)]
        return torch.cat(values) / FREQUENCIES**0.5


class TreatmentModel(nn.Module):
    penalty = 0.01

    def __init__(self, sites, size):
        super().__init__()
        self.logit = Function(sites, size, 1)

    def loss(self, counts, covariates, treatment, outcome):
        return binary_cross_entropy_with_logits(self.logit(counts, covariates)[:, 0], treatment, reduction="sum")

    def draw(self, counts, covariates):
        return torch.bernoulli(self.logit(counts, covariates)[:, 0].sigmoid())


class OutcomeModel(nn.Module):
    penalty = 0.1

    def __init__(self, sites, size):
        super().__init__()
        self.means, self.log_spread = Function(sites, size, 2), nn.Parameter(torch.tensor(0.0))

    def loss(self, counts, covariates, treatment, outcome):
        residuals = outcome - _of_arm(self.means(counts, covariates), treatment)[:, 0]
        return torch.sum((residuals / self.log_spread.exp()) ** 2 / 2 + self.log_spread)

    def draw(self, counts, covariates, treatment):
        means = _of_arm(self.means(counts, covariates), treatment)[:, 0]
        return means + self.log_spread.exp() * torch.randn_like(means)


class LatentModel(nn.Module):
    penalty = 0.1

    def __init__(self, sites, is_binary):
        super().__init__()
        self.is_binary = torch.cat([torch.tensor([False, True]), is_binary])
        self.encoder = Function(sites, len(is_binary) + 1, 2 * CONFOUNDERS)
        self.log_spreads = nn.Parameter(torch.zeros(CONFOUNDERS))
        # The decoder's outputs are y in each arm, then w, then x.
        self.decoder = Function(sites, CONFOUNDERS, 3 + len(is_binary))

    def loss(self, counts, covariates, treatment, outcome):
        centres, spreads = self._encode(counts, covariates, treatment, outcome), self.log_spreads.exp()
        decoded = self.decoder(counts, centres + spreads * torch.randn_like(centres))
        divergence = torch.sum((centres**2 + spreads**2 - 1) / 2 - self.log_spreads)
        return self._misfit(decoded, covariates, treatment, outcome).sum() + divergence

    def draw_effects(self, counts, covariates, treatment, outcome):
        """Draw z by an independence Metropolis sampler, and return the decoder's difference between the arms."""
        centres, spreads = self._encode(counts, covariates, treatment, outcome), self.log_spreads.exp()
        effects, log_weights = torch.zeros_like(outcome), torch.full_like(outcome, -torch.inf)
        for _ in range(PROPOSALS):
            noise = torch.randn_like(centres)
            confounders = centres + spreads * noise
            decoded = self.decoder(counts, confounders)
            prior_over_proposal = torch.sum(noise**2 - confounders**2, dim=1) / 2
            proposed = prior_over_proposal - self._misfit(decoded, covariates, treatment, outcome)
            is_accepted = torch.rand_like(outcome).log() < proposed - log_weights
            effects = torch.where(is_accepted, decoded[:, 1] - decoded[:, 0], effects)
            log_weights = torch.where(is_accepted, proposed, log_weights)
        return effects

    def _encode(self, counts, covariates, treatment, outcome):
        return _of_arm(self.encoder(counts, torch.column_stack([covariates, outcome])), treatment)

    def _misfit(self, decoded, covariates, treatment, outcome):
        """Return each row's squared error on the continuous columns, plus its cross entropy on the binary ones."""
        predicted = torch.column_stack([_of_arm(decoded[:, :2], treatment), decoded[:, 2:]])
        seen = torch.column_stack([outcome, treatment, covariates])
        cross_entropy = binary_cross_entropy_with_logits(predicted, seen, reduction="none")
        return torch.where(self.is_binary, cross_entropy, (predicted - seen) ** 2).sum(dim=1)


def _tensor(values):
    return torch.tensor(values, dtype=torch.float32)


def _of_arm(values, treatment):
    """Return the first half of the columns for an untreated row, and the second half for a treated one."""
    untreated, treated = values.chunk(2, dim=1)
    return torch.where(treatment[:, None] == 1, treated, untreated)


def _optimiser(model):
    """Adam's weight decay adds the gradient of the squared penalty, which is on the coefficients only."""
    penalised = [function.coefficients for function in model.children()]
    others = [values for name, values in model.named_parameters() if not name.endswith("coefficients")]
    groups = [{"params": penalised, "weight_decay": 2 * model.penalty}, {"params": others}]
    return torch.optim.Adam(groups, RATE, fused=True)
