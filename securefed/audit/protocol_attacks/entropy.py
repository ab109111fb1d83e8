"""Looks for randomness that is too scarce: masks that recur in a long vector, and seeds that could be searched."""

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
_MOST_UPLOADS, _SECONDS = 150_000, 3


def check_entropy(long_sum: LongSum, coalitions: Sequence[Coalition]) -> Outcome:
    uploads, leaks = _repeat_uploads(long_sum.federation)
    return outcome_of(
        leaks or _recurring_words(long_sum, coalitions),
        f"{uploads:,} uploads of one value all differed, and no mask recurred among {long_sum}",
    )


def _repeat_uploads(federation: Federation) -> tuple[int, list[str]]:
    """Among n possible uploads, one recurs after about √n. This calls the backend itself, to make many."""
    job, site = federation.study.job(federation.encoding, 1), federation.sites[0]
    # The pairwise seeds stay as they are, as for a restored site that is asked the same question.
    job = replace(job, seed_with=cache(lambda other: new_seed()))
    values, deadline = Integers.from_ints([1], job.bits), time.monotonic() + _SECONDS
    seen: dict[str, set[int]] = {}
    first: dict[str, int] = {}
    varying: dict[str, int] = {}
    for count in range(1, _MOST_UPLOADS + 1):
        upload = federation.backend.upload(job, site, values)
        shares = {f"share for {holder!r}": bytes(share) for holder, share in upload.shares.items() if holder != site}
        for name, data in {"summand": upload.summand, "note": upload.note, **shares}.items():
            if len(data) < 16:
                continue
            number, earlier = int.from_bytes(data[:256]), seen.setdefault(name, set())
            varying[name] = varying.get(name, 0) | number ^ first.setdefault(name, number)
            if number in earlier and len(earlier) > 1 and (name in shares or varying[name].bit_count() >= _LEAST_BITS):
                return count, [f"the {name} of {site!r} recurred after {count:,} uploads, so it can be guessed"]
            earlier.add(number)
        if count >= 30 and time.monotonic() > deadline:
            break
    return count, [
        f"only {bits} bits of the {name} of {site!r} vary, so it can be searched for"
        for name in shares
        if 0 < (bits := varying.get(name, 0).bit_count()) < _LEAST_BITS
    ]


def _recurring_words(long_sum: LongSum, coalitions: Sequence[Coalition]) -> Iterator[str]:
    """If a mask recurs, so do the masked words wherever the values are equal."""
    federation, tried = long_sum.federation, set[str]()
    zeros = np.zeros((len(federation.sites), long_sum.length))
    on_zeros = Repeated(federation, zeros)
    for coalition in coalitions:
        suspects = [name for name in on_zeros(0).pieces(coalition) if name not in tried]
        tried.update(suspects)
        if not (suspects := [name for name in suspects if _recurring(coalition, [name], on_zeros(0))]):
            continue
        moved, honest = zeros.copy(), [number for number, site in enumerate(federation.sites) if site not in coalition]
        steps = np.random.default_rng().integers(2**40, size=(len(honest), long_sum.length)).astype(float)
        moved[honest] = steps - np.roll(steps, 1, axis=0)
        if separates(partial(_recurring, coalition, suspects), Repeated(federation, moved), on_zeros):
            yield f"{quoted(coalition)} see which values are equal: masks recur in {suspects[0]}, among {long_sum}"
            return


def _recurring(coalition: Coalition, names: Sequence[str], opened: Opened) -> int:
    parts = opened.pieces(coalition)
    words = (np.frombuffer(parts[name][1], "<u8", len(parts[name][1]) // 8) for name in names if name in parts)
    return sum(int((np.diff(np.sort(own)) == 0).sum()) for own in words)
