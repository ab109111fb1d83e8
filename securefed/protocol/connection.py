"""The one primitive: ask every site for a named statistic, and get the sum."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

from securefed import progress
from securefed.errors import MessageError, RefusalError, SecureFedError, quoted
from securefed.privacy.guarantee import PrivacyBudget
from securefed.protocol.coordinator import Coordinator
from securefed.protocol.history import History
from securefed.protocol.released import Budget
from securefed.protocol.study import VALUES, BaseStudy
from securefed.protocol.total import Total


class Transport(Protocol):
    """Moves bytes, and nothing else."""

    def exchange(self, requests: Mapping[str, bytes]) -> Iterable[bytes]:
        """Deliver each party its message, and yield the answers in any order. Leave out who is silent."""


class Connection:
    """Drives a coordinator through the rounds of each sum, over a transport. Every sum is played by this loop."""

    def __init__(self, coordinator: Coordinator, transport: Transport) -> None:
        self.coordinator, self.transport = coordinator, transport
        self._cost = 0.0

    @property
    def study(self) -> BaseStudy:
        return self.coordinator.study

    def sum(
        self,
        like: Any,
        statistic: str = VALUES,
        params: Mapping[str, Any] | None = None,
        weighted: bool = False,
    ) -> Total:
        """Return the sites' total of a statistic whose arrays are shaped `like`."""
        return self.complete(self.coordinator.ask(like, statistic, params, weighted), statistic)

    @property
    def budget(self) -> Budget | None:
        """What is spent and left of the study's `max_sums`. Only a connection with a ledger knows."""
        return None

    @property
    def privacy_budget(self) -> PrivacyBudget | None:
        """What is spent and left in a private study. Without a ledger, only this connection's sums are counted."""
        return PrivacyBudget.of(self.study.privacy, self._cost) if self.study.privacy else None

    @property
    def caveats(self) -> tuple[str, ...]:
        """What a disclosure should say of how this analysis's totals were got."""
        return ()

    def first_asked(self, like: Any, statistic: str, params: Mapping[str, Any]) -> str:
        """Say when an earlier analysis asked this very question, if a ledger knows that one did."""
        return ""

    @property
    def history(self) -> History | None:
        """The coordinator's record of its earlier sums. Only a connection with a ledger has one."""
        return None

    @contextmanager
    def analysis(self) -> Iterator[None]:
        """Mark the sums inside the block as one analysis, and `conclude` it at the end."""
        try:
            yield
        except SecureFedError as error:
            self.conclude(error)
            raise
        self.conclude()

    def conclude(self, error: SecureFedError | None = None) -> None:
        """Mark the end of an analysis, by its result or by an error. The next sum begins another."""

    def complete(self, requests: Mapping[str, bytes], statistic: str) -> Total:
        """Play the remaining rounds of the sum under way."""
        question = self.coordinator.question
        while requests:
            self._play_round(requests, statistic)
            requests = self.coordinator.advance()
        if question and self.study.privacy:
            self._cost += question.cost(self.study)
        return self._with_privacy_budget(self.coordinator.total)

    def _with_privacy_budget(self, total: Total) -> Total:
        if (guarantee := total.disclosure.privacy) is None:
            return total
        guarantee = replace(guarantee, budget=self.privacy_budget)
        return replace(total, disclosure=replace(total.disclosure, privacy=guarantee))

    def _play_round(self, requests: Mapping[str, bytes], statistic: str) -> None:
        def report() -> None:
            if not progress.is_watched():  # listing the parties after each answer would be quadratic
                return
            waiting = self.coordinator.waiting_for
            progress.report(
                f"{statistic}: waiting for {quoted(waiting, 4)}", len(requests) - len(waiting), len(requests)
            )

        refusals = []
        report()
        for answer in self.transport.exchange(requests):
            try:
                self.coordinator.receive(answer)
                report()
            except RefusalError as refusal:
                # The others are still asked, or their offers would be left for the next sum.
                refusals.append(refusal)
            except MessageError as error:
                # A holder that was too slow for one sum must not spoil the next.
                if error.code != "replayed":
                    raise
        if refusals:
            raise refusals[0]
