"""What a coalition knows of one sum, and what it can work out from that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from securefed.audit.observing import ObservedSum
from securefed.backends import Backend, Integers, Job
from securefed.backends.shamir import Shamir
from securefed.errors import SecureFedError, quoted
from securefed.federation import messages
from securefed.federation.envelopes import Kind, Mailbox, split
from securefed.federation.study import Study

Coalition = tuple[str, ...]


@dataclass
class View:
    """One job of a sum, as far as a coalition's keys open it."""

    backend: Backend
    job: Job
    summands: dict[str, bytes] = field(default_factory=dict)
    notes: dict[str, bytes] = field(default_factory=dict)
    shares: dict[str, dict[str, bytes]] = field(default_factory=dict)
    """By holder, then by dealer."""
    summed: bytes = b""
    replies: dict[str, bytes] = field(default_factory=dict)
    secret: bytes = b""

    @classmethod
    def opened(cls, observed: ObservedSum, coalition: Coalition) -> list[View]:
        """Open every recorded envelope that is sealed to a member. Return a view of each job."""
        study = observed.study
        keys = [observed.keys[name] for name in coalition if name in observed.keys]  # an absent site saw nothing
        mailboxes = {own.name: Mailbox(study, own) for own in keys}
        secret = b"".join(own.backend_secret for own in keys)
        views = [cls(study.backend, job, secret=secret) for job in observed.jobs]
        envelopes = (envelope for record in observed.transcript for envelope in split(study, record.data, verify=False))
        for envelope in envelopes:
            sender, recipient = envelope.sender, envelope.recipient
            if recipient not in mailboxes or envelope.kind in (Kind.ASK, Kind.REFUSAL):
                continue
            body = mailboxes[recipient].open(envelope, messages.BODIES[envelope.kind])
            for part, view in enumerate(views):
                if isinstance(body, messages.Uploaded):
                    view.summands[sender], view.notes[sender] = body.summands[part], body.notes[part]
                elif isinstance(body, messages.Share):
                    view.shares.setdefault(recipient, {})[sender] = bytes(body.shares[part])
                elif isinstance(body, messages.Collect):
                    view.summed = body.summed[part]
                elif isinstance(body, messages.Reply):
                    view.replies[sender] = bytes(body.replies[part])
        return views

    def protected(self) -> dict[str, bytes]:
        """Return the parts that hide one site's input, by description."""
        parts = {f"the summand of {site!r}": data for site, data in self.summands.items()}
        parts |= {f"the note of {site!r}": data for site, data in self.notes.items()}
        for holder, received in self.shares.items():
            parts |= {f"the share of {dealer!r} for {holder!r}": data for dealer, data in received.items()}
        if self.backend.holders == "sites":
            parts |= {f"the reply of {holder!r}": data for holder, data in self.replies.items()}
        return {name: data for name, data in parts.items() if data}

    def everything(self) -> dict[str, bytes]:
        """Add what the coalition's key decrypts, and the sums."""
        parts = self.protected() | {f"the reply of {holder!r}": data for holder, data in self.replies.items()}
        if self.secret:
            for name, data in {"the sum": self.summed, **self.summands}.items():
                parts[f"the decryption of {name!r}"] = self.backend.decrypted(self.job, data, self.secret)
        return parts | {"the sum of the summands": self.summed}

    def recover(self, victim: str) -> Iterator[Integers]:
        """Yield guesses at a site's input, by finishing the protocol as if that site were the only contributor."""
        backend, job, note = self.backend, self.job, {victim: self.notes.get(victim, b"")}
        held = {holder: received[victim] for holder, received in self.shares.items() if victim in received}
        # A backend may fail in any way on so partial a run; that is a guess that came to nothing.
        with suppress(Exception):
            summed = backend.add(job, None, self.summands.get(victim, b""))
            replies = {
                holder: backend.reply(job, holder, summed, {victim: share}, self.secret)
                for holder, share in held.items()
            }
            if isinstance(backend, Shamir) and len(replies) > backend.packing:
                # Whatever the threshold claims, try the polynomial through the shares at hand.
                with suppress(SecureFedError):
                    yield Shamir(len(replies) - backend.packing + 1, backend.packing).finish(job, summed, note, replies)
            yield backend.finish(job, summed, note, replies)
        for data in (self.summands.get(victim), self.notes.get(victim), self.replies.get(victim), *held.values()):
            with suppress(SecureFedError):
                yield Integers.from_bytes(data or b"", job.length, job.bits)


def safe_coalitions(study: Study) -> list[Coalition]:
    """Return the largest coalitions that should learn no input. Two sites stay out, or the total would tell."""
    sites = study.site_names
    allies = sites[: max(min(len(sites) - 2, study.backend.colluders_withstood(len(sites))), 0)]
    return [(party.name, *allies) for party in (study.coordinator, study.key_holder) if party]


def recoveries(observed: ObservedSum, coalitions: Sequence[Coalition]) -> Iterator[str]:
    """Describe each input that one of the coalitions recovers."""
    for coalition in coalitions:
        views = View.opened(observed, coalition)
        for victim, inputs in observed.inputs.items():
            guesses = (
                (guess, truth) for view, truth in zip(views, inputs, strict=True) for guess in view.recover(victim)
            )
            # A guess at a few bits can be right by luck.
            if victim not in coalition and any(
                len(truth) * truth.bits >= 40 and guess.to_bytes() == truth.to_bytes() for guess, truth in guesses
            ):
                yield f"{quoted(coalition)} recovered the input of {victim!r}"
