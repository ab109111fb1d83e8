"""Recovers one site's input from a view, with the backend's own code."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from securefed.audit.views import Coalition, Opened, View
from securefed.backends import Integers
from securefed.backends.shamir import Shamir
from securefed.errors import SecureFedError, quoted


def recoveries(opened: Opened, coalitions: Sequence[Coalition], thorough: bool = False) -> Iterator[str]:
    """Describe each input that one of the coalitions recovers. To be `thorough` is to look for misplaced shares too."""
    for coalition in coalitions:
        for part, view in enumerate(opened.seen_by(coalition)):
            for victim, inputs in opened.observed.inputs.items():
                # A guess at a few bits can be right by luck.
                if victim in coalition or len(truth := inputs[part]) * truth.bits < 40:
                    continue
                for how, guess in guesses(view, victim, opened.whole[part] if thorough else None):
                    if guess.to_bytes() == truth.to_bytes():
                        what = "weight" if part == 1 and opened.observed.weighted else "input"
                        yield f"{quoted(coalition)} recovered the {what} of {victim!r} {how}"
                        break


def guesses(view: View, victim: str, whole: View | None = None) -> Iterator[tuple[str, Integers]]:
    """Yield guesses at a site's input, and how each was made. Of the `whole` view, only the public sizes are used."""
    held = {holder: shares[victim] for holder, shares in view.shares.items() if victim in shares}
    sent = view.sent_by(victim)
    for name, data in sent.items():
        with suppress(SecureFedError):
            yield f"by reading {name}", Integers.from_bytes(data, view.job.length, view.job.bits)
    yield from (("by finishing the protocol for that site alone", guess) for guess in _finish(view, victim, held))
    for name, data in sent.items() if view.secret else ():
        decrypted = _finish(replace(view, summands={victim: data}), victim, held)
        yield from ((f"by decrypting {name}", guess) for guess in decrypted)
    for holder, shares in whole.shares.items() if whole else ():
        if holder not in held and (size := len(shares.get(victim, b""))):
            for name, data in sent.items():
                for piece in {data[:size], data[-size:]} if len(data) >= size else ():
                    how = f"by taking bytes of {name} as the share for {holder!r}"
                    yield from ((how, guess) for guess in _finish(view, victim, {**held, holder: piece}))


def _finish(view: View, victim: str, held: Mapping[str, bytes]) -> Iterator[Integers]:
    backend, job, note = view.backend, view.job, {victim: view.notes.get(victim, b"")}
    # A backend may fail in any way on so partial a run; that is a guess that came to nothing.
    with suppress(Exception):
        summed = backend.add(job, None, view.summands.get(victim, b""))
        replies = {
            holder: backend.reply(job, holder, summed, {victim: share}, view.secret) for holder, share in held.items()
        }
        if isinstance(backend, Shamir) and len(replies) > backend.packing:
            # Whatever the threshold claims, try the polynomial through the shares at hand.
            with suppress(SecureFedError):
                yield Shamir(len(replies) - backend.packing + 1, backend.packing).finish(job, summed, note, replies)
        yield backend.finish(job, summed, note, replies)
