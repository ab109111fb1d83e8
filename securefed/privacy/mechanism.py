"""How much noise a site adds to one sum, and on which grid."""

import math
from dataclasses import dataclass

from securefed.arithmetic.encoding import Encoding
from securefed.arithmetic.integers import Integers
from securefed.crypto.stream import Stream
from securefed.privacy.sampler import MOST_SCALE, REACH, discrete_gaussian

LEAST_COST = 1e-15
"""Below it, the noise would be too wide for the sampler."""

_STEPS_IN_SENSITIVITY = 2**22
# From this scale on, a sum of discrete Gaussians is as private as one, to within less than the smallest float.
_LEAST_SCALE = 16


def grid_for(sensitivity: float, bound: float) -> Encoding:
    """Return a grid on which rounding is slight beside the noise, with room for that noise on values up to `bound`."""
    step = sensitivity / _STEPS_IN_SENSITIVITY
    return Encoding(2 * max(bound, REACH * MOST_SCALE * step), step)


@dataclass(frozen=True)
class Mechanism:
    """The distributed discrete Gaussian (Kairouz, Liu and Steinke, 2021)."""

    sensitivity: float
    """The most by which one row moves a site's values before they are rounded, as a Euclidean length."""
    cost: float
    honest: int = 1
    """The fewest sites whose noise an attacker cannot take out of a total."""
    length: int = 1

    @property
    def step(self) -> float:
        return float(grid_for(self.sensitivity, 0).step)

    @property
    def sensitivity_in_steps(self) -> float:
        """Rounding can put two values one more step apart."""
        return self.sensitivity / self.step + math.sqrt(self.length)

    @property
    def scale(self) -> int:
        """Of one site's noise, in steps. The 1 that is added outweighs the floats' errors."""
        return max(math.ceil(self.sensitivity_in_steps / math.sqrt(2 * self.cost * self.honest)) + 1, _LEAST_SCALE)

    def noise_std(self, contributors: int) -> float:
        """Return the standard deviation of the noise in each number of a total."""
        return self.scale * self.step * math.sqrt(contributors)

    def add_noise(self, values: Integers, seed: bytes) -> Integers:
        noise = discrete_gaussian(Stream(seed), self.scale, len(values))
        return values + Integers.from_digits([noise], 60, values.bits)
