"""Describes the structure of a site's input, which is arrays nested in lists and dicts.

A secure sum adds flat vectors. A layout records the keys and shapes, and no values. It is public: the coordinator sends
it with the question, each site checks its input against it, and the total is rebuilt from it.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Number
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.tensors import FlatTensor, is_tensor
from securefed.errors import InputError, quoted

MAX_VALUES = 1_000_000_000
_MAX_DEPTH = 32


class ArrayLayout(msgspec.Struct, frozen=True, tag="array", array_like=True):
    """The layout of one array, tensor, table or number."""

    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    labels: bytes = b""
    """A hash of a table's labels. It keeps sites with differently ordered columns from being added by position."""


class ListLayout(msgspec.Struct, frozen=True, tag="list", array_like=True):
    """The layout of a list or tuple of arrays. A named tuple's field names are its labels."""

    items: tuple[Layout, ...]
    labels: bytes = b""


class DictLayout(msgspec.Struct, frozen=True, tag="dict", array_like=True):
    """The layout of a dict of arrays."""

    keys: tuple[str | int, ...]
    items: tuple[Layout, ...]

    def __post_init__(self) -> None:
        if not len(set(self.keys)) == len(self.keys) == len(self.items):
            raise ValueError("a dict's layout must have exactly one item for each distinct key")


Layout = ArrayLayout | ListLayout | DictLayout
Flat = NDArray[Any] | FlatTensor


def layout_of(values: Any) -> Layout:
    """Return the keys and shapes of an input. Refuse an input that is too large for one sum."""
    layout = _layout_of(values, 0, "the input")
    if size_of(layout) > MAX_VALUES:
        raise InputError(
            f"{size_of(layout):,} values are more than the {MAX_VALUES:,} that one sum can take; "
            "split them into several sums"
        )
    return layout


def size_of(layout: Layout) -> int:
    """Count the values in all the layout's arrays."""
    if isinstance(layout, ArrayLayout):
        return math.prod(layout.shape)
    return sum(map(size_of, layout.items))


def sizes_of(layout: Layout) -> list[int]:
    """Count the values in each of the layout's arrays."""
    if isinstance(layout, ArrayLayout):
        return [math.prod(layout.shape)]
    return [size for item in layout.items for size in sizes_of(item)]


def flatten(values: Any, layout: Layout, path: str = "the input") -> Iterator[NDArray[Any]]:
    """Yield the input's arrays in the layout's order. Raise `InputError` at the first difference from the layout."""
    for leaf in leaves(values, layout, path):
        yield flat(leaf)[:].reshape(tuple(leaf.shape)) if is_tensor(leaf) else leaf


def flat(leaf: Any) -> Flat:
    """Return an array or a tensor as one dimension."""
    return FlatTensor(leaf.detach().reshape(-1)) if is_tensor(leaf) else leaf.reshape(-1)


def leaves(values: Any, layout: Layout, path: str = "the input") -> Iterator[Any]:
    """Yield the input's arrays like `flatten`, but without converting tensors to NumPy."""
    found = _kind(values)
    if not isinstance(layout, found):
        raise _mismatch(f"{path} is {_KIND_NAMES[found]}, not {_KIND_NAMES[type(layout)]}")
    if not isinstance(layout, DictLayout) and _labels(values) != layout.labels:
        raise _mismatch(f"{path} has other row or column labels, or the same in another order")
    if isinstance(layout, ArrayLayout):
        array = _leaf(values, path)
        shape = tuple(array.shape)
        if shape != layout.shape:
            raise _mismatch(f"{path} has shape {shape}, not {layout.shape}")
        yield array
    elif isinstance(layout, DictLayout):
        if missing := [key for key in layout.keys if key not in values]:
            raise _mismatch(f"{path} lacks the key {quoted(missing)}")
        if extra := set(values) - set(layout.keys):
            raise _mismatch(f"{path} has the extra key {quoted(sorted(extra, key=repr))}")
        for key, item in zip(layout.keys, layout.items, strict=True):
            yield from leaves(values[key], item, f"{path}[{key!r}]")
    else:
        if len(values) != len(layout.items):
            raise _mismatch(f"{path} has length {len(values)}, not {len(layout.items)}")
        for index, item in enumerate(layout.items):
            yield from leaves(values[index], item, f"{path}[{index}]")


def spans(layout: Layout, start: int = 0, path: str = "") -> Iterator[tuple[str, range]]:
    """Yield each array's path, such as ['layer'][0], and the positions of its values in the flat vector."""
    if isinstance(layout, ArrayLayout):
        yield path, range(start, start + size_of(layout))
        return
    names = layout.keys if isinstance(layout, DictLayout) else range(len(layout.items))
    for name, item in zip(names, layout.items, strict=True):
        yield from spans(item, start, f"{path}[{name!r}]")
        start += size_of(item)


def sliced(arrays: Sequence[Flat], start: int, stop: int) -> Iterator[NDArray[Any]]:
    """Yield the values from `start` to `stop`, as if the arrays were one vector. Each piece keeps its own dtype."""
    for array in arrays:
        if start < array.size and stop > 0:
            yield array[max(start, 0) : stop]
        start, stop = start - array.size, stop - array.size


