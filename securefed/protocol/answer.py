"""Turns a site's values into the integers that it uploads."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.encoding import Encoding, exact
from securefed.arithmetic.integers import Integers, view_of
from securefed.arithmetic.nested import ArrayLayout, Flat, flat, flatten, leaves, sliced, spans
from securefed.crypto.stream import new_seed
from securefed.errors import InputError, warn
from securefed.files import concerning
from securefed.forking import cached_property
from securefed.protocol.question import Question
from securefed.protocol.refusals import DATA_CHANGED
from securefed.protocol.study import BaseStudy

_MOST_COPIED_BYTES = 2**28
_BLOCK = 2**17


class Answer:
    """One site's answer to one question, which is rounded to integers one part at a time to save memory.

    All values are checked when the answer is made, so that a bad value cannot stop a long sum halfway. In a private
    study this class also adds the site's noise, so no code path leads from the data to an upload without noise.
    """

    def __init__(self, study: BaseStudy, question: Question, values: Any, weight: Any) -> None:
        if question.weighted and weight is None:
            raise InputError("the sum is weighted, but this site offered no weight; give offer() a weight", "weight")
        if weight is not None and not question.weighted:
            raise InputError(
                "this site offered a weight, but the sum is not weighted; ask with weighted=True, or offer no weight",
                "weight",
            )
        self._study, self._question = study, question
        self._arrays = [flat(leaf) for leaf in leaves(values, question.layout)]
        self._checksums: list[int] = []
        self._mechanism = question.mechanism(study)
        if self._mechanism:
            # A part may be encoded more than once, and must get the same noise each time.
            self._noise_seeds = [new_seed() for _ in range(question.parts)]
            self._arrays = [_clipped(array, study.statistics[question.statistic].bound) for array in self._arrays]
        self.weight = _exact_weight(weight, question.encodings(study)[1]) if question.weighted else Fraction(1)
        if (study.models or question.marks.constants) and not self.weight:
            # A model that was trained on no examples may hold anything, even NaN, and adds nothing.
            self._arrays = [np.broadcast_to(0.0, array.size) for array in self._arrays]
        else:
            self._replace_constants_with_zeros()
        try:
            self._first_part = self.part(0)
            self._check_later_parts()
        except InputError:
            self._check_each_array()  # raises the same error, but with the name of the array at fault
            raise

    def take_first_part(self) -> list[Integers]:
        """Return the first part, which was encoded when the answer was made, and free the copy that is kept here."""
        first, self._first_part = self._first_part, []
        return first or self.part(0)

    def part(self, number: int) -> list[Integers]:
        """Encode one part, and return one vector of integers for each job of the question."""
        sites, question = len(self._study.sites), self._question
        if self._checksums and self._checksum(number) != self._checksums[number]:
            raise InputError(
                "the offered values were changed while their parts were being sent; leave them unchanged until the "
                "sum has finished",
                DATA_CHANGED,
            )
        vectors = [
            encoding.encode(slices, encoding.bits(sites), self.weight) for encoding, slices in self._slices(number)
        ]
        if self._mechanism:
            return [self._mechanism.add_noise(vectors[0], self._noise_seeds[number])]
        if question.weighted:
            encoding = question.encodings(self._study)[1]
            vectors.insert(1, Integers.from_ints([round(self.weight / encoding.step)], encoding.bits(sites)))
        return vectors

    def __iter__(self) -> Iterator[Integers]:
        """Yield every vector of every part."""
        yield from self._first_part or self.part(0)
        for number in range(1, self._question.parts):
            yield from self.part(number)

    def to_bytes(self) -> bytes:
        """Return an unweighted answer as the bytes of one vector, however many parts it has."""
        parts = list(self)
        return Integers(np.hstack([part.words for part in parts]), parts[0].bits).to_bytes()

    def detach(self) -> None:
        """Guard against the caller changing its arrays before their last part is sent.

        Small arrays are copied. Large arrays get a checksum for each part, so that a change is at least detected.
        """
        if sum(array.nbytes for array in self._arrays) <= _MOST_COPIED_BYTES:
            self._arrays = [array.copy() for array in self._arrays]
        else:
            self._checksums = [self._checksum(number) for number in range(self._question.parts)]

    def _slices(self, number: int) -> Iterator[tuple[Encoding, list[NDArray[Any]]]]:
        """Yield each vector's encoding, with the slices of its arrays that fall into one part."""
        for vector in self._question.vectors(self._study):
            span = vector.span(number, self._question.parts)
            arrays = [self._arrays[index] for index in vector.arrays]
            yield vector.encoding, list(sliced(arrays, span.start, span.stop))

    def _checksum(self, number: int) -> int:
        checksum = 0
        for _, slices in self._slices(number):
            for values in slices:
                checksum = zlib.crc32(values.tobytes(), checksum)
        return checksum

    def _replace_constants_with_zeros(self) -> None:
        """Require each of the template's constants in its places, and sum 0 there. The total gets the constant back."""
        for constant in self._question.marks.constants:
            array = self._arrays[constant.array][:]
            places = constant.mask(array.size)
            if not (array[places] == np.float64(constant.value)).all():
                with self._naming(constant.array):
                    raise InputError(
                        f"the array must hold the constant {constant.value:g} wherever the template does. In one "
                        "process the template is the first site's input, so either of the two may be at fault",
                        "layout",
                    )
            self._arrays[constant.array] = np.where(places, 0, array)

    def _check_later_parts(self) -> None:
        for number in range(1, self._question.parts):
            for encoding, slices in self._slices(number):
                self._check(encoding, slices)

    def _check_each_array(self) -> None:
        for vector in self._question.vectors(self._study):
            for index in vector.arrays:
                with self._naming(index):
                    self._check(vector.encoding, [self._arrays[index]])

    def _check(self, encoding: Encoding, arrays: Sequence[Flat]) -> None:
        """Raise any error that encoding the arrays would raise. To save time, only their extremes are encoded."""
        extremes = []
        with np.errstate(invalid="ignore"):
            for array in arrays:
                for start in range(0, array.size, _BLOCK):
                    block = array[start : start + _BLOCK]
                    extremes.append(block if block.dtype == object else np.array([block.min(), block.max()]))
        encoding.encode(extremes, encoding.bits(1), self.weight)

    def _naming(self, index: int) -> AbstractContextManager[None]:
        """Start the message of any error in the block with the array's place in the input, such as `['bias']`."""
        path = self._paths[index]
        return concerning(f"the input{path}") if path else nullcontext()

    @cached_property
    def _paths(self) -> list[str]:
        return [path for path, _ in spans(self._question.layout)]


