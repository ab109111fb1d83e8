"""A site's answer to one question, as integers."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from fractions import Fraction
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.encoding import Encoding, exact
from securefed.arithmetic.integers import Integers, view_of
from securefed.arithmetic.nested import ArrayLayout, Flat, flat, flatten, leaves, sliced, spans
from securefed.crypto.stream import new_seed
from securefed.errors import InputError, warn
from securefed.files import concerning
from securefed.protocol.question import Question
from securefed.protocol.study import BaseStudy

_MOST_COPIED_BYTES = 2**28
_BLOCK = 2**17


class Answer:
    """Checks all the values at once, so that no later part can be refused, and rounds them one part at a time.

    In a private study it adds the site's noise, so that no path leads from the data to an upload without it.
    """

    def __init__(self, study: BaseStudy, question: Question, values: Any, weight: Any) -> None:
        if question.weighted != (weight is not None):
            raise InputError("a weight must be offered if, and only if, the sum is weighted", "weight")
        self._study, self._question = study, question
        self._arrays = [flat(leaf) for leaf in leaves(values, question.layout)]
        self._mechanism = question.mechanism(study)
        if self._mechanism:
            self._seeds = [new_seed() for _ in range(question.parts)]
            self._arrays = [_clipped(array, study.statistics[question.statistic].bound) for array in self._arrays]
        self._checksums: list[int] = []
        self.weight = _exact_weight(weight, question.encodings(study)[1]) if question.weighted else Fraction(1)
        if (study.models or question.marks.constants) and not self.weight:
            self._arrays = [np.broadcast_to(0.0, array.size) for array in self._arrays]
        else:
            self._take_constants_out()
        try:
            self._first_part = self.part(0)
            for number in range(1, question.parts):
                for encoding, stretch in self._stretches(number):
                    self._check(encoding, stretch)
        except InputError:
            self._check_each_array()  # to name the one at fault
            raise

    def take_first_part(self) -> list[Integers]:
        """Return the part that was made at the start, and keep it no longer."""
        first, self._first_part = self._first_part, []
        return first or self.part(0)

    def part(self, number: int) -> list[Integers]:
        """Return one vector for each job of the question."""
        sites, question = len(self._study.sites), self._question
        if self._checksums and self._checksum(number) != self._checksums[number]:
            raise InputError("the values were changed while their parts were being sent", "data-changed")
        encoded = [grid.encode(stretch, grid.bits(sites), self.weight) for grid, stretch in self._stretches(number)]
        if self._mechanism:
            return [self._mechanism.add_noise(encoded[0], self._seeds[number])]
        if question.weighted:
            grid = question.encodings(self._study)[1]
            encoded.insert(1, Integers.from_ints([round(self.weight / grid.step)], grid.bits(sites)))
        return encoded

    def __iter__(self) -> Iterator[Integers]:
        yield from self._first_part or self.part(0)
        for number in range(1, self._question.parts):
            yield from self.part(number)

    def to_bytes(self) -> bytes:
        """Return an unweighted answer as one vector, whatever its parts."""
        parts = list(self)
        return Integers(np.hstack([part.words for part in parts]), parts[0].bits).to_bytes()

    def detach(self) -> None:
        """Guard against a caller that reuses its arrays: by a copy if they are small enough, or else by checksums."""
        if sum(array.nbytes for array in self._arrays) <= _MOST_COPIED_BYTES:
            self._arrays = [array.copy() for array in self._arrays]
        else:
            self._checksums = [self._checksum(number) for number in range(self._question.parts)]

    def _stretches(self, number: int) -> Iterator[tuple[Encoding, list[NDArray[Any]]]]:
        for vector in self._question.vectors(self._study):
            span, arrays = vector.span(number, self._question.parts), [self._arrays[index] for index in vector.arrays]
            yield vector.encoding, list(sliced(arrays, span.start, span.stop))

    def _checksum(self, number: int) -> int:
        pieces = (piece.tobytes() for _, stretch in self._stretches(number) for piece in stretch)
        return reduce(lambda checksum, data: zlib.crc32(data, checksum), pieces, 0)

    def _take_constants_out(self) -> None:
        for constant in self._question.marks.constants:
            array = self._arrays[constant.array][:]
            if not (array[mask := constant.mask(array.size)] == np.float64(constant.value)).all():
                with self._naming(constant.array):
                    raise InputError(
                        f"it must hold {constant.value:g} wherever the template does, which in one process is the "
                        "first site's input; one of the two is at fault",
                        "layout",
                    )
            self._arrays[constant.array] = np.where(mask, 0, array)

    def _check_each_array(self) -> None:
        for vector in self._question.vectors(self._study):
            for index in vector.arrays:
                with self._naming(index):
                    self._check(vector.encoding, [self._arrays[index]])

    def _check(self, encoding: Encoding, arrays: Sequence[Flat]) -> None:
        """Raise as encoding the arrays would, by encoding only their extremes."""
        blocks = (array[start : start + _BLOCK] for array in arrays for start in range(0, array.size, _BLOCK))
        with np.errstate(invalid="ignore"):
            ends = [block if block.dtype == object else np.array([block.min(), block.max()]) for block in blocks]
        encoding.encode(ends, encoding.bits(1), self.weight)

    def _naming(self, index: int) -> Any:
        path = self._paths[index]
        return concerning(f"the input{path}") if path else nullcontext()

    @cached_property
    def _paths(self) -> list[str]:
        return [path for path, _ in spans(self._question.layout)]


class RepeatedAnswer(Answer):
    """Gives again what `to_bytes` returned, noise and all."""

    def __init__(self, study: BaseStudy, question: Question, earlier: bytes) -> None:
        (self._vector,) = question.vectors(study)
        self._whole = view_of(earlier, self._vector.length, self._vector.encoding.bits(len(study.sites)))
        self._question, self._arrays, self._first_part, self.weight = question, [], [], Fraction(1)

    def part(self, number: int) -> list[Integers]:
        span = self._vector.span(number, self._question.parts)
        return [Integers(self._whole.words[:, span.start : span.stop], self._whole.bits)]


def _clipped(array: Flat, bound: float) -> Flat:
    """Refusing a value past the bound would show that there is one. Clipping moves no two values further apart."""
    values = array[:]
    if values.dtype != object and not (values.size and max(float(values.max()), -float(values.min())) >= bound):
        return array
    limit, numbers = Fraction(bound), [*map(exact, values)]
    if max(map(abs, numbers), default=0) > limit:
        warn(f"a value past the bound of {bound:g} was clipped to it; raise bound= or rescale the values")
    return np.array([min(max(number, -limit), limit) for number in numbers], object)


def as_number(weight: Any) -> Fraction:
    try:
        (array,) = flatten(weight, ArrayLayout(()))
        return exact(array[()])
    except InputError:
        raise InputError("the weight must be one finite number, not NaN, infinity or text", "weight") from None


def _exact_weight(weight: Any, encoding: Encoding) -> Fraction:
    if (number := as_number(weight)) < 0:
        raise InputError("the weight is negative; weights must be 0 or more", "weight")
    # From this size on, the grid holds every float64 exactly.
    least = encoding.step * 2**52
    if number and not least <= number <= encoding.bound:
        raise InputError(
            f"the weight is outside the bounds {float(least):.2g} to {encoding.bound:.2g}; rescale it",
            "weight",
        )
    return number
