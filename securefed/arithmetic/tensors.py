"""Reads PyTorch tensors as arrays, and converts a mean back into the types of the caller's own objects.

Tensors and pandas objects are recognised by their attributes, so that neither library has to be imported.
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.files import concerning


def is_tensor(values: Any) -> bool:
    return hasattr(values, "detach") and hasattr(values, "is_floating_point")


@dataclass(frozen=True)
class FlatTensor:
    """A one-dimensional tensor that is converted to NumPy one slice at a time.

    Converting can copy the values from a GPU, or into a wider dtype. Doing that for a whole model would take too much
    memory.
    """

    tensor: Any

    @property
    def size(self) -> int:
        return int(self.tensor.numel())

    @property
    def nbytes(self) -> int:
        return self.size * int(self.tensor.element_size())

    def copy(self) -> "FlatTensor":
        return FlatTensor(self.tensor.clone())

    def __getitem__(self, span: slice) -> NDArray[Any]:
        piece = self.tensor[span].cpu()
        # NumPy lacks bfloat16 and the 8-bit floats. A float32 holds each of them exactly.
        is_foreign = (
            piece.is_floating_point() and piece.element_size() < 4 and not str(piece.dtype).endswith(".float16")
        )
        return np.asarray((piece.float() if is_foreign else piece).numpy())


def shaped_like(template: Any, mean: Any) -> Any:
    """Return the mean with the template's containers, dtypes, devices and pandas labels.

    The mean must already have the template's structure, as dicts and lists of float64 arrays.
    """
    if isinstance(mean, dict):
        # A state dict carries its modules' versions as an attribute, which only a copy keeps.
        result = copy.copy(template) if isinstance(template, dict) else {}
        for key in template:
            with concerning(f"{key!r}"):
                result[key] = shaped_like(template[key], mean[key])
        return result
    if isinstance(template, list | tuple):
        each = [shaped_like(*pair) for pair in zip(template, mean, strict=True)]
        return template._make(each) if hasattr(template, "_make") else type(template)(each)
    if is_tensor(template):
        if template.is_floating_point():
            return template.new_tensor(np.asarray(mean))
        numpy_dtype = FlatTensor(template.new_zeros(0))[:].dtype
        return template.new_tensor(_in_dtype(mean, numpy_dtype))
    if hasattr(template, "iloc"):
        return _labelled_like(template, mean)
    array = _in_dtype(mean, np.asarray(template).dtype)
    if array.ndim or isinstance(template, np.ndarray):
        return array
    return array[()] if isinstance(template, np.generic) else array.item()


def _labelled_like(template: Any, mean: NDArray[np.float64]) -> Any:
    """Return the mean as a pandas Series or DataFrame with the template's labels and dtypes."""
    if template.ndim == 1:
        if template.dtype.name == "category":
            raise InputError(
                "the pandas object given to mean_like has a categorical column, which cannot hold a mean; use "
                "total.mean instead"
            )
        values = _in_dtype(mean, np.dtype(getattr(template.dtype, "numpy_dtype", template.dtype)))
        return type(template)(values, template.index, template.dtype, template.name)
    # Columns are taken by position, because their names may repeat.
    columns = {place: _labelled_like(template.iloc[:, place], mean[:, place]) for place in range(template.shape[1])}
    frame = type(template)({place: own.array for place, own in columns.items()}, template.index)
    return frame.set_axis(template.columns, axis=1)


def _in_dtype(mean: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert a mean to a dtype. For integers and booleans it is rounded, and refused if it does not fit."""
    if dtype.kind not in "biu":
        return np.asarray(mean).astype(dtype)
    rounded = np.asarray(np.rint(mean))
    with np.errstate(invalid="ignore"):
        cast = rounded.astype(dtype)
        if (cast != rounded).any() or (np.abs(rounded) >= 2.0**53).any():
            raise InputError(
                f"the mean does not fit the template's {dtype.name} exactly; use total.mean or total.exact instead"
            )
    return cast