class RepeatedAnswer(Answer):
    """An earlier answer that is sent again with the very same noise. `earlier` is what its `to_bytes` returned."""

    def __init__(self, study: BaseStudy, question: Question, earlier: bytes) -> None:
        (self._vector,) = question.vectors(study)
        self._whole = view_of(earlier, self._vector.length, self._vector.encoding.bits(len(study.sites)))
        self._question = question
        self._arrays = []
        self._first_part = []
        self.weight = Fraction(1)

    def part(self, number: int) -> list[Integers]:
        span = self._vector.span(number, self._question.parts)
        return [Integers(self._whole.words[:, span.start : span.stop], self._whole.bits)]


def _clipped(array: Flat, bound: float) -> Flat:
    """Clip the values of a private sum to the bound. Refusing them would reveal that such a value exists.

    Clipping never moves two values further apart, so the stated sensitivity still holds.
    """
    values = array[:]
    if values.dtype != object:
        may_pass_bound = values.size > 0 and max(float(values.max()), -float(values.min())) >= bound
        if not may_pass_bound:
            return array
    limit = Fraction(bound)
    numbers = [exact(value) for value in values]
    if max(map(abs, numbers), default=0) > limit:
        warn(f"a value past the bound of {bound:g} was clipped to it; raise bound= or rescale the values")
    return np.array([min(max(number, -limit), limit) for number in numbers], object)


def as_number(weight: Any) -> Fraction:
    """Return a weight's exact value, whether it is a Python number, a NumPy scalar or a tensor with no dimensions."""
    try:
        (array,) = flatten(weight, ArrayLayout(()))
        return exact(array[()])
    except InputError:
        raise InputError("the weight must be one finite number, not NaN, infinity or text", "weight") from None


def _exact_weight(weight: Any, encoding: Encoding) -> Fraction:
    """Return the weight, or raise unless it is 0 or lies in the range that the encoding holds without rounding."""
    number = as_number(weight)
    if number < 0:
        raise InputError("the weight is negative; weights must be 0 or more", "weight")
    least = encoding.step * 2**52  # from this size on, every float64 is a whole number of steps
    if number and not least <= number <= encoding.bound:
        raise InputError(
            f"the weight is outside the bounds {float(least):.2g} to {encoding.bound:.2g}; rescale all sites' weights "
            "by the same factor",
            "weight",
        )
    return number
