"""How much an effect varies when the graph is learned again from resampled data. It needs no further sum.

Covariances are drawn from the Wishart distribution around the summed covariance. Under differential privacy each also
gets new noise. For each of them the graph is learned again, and every effect that it allows is worked out. The interval
that results allows for sampling error, but not for a wrong model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from securefed import progress
from securefed.array_types import Flags, Matrix
from securefed.methods.ece.adjustment import possibilities
from securefed.methods.ece.least_squares import Regression, least_squares
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.linear.covariance import Covariance

_MOST_VARIABLES, _MOST_PAIRS, _MOST_WORK = 20, 50, 500
"""At these sizes resampling takes a second or two. Beyond them it is done only if the user asks for it."""


@dataclass(frozen=True, eq=False)
class Resampled:
    intervals: Matrix
    """[pair, 2]: the ends of the interval of the linear effect between the scaled columns."""
    shares: Matrix
    """[variable, variable]: the share of the resampled graphs in which an edge joins the two."""


def default_count(variables: int, pairs: int, work: float, confidence: float) -> int:
    """Return 80 resamples, or more for a high confidence level, or 0 if the graph is large."""
    if variables > _MOST_VARIABLES or pairs > _MOST_PAIRS or work > _MOST_WORK:
        return 0
    return min(max(80, round(4 / (1 - confidence))), 1000)


def resample(
    covariance: Covariance,
    learn: Callable[[Covariance], Flags],
    pairs: Sequence[tuple[int, int]],
    constraints: Constraints,
    count: int,
    confidence: float,
) -> Resampled:
    size = len(covariance.matrix)
    names = [str(node) for node in range(size)]
    generator = np.random.default_rng(0)
    ends = np.zeros((count, len(pairs), 2))
    joined = np.zeros((size, size))
    for number in range(count):
        progress.report("resampling the graph", number, count)
        drawn = covariance.drawn(generator)
        graph = learn(drawn)
        joined += pdag.adjacent(graph)
        for found in possibilities(graph, pairs, "optimal", constraints.precedes, names):
            adjustments = [adjustment for adjustment in found.multiplicities if adjustment is not None]
            regressions = [Regression(found.outcome, found.treatment, adjustment) for adjustment in adjustments]
            effects = list(least_squares(drawn.matrix, drawn.rows, regressions).values)
            if None in found.multiplicities or not regressions:
                effects.append(0.0)  # the graph allows that there is no causal path
            ends[number, pairs.index((found.treatment, found.outcome))] = min(effects), max(effects)
    tail = (1 - confidence) / 2
    low = np.nanquantile(ends[..., 0], tail, axis=0, method="weibull")
    high = np.nanquantile(ends[..., 1], 1 - tail, axis=0, method="weibull")
    return Resampled(np.column_stack([low, high]), joined / count)
