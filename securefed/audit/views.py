"""Works out what a coalition of parties knows of one sum, which cryptographers call its *view*.

A view is made of *pieces*: summands, notes, shares and replies. Each piece is named by a description, such as "the
share of 'site 1' for 'site 2'", so that a finding can say which piece leaked.
"""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, field, replace
from itertools import combinations

from securefed.audit.observing import ObservedSum
from securefed.backends import Backend, Job
from securefed.protocol import messages
from securefed.protocol.envelopes import Kind, split
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.study import BaseStudy

Coalition = tuple[str, ...]
"""The names of some parties that pool all that they know."""

MOST_COALITIONS = 20
_KINDS_WITH_DATA = (Kind.UPLOAD, Kind.SHARE, Kind.COLLECT, Kind.REPLY)


@dataclass
class View:
    """The messages of one job of a sum that a coalition's members sent, or can open."""

    backend: Backend
    job: Job
    summands: dict[str, bytes] = field(default_factory=dict)
    notes: dict[str, bytes] = field(default_factory=dict)
    shares: dict[str, dict[str, bytes]] = field(default_factory=dict)
    """By the holder that received each share, and then by the site that dealt it."""
    summed: bytes = b""
    replies: dict[str, bytes] = field(default_factory=dict)
    secret: bytes = b""
    """The backend's decryption key, if a member of the coalition has it."""
    members: Coalition = ()
    _decrypted: dict[str, bytes] = field(default_factory=dict)

    def protected(self) -> dict[str, bytes]:
        """Return the pieces that depend on a single site's input, and so must hide it."""
        return {name: data for site in self.job.sites for name, data in self.sent_by(site).items()}

    def sent_by(self, site: str) -> dict[str, bytes]:
        """Return the pieces that came from one site."""
        pieces = {
            f"the summand of {site!r}": self.summands.get(site),
            f"the note of {site!r}": self.notes.get(site),
            **{f"the share of {site!r} for {holder!r}": held.get(site) for holder, held in self.shares.items()},
            f"the reply of {site!r}": self.replies.get(site),
        }
        return {name: data for name, data in pieces.items() if data}

    def everything(self) -> dict[str, bytes]:
        """Return all the pieces, with the summed summands and with whatever the coalition's key decrypts."""
        pieces = self.protected() | {f"the reply of {holder!r}": data for holder, data in self.replies.items()}
        others = {site: summand for site, summand in self.summands.items() if site not in self.members}
        ciphertexts = {"the sum": self.summed, **others} if self.secret else {}
        for name, data in ciphertexts.items():
            if name not in self._decrypted:
                self._decrypted[name] = self.backend.decrypted(self.job, data, self.secret)
            pieces[f"the decryption of {name!r}"] = self._decrypted[name]
        pieces["the sum of the summands"] = self.summed
        return {name: data for name, data in pieces.items() if data}


class Opened:
    """One sum with every envelope opened. `whole` holds everything, and `seen_by` gives a coalition's view."""

    def __init__(self, observed: ObservedSum) -> None:
        self.observed = observed
        study = observed.study
        mailboxes = {name: Mailbox(study, keys) for name, keys in observed.keys.items()}
        self.whole = [View(study.backend, job) for job in observed.jobs]
        envelopes = (envelope for record in observed.transcript for envelope in split(study, record.data))
        for envelope in envelopes:
            sender, recipient = envelope.sender, envelope.recipient
            if recipient not in mailboxes or envelope.kind not in _KINDS_WITH_DATA:  # an absent site saw nothing
                continue
            body = mailboxes[recipient].open(envelope, messages.BODIES[envelope.kind])
            for job, view in enumerate(self.whole):
                if isinstance(body, messages.Uploaded):
                    view.summands[sender], view.notes[sender] = bytes(body.summands[job]), body.notes[job]
                elif isinstance(body, messages.Share):
                    view.shares.setdefault(recipient, {})[sender] = bytes(body.shares[job])
                elif isinstance(body, messages.Collect):
                    view.summed = body.summed[job]
                    for dealer in set(body.contributors) - {recipient}:  # an empty share is not sent
                        view.shares.setdefault(recipient, {}).setdefault(dealer, b"")
                elif isinstance(body, messages.Reply):
                    view.replies[sender] = bytes(body.replies[job])

    def seen_by(self, coalition: Coalition) -> list[View]:
        """Return the coalition's view of each job of the sum."""
        keys, study = self.observed.keys, self.observed.study

        def known(pieces: dict[str, bytes], recipient: str = study.coordinator.name) -> dict[str, bytes]:
            return {sender: data for sender, data in pieces.items() if sender in coalition or recipient in coalition}

        return [
            replace(
                view,
                members=coalition,
                summands=known(view.summands),
                notes=known(view.notes),
                shares={holder: known(held, holder) for holder, held in view.shares.items()},
                summed=view.summed if {study.coordinator.name, *study.holders} & set(coalition) else b"",
                replies=known(view.replies),
                secret=b"".join(keys[name].backend_secret for name in coalition if name in keys),
            )
            for view in self.whole
        ]

    def pieces(self, coalition: Coalition) -> dict[str, tuple[Job, bytes]]:
        """Return every piece that the coalition knows, of the sum of values and of any sum of weights."""
        return {
            name + suffix: (view.job, data)
            for view, suffix in zip(self.seen_by(coalition), ("", " in the sum of weights"), strict=False)
            for name, data in view.everything().items()
        }


def safe_coalitions(study: BaseStudy, most: int = MOST_COALITIONS) -> list[Coalition]:
    """Return the largest coalitions that the backend claims to withstand.

    At least two sites stay out of each. If only one did, the coalition could subtract its own inputs from the total.
    """
    sites = study.site_names
    size = max(min(len(sites) - 2, study.backend.colluders_withstood(len(sites))), 0)
    servers = [party.name for party in (study.coordinator, study.key_holder) if party]
    return [(server, *allies) for allies in groups_of(sites, size, most) for server in servers]


def groups_of(sites: tuple[str, ...], size: int, most: int) -> list[Coalition]:
    """Return every group of this many sites. If there are more than `most`, return the first and a fixed sample."""
    if math.comb(len(sites), size) <= most:
        return list(combinations(sites, size))
    generator = random.Random(0)
    sampled = [tuple(sorted(generator.sample(sites, size), key=sites.index)) for _ in range(most - 1)]
    return [sites[:size], *sampled]
