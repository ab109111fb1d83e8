"""FedAvg in which the server sees only the weighted mean: a strategy, and the mod that goes with it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from securefed.deploy.ledger import ledger_of
from securefed.deploy.party import Participant
from securefed.errors import InputError, SecureFedError, StudyError, quoted
from securefed.federation.connection import Connection
from securefed.federation.coordinator import Coordinator
from securefed.federation.data import Data
from securefed.federation.keys import PrivateKeys
from securefed.federation.study import VALUES, Study
from securefed.flower.transport import RECORD, FlowerTransport, answer, not_set_up

_WANTED = "securefed.wanted"


class SecureFedAvg(Strategy):
    """Every site of the study trains in every round. Example counts are summed securely too.

    Args:
        train_metrics, evaluate_metrics: The scalar metrics to average; no others leave a node. With no
            `evaluate_metrics`, there is no federated evaluation.
        timeout: Seconds to wait for the nodes to connect, and for the holders' replies.
    """

    def __init__(
        self,
        study: Study,
        keys: PrivateKeys,
        *,
        train_metrics: Sequence[str] = (),
        evaluate_metrics: Sequence[str] = (),
        weighted_by_key: str = "num-examples",
        timeout: float = 3600,
    ) -> None:
        self._coordinator, self._weight_key, self._timeout = Coordinator(study, keys), weighted_by_key, timeout
        self._metrics = {"train": list(train_metrics), "evaluate": list(evaluate_metrics)}
        self._transport: FlowerTransport | None = None
        self._dtypes: dict[str, np.dtype[Any]] = {}
        self.error_bound = 0.0
        """Of the latest mean, before it is rounded to each array's dtype."""

    def summary(self) -> None:
        """Flower's hook for logging settings; the study holds them all."""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._dtypes = {name: np.dtype(array.dtype) for name, array in arrays.items()}
        return self._ask("train", server_round, arrays, config, grid)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord | None]:
        means = self._finish(replies)
        # As in plain FedAvg, the mean of integers is a float64.
        dtypes = {name: dtype if dtype.kind == "f" else np.float64 for name, dtype in self._dtypes.items()}
        arrays = ArrayRecord({name: Array(np.asarray(mean, dtypes[name])) for name, mean in means["arrays"].items()})
        return arrays, _metric_record(means)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._ask("evaluate", server_round, arrays, config, grid) if self._metrics["evaluate"] else []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return _metric_record(self._finish(replies)) if self._metrics["evaluate"] else None

    def _ask(
        self, task: str, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        study = self._coordinator.study
        self._transport = transport = self._transport or FlowerTransport(grid, study, self._timeout)
        transport.grid, transport.message_type, config["server-round"] = grid, task, server_round
        shapes = {name: np.broadcast_to(0, array.shape) for name, array in arrays.items() if task == "train"}
        self._coordinator.new_run()  # each round has new inputs, so its cohort may differ
        requests = self._coordinator.ask(
            {"arrays": shapes, "metrics": dict.fromkeys(self._metrics[task], 0)}, weighted=True
        )
        wanted = ConfigRecord({"metrics": self._metrics[task], "weight": self._weight_key})
        nodes = transport.wait_for_nodes(len(study.parties) - 1)
        return transport.messages(requests, nodes, arrays=arrays, config=config, **{_WANTED: wanted})

    def _finish(self, replies: Iterable[Message]) -> Any:
        assert self._transport is not None
        for _, upload in self._transport.answers(replies):
            self._coordinator.receive(upload)
        total = Connection(self._coordinator, self._transport).complete(self._coordinator.advance(), VALUES)
        self.error_bound = total.mean_error_bound
        return total.mean


def secure_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Lets a train or evaluate reply out only inside a secure sum, whatever strategy the server runs.

    The node's config names its files: securefed-study and securefed-key. The ledger is the key's path with .ledger.
    """
    task = message.metadata.message_type.partition(".")[0]
    if task not in ("train", "evaluate"):
        return call_next(message, context)
    try:
        key_path, study_path = _configured(context, "securefed-key"), _configured(context, "securefed-study")
        keys = PrivateKeys.load(key_path)
    except SecureFedError as error:
        return not_set_up(message, error)

    def data() -> Data:
        wanted = message.content.config_records[_WANTED]
        message.content = RecordDict(
            {name: record for name, record in message.content.items() if name not in (RECORD, _WANTED)}
        )
        model = [array.numpy() for record in message.content.array_records.values() for array in record.values()]
        content = call_next(message, context).content
        metrics = {name: value for record in content.metric_records.values() for name, value in record.items()}
        arrays = {name: array.numpy() for record in content.array_records.values() for name, array in record.items()}
        names: Any = wanted["metrics"]
        if lacking := {*names, str(wanted["weight"])}.difference(metrics):
            raise InputError(
                f"the {task} reply has no metric {quoted(sorted(lacking))}, only {quoted(metrics)}", "layout"
            )
        values = {"arrays": arrays if task == "train" else {}, "metrics": {name: metrics[name] for name in names}}
        return Data(arrays=model, values=values, weight=metrics[str(wanted["weight"])])

    return answer(
        message,
        keys.name,
        lambda: Participant(Study.load(study_path), keys, ledger_of(key_path), data),
    )


def _configured(context: Context, setting: str) -> Path:
    if setting not in context.node_config:
        raise StudyError(f"the node's config has no {setting}; add it with --node-config")
    return Path(str(context.node_config[setting]))


def _metric_record(means: Any) -> MetricRecord | None:
    return MetricRecord({name: float(mean) for name, mean in means["metrics"].items()}) or None
