"""How a study of models sends a trained model at 8 bytes per parameter.

Ordinary parameters are small, so their total fits in one 64-bit word. Two kinds of value do not fit, and the
coordinator marks them in the template of the sum:

- *Wide* arrays, such as BatchNorm's counters and variances, can grow large. They are summed apart, in two words.
- *Constants*, such as the -inf of an attention mask, cannot be summed at all. Each site checks that it has the same
  constants and sums 0 in their place, and the coordinator puts them back.
"""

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
"""The encoding of wide arrays. A total over the largest allowed number of sites fits in two 64-bit words."""

_BOUND = 2.0**30  # a million examples, times a parameter of a thousand
_LARGE_PARAMETER = 2.0**7  # an array with a larger value is wide, so the others can grow eightfold in a round
_LONGEST_BUFFER = 4096
LEAST_CONSTANT = 2.0**60  # a value of at least this size counts as a constant
_MOST_CONSTANTS = 4  # distinct values in one array; more mean that the model has diverged, and it is refused

Index = Annotated[int, msgspec.Meta(ge=0)]


def model_encoding(sites: int, bound: float | None = None, resolution: float | None = None) -> Encoding:
    """Return the encoding of ordinary parameters. By default it is the finest whose total fits in one 64-bit word."""
    largest = Encoding(_BOUND if bound is None else bound, 1e-300).bound  # `Encoding` validates the bound
    finest = 2.0 ** (math.ceil(math.log2(largest)) + sites.bit_length() - 63)
    return Encoding(largest, finest if resolution is None else resolution)


class Constant(msgspec.Struct, frozen=True, array_like=True):
    """A value that cannot be summed, such as the -inf of an attention mask, and its places in one array."""

    array: Index
    value: float
    places: bytes
    """A zlib-compressed bitmap, with one bit for each of the array's values."""

    def mask(self, size: int) -> NDArray[np.bool_]:
        """Mark the constant's places in a flat array of this size."""
        try:
            bits = zlib.decompressobj().decompress(self.places, size // 8 + 1)
        except zlib.error:
            raise InputError(
                "the question is damaged: the bitmap that locates a constant cannot be read", "layout"
            ) from None
        return np.unpackbits(np.frombuffer(bits, np.uint8), count=size).astype(bool)


class Marks(msgspec.Struct, frozen=True, array_like=True):
    """The wide arrays and the constants in the template of a sum. An array is named by its position in the layout."""

    wide: tuple[Index, ...] = ()
    constants: tuple[Constant, ...] = ()

    @classmethod
    def of(cls, template: Iterable[NDArray[Any]], size: int, bound: float) -> Marks:
        """Find the marks in a template that has `size` values in all, for an encoding with this bound."""
        wide, constants = [], []
        least_constant = max(LEAST_CONSTANT, 2 * bound)
        for index, array in enumerate(template):
            extremes = _extremes(array) if array.dtype.kind == "f" else []
            if any(abs(value) >= least_constant for value in extremes):
                is_constant = np.abs(array) >= np.float64(least_constant)
                for value in np.unique(array[is_constant])[:_MOST_CONSTANTS].tolist():
                    constants.append(Constant(index, value, zlib.compress(np.packbits(array == value).data)))
                extremes = _extremes(array[~is_constant])
            # A short vector may be one of BatchNorm's counters or variances, which start small and grow later.
            may_be_buffer = array.ndim <= 1 and array.size <= max(_LONGEST_BUFFER, size // 100)
            is_count = array.dtype.kind in "iuO" and array.dtype.itemsize > 1
            if may_be_buffer or is_count or any(abs(value) > _LARGE_PARAMETER for value in extremes):
                wide.append(index)
        return cls(tuple(wide), tuple(constants))


def _extremes(array: NDArray[Any]) -> list[float]:
    return [float(array.min(initial=0)), float(array.max(initial=0))]
