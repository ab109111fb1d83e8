"""Looks for too little randomness: masks that recur in a long vector, and seeds short enough to be searched."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from securefed.audit.findings import Outcome, outcome_of
from securefed.audit.protocol_attacks.distinguisher import LongSum
from securefed.audit.protocol_attacks.federation import Federation
from securefed.audit.protocol_attacks.games import Repeated, separates
from securefed.audit.views import Coalition, Opened
from securefed.backends import Integers
from securefed.crypto.stream import new_seed
from securefed.errors import quoted

_LEAST_BITS = 80
"""If fewer bits of a share ever vary, an attacker could try all its values."""
_MOST_UPLOADS = 150_000
_MOST_SECONDS = 3


def check_entropy(long_sum: LongSum, coalitions: Sequence[Coalition]) -> Outcome:
    uploads, leaks = _repeat_uploads(long_sum.federation)
    return outcome_of(
        leaks or _recurring_words(long_sum, coalitions),
        f"{uploads:,} uploads of one value all differed, and no mask recurred among {long_sum}",
    )


def _repeat_uploads(federation: Federation) -> tuple[int, list[str]]:
    """Upload one value many times, and look for repeats. Return the number of uploads, and any leaks.

    If there are only n possible uploads, one recurs after about √n. To make enough, this calls the backend directly.
    """
    job = federation.study.job(federation.encoding, 1)
    site = federation.sites[0]
    # The pairwise seeds stay as they are, as for a restored site that is asked the same question.
    job = replace(job, seed_with=cache(lambda other: new_seed()))
    values = Integers.from_ints([1], job.bits)
    deadline = time.monotonic() + _MOST_SECONDS
    seen: dict[str, set[int]] = {}
    first: dict[str, int] = {}
    varying: dict[str, int] = {}  # for each piece, a mask of the bits that have ever changed
    for count in range(1, _MOST_UPLOADS + 1):
        upload = federation.backend.upload(job, site, values)
        shares = {f"share for {holder!r}": bytes(share) for holder, share in upload.shares.items() if holder != site}
        for name, data in {"summand": upload.summand, "note": upload.note, **shares}.items():
            if len(data) < 16:
                continue
            number = int.from_bytes(data[:256])
            earlier = seen.setdefault(name, set())
            varying[name] = varying.get(name, 0) | (number ^ first.setdefault(name, number))
            if number in earlier and len(earlier) > 1 and (name in shares or varying[name].bit_count() >= _LEAST_BITS):
                return count, [f"the {name} of {site!r} recurred after {count:,} uploads, so it can be guessed"]
            earlier.add(number)
        if count >= 30 and time.monotonic() > deadline:
            break
    leaks = []
    for name in shares:
        bits = varying.get(name, 0).bit_count()
        if 0 < bits < _LEAST_BITS:
            leaks.append(f"only {bits} bits of the {name} of {site!r} vary, so an attacker could try every value")
    return count, leaks


def _recurring_words(long_sum: LongSum, coalitions: Sequence[Coalition]) -> Iterator[str]:
    """Look for masks that recur along a vector, by comparing a sum of zeros with a sum of random values.

    If a mask recurs, then the masked words are equal wherever the values are, so zeros give more equal words.
    """
    federation = long_sum.federation
    tried: set[str] = set()
    zeros = np.zeros((len(federation.sites), long_sum.length))
    on_zeros = Repeated(federation, zeros)
    for coalition in coalitions:
        untried = [name for name in on_zeros(0).pieces(coalition) if name not in tried]
        tried.update(untried)
        suspects = [name for name in untried if _recurring(coalition, [name], on_zeros(0))]
        if not suspects:
            continue
        moved = zeros.copy()
        honest = [number for number, site in enumerate(federation.sites) if site not in coalition]
        # Random inputs whose total is still 0.
        steps = np.random.default_rng().integers(2**40, size=(len(honest), long_sum.length)).astype(float)
        moved[honest] = steps - np.roll(steps, 1, axis=0)
        if separates(partial(_recurring, coalition, suspects), Repeated(federation, moved), on_zeros):
            yield f"{quoted(coalition)} see which values are equal: masks recur in {suspects[0]}, among {long_sum}"
            return


def _recurring(coalition: Coalition, names: Sequence[str], opened: Opened) -> int:
    """Count the 64-bit words of these pieces that repeat an earlier word of the same piece."""
    pieces = opened.pieces(coalition)
    words = (np.frombuffer(pieces[name][1], "<u8", len(pieces[name][1]) // 8) for name in names if name in pieces)
    return sum(int((np.diff(np.sort(own)) == 0).sum()) for own in words)
