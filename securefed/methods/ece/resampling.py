"""How much of an effect's uncertainty is that of the learned graph. It releases nothing more.

Covariances are drawn from the Wishart distribution about the summed one, and get new noise if it has any. For each, the
graph is learned again and every effect that it allows is worked out. This allows for chance, and not for a wrong model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from securefed import progress
from securefed.array_types import Flags, Matrix
from securefed.methods.ece.adjustment import possibilities
from securefed.methods.ece.least_squares import Regression, fit
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.linear.covariance import Covariance

RESAMPLES, MOST_VARIABLES, MOST_PAIRS, MOST_WORK = 80, 20, 50, 500
"""By default there are so many resamples, and none beyond these sizes, at which they take a second or two."""


@dataclass(frozen=True, eq=False)
class Resampled:
    intervals: Matrix
    """[pair, end], for the linear effect in the covariance's own scale."""
    shares: Matrix
    """[variable, variable]: of the resamples in which the two are joined."""


def resample(
    covariance: Covariance,
    learn: Callable[[Covariance], Flags],
    pairs: Sequence[tuple[int, int]],
    constraints: Constraints,
    count: int,
    confidence: float,
) -> Resampled:
    size, generator = len(covariance.matrix), np.random.default_rng(0)
    ends, joined, names = np.zeros((count, len(pairs), 2)), np.zeros((size, size)), list(map(str, range(size)))
    for number in range(count):
        progress.report("resampling the graph", number, count)
        graph = learn(drawn := covariance.drawn(generator))
        joined += pdag.adjacent(graph)
        for found in possibilities(graph, pairs, "optimal", constraints.precedes, names):
            sets = [Regression(found.outcome, found.treatment, one) for one in found.multiplicities if one is not None]
            effects = [*fit(drawn.matrix, drawn.rows, sets).slopes, *[0.0] * (None in found.multiplicities or not sets)]
            ends[number, pairs.index((found.treatment, found.outcome))] = min(effects), max(effects)
    tail = (1 - confidence) / 2
    low = np.nanquantile(ends[..., 0], tail, axis=0, method="weibull")
    high = np.nanquantile(ends[..., 1], 1 - tail, axis=0, method="weibull")
    return Resampled(np.column_stack([low, high]), joined / count)
