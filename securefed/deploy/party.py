"""A site or key holder that writes its ledger before every answer, and so survives any restart."""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from securefed.deploy.ledger import Book, Entry, Ledger
from securefed.errors import InputError, quoted
from securefed.federation import messages
from securefed.federation.envelopes import Envelope, Kind, Mailbox
from securefed.federation.holder import Holder, KeyHolder
from securefed.federation.keys import PrivateKeys
from securefed.federation.layout import flatten, size_of
from securefed.federation.messages import Ask, Collect, Question
from securefed.federation.site import Site, Statistic
from securefed.federation.study import Study
from securefed.integers import Buffer


@dataclass(frozen=True, repr=False)
class Data:
    """What a site answers from: functions for named statistics, or values with their weight."""

    statistics: Mapping[str, Statistic] = field(default_factory=dict)
    arrays: Iterable[Any] = ()
    """What the answer is computed from, by which the ledger recognises the same data again."""
    values: Any = None
    weight: Any = None


class Participant:
    """Takes the coordinator's messages as `Site` and `KeyHolder` do. A retry gets the same bytes.

    Args:
        data: For a site; called for each new question.
        confirm: Asked before each upload, with a description of it. False refuses the question.
    """

    def __init__(
        self,
        study: Study,
        keys: PrivateKeys,
        ledger: Ledger,
        data: Callable[[], Data] = Data,
        confirm: Callable[[str], bool] = lambda description: True,
    ) -> None:
        self.study, self.keys, self.name = study, keys, keys.name
        self._mailbox, self._ledger, self._data, self._confirm = Mailbox(study, keys), ledger, data, confirm
        self.last_error: Exception | None = None
        ledger.check(study, keys)

    def receive(self, message: bytes) -> bytes:
        envelope, relayed = self._mailbox.accept(message)
        body = self._mailbox.open(envelope, Ask) if envelope.kind == Kind.ASK else self._mailbox.open(envelope, Collect)
        # The coordinator seals a request anew each time, so a retry is recognised by what it says.
        request = envelope.question + _digest(
            [envelope.sender.encode(), messages.packed(body), *(e.data for e in relayed)]
        )
        self.last_error = None
        with self._ledger.editing(self.study, self.keys) as book:
            if request not in book.kept:
                answer = self._answer(book, message, envelope, body)
                book.kept = {key: kept for key, kept in book.kept.items() if key.startswith(envelope.question)}
                book.kept[request] = answer
            return book.kept[request]

    def _answer(self, book: Book, message: bytes, envelope: Envelope, body: Ask | Collect) -> bytes:
        study, question = self.study, body.question
        entry = Entry(
            "replied", study.hash, question.statistic, size_of(question.layout), self._cohort(body), question.run
        )
        state = book.states.get(study.hash)
        party: Holder
        if self.keys.public == study.key_holder:
            party = KeyHolder(study, self.keys, state=state)
        else:
            party = Site(study, self.keys, state=state, prepare=lambda site: self._prepare(site, book, entry, question))
        answer = party.receive(message)
        if isinstance(party, Site) and envelope.kind == Kind.ASK:
            self.last_error = party.last_error
            entry.event = "uploaded" if party.last_error is None else f"refused ({messages.code_of(party.last_error)})"
        entry.message = hashlib.sha256(answer).digest()
        book.entries.append(entry)
        book.states[study.hash] = party.save()
        return answer

    def _cohort(self, body: Ask | Collect) -> tuple[str, ...]:
        study = self.study
        if isinstance(body, Collect):
            return tuple(sorted(body.contributors))
        everyone = sorted(study.site_names) if study.min_sites == len(study.sites) else []
        # A site that leaves one column out changes the cohort of that column's cells.
        holders = {
            name: [site for site in everyone if name in study.columns[site]]
            for name in study.columns.get(self.name, ())
        }
        return *everyone, *sorted(
            f"{name} at {' + '.join(sites)}" for name, sites in holders.items() if sites != everyone
        )

    def _prepare(self, site: Site, book: Book, entry: Entry, question: Question) -> None:
        """Give the site its data, unless the ledger or the operator forbids this answer."""
        data = self._data()
        arrays = [*data.arrays, *(() if data.values is None else flatten(data.values, question.layout))]
        digests = sorted(_digest([_canonical(array)]) for array in arrays)
        entry.data = hmac.digest(self.keys.identity, b"".join([b"securefed data", *digests]), "sha256")
        for earlier in (earlier for earlier in book.entries if earlier.event == "uploaded"):
            if earlier.run == entry.run and earlier.data != entry.data and data.statistics:
                raise InputError("the table has changed since this analysis began", "data-changed")
            is_repeat = (earlier.statistic, earlier.data) == (entry.statistic, entry.data)
            if is_repeat and not book.may_change_cohort and (earlier.cohort != entry.cohort or not entry.cohort):
                raise InputError(
                    f"{entry.statistic!r} was answered on the same data at {earlier.time} with another cohort "
                    f"({quoted(earlier.cohort) or 'an open one'}); approve a new cohort to allow it",
                    "other-cohort",
                )
        with_whom = quoted(entry.cohort) or f"at least {self.study.min_sites} sites"
        if not self._confirm(f"{entry.numbers:,} numbers of {entry.statistic!r}, to be summed over {with_whom}"):
            raise InputError("the release was declined", "declined")
        site.statistics.update(data.statistics)
        if data.values is not None:
            site.offer(data.values, data.weight)


def _canonical(array: Any) -> bytes:
    """Sorted, so that saving a table in another row order does not make it new data."""
    return np.sort(np.asarray(array, float), axis=None).tobytes()


def _digest(parts: Iterable[Buffer]) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()
