"""Runs one of Flower's strategies on a secure mean, and refuses strategies that need each site's own reply."""

import copy
from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import FedAvg, Strategy
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from securefed.errors import StudyError
from securefed.flower.averaging import Mean
from securefed.flower.call_stack import callers_in

_NEED_ONLY_THE_MEAN = ("FedAvg", "FedAvgM", "FedProx", "FedOpt", "FedAdam", "FedAdagrad", "FedYogi")
_PRIVACY_WRAPPER = "DifferentialPrivacy"
_WHAT_TO_USE = (
    f"use a strategy that needs only the weighted mean ({', '.join(_NEED_ONLY_THE_MEAN)}), or a subclass of one"
)


def check_strategy(strategy: object) -> FedAvg:
    """Return the strategy if it needs only the weighted mean of the replies. Otherwise raise `StudyError`."""
    name = type(strategy).__name__
    flower_bases = [base for base in type(strategy).__mro__ if base.__module__.startswith("flwr.")]
    _refuse_privacy_wrapper(strategy)
    if not isinstance(strategy, Strategy):
        raise StudyError(
            f"{name} is not a strategy from flwr.serverapp.strategy; import the strategy from that module instead of "
            "the older flwr.server.strategy, and run it with start()"
        )
    allowed = {Strategy, *(getattr(flower, kind, None) for kind in _NEED_ONLY_THE_MEAN), *flower.FedAdam.__mro__}
    if not isinstance(strategy, FedAvg) or not allowed.issuperset(flower_bases):
        raise StudyError(f"{name} needs each site's own update, which a secure sum never shows; {_WHAT_TO_USE}")
    if {strategy.train_metrics_aggr_fn, strategy.evaluate_metrics_aggr_fn} != {aggregate_metricrecords}:
        raise StudyError(
            "a function that aggregates metrics needs each site's own metrics, which a secure sum never shows; "
            "leave it out, and name the metrics to average in train_metrics= and evaluate_metrics="
        )
    return strategy


def check_callers() -> None:
    """Refuse to run inside one of Flower's differential privacy wrappers.

    Such a wrapper does not tell the strategy that it wraps. The only way to notice it is to look up the call stack.
    """
    for frame in callers_in("flwr."):
        _refuse_privacy_wrapper(frame.f_locals.get("self"))


def _refuse_privacy_wrapper(strategy: object) -> None:
    if any(kind.__name__.startswith(_PRIVACY_WRAPPER) for kind in type(strategy).__mro__):
        raise StudyError(
            f"{type(strategy).__name__} needs each site's reply to clip it or to scale the noise. A secure sum hides "
            "the replies, so it would run blind and its privacy guarantee would not hold; remove this wrapper, and "
            "clip and add noise at the sites"
        )


def stand_in_for(strategy: FedAvg) -> FedAvg:
    """Return a copy of the strategy to try out. Changing its attributes, lists or dicts leaves the original alone."""
    twin = copy.copy(strategy)
    for name, value in vars(strategy).items():
        if isinstance(value, list | dict | set):
            setattr(twin, name, copy.copy(value))
    return twin


def aggregate(strategy: FedAvg, task: str, number: int, mean: Mean) -> Any:
    """Call the strategy's own `aggregate_train` or `aggregate_evaluate`, with the secure mean as FedAvg's result.

    A strategy such as FedAdam calls `super().aggregate_train()` for the mean, and then takes its own step. The method
    runs on a twin of the strategy, whose class has one more base just before FedAvg. That base returns the secure mean.
    """

    class SecurelyAveraged(FedAvg):
        def aggregate_train(
            self, server_round: int, replies: Iterable[Message]
        ) -> tuple[ArrayRecord | None, MetricRecord | None]:
            return mean.arrays, mean.metrics

        def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
            return mean.metrics

    original = type(strategy)
    twin_class = SecurelyAveraged if original is FedAvg else type(original.__name__, (original, SecurelyAveraged), {})
    twin: Any = object.__new__(twin_class)
    twin.__dict__ = strategy.__dict__  # shared, so that state such as FedAdam's moments stays with the strategy
    replies = [_HiddenReply(original.__name__) for _ in mean.contributors]
    return getattr(twin, f"aggregate_{task}")(number, replies)


class _HiddenReply:
    """Stands in for one site's reply. A strategy may count such replies, and gets a clear error if it reads one."""

    def __init__(self, reader: str) -> None:
        self._reader = reader

    def has_error(self) -> bool:
        return False

    def has_content(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        raise StudyError(f"{self._reader} reads each site's own reply, which a secure sum never shows; {_WHAT_TO_USE}")
