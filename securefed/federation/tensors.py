"""Reads PyTorch's tensors, and gives a mean the form of a template. Neither PyTorch nor pandas is imported."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_tensor(values: Any) -> bool:
    return hasattr(values, "detach") and hasattr(values, "is_floating_point")


def from_tensor(tensor: Any) -> NDArray[Any]:
    tensor = tensor.detach().cpu()
    # NumPy lacks bfloat16 and the 8-bit floats. A float32 holds each of them exactly.
    is_foreign = tensor.is_floating_point() and tensor.element_size() < 4 and not str(tensor.dtype).endswith(".float16")
    return np.asarray((tensor.float() if is_foreign else tensor).numpy())


def shaped_like(template: Any, mean: Any) -> Any:
    """Return a mean, which has the template's structure, with its types, dtypes, devices and labels."""
    if isinstance(mean, dict):
        items = {key: shaped_like(template[key], mean[key]) for key in template}
        if not isinstance(template, MutableMapping):
            return items
        # A state dict carries its modules' versions as an attribute, which only a copy keeps.
        (result := copy.copy(template) if isinstance(template, dict) else {}).update(items)
        return result
    if isinstance(template, list | tuple):
        each = [shaped_like(*pair) for pair in zip(template, mean, strict=True)]
        return template._make(each) if hasattr(template, "_make") else type(template)(each)
    if is_tensor(template):
        return template.new_tensor(np.asarray(mean if template.is_floating_point() else np.rint(mean)))
    if hasattr(template, "iloc"):
        return _labelled_like(template, mean)
    if isinstance(template, int | float) and not isinstance(template, np.generic):
        return type(template)(mean if isinstance(template, float) else round(mean))
    dtype = getattr(template, "dtype", None)
    array = _in_dtype(mean, dtype if isinstance(dtype, np.dtype) else np.dtype(np.float64))
    return array if isinstance(template, np.ndarray | Mapping) else array[()]


def _labelled_like(template: Any, mean: NDArray[np.float64]) -> Any:
    if template.ndim == 1:
        whole = template.dtype.kind in "biu"
        return type(template)(np.rint(mean) if whole else mean, template.index, name=template.name).astype(
            template.dtype
        )
    # By position, since names may repeat.
    columns = {place: _labelled_like(template.iloc[:, place], mean[:, place]) for place in range(template.shape[1])}
    return type(template)({place: own.array for place, own in columns.items()}, template.index).set_axis(
        template.columns, axis=1
    )


def _in_dtype(mean: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.asarray(np.rint(mean) if dtype.kind in "biu" else mean).astype(dtype)
