"""The result of a secure sum."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from securefed.encoding import Encoding
from securefed.errors import InputError
from securefed.federation.disclosure import Disclosure
from securefed.federation.layout import Layout, rebuild, size_of
from securefed.integers import Integers


@dataclass(frozen=True, eq=False, repr=False)
class Total:
    """A released sum. Arrays come back as float64, in the structure that the sites gave."""

    contributors: tuple[str, ...]
    """The sites whose inputs are in it."""
    weight: float
    """The total of the weights; without weights, the number of contributors."""
    disclosure: Disclosure
    """What was released, to whom, and who could learn more."""
    _integers: Integers
    _encoding: Encoding
    _layout: Layout

    @staticmethod
    def joined(parts: Iterable[Total], layout: Layout) -> Total:
        """Put together the totals of consecutive stretches of one input, without holding them all twice."""
        first = next(parts := iter(parts))
        words, end = np.empty((len(first._integers.words), size_of(layout)), np.uint64), 0
        for part in chain([first], parts):
            words[:, end : (end := end + len(part._integers))] = part._integers.words
        values, *others = first.disclosure.released
        disclosure = replace(first.disclosure, released=(replace(values, numbers=end), *others))
        return replace(first, disclosure=disclosure, _integers=Integers(words, first._integers.bits), _layout=layout)

    @cached_property
    def value(self) -> Any:
        """The sum of weight × value: `exact`, rounded to the nearest float64."""
        return rebuild(self._encoding.decode(self._integers), self._layout)

    @cached_property
    def mean(self) -> Any:
        """`value` over `weight`. Refused if the weights are so small that the grid has blurred it."""
        with np.errstate(over="ignore"):
            mean = self._encoding.decode(self._integers) / self.weight
        size = np.abs(mean).max(initial=1e-6)
        if self.weight < 0.5 and not 1e6 * self.mean_error_bound <= size < np.inf:
            raise InputError(
                f"the weights total only {self.weight:.2g}, so the mean could be off by {self.mean_error_bound:.2g}; "
                "scale the weights up, or lower resolution="
            )
        return rebuild(mean, self._layout)

    @cached_property
    def exact(self) -> Any:
        """The total on the grid as `Fraction`s, for integers past 2**53 and the like."""
        step = self._encoding.step
        return rebuild(np.array([count * step for count in self._integers.to_ints()], object), self._layout)

    @property
    def error_bound(self) -> float:
        """The most by which `exact` differs from the true sum. `value` adds half a float64 spacing."""
        return self._encoding.error_bound(len(self.contributors))

    @property
    def mean_error_bound(self) -> float:
        """The most by which `mean`, before it is rounded to float64, differs from the true mean."""
        return self.error_bound / self.weight

    def __repr__(self) -> str:
        return f"Total(value={self.value!r}, contributors={self.contributors}, error_bound={self.error_bound:.2g})"
