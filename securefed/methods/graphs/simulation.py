"""Random linear models, for the demo, the audit, benchmarks and tests."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from securefed.array_types import Flags, Matrix

_NOISE: dict[str, Callable[[np.random.Generator, tuple[int, int]], Matrix]] = {
    "exponential": lambda generator, shape: generator.exponential(5, shape),
    "uniform": lambda generator, shape: generator.uniform(-1, 1, shape),
    "laplace": lambda generator, shape: generator.laplace(0, 1, shape),
    "gaussian": lambda generator, shape: generator.normal(0, 1, shape),
}


@dataclass(frozen=True, eq=False)
class LinearModel:
    """The causal model x = Bx + noise, where B is `weights`, indexed [effect, cause]."""

    variables: list[str]
    weights: Matrix

    @classmethod
    def random(
        cls, generator: np.random.Generator, size: int, density: float, sizes: tuple[float, float] = (0.2, 0.8)
    ) -> LinearModel:
        """Draw each possible edge with probability `density`, and shuffle the variables out of causal order."""
        shape = size, size
        weights = (
            generator.uniform(*sizes, shape) * generator.choice([-1, 1], shape) * (generator.random(shape) < density)
        )
        shuffled = generator.permutation(size)
        return cls([f"x{index}" for index in range(size)], np.tril(weights, -1)[np.ix_(shuffled, shuffled)])

    @property
    def mixing(self) -> Matrix:
        return np.linalg.inv(np.eye(len(self.weights)) - self.weights)

    @property
    def edges(self) -> set[tuple[str, str]]:
        return {(self.variables[cause], self.variables[effect]) for effect, cause in np.argwhere(self.weights)}

    def sample(self, generator: np.random.Generator, rows: int, noise: str = "exponential") -> pd.DataFrame:
        drawn = _NOISE[noise](generator, (rows, len(self.weights)))
        return pd.DataFrame(drawn @ self.mixing.T, columns=self.variables)


def random_holdings(generator: np.random.Generator, sites: int, size: int, share: float) -> Flags:
    """Give each site a random share of the columns, such that some site holds each pair."""
    for _ in range(10_000):
        held = generator.permuted(np.tile(np.arange(size) < round(share * size), (sites, 1)), axis=1)
        if (held.T @ held).all():
            return held
    raise ValueError("some pair of columns is held by no simulated site; use more sites, or a larger share of columns")
