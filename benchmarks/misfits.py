"""Data on which the linear model holds, and data on which it fails in one way at a time."""

import numpy as np
import pandas as pd

from securefed.methods.graphs.simulation import LinearModel

# Each has mean 0 and variance 1.
NOISE = {
    "exponential": lambda generator, shape: generator.exponential(size=shape) - 1,
    "uniform": lambda generator, shape: generator.uniform(-1, 1, shape) * 3**0.5,
    "t3": lambda generator, shape: generator.standard_t(3, shape) / 3**0.5,
    "lognormal": lambda generator, shape: (generator.lognormal(size=shape) - np.exp(0.5)) / (np.e**2 - np.e) ** 0.5,
    "Gaussian": lambda generator, shape: generator.normal(size=shape),
}
HOLDS = (*NOISE, "steep weights", "sites' noise differs")
BENT = {"bends": "exponential", "bends, Gaussian": "Gaussian", "a few bends": "exponential"}
"""The scenarios whose effects are squares, sines and hinges, each with its noise."""
FAILS = ("hidden cause", "nonlinear", *BENT, "noise grows", "1% outlying rows", "1% outlying cells", "slopes differ")
BENDS = (np.square, lambda cause: 2 * np.sin(1.5 * cause), lambda cause: 2 * np.maximum(cause, 0))
FLAWS = ("none", "measurement error", "rounding")


def draw(scenario, generator, size=6, sites=4, rows=500):
    """Return the true edges, and a table for each site. Where the scenario names no noise, it is exponential."""
    model = LinearModel([], np.zeros((0, 0)))
    while not model.edges:
        model = LinearModel.random(generator, size, min(0.5, 3 / (size - 1)), (0.3, 0.9))
    weights = np.sign(model.weights) * 20 if scenario == "steep weights" else model.weights
    order = np.argsort((model.mixing.round(9) != 0).sum(axis=1), kind="stable")
    if scenario in BENT:
        table = _bent(scenario, model, order, generator, sites * rows)
        return model.edges, [table.iloc[site::sites] for site in range(sites)]
    confounded, tables = generator.choice(size, 2, replace=False), []
    for _ in range(sites):
        noise = NOISE.get(scenario, NOISE["exponential"])(generator, (rows, size))
        if scenario == "hidden cause":
            noise[:, confounded] += 0.8 * NOISE["exponential"](generator, (rows, 1))
        if scenario == "sites' noise differs":
            noise *= generator.uniform(0.7, 1.4, size)
        own = weights * (generator.uniform(0.4, 1.6, weights.shape) if scenario == "slopes differ" else 1)
        values = np.zeros((rows, size))
        for effect in order:
            mean = (2 * np.tanh(values) if scenario == "nonlinear" else values) @ own[effect]
            values[:, effect] = mean + noise[:, effect] * (0.5 + abs(mean) / 2 if scenario == "noise grows" else 1)
        if "outlying" in scenario:
            chance = 0.01 if "cells" in scenario else 0.01 / size
            errors = 10 * values.std(axis=0) * generator.choice([-1, 1], values.shape)
            values += errors * (generator.random(values.shape) < chance)
        tables.append(pd.DataFrame(values, columns=model.variables))
    return model.edges, tables


def _bent(scenario, model, order, generator, rows):
    """Each effect is one of `BENDS`, of the standardised cause. With "a few bends", three in four are straight."""
    values = NOISE[BENT[scenario]](generator, (rows, len(order)))
    for effect in order:
        for cause in np.flatnonzero(model.weights[effect]):
            contribution = (values[:, cause] - values[:, cause].mean()) / values[:, cause].std()
            if scenario != "a few bends" or generator.random() < 0.25:
                contribution = BENDS[generator.integers(len(BENDS))](contribution)
            values[:, effect] += model.weights[effect, cause] * contribution
    return pd.DataFrame(values, columns=model.variables)


def with_flaw(tables, flaw, generator):
    """Add Gaussian error of up to 0.7 standard deviations to each column, or round it to steps of up to 0.5."""
    spreads = pd.concat(tables).std()
    if flaw == "measurement error":
        sizes = spreads * generator.uniform(0, 0.7, len(spreads))
        return [table + generator.normal(size=table.shape) * sizes.to_numpy() for table in tables]
    if flaw == "rounding":
        steps = spreads * generator.uniform(0.05, 0.5, len(spreads))
        return [(table / steps).round() * steps for table in tables]
    return tables
