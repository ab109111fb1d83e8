"""Puts what the parties in this process did together into whole sums."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.encoding import Encoding
from securefed.arithmetic.nested import flatten
from securefed.backends import Integers, Job
from securefed.errors import quoted
from securefed.names import key
from securefed.protocol.envelopes import Header, Kind
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.question import Question
from securefed.protocol.study import BaseStudy
from securefed.protocol.total import Total
from securefed.protocol.transports.in_memory import RecordedMessage
from securefed.protocol.watching import Answered, Contributed, Event, Finished, watching


@dataclass(frozen=True, repr=False)
class ObservedSum:
    """Everything about one sum, as only an audit may see it."""

    study: BaseStudy
    keys: Mapping[str, PrivateKeys]
    statistic: str
    params: Mapping[str, Any]
    jobs: Sequence[Job]
    inputs: Mapping[str, Sequence[Integers]]
    tables: Mapping[str, Any]
    """For a statistic of tables, the `Table` of the rows that each site used."""
    transcript: Sequence[RecordedMessage]
    total: Total
    asked: Any = None
    """For a statistic of tables, the `Statistic` with its parameters."""
    rows: Mapping[str, Any] = field(default_factory=dict)
    """The `Rows` from which each site computed it."""
    encodings: Sequence[Encoding] = ()
    weighted: bool = False
    parts: Sequence["ObservedSum"] = ()
    """For a long sum: each part's own jobs, inputs and messages."""

    @property
    def coverage(self) -> Any:
        return next(iter(self.rows.values())).coverage

    @property
    def flat_total(self) -> NDArray[np.float64]:
        return _flat(self.total)

    @cached_property
    def weights(self) -> dict[str, float]:
        """Each contributor's weight, or 1."""
        return {
            site: float(self.encodings[1].decode(inputs[1])[0]) if self.weighted else 1.0
            for site, inputs in self.inputs.items()
        }

    @cached_property
    def stacked(self) -> Any:
        """The rows that all sites used, as one DataFrame whose columns are named by `names.key`."""
        import pandas as pd

        frames = [pd.DataFrame(table.values, columns=[*map(key, table.columns)]) for table in self.tables.values()]
        return pd.concat(frames, ignore_index=True)

    def without_weights(self) -> list[Any]:
        """Return what each site would have added to an exact total."""
        return [self.asked.compute(rows.subset(np.ones(len(rows), bool))) for rows in self.rows.values()]

    def computed(self, rows: Any) -> NDArray[np.float64]:
        """Return what the statistic makes of some rows, as one vector."""
        return self.as_vector(self.asked.compute(rows))

    def as_vector(self, values: Any) -> NDArray[np.float64]:
        return np.hstack([np.ravel(array) for array in flatten(values, self.total._layout)]).astype(float)

    def added(self) -> Iterator[tuple[str, NDArray[np.float64]]]:
        """Yield what each site added: its weight times its values."""
        for site in self.inputs:
            vectors = [(vector, [own]) for (vector, _), own in zip(self.total._vectors, self.values(site), strict=True)]
            yield site, _flat(replace(self.total, _vectors=vectors))

    def values(self, site: str) -> list[Integers]:
        """Return a site's integers, without its weight."""
        return [self.inputs[site][0], *self.inputs[site][1 + self.weighted :]]

    @property
    def released(self) -> list[Integers]:
        return [_joined(parts) for _, parts in self.total._vectors]


def _flat(total: Total) -> NDArray[np.float64]:
    return np.concatenate([[], *replace(total, _constants=())._arrays(Encoding.decode, float, 1)])


def _joined(parts: Sequence[Integers]) -> Integers:
    return Integers(np.hstack([part.words for part in parts]), parts[0].bits)


@dataclass
class _Seen:
    keys: dict[str, PrivateKeys] = field(default_factory=dict)
    inputs: dict[str, Sequence[Integers]] = field(default_factory=dict)
    rows: dict[str, Any] = field(default_factory=dict)
    asked: Any = None
    exchanges: list[Answered] = field(default_factory=list)

    @property
    def was_refused(self) -> bool:
        return any(Header.of(one.answer).kind == Kind.REFUSAL for one in self.exchanges)


@contextmanager
def observing(
    observer: Callable[[ObservedSum], None], alone: bool = False, missed: list[str] | None = None
) -> Iterator[None]:
    """Show each finished sum to the observer and, unless it is `alone`, to those outside it.

    `missed` is told of each sum that was not seen whole.
    """
    under_way: dict[bytes, _Seen] = {}
    finished, missed = set[bytes](), [] if missed is None else missed

    def note(event: Event) -> None:
        match event:
            case Contributed():
                parts = under_way.setdefault(event.question.hash(), _Seen())
                parts.inputs[event.site] = event.integers
                if latest := getattr(event.source, "latest", None):
                    parts.asked, parts.rows[event.site] = latest
            case Answered():
                parts = under_way.setdefault(Header.of(event.request).question, _Seen())
                parts.keys[event.keys.name] = event.keys
                parts.exchanges.append(event)
            case Finished() if event.question.hash() not in finished:  # a resumed analysis finishes it again
                asked = [msgspec.structs.replace(event.question, part=part) for part in range(event.question.parts)]
                finished.update(names := [question.hash() for question in asked])
                seen = [under_way.pop(name, _Seen()) for name in names]
                if unseen := [site for site in event.total.contributors if any(site not in s.inputs for s in seen)]:
                    missed.append(
                        f"{quoted(unseen)} answered a sum of {event.question.statistic!r} in another process, or "
                        "before the recording began"
                    )
                else:
                    observer(_whole([_assemble(event, *pair) for pair in zip(asked, seen, strict=True)]))

    try:
        with watching(note, alone):
            yield
    finally:
        missed += [
            f"{quoted(parts.inputs)} answered a sum that did not finish here"
            for name, parts in under_way.items()
            if parts.inputs and name not in finished and not parts.was_refused
        ]


def _assemble(finished: Finished, question: Question, parts: _Seen) -> ObservedSum:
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
            for record in (
                RecordedMessage(hub, one.keys.name, bytes(one.request)),
                RecordedMessage(one.keys.name, hub, one.answer),
            )
        ],
        finished.total,
        parts.asked,
        parts.rows,
        question.encodings(study),
        question.weighted,
    )


def _whole(parts: Sequence[ObservedSum]) -> ObservedSum:
    if len(parts) == 1:
        return parts[0]
    first, inputs = parts[0], {}
    for site, own in first.inputs.items():
        by_job = zip(*(part.inputs[site] for part in parts), strict=True)
        inputs[site] = [own[1] if first.weighted and job == 1 else _joined(each) for job, each in enumerate(by_job)]
    jobs = [replace(job, length=len(vector)) for job, vector in zip(first.jobs, inputs[site], strict=True)]
    transcript = [record for part in parts for record in part.transcript]
    return replace(first, jobs=jobs, inputs=inputs, transcript=transcript, parts=parts)
