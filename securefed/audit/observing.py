"""Watches the parties in this process, and collects all that they did for one sum into an `ObservedSum`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.encoding import Encoding
from securefed.arithmetic.nested import flatten
from securefed.backends import Integers, Job
from securefed.errors import quoted
from securefed.forking import cached_property
from securefed.names import key
from securefed.protocol.envelopes import Header, Kind
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.messages import hash_of_round
from securefed.protocol.question import Question
from securefed.protocol.study import BaseStudy
from securefed.protocol.total import Total
from securefed.protocol.transports.in_memory import RecordedMessage
from securefed.protocol.watching import Answered, Contributed, Event, Finished, watching

_WEIGHT_JOB = 1
"""In a weighted sum, the second job adds up the weights."""


@dataclass(frozen=True, repr=False)
class ObservedSum:
    """Everything about one sum, including every party's keys and inputs, which no real party could see together.

    An attack uses only what its attacker would know. The rest serves to check whether the attack's guess is right.
    """

    study: BaseStudy
    keys: Mapping[str, PrivateKeys]
    statistic: str
    params: Mapping[str, Any]
    jobs: Sequence[Job]
    inputs: Mapping[str, Sequence[Integers]]
    """Each contributor's encoded input, as one vector for each job."""
    tables: Mapping[str, Any]
    """For a statistic of tables, the `Table` of the rows that each site used."""
    transcript: Sequence[RecordedMessage]
    total: Total
    asked: Any = None
    """For a statistic of tables, the `Statistic` with its parameters."""
    rows: Mapping[str, Any] = field(default_factory=dict)
    """For a statistic of tables, the `Rows` from which each site computed its input."""
    encodings: Sequence[Encoding] = ()
    weighted: bool = False
    parts: Sequence["ObservedSum"] = ()
    """If a long vector was summed in several parts, each part with its own jobs, inputs and messages."""
    run: bytes = b""
    preparation: Sequence[RecordedMessage] = ()
    """If the sum was prepared, the messages of all its rounds of preparation. They are not in `transcript`."""
    linked_tables: Mapping[str, Any] = field(default_factory=dict)
    """For a question about linked tables, each site's whole `Table`, with its identifiers."""

    @property
    def coverage(self) -> Any:
        return next(iter(self.rows.values())).coverage

    @property
    def flat_total(self) -> NDArray[np.float64]:
        """The released total as one vector of floats."""
        return _flat(self.total)

    @cached_property
    def weights(self) -> dict[str, float]:
        """Each contributor's weight, or 1."""
        return {
            site: float(self.encodings[_WEIGHT_JOB].decode(inputs[_WEIGHT_JOB])[0]) if self.weighted else 1.0
            for site, inputs in self.inputs.items()
        }

    @cached_property
    def stacked(self) -> Any:
        """The rows that all sites used, as one DataFrame whose columns are named by `names.key`."""
        import pandas as pd

        frames = [pd.DataFrame(table.values, columns=[*map(key, table.columns)]) for table in self.tables.values()]
        return pd.concat(frames, ignore_index=True)

    def without_weights(self) -> list[Any]:
        """Return what each site would have added if the total had not been blurred."""
        return [self.asked.compute(rows.subset(np.ones(len(rows), bool))) for rows in self.rows.values()]

    def computed(self, rows: Any) -> NDArray[np.float64]:
        """Compute the statistic on some rows, and return the result as one vector."""
        return self.as_vector(self.asked.compute(rows))

    def as_vector(self, values: Any) -> NDArray[np.float64]:
        return np.hstack([np.ravel(array) for array in flatten(values, self.total._layout)]).astype(float)

    def added(self) -> Iterator[tuple[str, NDArray[np.float64]]]:
        """Yield each site with the vector that it added to the total: its weight times its values."""
        for site in self.inputs:
            vectors = [(vector, [own]) for (vector, _), own in zip(self.total._vectors, self.values(site), strict=True)]
            yield site, _flat(replace(self.total, _vectors=vectors))

    def values(self, site: str) -> list[Integers]:
        """Return a site's integers, without its weight."""
        return [vector for job, vector in enumerate(self.inputs[site]) if not self.is_weight(job)]

    def is_weight(self, job: int) -> bool:
        """Say whether the job at this position adds up the sites' weights."""
        return self.weighted and job == _WEIGHT_JOB

    @property
    def released(self) -> list[Integers]:
        """The released total as encoded integers, in the same form as `values`."""
        return [_joined(parts) for _, parts in self.total._vectors]


def _flat(total: Total) -> NDArray[np.float64]:
    return np.concatenate([[], *replace(total, _constants=())._arrays(Encoding.decode, float, 1)])


def _joined(parts: Sequence[Integers]) -> Integers:
    return Integers(np.hstack([part.words for part in parts]), parts[0].bits)


@dataclass
class _Seen:
    """What has been seen so far of one question that is under way."""

    keys: dict[str, PrivateKeys] = field(default_factory=dict)
    inputs: dict[str, Sequence[Integers]] = field(default_factory=dict)
    rows: dict[str, Any] = field(default_factory=dict)
    asked: Any = None
    linked_tables: dict[str, Any] = field(default_factory=dict)
    exchanges: list[Answered] = field(default_factory=list)

    @property
    def was_refused(self) -> bool:
        return any(Header.of(one.answer).kind == Kind.REFUSAL for one in self.exchanges)


