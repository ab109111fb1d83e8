"""The result of a secure sum."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from securefed.encoding import Encoding
from securefed.federation.layout import Layout, rebuild
from securefed.integers import Integers


@dataclass(frozen=True, eq=False, repr=False)
class Total:
    """A released sum. Arrays come back as float64, in the structure that the sites gave."""

    contributors: tuple[str, ...]
    """The sites whose inputs are in it."""
    weight: float
    """The total of the weights; without weights, the number of contributors."""
    _integers: Integers
    _encoding: Encoding
    _layout: Layout

    @cached_property
    def value(self) -> Any:
        """The sum of weight × value: `exact`, rounded to the nearest float64."""
        return rebuild(self._encoding.decode(self._integers), self._layout)

    @cached_property
    def mean(self) -> Any:
        """`value` over `weight`."""
        return rebuild(self._encoding.decode(self._integers) / self.weight, self._layout)

    @cached_property
    def exact(self) -> Any:
        """The total on the grid as `Fraction`s, for integers past 2**53 and the like."""
        step = self._encoding.step
        return rebuild(np.array([count * step for count in self._integers.to_ints()], object), self._layout)

    @property
    def error_bound(self) -> float:
        """The most by which `exact` differs from the true sum. `value` adds half a float64 spacing."""
        return self._encoding.error_bound(len(self.contributors))

    def __repr__(self) -> str:
        return f"Total(value={self.value!r}, contributors={self.contributors}, error_bound={self.error_bound:.2g})"
