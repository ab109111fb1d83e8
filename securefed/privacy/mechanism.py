"""Works out how much noise each site adds to one private sum, and on which grid of integers."""

import math
from dataclasses import dataclass

from securefed.arithmetic.encoding import Encoding
from securefed.arithmetic.integers import Integers
from securefed.crypto.stream import Stream
from securefed.privacy.sampler import MOST_SCALE, REACH, discrete_gaussian

LEAST_COST = 1e-15
"""A smaller cost would need wider noise than the sampler can draw."""

_STEPS_IN_SENSITIVITY = 2**22
# A sum of discrete Gaussians is not quite a discrete Gaussian. From this scale on, the loss of privacy that this causes
# is less than the smallest float.
_LEAST_SCALE = 16


def grid_for(sensitivity: float, bound: float) -> Encoding:
    """Return the fixed-point grid for a private sum of values up to `bound`.

    Its step is so fine that rounding is negligible beside the noise, and it has room for the largest possible noise.
    """
    step = sensitivity / _STEPS_IN_SENSITIVITY
    return Encoding(2 * max(bound, REACH * MOST_SCALE * step), step)


@dataclass(frozen=True)
class Mechanism:
    """The distributed discrete Gaussian mechanism (Kairouz, Liu and Steinke, 2021).

    Each site adds only part of the noise, and the secure sum hides the parts. The noise of the honest sites alone is
    enough for the guarantee.
    """

    sensitivity: float
    """The most by which one row moves a site's values before they are rounded, as a Euclidean length."""
    cost: float
    """The ρ that the sum spends: see accounting.py."""
    honest: int = 1
    """How many sites, at least, keep their noise secret, so that an attacker cannot subtract it from the total."""
    length: int = 1
    """How many values the sum has."""

    @property
    def step(self) -> float:
        return float(grid_for(self.sensitivity, 0).step)

    @property
    def sensitivity_in_steps(self) -> float:
        """The sensitivity after rounding to the grid, which can move each pair of values one more step apart."""
        return self.sensitivity / self.step + math.sqrt(self.length)

    @property
    def scale(self) -> int:
        """The σ of one site's noise, in steps of the grid. Adding 1 covers any floating-point error."""
        return max(math.ceil(self.sensitivity_in_steps / math.sqrt(2 * self.cost * self.honest)) + 1, _LEAST_SCALE)

    def noise_std(self, contributors: int) -> float:
        """Return the standard deviation of the noise in each number of a total."""
        return self.scale * self.step * math.sqrt(contributors)

    def add_noise(self, values: Integers, seed: bytes) -> Integers:
        """Add one site's noise. The same seed gives the same noise."""
        noise = discrete_gaussian(Stream(seed), self.scale, len(values))
        return values + Integers.from_digits([noise], 60, values.bits)
