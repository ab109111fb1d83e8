"""The result of a secure sum."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.encoding import Encoding
from securefed.arithmetic.integers import Integers, view_of
from securefed.arithmetic.nested import Layout, leaves, rebuild, size_of, sizes_of
from securefed.arithmetic.tensors import shaped_like
from securefed.errors import InputError
from securefed.privacy.guarantee import Guarantee
from securefed.protocol.messages import Payload
from securefed.protocol.question import Question, Vector
from securefed.protocol.released import Disclosure, Release
from securefed.protocol.study import BaseStudy


@dataclass(frozen=True, eq=False, repr=False)
class Total:
    """A released sum. Arrays come back as float64, in the structure that the sites gave."""

    contributors: tuple[str, ...]
    """The sites whose inputs are in it."""
    weight: float
    """The total of the weights; without weights, the number of contributors."""
    disclosure: Disclosure
    """What was released, to whom, and who could learn more."""
    _vectors: Sequence[tuple[Vector, Sequence[Integers]]]
    """Each in the parts in which it came, since joining them would take its memory twice."""
    _layout: Layout
    _constants: Sequence[Any] = ()
    noise_std: float = 0.0
    """In a private sum, the standard deviation of the noise in each number of `value`."""
    _name: str = ""
    """If the sites can check it: what a later question calls it. Asked again, the same sum has the same name."""

    @cached_property
    def value(self) -> Any:
        """The sum of weight × value: `exact`, rounded to the nearest float64."""
        return rebuild(self._arrays(Encoding.decode, float, self.weight), self._layout)

    @cached_property
    def mean(self) -> Any:
        """`value` over `weight`. Refused if the weights are so small that the grid has blurred it."""
        return self._mean()

    def mean_like(self, template: Any) -> Any:
        """Return `mean` with the template's types, dtypes, devices and pandas labels. Integers are rounded."""
        for _ in leaves(template, self._layout, "the template"):
            pass
        return shaped_like(template, self._mean())

    @cached_property
    def exact(self) -> Any:
        """The total on the grid as `Fraction`s, for integers past 2**53 and the like."""

        def fractions(encoding: Encoding, integers: Integers) -> Any:
            return [count * encoding.step for count in integers.to_ints()]

        return rebuild(self._arrays(fractions, object, self.weight), self._layout)

    @property
    def error_bound(self) -> float:
        """The most by which `exact` differs from the true sum and any noise. `value` adds half a float64 spacing."""
        used = [vector for vector, _ in self._vectors if vector.length] or [self._vectors[0][0]]
        return max(vector.encoding.error_bound(len(self.contributors)) for vector in used)

    @property
    def mean_error_bound(self) -> float:
        """The most by which `mean`, before it is rounded to float64, differs from the true mean."""
        return self.error_bound / self.weight

    def __repr__(self) -> str:
        error = f"noise_std={self.noise_std:.3g}" if self.noise_std else f"error_bound={self.error_bound:.2g}"
        return f"Total(value={self.value!r}, contributors={self.contributors}, {error})"

    @property
    def _parts(self) -> Iterator[Integers]:
        return (part for _, parts in self._vectors for part in parts)

    def _mean(self, least_weight: float = 0.5) -> Any:
        with np.errstate(over="ignore"):
            arrays = self._arrays(lambda encoding, integers: encoding.decode(integers) / self.weight, float, 1)
        if self.weight < least_weight:
            fixed = {constant.array for constant in self._constants}
            size = max((np.abs(own).max(initial=0) for at, own in enumerate(arrays) if at not in fixed), default=0)
            if not 1e6 * self.mean_error_bound <= max(size, 1e-6) < np.inf:
                raise InputError(
                    f"the weights total only {self.weight:.2g}, so the mean could be off by "
                    f"{self.mean_error_bound:.2g}; scale the weights up, or lower resolution="
                )
        return rebuild(arrays, self._layout)

    def _arrays(self, decode: Callable[[Encoding, Integers], Any], dtype: type, weight: float) -> list[NDArray[Any]]:
        """Return each array, flat. `weight` is what the constants are multiplied by."""
        sizes, arrays = sizes_of(self._layout), dict[int, NDArray[Any]]()
        for vector, parts in self._vectors:
            flat: NDArray[Any] = np.empty(vector.length, dtype)
            end = 0
            for part in parts:
                flat[end : (end := end + len(part))] = decode(vector.encoding, part)
            end = 0
            for index in vector.arrays:
                arrays[index] = flat[end : (end := end + sizes[index])]
        for constant in self._constants:
            arrays[constant.array][constant.mask(sizes[constant.array])] = constant.value * weight
        return [arrays[index] for index in range(len(sizes))]


def total_of(
    study: BaseStudy, parts: Sequence[Question], contributors: tuple[str, ...], totals: Sequence[Sequence[Payload]]
) -> Total:
    """Put the finished parts of a question together. The totals are by part, and then by job."""
    question = parts[0]
    by_part = [
        [view_of(data, job.length, job.bits) for job, data in zip(part.jobs(study), own, strict=True)]
        for part, own in zip(parts, totals, strict=True)
    ]
    by_job, weight = list(zip(*by_part, strict=True)), float(len(contributors))
    released, caveats = [Release(f"the sum of the sites' {question.statistic}", size_of(question.layout))], []
    if question.weighted:
        weight = float(question.encodings(study)[1].decode(by_job.pop(1)[0])[0])
        released.append(Release("the sum of their weights", 1))
        if not study.models:
            caveats.append("A site with weight 0 counts as a contributor, but hides nothing.")
    if weight <= 0:
        raise InputError("the weights total 0, so there is no mean; give some site a positive weight", "weight")
    guarantee, noise_std = None, 0.0
    if study.privacy and (mechanism := question.mechanism(study)):
        guarantee, noise_std = Guarantee.of(study.privacy, mechanism.cost), mechanism.noise_std(len(contributors))
    return Total(
        contributors,
        weight,
        Disclosure.of(study, released, contributors, caveats, privacy=guarantee),
        list(zip(question.vectors(study), by_job, strict=True)),
        question.layout,
        question.marks.constants,
        noise_std,
        hashlib.sha256(question.content(study)).hexdigest() if question.is_checked(study) else "",
    )
