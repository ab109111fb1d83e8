"""How a study of models fits a parameter into 8 bytes: arrays that need more, and constants, travel apart."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.encoding import Encoding
from securefed.errors import InputError

WIDE = Encoding(2.0**62, 2.0**-54)
"""Two words hold it for any roster."""

_BOUND = 2.0**30  # a million examples, times a parameter of a thousand
_LARGE_PARAMETER = 2.0**7  # which leaves a parameter room to grow eightfold in a round
_LONGEST_BUFFER = 4096
LEAST_CONSTANT = 2.0**60
_MOST_CONSTANTS = 4  # in one array; any more are a model that has diverged, and are refused

Index = Annotated[int, msgspec.Meta(ge=0)]


def model_encoding(sites: int, bound: float | None = None, resolution: float | None = None) -> Encoding:
    """Return a grid whose step, unless one is given, is the finest at which a total of so many sites fits one word."""
    largest = Encoding(_BOUND if bound is None else bound, 1e-300).bound
    finest = 2.0 ** (math.ceil(math.log2(largest)) + sites.bit_length() - 63)
    return Encoding(largest, finest if resolution is None else resolution)


class Constant(msgspec.Struct, frozen=True, array_like=True):
    """A value that cannot be summed, such as the -inf of an attention mask, and where it stands in one array."""

    array: Index
    value: float
    places: bytes
    """One bit for each of the array's values, compressed."""

    def mask(self, size: int) -> NDArray[np.bool_]:
        try:
            bits = zlib.decompressobj().decompress(self.places, size // 8 + 1)
        except zlib.error:
            raise InputError("the question's constants are damaged", "layout") from None
        return np.unpackbits(np.frombuffer(bits, np.uint8), count=size).astype(bool)


class Marks(msgspec.Struct, frozen=True, array_like=True):
    """What the template of a sum says of its arrays, each named by its place in the layout."""

    wide: tuple[Index, ...] = ()
    constants: tuple[Constant, ...] = ()

    @classmethod
    def of(cls, template: Iterable[NDArray[Any]], size: int, bound: float) -> Marks:
        wide, constants, least = [], [], max(LEAST_CONSTANT, 2 * bound)
        for index, array in enumerate(template):
            ends = _ends(array) if array.dtype.kind == "f" else []
            if any(abs(end) >= least for end in ends):
                is_large = np.abs(array) >= np.float64(least)
                for value in np.unique(array[is_large])[:_MOST_CONSTANTS].tolist():
                    constants.append(Constant(index, value, zlib.compress(np.packbits(array == value).data)))
                ends = _ends(array[~is_large])
            # BatchNorm's counters and variances are the usual ones, and can start small.
            is_buffer = array.ndim <= 1 and array.size <= max(_LONGEST_BUFFER, size // 100)
            is_count = array.dtype.kind in "iuO" and array.dtype.itemsize > 1
            if is_buffer or is_count or any(abs(end) > _LARGE_PARAMETER for end in ends):
                wide.append(index)
        return cls(tuple(wide), tuple(constants))


def _ends(array: NDArray[Any]) -> list[float]:
    return [float(array.min(initial=0)), float(array.max(initial=0))]