class _Collector:
    """Gathers the events of each sum, and shows the sum to an observer once the coordinator has finished it."""

    def __init__(self, observer: Callable[[ObservedSum], None], missed: list[str]) -> None:
        self._observer = observer
        self._missed = missed
        self._under_way: dict[bytes, _Seen] = {}
        self._finished: set[bytes] = set()

    def note(self, event: Event) -> None:
        match event:
            case Contributed():
                seen = self._under_way.setdefault(event.question.hash(), _Seen())
                seen.inputs[event.site] = event.integers
                if latest := getattr(event.source, "latest", None):
                    seen.asked, seen.rows[event.site] = latest
                table = getattr(event.source, "table", None)
                if getattr(table, "link_keys", None) is not None:
                    seen.linked_tables[event.site] = table
            case Answered():
                seen = self._under_way.setdefault(Header.of(event.request).question, _Seen())
                seen.keys[event.keys.name] = event.keys
                seen.exchanges.append(event)
            case Finished() if event.question.hash() not in self._finished:  # a resumed analysis finishes it again
                self._finish(event)

    def report_unfinished(self) -> None:
        for question_hash, seen in self._under_way.items():
            if seen.inputs and question_hash not in self._finished and not seen.was_refused:
                self._missed.append(f"{quoted(seen.inputs)} answered a sum that did not finish in this process")

    def _finish(self, event: Finished) -> None:
        questions = [msgspec.structs.replace(event.question, part=part) for part in range(event.question.parts)]
        hashes = [question.hash() for question in questions]
        self._finished.update(hashes)
        parts = [self._under_way.pop(question_hash, _Seen()) for question_hash in hashes]
        unseen = [site for site in event.total.contributors if any(site not in seen.inputs for seen in parts)]
        if unseen:
            self._missed.append(
                f"{quoted(unseen)} answered a sum of {event.question.statistic!r} in another process, or before the "
                "recording began"
            )
            return
        assembled = [_assemble(event, question, seen) for question, seen in zip(questions, parts, strict=True)]
        observed = _whole(assembled)
        if event.study.is_prepared(event.question.statistic):
            rounds = self._take_rounds(questions[0])
            if not rounds or any(len(seen.keys) < len(event.study.parties) - 1 for seen in rounds):
                self._missed.append(
                    f"some party prepared a sum of {event.question.statistic!r} in another process, or before the "
                    "recording began"
                )
                return
            exchanges = [exchange for seen in rounds for exchange in seen.exchanges]
            keys = {**observed.keys, **rounds[0].keys}
            observed = replace(observed, keys=keys, preparation=_transcript(event.keys.name, exchanges))
        self._observer(observed)

    def _take_rounds(self, question: Question) -> list[_Seen]:
        """Return the question's rounds of preparation, from round 0 up to the first that was not seen."""
        rounds: list[_Seen] = []
        while seen := self._under_way.pop(hash_of_round(question, len(rounds)), None):
            rounds.append(seen)
        return rounds


@contextmanager
def observing(
    observer: Callable[[ObservedSum], None], alone: bool = False, missed: list[str] | None = None
) -> Iterator[None]:
    """Call `observer` with each sum that finishes inside the `with` block.

    Args:
        alone: Hide these sums from any outer `observing` block, as the audit does with the sums that it makes itself.
        missed: Gets one sentence for each sum that was only partly seen.
    """
    collector = _Collector(observer, [] if missed is None else missed)
    try:
        with watching(collector.note, alone):
            yield
    finally:
        collector.report_unfinished()


def _transcript(coordinator: str, exchanges: Sequence[Answered]) -> list[RecordedMessage]:
    transcript = []
    for exchange in exchanges:
        transcript.append(RecordedMessage(coordinator, exchange.keys.name, bytes(exchange.request)))
        transcript.append(RecordedMessage(exchange.keys.name, coordinator, exchange.answer))
    return transcript


def _assemble(finished: Finished, question: Question, seen: _Seen) -> ObservedSum:
    study = finished.study
    coordinator = finished.keys.name
    return ObservedSum(
        study=study,
        keys={coordinator: finished.keys} | seen.keys,
        statistic=question.statistic,
        params=question.params,
        jobs=question.jobs(study),
        inputs={site: seen.inputs[site] for site in finished.total.contributors},
        tables={site: rows.table for site, rows in seen.rows.items()},
        transcript=_transcript(coordinator, seen.exchanges),
        total=finished.total,
        asked=seen.asked,
        rows=seen.rows,
        encodings=question.encodings(study),
        weighted=question.weighted,
        run=question.run,
        linked_tables=seen.linked_tables,
    )


def _whole(parts: Sequence[ObservedSum]) -> ObservedSum:
    """Join the parts of a long sum end to end. The weight is taken from the first part."""
    first = parts[0]
    if len(parts) == 1:
        return first
    inputs: dict[str, list[Integers]] = {}
    for site in first.inputs:
        inputs[site] = []
        for job, vectors in enumerate(zip(*(part.inputs[site] for part in parts), strict=True)):
            inputs[site].append(vectors[0] if first.is_weight(job) else _joined(vectors))
    any_input = next(iter(inputs.values()))
    jobs = [replace(job, length=len(vector)) for job, vector in zip(first.jobs, any_input, strict=True)]
    transcript = [record for part in parts for record in part.transcript]
    return replace(first, jobs=jobs, inputs=inputs, transcript=transcript, parts=parts)
