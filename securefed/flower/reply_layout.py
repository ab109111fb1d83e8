"""Describes a node's reply without its values, and hashes what a node is sent.

Plain FedAvg checks that all replies have the same keys and shapes. Here the server never sees a reply, so each node
sends that layout in clear beside its sealed values. The server therefore learns the arrays' names, shapes and dtypes,
and which arrays and metrics are not finite.
"""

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

# The only things that a node tells the server about a reply that cannot be averaged.
FAULTS = {
    "arrays": "its train reply must hold exactly one ArrayRecord",
    "metrics": "its reply must hold exactly one MetricRecord",
    "weight": "its reply must hold the metric by which sites are weighted (weighted_by_key), as a single number",
    "wanted": "its reply lacks a metric that was asked for, and its own log names it",
}


class FaultyReplyError(InputError):
    """The app's reply cannot be averaged. Only `fault`, a key of `FAULTS`, is sent to the server."""

    def __init__(self, fault: str, detail: str = "") -> None:
        super().__init__(detail or FAULTS[fault], "layout")
        self.fault = fault


class ReplyLayout(msgspec.Struct, frozen=True):
    """The names, shapes and dtypes in one node's reply."""

    arrays: dict[str, Shape]
    metrics: dict[str, Shape]
    """Only the metrics that the server asked for."""
    dtypes: dict[str, str] = {}
    keys: bytes = b""
    """A digest of the records' names and of all the metrics' names."""
    not_finite: tuple[str, ...] = ()
    """The metrics that are NaN or infinite at this site. The site adds 0 for them, and the server reports NaN."""
    with_constants: tuple[str, ...] = ()
    """The arrays with values too large to be summed, such as the -inf of an attention mask."""

    @classmethod
    def expected(cls, model: ArrayRecord, metrics: Sequence[str]) -> ReplyLayout:
        """Guess the layout before any site has replied: arrays like the model's, and each metric a scalar."""
        return cls(
            arrays={name: tuple(array.shape) for name, array in model.items()},
            metrics=dict.fromkeys(metrics, ()),
            dtypes={name: array.dtype for name, array in model.items()},
            with_constants=_with_constants((name, array.numpy()) for name, array in model.items()),
        )

    @property
    def outline(self) -> bytes:
        """The part of the layout that the server must know in advance, in order to ask for the right sum."""
        return msgspec.json.encode([self.arrays, self.metrics, self.with_constants], order="sorted")

    def fits(self, other: ReplyLayout) -> bool:
        """Say whether two replies have the same arrays and metrics, with the same shapes."""
        return (self.arrays, self.metrics) == (other.arrays, other.metrics)


def read_reply(
    content: RecordDict, task: str, metric_names: Sequence[str], weight_key: str
) -> tuple[ReplyLayout, Any, Any]:
    """Split the app's reply into its layout, the values to sum, and their weight. `task` is "train" or "evaluate"."""
    if task == "train" and len(content.array_records) != 1:
        raise FaultyReplyError("arrays")
    if len(content.metric_records) != 1:
        raise FaultyReplyError("metrics")
    ((metrics_key, all_metrics),) = content.metric_records.items()
    if lacking := {*metric_names, weight_key}.difference(all_metrics):
        detail = f"the {task} reply has no metric {quoted(sorted(lacking))}, only {quoted(all_metrics)}"
        raise FaultyReplyError("weight" if weight_key in lacking else "wanted", detail)
    weight = all_metrics[weight_key]
    if isinstance(weight, list):
        raise FaultyReplyError("weight")

    arrays_key, record = next(iter(content.array_records.items())) if task == "train" else ("", ArrayRecord())
    arrays = {name: array.numpy() for name, array in record.items()}
    metrics = {name: np.array(all_metrics[name]) for name in metric_names}
    layout = ReplyLayout(
        arrays={name: array.shape for name, array in arrays.items()},
        metrics={name: values.shape for name, values in metrics.items()},
        dtypes={name: array.dtype.name for name, array in arrays.items()},
        keys=hashlib.sha256(ascii([arrays_key, metrics_key, sorted(all_metrics)]).encode()).digest(),
        not_finite=tuple(name for name in metric_names if not np.isfinite(metrics[name]).all()),
        with_constants=_with_constants(arrays.items()),
    )
    metrics |= {name: np.zeros(layout.metrics[name]) for name in layout.not_finite}
    if not weight:  # training on no examples often gives NaN, which a secure sum would refuse
        arrays = {name: np.broadcast_to(0.0, array.shape) for name, array in arrays.items()}
    return layout, {"arrays": arrays, "metrics": metrics}, weight


def _with_constants(arrays: Iterable[tuple[str, NDArray[Any]]]) -> tuple[str, ...]:
    floats = ((name, array) for name, array in arrays if array.dtype.kind == "f")
    return tuple(sorted(name for name, array in floats if float(np.abs(array).max(initial=0)) >= LEAST_CONSTANT))


def hash_of_arrays(content: RecordDict) -> str:
    """Hash the app's arrays in a message, leaving out securefed's own records."""
    hashed = hashlib.sha256()
    for key, record in sorted(content.array_records.items()):
        if key.startswith("securefed"):
            continue
        for name, array in record.items():
            hashed.update(ascii([key, name, len(array.data)]).encode())
            hashed.update(array.data)
    return hashed.hexdigest()


def hash_of_task(content: RecordDict) -> str:
    """Hash everything that a node's app is given: the model, with its shapes and dtypes, and the config.

    The hash is part of the question, and each site checks it. So all sites in one sum have trained the same model with
    the same settings.
    """

    def described(record: Any) -> list[Any]:
        if isinstance(record, ArrayRecord):
            return [(name, array.dtype, tuple(array.shape), array.stype) for name, array in record.items()]
        return [type(record).__name__, *sorted(record.items())]

    records = [(key, described(record)) for key, record in sorted(content.items()) if not key.startswith("securefed")]
    return hashlib.sha256(ascii([hash_of_arrays(content), records]).encode()).hexdigest()