def rebuild(arrays: Iterable[NDArray[Any]], layout: Layout) -> Any:
    """Give flat arrays their shapes, and nest them as the layout says. This undoes `flatten`."""
    arrays = iter(arrays)
    if isinstance(layout, ArrayLayout):
        return next(arrays).reshape(layout.shape)[()]
    items = [rebuild(arrays, item) for item in layout.items]
    return dict(zip(layout.keys, items, strict=True)) if isinstance(layout, DictLayout) else items


_KIND_NAMES = {ArrayLayout: "an array", ListLayout: "a list of arrays", DictLayout: "a dict"}


def _layout_of(values: Any, depth: int, path: str) -> Layout:
    _check_depth(depth)
    kind = _kind(values)
    if kind is ArrayLayout:
        return ArrayLayout(tuple(_leaf(values, path).shape), _labels(values))
    if kind is ListLayout:
        items = (_layout_of(item, depth + 1, f"{path}[{index}]") for index, item in enumerate(values))
        return ListLayout(tuple(items), _labels(values))
    items = (_layout_of(item, depth + 1, f"{path}[{name!r}]") for name, item in values.items())
    return DictLayout(tuple(map(_key, values)), tuple(items))


def _kind(values: Any) -> type[Layout]:
    if isinstance(values, Mapping):
        return DictLayout
    return ListLayout if isinstance(values, list | tuple) and _nested_shape(values, 0) is None else ArrayLayout


def _nested_shape(values: Any, depth: int) -> tuple[int, ...] | None:
    """Return the shape of nested lists of plain numbers, which count as one array. Return None for anything else."""
    if not isinstance(values, list | tuple):
        return () if isinstance(values, Number | np.bool_) else None
    _check_depth(depth)
    shapes = {_nested_shape(item, depth + 1) for item in values} or {()}
    inner = shapes.pop()
    return None if shapes or inner is None else (len(values), *inner)


def _check_depth(depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise InputError(f"the input is nested more than {_MAX_DEPTH} deep; flatten it")


def _key(key: object) -> str | int:
    if isinstance(key, str) and key.isprintable():
        return str.__str__(key)
    if isinstance(key, Integral) and abs(int(key)) < 2**63:
        return int(key)
    raise InputError(f"a dict's keys must be printable strings or integers, not {key!r:.80}")


def _leaf(values: Any, path: str) -> Any:
    """Return a tensor as it is, and anything else as an array. Refuse what does not hold real numbers."""
    if not is_tensor(values):
        return _as_array(values, path)
    try:
        # Converting an empty slice checks the dtype without copying any values.
        _as_array(FlatTensor(values.detach()[(slice(0),) * values.ndim].reshape(-1))[:], path)
    except (TypeError, RuntimeError):
        raise InputError(
            f"{path} is a tensor that NumPy cannot read; convert it to a dense tensor", "not-real"
        ) from None
    return values


def _as_array(values: Any, path: str) -> NDArray[Any]:
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise InputError(f"{path} has masked values; fill them first", "not-finite")
    try:
        array = np.asarray(values)
        # If integers and floats are mixed, NumPy converts them all to float64, which rounds large integers.
        may_mix = isinstance(values, Sequence) or hasattr(values, "columns")
        if may_mix and array.dtype == np.float64 and (np.isfinite(array) & (np.abs(array) >= 2.0**53)).any():
            array = _without_rounding(values, path)
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{path} is a {type(values).__name__} that NumPy cannot read; pass an array of numbers", "not-real"
        ) from None
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float64):  # bfloat16 and similar types
        return array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else np.float64)
    if array.dtype.kind not in "biufO":
        kind = "text" if array.dtype.kind in "SUT" else f"{array.dtype.name} values"
        raise InputError(f"{path} holds {kind}, not real numbers; convert it to numbers first", "not-real")
    return array


def _without_rounding(values: Any, path: str) -> NDArray[Any]:
    """Convert to an array of Python numbers, which keeps large integers exact."""
    if hasattr(values, "iloc"):
        return np.asarray(values.astype(object))
    if not isinstance(values, Sequence):
        raise InputError(
            f"{path} has values past 2**53, which NumPy may have rounded; pass its columns as arrays", "not-real"
        )
    return np.asarray(values, dtype=object)


def _labels(values: Any) -> bytes:
    """Hash the labels that pandas, Polars, Arrow, xarray or a named tuple puts on positions.

    The default labels 0, 1, 2 and so on give no hash, so that such a table matches a plain array.
    """
    if hasattr(values, "iloc"):
        axes = values.axes
    elif hasattr(values, "dims") and hasattr(values, "indexes"):
        axes = [values.dims, *(values.indexes.get(dim, ()) for dim in values.dims)]
    else:
        axes = [getattr(values, name) for name in ("_fields", "column_names", "columns") if hasattr(values, name)][:1]
    names = [list(map(str, axis)) for axis in axes]
    if all(name == str(position) for axis in names for position, name in enumerate(axis)):
        return b""
    return hashlib.sha256(ascii(names).encode()).digest()


def _mismatch(difference: str) -> InputError:
    return InputError(f"{difference}; all sites must give the same shapes and keys", "layout")
