"""A coordinator that the audit scripts, and that may break the protocol, against the real sites and holders."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from securefed.arithmetic.nested import ArrayLayout
from securefed.audit.protocol_attacks.federation import BOUND, Federation
from securefed.backends import Integers
from securefed.errors import SecureFedError
from securefed.protocol import confirmations
from securefed.protocol.envelopes import Body, Envelope, Kind, split
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Ask, Collect, Confirm, Confirmed, Reply, Share, Uploaded
from securefed.protocol.question import Question
from securefed.protocol.study import VALUES
from securefed.protocol.watching import watching

Names = tuple[str, ...]


@dataclass
class Opening:
    """One attempt to open a total: the list of contributors, the summed summands, and the holders' replies."""

    contributors: Names
    summed: bytes
    replies: dict[str, bytes] = field(default_factory=dict)


class ScriptedSum:
    """One sum in which the audit acts as the coordinator, step by step, and may break the protocol.

    It can send any request to any party, and keeps all that was sent. If a party refuses, the sum goes on without it.

    Args:
        colluders: Sites that confirm any list which the coordinator asks them to.
        question: The question of an earlier sum, to ask again with new inputs.
        invited: The sites that the question names, if not all.
    """

    def __init__(
        self, federation: Federation, colluders: Names = (), question: Question | None = None, invited: Names = ()
    ) -> None:
        self.study = federation.study
        self.colluders = colluders
        self._parties = federation.rehearsal.transport.parties
        self._mailboxes = {name: Mailbox(self.study, keys) for name, keys in federation.keys.items()}
        self._coordinator = self._mailboxes[self.study.coordinator.name]
        self._sites = federation.rehearsal.sites
        self.keys = federation.keys
        length = 100 + 8 * len(self._sites) ** 2  # well over the number of vectors that a coalition can hold
        self.question = question or Question(
            os.urandom(16), 1, VALUES, {}, ArrayLayout((length,)), False, os.urandom(16), invited
        )
        self.backend = self.study.backend
        self.job = self.question.jobs(self.study)[0]
        self.inputs: dict[str, Integers] = {}
        self.summands: dict[str, bytes] = {}
        self.notes: dict[str, bytes] = {}
        self.shares: dict[tuple[str, str], bytes] = {}
        """Each share by its dealer and holder, including the share that a dealer keeps for itself."""
        self.relayed: set[tuple[str, str]] = set()
        self.openings: list[Opening] = []
        self._sealed: dict[tuple[str, str], bytes] = {}
        self._stamps: dict[str, bytes] = {}
        self._confirmations: dict[Names, dict[str, bytes]] = {}

    def ask(self, sites: Iterable[str]) -> None:
        """Have each site offer random values, and take its upload."""
        for site in sites:
            values = np.random.default_rng().integers(-BOUND, BOUND, self.job.length)
            self._sites[site].offer(values)
            answer = self._send(site, Ask(self.question))
            self._sites[site].withdraw()
            if not answer or answer[0].kind != Kind.UPLOAD:
                continue
            first, *shares = answer
            upload = self._coordinator.open(first, Uploaded)
            self.inputs[site] = Integers.from_ints(values.tolist(), self.job.bits)
            self.summands[site] = bytes(upload.summands[0])
            self.notes[site] = upload.notes[0]
            self._stamps[site] = first.stamp
            for kept in self._sites[site]._state.runs[self.question.run].own_shares:
                self.shares[site, site] = bytes(kept)
            for share in shares:
                self._sealed[site, share.recipient] = bytes(share.data)
                self.shares[site, share.recipient] = bytes(self._mailboxes[site].open(share, Share).shares[0])

    def confirm(self, holders: Iterable[str], contributors: Names) -> None:
        """Ask holders to confirm a list of contributors. A colluder confirms whatever it is given."""
        gathered = self._confirmations.setdefault(contributors, {})
        for holder in holders:
            if holder in self.colluders:
                gathered[holder] = confirmations.confirm(self._mailboxes[holder], self.question.run, contributors)
            elif answer := self._send(holder, Confirm(self.question, contributors)):
                gathered[holder] = self._coordinator.open(answer[0], Confirmed).tags

    def collect(
        self,
        holders: Iterable[str],
        contributors: Names,
        summands_of: Sequence[str] | None = None,
        shares_of: Sequence[str] | None = None,
        other_shares: Mapping[tuple[str, str], bytes] | None = None,
    ) -> None:
        """Tell the holders a list of contributors, and collect their replies.

        Args:
            summands_of: The sites whose summands are added. An honest coordinator adds the contributors'.
            shares_of: The sites whose shares are relayed. An honest coordinator relays the contributors'.
            other_shares: Sealed shares to relay in place of this sum's, by dealer and holder.
        """
        opening = Opening(contributors, self.added(contributors if summands_of is None else summands_of))
        self.openings.append(opening)
        sealed = self._sealed | dict(other_shares or {})
        # Confirmations of other lists fill in for those that are missing.
        gathered = {name: tags for some in self._confirmations.values() for name, tags in some.items()}
        gathered |= self._confirmations.get(contributors, {})
        for holder in holders:
            routes = [(dealer, holder) for dealer in (contributors if shares_of is None else shares_of)]
            self.relayed.update(routes)
            tags = confirmations.tags_for(self.study, holder, gathered)
            request = Collect(self.question, contributors, [opening.summed], self._stamps.get(holder, b""), tags)
            if answer := self._send(holder, request, [sealed[route] for route in routes if route in sealed]):
                opening.replies[holder] = bytes(self._coordinator.open(answer[0], Reply).replies[0])

    def open(self, contributors: Names, confirming: Sequence[str], replying: Sequence[str]) -> None:
        """Go on from the uploads as an honest coordinator would, with these holders still there at each step."""
        if confirmations.is_confirmation_needed(self.study, self.question, contributors):
            self.confirm(confirming, contributors)
        self.collect(replying, contributors)

    def added(self, sites: Iterable[str]) -> bytes:
        """Return the sum of these sites' summands, which is still masked or encrypted."""
        summed = None
        for site in sites:
            if site in self.summands:
                summed = self.backend.add(self.job, summed, self.summands[site])
        return bytes(summed or b"")

    def sealed_shares_of(self, dealer: str) -> dict[tuple[str, str], bytes]:
        return {route: sealed for route, sealed in self._sealed.items() if route[0] == dealer}

    def pair_seeds_of(self, site: str) -> list[bytes]:
        """Return the seeds of the masks that a site shares with its partners, as that site knows them."""
        seed_with = self._sites[site]._seeded(self.job, self.question.hash(), 0).seed_with
        return [seed_with(other) for other in self.backend.partners(self.job, site)] if seed_with else []

    def _send(self, party: str, request: Body, relayed: Sequence[bytes] = ()) -> list[Envelope]:
        message = self._coordinator.write(party, self.question.hash(), request, relayed)
        with watching(lambda event: None, alone=True), suppress(SecureFedError):
            return split(self.study, self._parties[party].receive(message))
        return []
