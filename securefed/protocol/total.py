"""The result of a secure sum."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.encoding import Encoding
from securefed.arithmetic.integers import Integers, view_of
from securefed.arithmetic.nested import Layout, leaves, rebuild, size_of, sizes_of
from securefed.arithmetic.tensors import shaped_like
from securefed.errors import InputError
from securefed.forking import cached_property
from securefed.privacy.guarantee import Guarantee
from securefed.protocol.messages import Payload
from securefed.protocol.question import Question, Vector
from securefed.protocol.released import Disclosure, Release
from securefed.protocol.study import BaseStudy
from securefed.protocol.trained_models import Constant


@dataclass(frozen=True, eq=False, repr=False)
class Total:
    """The result of one secure sum. Its arrays come back as float64, in the structure that the sites gave."""

    contributors: tuple[str, ...]
    """The sites whose inputs are in the total."""
    weight: float
    """The total of the sites' weights. In a sum without weights, this is the number of contributors."""
    disclosure: Disclosure
    """What was released, to whom, and who could learn more."""
    _vectors: Sequence[tuple[Vector, Sequence[Integers]]]
    """Each vector's integers, left in the parts in which they came. Joining them would need twice the memory."""
    _layout: Layout
    _constants: Sequence[Constant] = ()
    noise_std: float = 0.0
    """In a private sum, the standard deviation of the noise in each number of `value`."""
    _name: str = ""
    """If the sites can check this total: the name by which a later question refers to it. It is the same in any run."""

    @cached_property
    def value(self) -> Any:
        """The sum of weight × value over the sites. It is `exact`, rounded to the nearest float64."""
        return rebuild(self._arrays(Encoding.decode, float, self.weight), self._layout)

    @cached_property
    def mean(self) -> Any:
        """`value` divided by `weight`. Raises if the weights are so small that rounding has made the mean imprecise."""
        return self._mean()

    def mean_like(self, template: Any) -> Any:
        """Return `mean` with the template's types, dtypes, devices and pandas labels. Integers are rounded."""
        for _ in leaves(template, self._layout, "the template"):
            pass  # going through the leaves raises if the template has another structure
        return shaped_like(template, self._mean())

    @cached_property
    def exact(self) -> Any:
        """The total as `Fraction`s, for when float64 is too coarse, as it is for integers past 2**53."""

        def fractions(encoding: Encoding, integers: Integers) -> Any:
            return [steps * encoding.step for steps in integers.to_ints()]

        return rebuild(self._arrays(fractions, object, self.weight), self._layout)

    @property
    def error_bound(self) -> float:
        """The most by which the sites' rounding can have moved any number in `exact`.

        This leaves out the noise of a private sum. Converting to `value` adds up to half a float64 spacing.
        """
        vectors = [vector for vector, _ in self._vectors]
        used = [vector for vector in vectors if vector.length] or vectors[:1]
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
        for _, parts in self._vectors:
            yield from parts

    def _mean(self, least_weight: float = 0.5) -> Any:
        """Return the mean. Its precision is checked if the weights total less than `least_weight`."""
        with np.errstate(over="ignore"):
            arrays = self._arrays(lambda encoding, integers: encoding.decode(integers) / self.weight, float, 1)
        if self.weight < least_weight:
            self._check_precision(arrays)
        return rebuild(arrays, self._layout)

    def _check_precision(self, means: list[NDArray[Any]]) -> None:
        """Require the largest mean to be finite, and to be right to about six digits."""
        with_constants = {constant.array for constant in self._constants}
        ordinary = [array for index, array in enumerate(means) if index not in with_constants]
        largest = max((np.abs(array).max(initial=0) for array in ordinary), default=0)
        if not 1e6 * self.mean_error_bound <= max(largest, 1e-6) < np.inf:
            raise InputError(
                f"the weights total only {self.weight:.2g}, so rounding could put the mean off by "
                f"{self.mean_error_bound:.2g}; scale the weights up, or lower resolution="
            )

    def _arrays(self, decode: Callable[[Encoding, Integers], Any], dtype: type, weight: float) -> list[NDArray[Any]]:
        """Decode the total into one flat array for each array of the layout, with any constants times `weight`."""
        sizes = sizes_of(self._layout)
        arrays: dict[int, NDArray[Any]] = {}
        for vector, parts in self._vectors:
            decoded: NDArray[Any] = np.empty(vector.length, dtype)
            start = 0
            for part in parts:
                decoded[start : start + len(part)] = decode(vector.encoding, part)
                start += len(part)
            start = 0
            for index in vector.arrays:
                arrays[index] = decoded[start : start + sizes[index]]
                start += sizes[index]
        for constant in self._constants:
            arrays[constant.array][constant.mask(sizes[constant.array])] = constant.value * weight
        return [arrays[index] for index in range(len(sizes))]


def total_of(
    study: BaseStudy, parts: Sequence[Question], contributors: tuple[str, ...], totals: Sequence[Sequence[Payload]]
) -> Total:
    """Put the finished parts of a sum together.

    Args:
        parts: The question for each part.
        totals: The backend's totals, by part and then by job.
    """
    question = parts[0]
    by_part = [_as_integers(study, part, payloads) for part, payloads in zip(parts, totals, strict=True)]
    by_job = list(zip(*by_part, strict=True))
    released = [Release(f"the sum of the sites' {question.statistic}", size_of(question.layout))]
    caveats = []

    weight = float(len(contributors))
    if question.weighted:
        weight_in_each_part = by_job.pop(1)
        weight = float(question.encodings(study)[1].decode(weight_in_each_part[0])[0])
        released.append(Release("the sum of their weights", 1))
        if not study.models:
            caveats.append("A site with weight 0 counts as a contributor, but hides nothing.")
    if weight <= 0:
        raise InputError("the weights total 0, so there is no mean; give some site a positive weight", "weight")

    guarantee, noise_std = None, 0.0
    if study.privacy and (mechanism := question.mechanism(study)):
        guarantee = Guarantee.of(study.privacy, mechanism.cost)
        noise_std = mechanism.noise_std(len(contributors))
    return Total(
        contributors=contributors,
        weight=weight,
        disclosure=Disclosure.of(study, released, contributors, caveats, privacy=guarantee),
        _vectors=list(zip(question.vectors(study), by_job, strict=True)),
        _layout=question.layout,
        _constants=question.marks.constants,
        noise_std=noise_std,
        _name=hashlib.sha256(question.content(study)).hexdigest() if question.is_checked(study) else "",
    )


def _as_integers(study: BaseStudy, part: Question, payloads: Sequence[Payload]) -> list[Integers]:
    return [view_of(payload, job.length, job.bits) for job, payload in zip(part.jobs(study), payloads, strict=True)]
