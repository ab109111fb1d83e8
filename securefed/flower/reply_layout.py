"""The form of a reply: its names, shapes and dtypes, by which the server checks what FedAvg checks on clear ones."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from flwr.app import ArrayRecord, RecordDict
from numpy.typing import NDArray

from securefed.errors import InputError, quoted
from securefed.protocol.trained_models import LEAST_CONSTANT

Shape = tuple[Annotated[int, msgspec.Meta(ge=0)], ...]

# All that a node says of a reply that plain FedAvg would reject, or that lacks a metric.
FAULTS = {
    "arrays": "its train reply must hold exactly one ArrayRecord",
    "metrics": "its reply must hold exactly one MetricRecord",
    "weight": "its reply lacks the metric that weights it, as one number",
    "wanted": "its reply lacks a metric that was asked for, and its own log names it",
}


class FaultyReplyError(InputError):
    def __init__(self, fault: str, detail: str = "") -> None:
        super().__init__(detail or FAULTS[fault], "layout")
        self.fault = fault


class Form(msgspec.Struct, frozen=True):
    arrays: dict[str, Shape]
    metrics: dict[str, Shape]
    """Those that were asked for."""
    dtypes: dict[str, str] = {}
    keys: bytes = b""
    """A digest of the records' names and of all the metrics' names."""
    not_finite: tuple[str, ...] = ()
    """Metrics for which 0 is summed, and whose mean is then NaN."""
    with_constants: tuple[str, ...] = ()
    """The arrays that hold infinities or the like."""

    @classmethod
    def expected(cls, model: ArrayRecord, metrics: Sequence[str]) -> Form:
        with_constants = _with_constants((name, array.numpy()) for name, array in model.items())
        shapes, dtypes = ({name: getattr(array, fact) for name, array in model.items()} for fact in ("shape", "dtype"))
        return cls(
            {name: tuple(shape) for name, shape in shapes.items()},
            dict.fromkeys(metrics, ()),
            dtypes,
            with_constants=with_constants,
        )

    @property
    def outline(self) -> bytes:
        """What a question must get right for the reply to answer it."""
        return msgspec.json.encode([self.arrays, self.metrics, self.with_constants], order="sorted")

    def fits(self, other: Form) -> bool:
        return (self.arrays, self.metrics) == (other.arrays, other.metrics)


def read_reply(content: RecordDict, task: str, names: Sequence[str], weight_key: str) -> tuple[Form, Any, Any]:
    """Return a reply's form, the values to sum, and their weight."""
    if task == "train" and len(content.array_records) != 1:
        raise FaultyReplyError("arrays")
    if len(content.metric_records) != 1:
        raise FaultyReplyError("metrics")
    ((metrics_key, found),) = content.metric_records.items()
    if lacking := {*names, weight_key}.difference(found):
        detail = f"the {task} reply has no metric {quoted(sorted(lacking))}, only {quoted(found)}"
        raise FaultyReplyError("weight" if weight_key in lacking else "wanted", detail)
    if isinstance(weight := found[weight_key], list):
        raise FaultyReplyError("weight")
    arrays_key, record = next(iter(content.array_records.items())) if task == "train" else ("", ArrayRecord())
    arrays, metrics = {name: array.numpy() for name, array in record.items()}, {n: np.array(found[n]) for n in names}
    not_finite = tuple(name for name in names if not np.isfinite(metrics[name]).all())
    form = Form(
        {name: array.shape for name, array in arrays.items()},
        {name: values.shape for name, values in metrics.items()},
        {name: array.dtype.name for name, array in arrays.items()},
        hashlib.sha256(ascii([arrays_key, metrics_key, sorted(found)]).encode()).digest(),
        not_finite,
        _with_constants(arrays.items()),
    )
    metrics |= {name: np.zeros(form.metrics[name]) for name in not_finite}
    if not weight:  # a site without examples may well have trained NaN
        arrays = {name: np.broadcast_to(0.0, array.shape) for name, array in arrays.items()}
    return form, {"arrays": arrays, "metrics": metrics}, weight


def _with_constants(arrays: Iterable[tuple[str, NDArray[Any]]]) -> tuple[str, ...]:
    floats = ((name, array) for name, array in arrays if array.dtype.kind == "f")
    return tuple(sorted(name for name, array in floats if float(np.abs(array).max(initial=0)) >= LEAST_CONSTANT))


def hash_of(content: RecordDict) -> str:
    """Digest the arrays that a message carries."""
    hashed = hashlib.sha256()
    for key, record in sorted(content.array_records.items()):
        for name, array in record.items() if not key.startswith("securefed") else ():
            hashed.update(ascii([key, name, len(array.data)]).encode())
            hashed.update(array.data)
    return hashed.hexdigest()


def hash_of_task(content: RecordDict) -> str:
    """Digest all that a node's app is given: the model, with its shapes and dtypes, and the config."""

    def described(record: Any) -> list[Any]:
        if isinstance(record, ArrayRecord):
            return [(name, array.dtype, tuple(array.shape), array.stype) for name, array in record.items()]
        return [type(record).__name__, *sorted(record.items())]

    records = [(key, described(record)) for key, record in sorted(content.items()) if not key.startswith("securefed")]
    return hashlib.sha256(ascii([hash_of(content), records]).encode()).hexdigest()
