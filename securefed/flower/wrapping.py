"""Runs one of Flower's strategies on a mean that is already made, and refuses those that need more."""

import inspect
from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import FedAvg, Strategy
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from securefed.errors import StudyError
from securefed.flower.averaging import Mean

_NEED_ONLY_THE_MEAN = ("FedAvg", "FedAvgM", "FedProx", "FedOpt", "FedAdam", "FedAdagrad", "FedYogi")
_PRIVACY_WRAPPER = "DifferentialPrivacy"
_USE = f"use one that needs only the weighted mean ({', '.join(_NEED_ONLY_THE_MEAN)}), or a subclass"


def check_strategy(strategy: object) -> FedAvg:
    name, flowers = type(strategy).__name__, [k for k in type(strategy).__mro__ if k.__module__.startswith("flwr.")]
    _refuse_privacy_wrapper(strategy)
    if not isinstance(strategy, Strategy):
        raise StudyError(f"a {name} is not a strategy of flwr.serverapp.strategy; take it from there, and call start()")
    allowed = {Strategy, *(getattr(flower, kind, None) for kind in _NEED_ONLY_THE_MEAN), *flower.FedAdam.__mro__}
    if not isinstance(strategy, FedAvg) or not allowed.issuperset(flowers):
        raise StudyError(f"{name} needs each site's own update, which a secure sum never shows; {_USE}")
    if {strategy.train_metrics_aggr_fn, strategy.evaluate_metrics_aggr_fn} != {aggregate_metricrecords}:
        raise StudyError(
            "a function that aggregates metrics needs each site's own, which a secure sum never shows; leave it out, "
            "and name the metrics to average in train_metrics= and evaluate_metrics="
        )
    return strategy


def check_callers() -> None:
    """Refuse to run inside a privacy wrapper. It gives no sign of itself but by calling."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("flwr."):
            _refuse_privacy_wrapper(frame.f_locals.get("self"))


def _refuse_privacy_wrapper(strategy: object) -> None:
    if any(kind.__name__.startswith(_PRIVACY_WRAPPER) for kind in type(strategy).__mro__):
        raise StudyError(
            f"{type(strategy).__name__} clips, counts or adds noise by each site's reply, which is sealed here, so it "
            "would run blind and its guarantee would not hold; leave it out, and clip and add noise at the sites"
        )


def aggregate(strategy: FedAvg, task: str, number: int, mean: Mean) -> Any:
    """Call the strategy's own aggregation, with FedAvg's part of it replaced by the secure mean."""

    class Averaged(FedAvg):
        def aggregate_train(
            self, server_round: int, replies: Iterable[Message]
        ) -> tuple[ArrayRecord | None, MetricRecord | None]:
            return mean.arrays, mean.metrics

        def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
            return mean.metrics

    # A twin with the same attributes, in whose order of bases `Averaged` comes just before FedAvg.
    kind = type(strategy)
    twin: Any = object.__new__(Averaged if kind is FedAvg else type(kind.__name__, (kind, Averaged), {}))
    twin.__dict__ = strategy.__dict__
    return getattr(twin, f"aggregate_{task}")(number, [_Sealed(kind.__name__) for _ in mean.contributors])


class _Sealed:
    """Stands for a site's reply, which can be counted but not read."""

    def __init__(self, reader: str) -> None:
        self._reader = reader

    def has_error(self) -> bool:
        return False

    def has_content(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        raise StudyError(f"{self._reader} reads each site's own reply, which a secure sum never shows; {_USE}")
