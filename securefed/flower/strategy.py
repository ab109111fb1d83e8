"""Strategies under which the server sees only the weighted mean, and that go on when sites fail."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from securefed.errors import (
    CohortError,
    InputError,
    MessageError,
    ProtocolError,
    RefusalError,
    SecureFedError,
    StudyError,
    quoted,
    warn,
    whole_number,
)
from securefed.flower import wrapping
from securefed.flower.averaging import Averaging, InconsistentError, Mean
from securefed.flower.records import RECORD, log
from securefed.flower.reply_layout import Form
from securefed.flower.training_transport import Roll
from securefed.names import listed
from securefed.protocol.coordinator import Coordinator
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.study import VALUES
from securefed.tables.study import Study

_PART_BYTES = 2**28  # each part is two more trips, which take tens of seconds
_PAUSE_SECONDS = 0.5
_MOST_FAILED_ROUNDS = 3
_FAILURES = (CohortError, RefusalError, MessageError, ProtocolError, InputError)


class SecureStrategy(Strategy):
    """Runs a strategy that needs only the weighted mean, such as FedAvg, FedProx or FedAdam, on secure sums.

    Args:
        train_metrics, evaluate_metrics: The metrics to average; no others leave a node. With no `evaluate_metrics`,
            there is no federated evaluation.
        weighted_by_key: The metric that weights each site. The default is the strategy's.
        timeout: Seconds to wait for the parties without which a round cannot finish.
        grace: Seconds to wait for the other sites once enough have answered. The default is as long again, and 5 more.
        retries: How often to try a round again before it is skipped.

    Attributes:
        contributors: The sites in each round's mean. A round that was skipped is missing.
        error_bound: Of the latest mean, before it is rounded to each array's dtype.
    """

    def __init__(
        self,
        strategy: Strategy,
        study: Study,
        keys: PrivateKeys,
        *,
        train_metrics: Sequence[str] = (),
        evaluate_metrics: Sequence[str] = (),
        weighted_by_key: str | None = None,
        timeout: float = 3600,
        grace: float | None = None,
        retries: int = 2,
    ) -> None:
        self.strategy = wrapping.check_strategy(strategy)
        self._coordinator, self._study = Coordinator(study, keys, part_bytes=_PART_BYTES), study
        self._metrics = {"train": listed(train_metrics), "evaluate": listed(evaluate_metrics)}
        self._weight_key = weighted_by_key or self.strategy.weighted_by_key
        self._timeout, self._grace, self._retries = timeout, grace, whole_number("retries", retries, 0)
        study.encoding(VALUES)
        for task in filter(self._is_run, self._metrics):
            self._check_sampling(task)
        self.error_bound = 0.0
        self._is_started = False
        self._reset()

    def summary(self) -> None:
        self.strategy.summary()

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *arguments: Any, **options: Any) -> Result:
        """Take what Flower's `start` takes. Raise only if no round finishes; else the result has the last model."""
        self._reset()
        self._is_started = True
        try:
            result = super().start(_View(grid, send_and_receive=self._send), initial_arrays, *arguments, **options)  # type: ignore[arg-type]
        finally:
            self._is_started = False
        task = "train" if self._is_run("train") else "evaluate"
        if self._failures[task] and task not in self._forms:
            raise self._failures[task][0]
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._configure("train", server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if (mean := self._mean("train", server_round, replies)) is None:
            return None, None
        self.contributors[server_round] = mean.contributors
        return wrapping.aggregate(self.strategy, "train", server_round, mean)  # type: ignore[no-any-return]

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        # Without a new model, the same figures from fewer sites would give the missing one's away.
        if self._failures["train"] and self.contributors:
            return []
        return self._configure("evaluate", server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        mean = self._mean("evaluate", server_round, replies)
        return None if mean is None else wrapping.aggregate(self.strategy, "evaluate", server_round, mean)

    def _reset(self) -> None:
        self.contributors: dict[int, tuple[str, ...]] = {}
        self._roll: Roll | None = None
        self._averaging: Averaging | None = None
        self._forms: dict[str, Form] = {}
        self._failures: dict[str, list[SecureFedError]] = {"train": [], "evaluate": []}
        """Those of the rounds since the last one that finished."""

    def _is_run(self, task: str) -> bool:
        return bool(getattr(self.strategy, f"fraction_{task}") and (task == "train" or self._metrics[task]))

    def _sites_needed(self, task: str) -> int:
        return int(max(self._study.min_sites, self.strategy.min_available_nodes, self._least_sample(task)))

    def _least_sample(self, task: str) -> int:
        return int(getattr(self.strategy, f"min_{task}_nodes"))

    def _check_sampling(self, task: str) -> None:
        sites, least = len(self._study.sites), self._study.min_sites
        if (needed := self._sites_needed(task)) > sites:
            raise StudyError(
                f"the strategy waits for {needed} nodes, and the study has {sites} sites; lower its minimum"
            )
        if (sample := max(int(sites * getattr(self.strategy, f"fraction_{task}")), self._least_sample(task))) < least:
            raise StudyError(
                f"the strategy samples {sample} of {sites} sites to {task}, and the study's min_sites is {least}; "
                f"raise fraction_{task}, or agree on a study with a lower min_sites"
            )

    def _configure(self, task: str, number: int, arrays: ArrayRecord, config: ConfigRecord, grid: Any) -> list[Message]:
        wrapping.check_callers()
        self._averaging = None
        if not self._is_run(task):
            return []
        grid = grid.whole if isinstance(grid, _View) else grid
        self._roll = roll = self._roll or Roll(grid, self._study, self._timeout, self._grace)
        roll.grid, roll.message_type, self._given = grid, task, (number, arrays, config)
        try:
            if not (contents := self._sample(task, self._call_roll(task))):
                return []
            settings = self._metrics[task], self._weight_key, self._forms.get(task)
            averaging = Averaging(self._coordinator, roll, task, number, contents, *settings)
            messages = averaging.ask()
        except CohortError as error:
            self._skip(task, number, error)
            return []
        self._averaging = averaging
        return messages

    def _call_roll(self, task: str) -> dict[str, int]:
        """Return the nodes of the sites that are there, once a round could finish with them."""
        assert self._roll is not None
        study, sites = self._study, self._sites_needed(task)

        def is_enough(present: Collection[str]) -> bool:
            holders = sum(holder in present for holder in study.holders)
            return len(study.in_order(present)) >= sites and holders >= study.backend.replies_needed(len(study.sites))

        # After one wait in vain, the next ten rounds share a second one, and the rest only look.
        waits = sum(isinstance(error, _AbsentError) for errors in self._failures.values() for error in errors)
        timeout = self._timeout if not waits else self._timeout / 10 if waits <= 10 else 0
        if not is_enough(present := self._roll.call(is_enough, timeout)):
            missing = quoted(name for name in list(study.numbers)[1:] if name not in present)
            raise _AbsentError(f"too few parties: no input from {missing}; start their nodes, or lower min_sites")
        return {site: present[site] for site in study.in_order(present)}

    def _sample(self, task: str, present: dict[str, int]) -> dict[str, RecordDict]:
        """Have the strategy choose its sites, and never fewer than the study needs. Return what it sends each."""
        assert self._roll is not None
        sites = {node: site for site, node in present.items()}
        setting, own = f"min_{task}_nodes", self._least_sample(task)
        setattr(self.strategy, setting, max(own, self._study.min_sites))
        try:
            grid = _View(self._roll.grid, get_node_ids=lambda: list(sites))
            messages = list(getattr(self.strategy, f"configure_{task}")(*self._given, grid))
        finally:
            setattr(self.strategy, setting, own)
        self._roll.message_type = messages[0].metadata.message_type if messages else task
        return {sites[message.metadata.dst_node_id]: message.content for message in messages}

    def _send(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        """Stands in for the grid's `send_and_receive`, which would wait for every node."""
        if self._averaging is not None and self._roll is not None:
            roll = self._roll
            roll.training_timeout = timeout or float("inf")
            roll.records = {roll.names[message.metadata.dst_node_id]: message.content for message in messages}
            for record in roll.records.values():
                del record[RECORD]
            self._averaging.wait()
            return list(roll.replies)
        return []

    def _mean(self, task: str, number: int, replies: Iterable[Message]) -> Mean | None:
        averaging, self._averaging = self._averaging, None
        if averaging is None:
            return None
        tries = 1 + self._retries * (len(self._failures[task]) < _MOST_FAILED_ROUNDS)
        for attempt in range(tries):
            try:
                if attempt:
                    self._ask_again(task, averaging, attempt)
                else:
                    averaging.take(replies)
                mean = averaging.finish()
            except _FAILURES as error:
                if isinstance(error, InconsistentError):
                    raise
                if attempt + 1 == tries or isinstance(error, _AbsentError) or error.code == "budget":
                    self._skip(task, number, error)
                    break
                log.warning("round %d is tried again: %s", number, error)
            else:
                self._forms[task], self._failures[task], self.error_bound = averaging.form, [], mean.error_bound
                return mean
        return None

    def _ask_again(self, task: str, averaging: Averaging, attempt: int) -> None:
        time.sleep(min(_PAUSE_SECONDS * attempt, self._timeout))
        present = self._call_roll(task)
        # A subclass may count its calls, or have reasons for its choice. Flower's own only draws lots.
        if getattr(self.strategy, f"configure_{task}").__module__.startswith("flwr."):
            averaging.contents = self._sample(task, present)
        averaging.ask()
        averaging.wait()

    def _skip(self, task: str, number: int, error: SecureFedError) -> None:
        (failures := self._failures[task]).append(error)
        if task == "train" and not self.contributors and (not self._is_started or len(failures) >= _MOST_FAILED_ROUNDS):
            raise failures[0]
        what = "was skipped, and the last model is kept" if task == "train" else "was not evaluated"
        log.warning(problem := f"round {number} {what}: {error}")
        if self.contributors:  # otherwise the error itself may yet be raised
            warn(problem)


class SecureFedAvg(SecureStrategy):
    """FedAvg in which every site that is there trains in every round. The options are those of `SecureStrategy`."""

    def __init__(
        self,
        study: Study,
        keys: PrivateKeys,
        *,
        train_metrics: Sequence[str] = (),
        evaluate_metrics: Sequence[str] = (),
        weighted_by_key: str = "num-examples",
        timeout: float = 3600,
        grace: float | None = None,
        retries: int = 2,
    ) -> None:
        plain = FedAvg(min_train_nodes=1, min_evaluate_nodes=1, min_available_nodes=1, weighted_by_key=weighted_by_key)
        options: Any = {"train_metrics": train_metrics, "evaluate_metrics": evaluate_metrics}
        super().__init__(plain, study, keys, **options, timeout=timeout, grace=grace, retries=retries)


class _AbsentError(CohortError):
    """The parties that a round needs did not come within the timeout."""


class _View:
    """A grid with some of its methods replaced."""

    def __init__(self, whole: Grid, **methods: Any) -> None:
        vars(self).update(methods, whole=whole)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)
