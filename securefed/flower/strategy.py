"""Flower strategies under which the server sees only the weighted mean of the updates, and that survive dropouts."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from securefed.aggregator.in_process import COORDINATOR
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
from securefed.files import PathLike
from securefed.flower import rehearsal, wrapping
from securefed.flower.averaging import Averaging, InconsistentRepliesError, Mean
from securefed.flower.records import RECORD, log
from securefed.flower.reply_layout import ReplyLayout
from securefed.flower.training_transport import TrainingTransport
from securefed.names import listed
from securefed.protocol.coordinator import Coordinator
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.study import VALUES
from securefed.tables.study import Study

_PART_BYTES = 2**28  # large, because each part of a model takes two round trips of tens of seconds
_PAUSE_SECONDS = 0.5
_MOST_FAILED_ROUNDS = 3
_FAILURES = (CohortError, RefusalError, MessageError, ProtocolError, InputError)
_REAL_NODES = (
    "the strategy has no study, so it rehearses, but the nodes are real and take no part in a rehearsal; give the "
    "strategy the study and the coordinator's keys"
)
_SIMULATED_NODES = (
    "the nodes are simulated, and so have none of the study's keys; to rehearse, give the strategy no study and no keys"
)


class SecureStrategy(Strategy):
    """Runs a strategy that needs only the weighted mean, such as FedAvg, FedProx or FedAdam, on secure sums.

    Args:
        study, keys: The study and the coordinator's keys, or their files. Without them the run is only a rehearsal,
            for Flower's simulation engine. Empty text counts as none, so that both can come from the run config.
        train_metrics, evaluate_metrics: The metrics to average; no others leave a node. With no `evaluate_metrics`,
            there is no federated evaluation.
        weighted_by_key: The metric that weights each site. The default is the strategy's.
        timeout: Seconds to wait for the parties without which a round cannot finish.
        grace: Seconds to wait for the other sites once enough have answered. The default is as long as
            the round has taken so far, plus 5 seconds.
        retries: How many times to try a round again before it is skipped.

    Attributes:
        contributors: The sites in each round's mean. A round that was skipped is missing.
        error_bound: The most by which the latest mean differs from the true one, before it is rounded to each dtype.
        is_rehearsal: Whether the strategy was given no study, and so protects nothing.
    """

    def __init__(
        self,
        strategy: Strategy,
        study: Study | PathLike | None = None,
        keys: PrivateKeys | PathLike | None = None,
        *,
        train_metrics: Sequence[str] = (),
        evaluate_metrics: Sequence[str] = (),
        weighted_by_key: str | None = None,
        timeout: float = 3600,
        grace: float | None = None,
        retries: int = 2,
    ) -> None:
        self.strategy = wrapping.check_strategy(strategy)
        self._metrics = {"train": listed(train_metrics), "evaluate": listed(evaluate_metrics)}
        self._weight_key = weighted_by_key or self.strategy.weighted_by_key
        self._timeout = timeout
        self._grace = grace
        self._retries = whole_number("retries", retries, 0)
        self.is_rehearsal = not study and not keys
        if study and keys:
            self._take_study(
                Study.load(study) if isinstance(study, str | os.PathLike) else study,
                PrivateKeys.load(keys) if isinstance(keys, str | os.PathLike) else keys,
            )
        elif not self.is_rehearsal:
            raise StudyError("give the strategy both the study and the coordinator's keys, or neither to rehearse")
        self.error_bound = 0.0
        self._is_started = False
        self._reset()

    def summary(self) -> None:
        self.strategy.summary()

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *arguments: Any, **options: Any) -> Result:
        """Run the training, with the arguments of Flower's `Strategy.start`.

        A round that fails is skipped, and the last model is kept. An error is raised only if no round finishes, or if
        the strategy or the replies can never be averaged.
        """
        self._reset()
        self._is_started = True
        secure_grid: Any = _GridView(grid, send_and_receive=self._send)
        try:
            result = super().start(secure_grid, initial_arrays, *arguments, **options)
        finally:
            self._is_started = False
        task = "train" if self._is_run("train") else "evaluate"
        has_finished_a_round = task in self._layouts
        if self._failures[task] and not has_finished_a_round:
            raise self._failures[task][0]
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._configure("train", server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        mean = self._mean("train", server_round, replies)
        if mean is None:
            return None, None
        self.contributors[server_round] = mean.contributors
        return wrapping.aggregate(self.strategy, "train", server_round, mean)  # type: ignore[no-any-return]

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        # After a skipped round the model is unchanged, and so are the sites' metrics. A second mean of them over fewer
        # sites could be subtracted from the first, and would reveal the missing site's metrics.
        if self._failures["train"] and self.contributors:
            return []
        return self._configure("evaluate", server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        mean = self._mean("evaluate", server_round, replies)
        return None if mean is None else wrapping.aggregate(self.strategy, "evaluate", server_round, mean)

    def _take_study(self, study: Study, keys: PrivateKeys) -> None:
        self._coordinator = Coordinator(study, keys, part_bytes=_PART_BYTES)
        self._study = study
        study.check_allows(VALUES)
        for task in filter(self._is_run, self._metrics):
            self._check_sampling(task)

    def _open_transport(self, grid: Grid) -> TrainingTransport:
        """Return the transport for a new run. A rehearsal first makes a study that suits the strategy's sampling."""
        if not self.is_rehearsal:
            return TrainingTransport(grid, self._study, self._timeout, self._grace)
        sites = rehearsal.count_nodes(grid, self._timeout)
        smallest_sample = min(self._sample_size(task, sites) for task in filter(self._is_run, self._metrics))
        study = rehearsal.study_for(sites, min(max(smallest_sample, rehearsal.LEAST_SITES), sites))
        self._take_study(study, rehearsal.derived_keys(COORDINATOR))
        warn(rehearsal.NOTICE)
        transport = TrainingTransport(grid, study, self._timeout, self._grace)
        transport.in_every_message = {rehearsal.SETTINGS: rehearsal.settings_of(study)}
        return transport

    def _reset(self) -> None:
        self.contributors: dict[int, tuple[str, ...]] = {}
        self._transport: TrainingTransport | None = None
        self._averaging: Averaging | None = None
        self._layouts: dict[str, ReplyLayout] = {}
        self._message_types: dict[str, str] = {}
        """By task, the type of the strategy's latest messages, such as "train" or "train.finetune"."""
        self._greeted_types = {"train", "evaluate"}
        """The types of message that need no further greeting."""
        self._failures: dict[str, list[SecureFedError]] = {"train": [], "evaluate": []}
        """By task, the errors of the rounds that were skipped since the last round that finished."""

    def _is_run(self, task: str) -> bool:
        """Say whether this task is run at all. Evaluation needs at least one metric to average."""
        return bool(getattr(self.strategy, f"fraction_{task}") and (task == "train" or self._metrics[task]))

    def _sites_needed(self, task: str) -> int:
        return int(max(self._study.min_sites, self.strategy.min_available_nodes, self._least_sample(task)))

    def _least_sample(self, task: str) -> int:
        return int(getattr(self.strategy, f"min_{task}_nodes"))

    def _sample_size(self, task: str, sites: int) -> int:
        return max(int(sites * getattr(self.strategy, f"fraction_{task}")), self._least_sample(task))

    def _check_sampling(self, task: str) -> None:
        """Refuse a strategy whose sample of sites can never satisfy the study."""
        sites, least = len(self._study.sites), self._study.min_sites
        needed = self._sites_needed(task)
        if needed > sites:
            raise StudyError(
                f"the strategy waits for {needed} nodes, but the study has only {sites} sites; lower the strategy's "
                f"min_available_nodes and min_{task}_nodes"
            )
        sample = self._sample_size(task, sites)
        if sample < least and not self.is_rehearsal:  # a rehearsal enlarges the sample
            raise StudyError(
                f"the strategy samples {sample} of {sites} sites to {task}, but the study's min_sites is {least}; "
                f"raise fraction_{task}, or agree on a study with a lower min_sites"
            )

    def _configure(self, task: str, number: int, arrays: ArrayRecord, config: ConfigRecord, grid: Any) -> list[Message]:
        """Start a round of training or evaluation. Return the sites' messages, or none if the round is skipped."""
        wrapping.check_callers()
        self._averaging = None
        if not self._is_run(task):
            return []
        grid = grid.whole if isinstance(grid, _GridView) else grid
        if self._transport is None:
            self._transport = self._open_transport(grid)
        self._transport.grid = grid
        self._transport.message_type = self._message_types.get(task, task)
        self._transport.find_message_type = partial(self._find_message_type, task)
        self._round_arguments = number, arrays, config
        try:
            contents = self._sample_sites(task, self._wait_for_sites(task))
            if not contents:
                return []
            settings = self._metrics[task], self._weight_key, self._layouts.get(task)
            averaging = Averaging(self._coordinator, self._transport, task, number, contents, *settings)
            messages = averaging.ask()
        except CohortError as error:
            self._skip(task, number, error)
            return []
        self._averaging = averaging
        return messages

    def _wait_for_sites(self, task: str) -> dict[str, int]:
        """Wait until enough parties are present to finish a round. Return the node of each present site."""
        assert self._transport is not None
        study, sites = self._study, self._sites_needed(task)

        def is_enough(present: Collection[str]) -> bool:
            holders = sum(holder in present for holder in study.holders)
            return len(study.in_order(present)) >= sites and holders >= study.backend.replies_needed(len(study.sites))

        present = self._transport.wait_for_parties(is_enough, self._seconds_to_wait_for_sites())
        if not is_enough(present):
            if self._transport.has_wrong_kind_of_node:
                raise StudyError(_REAL_NODES if self.is_rehearsal else _SIMULATED_NODES)
            missing = quoted(name for name in study.numbers if name not in (*present, study.coordinator.name))
            raise _AbsentError(f"too few parties: no input from {missing}; start their nodes, or lower min_sites")
        return {site: present[site] for site in study.in_order(present)}

    def _seconds_to_wait_for_sites(self) -> float:
        """Shorten the wait when sites stay away, so that a long run does not spend the whole timeout on every round.

        After one timeout, the next ten rounds wait a tenth as long. Later rounds do not wait at all.
        """
        timeouts = sum(isinstance(error, _AbsentError) for errors in self._failures.values() for error in errors)
        if timeouts == 0:
            return self._timeout
        return self._timeout / 10 if timeouts <= 10 else 0

    def _sample_sites(self, task: str, present: dict[str, int]) -> dict[str, RecordDict]:
        """Let the wrapped strategy choose at least `min_sites` of the sites. Return what it would send to each."""
        assert self._transport is not None
        sites = {node: site for site, node in present.items()}
        setting = f"min_{task}_nodes"
        original_minimum = self._least_sample(task)
        setattr(self.strategy, setting, max(original_minimum, self._study.min_sites))
        try:
            grid = _GridView(self._transport.grid, get_node_ids=lambda: list(sites))
            messages = list(getattr(self.strategy, f"configure_{task}")(*self._round_arguments, grid))
        finally:
            setattr(self.strategy, setting, original_minimum)
        by_site = {sites[message.metadata.dst_node_id]: message for message in messages}
        if by_site:
            self._transport.metadata = {site: message.metadata for site, message in by_site.items()}
            self._use_message_type(task, {message.metadata.message_type for message in messages})
        if self._transport.message_type not in self._greeted_types:
            # Each function of a ClientApp may have other mods, so the nodes must show that this one has ours.
            self._transport.greet_all_again()
            present = self._wait_for_sites(task)
            self._greeted_types.add(self._transport.message_type)
        return {site: message.content for site, message in by_site.items() if site in present}

    def _use_message_type(self, task: str, message_types: set[str]) -> None:
        """Address this round's messages to the function of the ClientApp that the strategy names."""
        assert self._transport is not None
        if len(message_types) > 1:
            raise StudyError(
                f"the strategy sends the sites different actions ({quoted(sorted(message_types))}), and so the mean "
                "could show one site's update; send all of them the same"
            )
        (message_type,) = message_types
        self._message_types[task] = self._transport.message_type = message_type

    def _find_message_type(self, task: str) -> str:
        """Return the type of the strategy's messages. If it has made none yet, a copy of it makes some to look at."""
        assert self._transport is not None
        if task not in self._message_types:
            number, arrays, config = self._round_arguments
            grid = _GridView(self._transport.grid, get_node_ids=lambda: list(range(1, len(self._study.sites) + 1)))
            configure = getattr(wrapping.stand_in_for(self.strategy), f"configure_{task}")
            messages = list(configure(number, arrays, ConfigRecord(dict(config)), grid))
            self._message_types[task] = messages[0].metadata.message_type if messages else task
            # The nodes are about to be greeted with that type, in place of the plain one.
            self._greeted_types.discard(task)
            self._greeted_types.add(self._message_types[task])
        return self._message_types[task]

    def _send(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        """Replace the grid's `send_and_receive`, which would wait for every node, with an exchange that does not."""
        transport = self._transport
        if self._averaging is None or transport is None:
            return []
        transport.training_timeout = timeout or float("inf")
        transport.records = {transport.names[message.metadata.dst_node_id]: message.content for message in messages}
        for record in transport.records.values():
            del record[RECORD]  # the transport adds the sealed request itself
        self._averaging.wait()
        return list(transport.replies)

    def _mean(self, task: str, number: int, replies: Iterable[Message]) -> Mean | None:
        """Finish the round's secure sum, and retry if it fails. Return None if the round is skipped."""
        averaging, self._averaging = self._averaging, None
        if averaging is None:
            return None
        keeps_failing = len(self._failures[task]) >= _MOST_FAILED_ROUNDS
        tries = 1 if keeps_failing else 1 + self._retries
        for attempt in range(tries):
            try:
                if attempt:
                    self._ask_again(task, averaging, attempt)
                else:
                    averaging.take(replies)
                mean = averaging.finish()
            except _FAILURES as error:
                if isinstance(error, InconsistentRepliesError):
                    raise
                if attempt + 1 == tries or isinstance(error, _AbsentError) or error.code == "budget":
                    self._skip(task, number, error)
                    break
                log.warning("round %d is tried again: %s", number, error)
            else:
                self._layouts[task] = averaging.layout
                self._failures[task] = []
                self.error_bound = mean.error_bound
                return mean
        return None

    def _ask_again(self, task: str, averaging: Averaging, attempt: int) -> None:
        time.sleep(min(_PAUSE_SECONDS * attempt, self._timeout))
        present = self._wait_for_sites(task)
        # Flower's own strategies sample at random, so they may sample again. A subclass keeps its first choice: it may
        # have reasons for that choice, or count how often it is called.
        if getattr(self.strategy, f"configure_{task}").__module__.startswith("flwr."):
            averaging.contents = self._sample_sites(task, present)
        averaging.ask()
        averaging.wait()

    def _skip(self, task: str, number: int, error: SecureFedError) -> None:
        """Skip a failed round with a warning. If training has never worked, raise its first error instead."""
        failures = self._failures[task]
        failures.append(error)
        # Outside `start`, nothing would raise the error at the end of the run.
        must_give_up = not self._is_started or len(failures) >= _MOST_FAILED_ROUNDS
        if task == "train" and not self.contributors and must_give_up:
            raise failures[0]
        what = "was skipped, and the last model is kept" if task == "train" else "was not evaluated"
        problem = f"round {number} {what}: {error}"
        log.warning(problem)
        if self.contributors:  # before the first finished round, the error itself may still be raised
            warn(problem)


class SecureFedAvg(SecureStrategy):
    """Secure FedAvg in which every connected site trains in every round. The options are those of `SecureStrategy`."""

    def __init__(
        self,
        study: Study | PathLike | None = None,
        keys: PrivateKeys | PathLike | None = None,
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


class _GridView:
    """Stands in for Flower's grid, with some methods replaced. The real grid is `whole`."""

    def __init__(self, whole: Grid, **methods: Any) -> None:
        vars(self).update(methods, whole=whole)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)
