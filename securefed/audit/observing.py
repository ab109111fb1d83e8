"""Puts what the parties in this process did together into whole sums."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from securefed.backends import Integers, Job
from securefed.federation.envelopes import Header
from securefed.federation.keys import PrivateKeys
from securefed.federation.messages import Question
from securefed.federation.study import Study
from securefed.federation.total import Total
from securefed.federation.watching import Answered, Contributed, Event, Finished, watching
from securefed.transports.memory import Record


@dataclass(frozen=True, repr=False)
class ObservedSum:
    """Everything about one sum, as only an audit may see it."""

    study: Study
    keys: Mapping[str, PrivateKeys]
    statistic: str
    params: Mapping[str, Any]
    jobs: Sequence[Job]
    inputs: Mapping[str, Sequence[Integers]]
    tables: Mapping[str, Any]
    """For a statistic of tables, the `Table` of the rows that each site used."""
    transcript: Sequence[Record]
    total: Total
    asked: Any = None
    """For a statistic of tables, the `Statistic` with its parameters."""
    rows: Mapping[str, Any] = field(default_factory=dict)
    """The `Rows` from which each site computed it."""

    @property
    def coverage(self) -> Any:
        return next(iter(self.rows.values())).coverage

    @property
    def value(self) -> Any:
        """The statistic's total, without the count of sites that withheld rows."""
        return self.total.value


@dataclass
class _Parts:
    keys: dict[str, PrivateKeys] = field(default_factory=dict)
    inputs: dict[str, Sequence[Integers]] = field(default_factory=dict)
    rows: dict[str, Any] = field(default_factory=dict)
    asked: Any = None
    exchanges: list[Answered] = field(default_factory=list)


@contextmanager
def observing(observer: Callable[[ObservedSum], None], alone: bool = False) -> Iterator[None]:
    """Show each finished sum to the observer and, unless it is `alone`, to those outside it."""
    under_way: dict[bytes, _Parts] = {}

    def note(event: Event) -> None:
        match event:
            case Contributed():
                parts = under_way.setdefault(event.question.hash(), _Parts())
                parts.inputs[event.site] = event.integers
                if latest := getattr(event.source, "latest", None):
                    parts.asked, parts.rows[event.site] = latest
            case Answered():
                parts = under_way.setdefault(Header.of(event.request).question, _Parts())
                parts.keys[event.keys.name] = event.keys
                parts.exchanges.append(event)
            case Finished():
                parts = under_way.pop(event.question.hash(), _Parts())
                if set(event.total.contributors) <= set(parts.inputs):
                    observer(_assemble(event, event.question, parts))

    with watching(note, alone):
        yield


def _assemble(finished: Finished, question: Question, parts: _Parts) -> ObservedSum:
    study, hub = finished.study, finished.keys.name
    return ObservedSum(
        study,
        {hub: finished.keys} | parts.keys,
        question.statistic,
        question.params,
        question.jobs(study),
        {site: parts.inputs[site] for site in finished.total.contributors},
        {site: rows.table for site, rows in parts.rows.items()},
        [
            record
            for one in parts.exchanges
            for record in (Record(hub, one.keys.name, bytes(one.request)), Record(one.keys.name, hub, one.answer))
        ],
        finished.total,
        parts.asked,
        parts.rows,
    )
