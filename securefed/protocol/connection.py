"""A connection to the sites. It offers the one operation that analyses need: ask for a statistic, and get its sum."""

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
    """Carries messages between the coordinator and the other parties. It never needs to read them."""

    def exchange(self, requests: Mapping[str, bytes]) -> Iterable[bytes]:
        """Deliver each request to its party, and yield the answers in any order. A silent party yields nothing."""


class Connection:
    """Runs whole sums: it sends a coordinator's requests over a transport, round by round, until there is a total."""

    def __init__(self, coordinator: Coordinator, transport: Transport) -> None:
        self.coordinator, self.transport = coordinator, transport
        self._privacy_cost = 0.0

    @property
    def study(self) -> BaseStudy:
        return self.coordinator.study

    def sum(
        self,
        like: Any,
        statistic: str = VALUES,
        params: Mapping[str, Any] | None = None,
        weighted: bool = False,
        *,
        to_parties: Mapping[str, bytes] | None = None,
    ) -> Total:
        """Ask every site for a statistic, and return the total. `Coordinator.ask` explains the arguments."""
        return self.complete(self.coordinator.ask(like, statistic, params, weighted, to_parties=to_parties))

    @property
    def budget(self) -> Budget | None:
        """What is spent and left of the study's `max_sums`. Only a connection with a ledger knows."""
        return None

    @property
    def privacy_budget(self) -> PrivacyBudget | None:
        """What is spent and left in a private study. Without a ledger, only this connection's sums are counted."""
        return PrivacyBudget.of(self.study.privacy, self._privacy_cost) if self.study.privacy else None

    @property
    def caveats(self) -> tuple[str, ...]:
        """Sentences for a result's disclosure on how its totals were obtained, such as by resuming an analysis."""
        return ()

    def first_asked(self, like: Any, statistic: str, params: Mapping[str, Any]) -> str:
        """Return the time at which an earlier analysis asked this very question, or "" if no ledger knows of one."""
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
        """Mark the end of an analysis, whether it succeeded or raised `error`. The next sum begins a new analysis."""

    def complete(self, requests: Mapping[str, bytes]) -> Total:
        """Run the remaining rounds of the sum under way, starting with these requests, and return its total."""
        question = self.coordinator.question
        while requests:
            self._run_round(requests)
            requests = self.coordinator.advance()
        if question and self.study.privacy:
            self._privacy_cost += question.cost(self.study)
        return self._with_privacy_budget(self.coordinator.total)

    def _with_privacy_budget(self, total: Total) -> Total:
        """Add to a private total's disclosure what is left of the privacy budget."""
        guarantee = total.disclosure.privacy
        if guarantee is None:
            return total
        guarantee = replace(guarantee, budget=self.privacy_budget)
        return replace(total, disclosure=replace(total.disclosure, privacy=guarantee))

    def _run_round(self, requests: Mapping[str, bytes]) -> None:
        """Send one round's requests, and give the coordinator every answer that comes back."""

        def report() -> None:
            if not progress.is_watched():  # listing the silent parties after every answer takes quadratic time
                return
            waiting = self.coordinator.waiting_for
            if waiting:
                activity = f"{self.coordinator.activity}: waiting for {quoted(waiting, 4)}"
                progress.report(activity, len(requests) - len(waiting), len(requests))

        refusals = []
        report()
        for answer in self.transport.exchange(requests):
            try:
                self.coordinator.receive(answer)
                report()
            except RefusalError as refusal:
                # The other sites are still asked. Otherwise their offers would be left over for the next sum.
                refusals.append(refusal)
            except MessageError as error:
                # A late answer to an earlier round is dropped, so that one slow holder does not spoil the next sum.
                if error.code != "replayed":
                    raise
        if refusals:
            raise refusals[0]
