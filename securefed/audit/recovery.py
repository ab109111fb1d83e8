"""Tries to recover one site's input from a coalition's view, by running the backend's own code on it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from securefed.audit.views import Coalition, Opened, View
from securefed.backends import Integers
from securefed.backends.shamir import Shamir
from securefed.errors import SecureFedError, quoted

_FEWEST_BITS = 40
"""A guess at a shorter input could be right by luck."""


def recoveries(opened: Opened, coalitions: Sequence[Coalition], thorough: bool = False) -> Iterator[str]:
    """Describe each input that one of the coalitions recovers.

    Args:
        thorough: Also look for shares that have been copied into other pieces of the view.
    """
    for coalition in coalitions:
        for job, view in enumerate(opened.seen_by(coalition)):
            for victim, inputs in opened.observed.inputs.items():
                truth = inputs[job]
                if victim in coalition or len(truth) * truth.bits < _FEWEST_BITS:
                    continue
                for how, guess in guesses(view, victim, opened.whole[job] if thorough else None):
                    if guess.to_bytes() == truth.to_bytes():
                        what = "weight" if opened.observed.is_weight(job) else "input"
                        yield f"{quoted(coalition)} recovered the {what} of {victim!r} {how}"
                        break


def guesses(view: View, victim: str, whole: View | None = None) -> Iterator[tuple[str, Integers]]:
    """Yield guesses at one site's input, each with words that say how it was made.

    Args:
        whole: A view of every message. Only the sizes of its shares are used, and those are public.
    """
    held = {holder: shares[victim] for holder, shares in view.shares.items() if victim in shares}
    sent = view.sent_by(victim)
    for name, data in sent.items():
        with suppress(SecureFedError):
            yield f"by reading {name}", Integers.from_bytes(data, view.job.length, view.job.bits)
    for guess in _finish(view, victim, held):
        yield "by finishing the protocol for that site alone", guess
    if view.secret:
        for name, data in sent.items():
            for guess in _finish(replace(view, summands={victim: data}), victim, held):
                yield f"by decrypting {name}", guess
    if whole:
        yield from _with_misplaced_shares(view, victim, held, whole)


def _with_misplaced_shares(
    view: View, victim: str, held: Mapping[str, bytes], whole: View
) -> Iterator[tuple[str, Integers]]:
    """Try the first and the last bytes of each piece as a share that the coalition lacks."""
    for holder, shares in whole.shares.items():
        size = len(shares.get(victim, b""))
        if holder in held or not size:
            continue
        for name, data in view.sent_by(victim).items():
            if len(data) < size:
                continue
            for share in {data[:size], data[-size:]}:
                for guess in _finish(view, victim, {**held, holder: share}):
                    yield f"by taking bytes of {name} as the share for {holder!r}", guess


def _finish(view: View, victim: str, held: Mapping[str, bytes]) -> Iterator[Integers]:
    """Finish the sum as if the victim were the only site, with the victim's shares that the coalition holds."""
    backend, job = view.backend, view.job
    note = {victim: view.notes.get(victim, b"")}
    # A backend may fail in any way on such incomplete data. That only means that this guess came to nothing.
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
