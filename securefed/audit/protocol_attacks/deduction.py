"""Works out every linear combination of the other sites' inputs that a coalition can get from some plays.

All that the coalition holds is read as vectors: shares, replies, the masks that its seeds give, and whatever the
backend's own code finishes from them. Inputs are long and random, so no combination of them is in that span by chance.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.integers import view_of, word_count
from securefed.audit.protocol_attacks.relations import elements_of, own_primes, residues_of
from securefed.audit.protocol_attacks.scripted_sum import ScriptedSum
from securefed.audit.recovery import guesses
from securefed.audit.views import Coalition, View
from securefed.backends import Integers, Job
from securefed.backends.secagg import SecAgg
from securefed.backends.shamir import Shamir
from securefed.crypto.field import Field
from securefed.crypto.stream import SEED_BYTES, apply_masks
from securefed.errors import ProtocolError

_RING = 2**32
_SPARE_POSITIONS = 40
_MOST_SEEDS_IN_A_PART = 8


class Unknown(NamedTuple):
    play: int
    site: str


Combination = dict[Unknown, int]
Reader = Callable[[Job, bytes], Sequence[int]]
Vector = NDArray[Any]


def leak(plays: Sequence[ScriptedSum], coalition: Coalition) -> str | None:
    """Describe what the coalition learns beyond one total of each play, over at least `min_sites` sites."""
    colluders = len(set(coalition) & set(plays[0].study.site_names))
    for combinations in _by_reading(plays, coalition):
        totals: dict[int, Combination] = {}
        for combination in combinations:
            (play, *others), weights = {unknown.play for unknown in combination}, set(combination.values())
            if others or len(weights) > 1 or len(combination) + colluders < plays[play].study.min_sites:
                return _described(combination, len(plays))
            if play in totals:
                return f"both {_described(totals[play], len(plays))} and {_described(combination, len(plays))}"
            totals[play] = combination
    return None


def learned(plays: Sequence[ScriptedSum], coalition: Coalition) -> list[Combination]:
    """Return a basis of the combinations that the coalition learns, modulo a power of two."""
    return next(_by_reading(plays, coalition))


def _by_reading(plays: Sequence[ScriptedSum], coalition: Coalition) -> Iterator[list[Combination]]:
    job, backend = plays[0].job, plays[0].backend
    parts = {part for play in plays for part in _parts(play, coalition)}
    if isinstance(backend, SecAgg):
        parts = _with_shared_seeds(plays, backend, parts)
    inputs = {Unknown(number, site): own for number, play in enumerate(plays) for site, own in play.inputs.items()}
    unknowns = {unknown: own for unknown, own in inputs.items() if unknown.site not in coalition}
    worked_out = [Integers.from_ints([1] * job.length, job.bits), *(inputs[name] for name in inputs.keys() - unknowns)]
    worked_out += {one.to_bytes(): one for play in plays for one in _worked_out(play, coalition)}.values()

    read = (vector for part in parts for vector in _as_integers(job, part))
    known = [_low_words(vector) for vector in [*worked_out, *read]]
    yield _relations(known, {unknown: _low_words(own) for unknown, own in unknowns.items()}, _RING)

    readings: list[tuple[int, Reader]] = []
    if isinstance(backend, Shamir) and backend.packing == 1:
        readings.append((Field.holding(job.bits).primes[0], partial(residues_of, 1)))
    readings += [(prime, partial(elements_of, order)) for prime in own_primes(backend) for order in ("little", "big")]
    for prime, reader in readings:
        elements = [one for part in parts if len(one := reader(job, part)) == job.length and max(one) < prime]
        if not elements:
            continue
        known = [_residues(prime, vector) for vector in [*(one.to_ints() for one in worked_out), *elements]]
        yield _relations(known, {unknown: _residues(prime, own.to_ints()) for unknown, own in unknowns.items()}, prime)


def _parts(play: ScriptedSum, coalition: Coalition) -> Iterator[bytes]:
    """Yield the bytes that the coalition's members sent, or could open."""
    view = _view(play, coalition)
    yield from (*view.summands.values(), *view.notes.values())
    yield from (share for held in view.shares.values() for share in held.values())
    for opening in play.openings:
        yield from _replies(play, view, opening.contributors, opening.summed, opening.replies).values()
        if set(coalition) & {play.study.coordinator.name, *play.study.holders}:
            yield opening.summed
    for site in set(coalition) & set(play.inputs):
        yield from play.pair_seeds_of(site)


def _view(play: ScriptedSum, coalition: Coalition) -> View:
    has_coordinator = play.study.coordinator.name in coalition
    secret = b"".join(play.keys[name].backend_secret for name in coalition)
    view = View(play.backend, play.job, secret=secret, members=coalition)
    for site in play.inputs:
        if has_coordinator or site in coalition:
            view.summands[site], view.notes[site] = play.summands[site], play.notes[site]
    for (dealer, holder), share in play.shares.items():
        has_arrived = has_coordinator or (dealer, holder) in play.relayed
        if dealer in coalition or (holder in coalition and has_arrived):
            view.shares.setdefault(holder, {})[dealer] = share
    return view


def _replies(
    play: ScriptedSum, view: View, contributors: Sequence[str], summed: bytes, received: dict[str, bytes]
) -> dict[str, bytes]:
    """Return the replies that the coalition has received, with those that its members can make."""
    replies = dict(received) if play.study.coordinator.name in view.members else {}
    for holder in set(view.members) & set(play.study.holders):
        shares = {dealer: view.shares.get(holder, {}).get(dealer, b"") for dealer in contributors}
        with suppress(Exception):  # a backend may fail in any way on what no honest party would give it
            replies[holder] = bytes(play.backend.reply(play.job, holder, summed, shares, view.secret))
    return replies


def _worked_out(play: ScriptedSum, coalition: Coalition) -> Iterator[Integers]:
    """Yield what the backend's own code makes of the coalition's view, in every way that it can be put together."""
    view, backend = _view(play, coalition), play.backend
    for site in play.inputs:
        yield from (guess for _, guess in guesses(view, site))
    if play.study.coordinator.name not in coalition:
        return
    received: dict[tuple[tuple[str, ...], bytes], dict[str, bytes]] = {}
    for opening in play.openings:
        received.setdefault((opening.contributors, opening.summed), {}).update(opening.replies)
    for (contributors, summed), honest in received.items():
        replies = _replies(play, view, contributors, summed, honest)
        replies = {holder: replies[holder] for holder in play.study.holders if holder in replies}
        notes = {site: play.notes.get(site, b"") for site in contributors}
        for added in {summed, *play.summands.values()}:
            with suppress(Exception):
                yield backend.finish(play.job, added, notes, replies)


def _with_shared_seeds(plays: Sequence[ScriptedSum], backend: SecAgg, parts: set[bytes]) -> set[bytes]:
    """Replace the shares of seeds, wherever they stand in the parts, by the seeds of which there are enough."""
    needed = backend.replies_needed(len(plays[0].job.sites))
    pieces = {part: {part[at : at + SEED_BYTES] for at in range(0, len(part), SEED_BYTES)} for part in parts}
    held, seeds, all_shares = set[bytes]().union(*pieces.values()), set[bytes](), set[bytes]()
    for play in plays:
        for site in play.inputs:
            dealt = {holder: share for (dealer, holder), share in play.shares.items() if dealer == site}
            with suppress(ProtocolError, LookupError, ValueError):  # a subclass may lay its shares out otherwise
                for seed, shares in backend.seeds_shared(play.job, dealt):
                    all_shares.update(shares)
                    if seed in held or len(held.intersection(shares)) >= needed:
                        seeds.add(seed)
    return seeds | {part for part in parts if not pieces[part] <= all_shares}


def _as_integers(job: Job, data: bytes) -> list[Integers]:
    """Read whole vectors of integers, end to end, or else a few seeds."""
    size = 8 * word_count(job.bits) * job.length
    if len(data) % size == 0:
        return [view_of(data[start : start + size], job.length, job.bits) for start in range(0, len(data), size)]
    if len(data) % SEED_BYTES == 0 and len(data) <= _MOST_SEEDS_IN_A_PART * SEED_BYTES:
        return [_mask(job, data[start : start + SEED_BYTES]) for start in range(0, len(data), SEED_BYTES)]
    return []


def _mask(job: Job, seed: bytes) -> Integers:
    return apply_masks(Integers.zeros(job.length, job.bits), [seed])


def _low_words(integers: Integers) -> Vector:
    return np.asarray(integers.words[0], np.uint32)


def _residues(prime: int, numbers: Sequence[int]) -> Vector:
    return np.array([number % prime for number in numbers], np.uint64 if prime < _RING else object)


def _relations(known: list[Vector], unknowns: dict[Unknown, Vector], modulus: int) -> list[Combination]:
    """Eliminate the known vectors, and then the unknown ones, each of which carries a record of its own making."""
    vectors = np.array([*known, *unknowns.values()])
    length, found, rank = vectors.shape[1], [], 0
    rows = np.hstack([vectors, np.eye(len(vectors), len(unknowns), -len(known), vectors.dtype)])
    for number, row in enumerate(rows):
        invertible = np.flatnonzero(row[:length] % 2 if modulus == _RING else row[:length])
        if len(invertible):
            rank += 1
            _eliminate(rows[number + 1 :], row, invertible[0], modulus)
        elif row[length:].any() and not row[:length].any():
            signed = ((entry + modulus // 2) % modulus - modulus // 2 for entry in row[length:].tolist())
            found.append({unknown: weight for unknown, weight in zip(unknowns, signed, strict=True) if weight})
    if rank > length - _SPARE_POSITIONS:
        raise ProtocolError(f"a coalition holds {rank} vectors, too many to tell a leak from chance")
    return found


def _eliminate(rows: Vector, pivot_row: Vector, column: int, modulus: int) -> None:
    multiples = rows[:, [column]] * pow(int(pivot_row[column]), -1, modulus)
    if modulus == _RING:  # 32-bit words wrap round by themselves
        rows -= multiples * pivot_row
    else:
        rows[:] = (rows + (modulus - multiples % modulus) * pivot_row) % modulus


def _described(combination: Combination, plays: int) -> str:
    def named(unknown: Unknown) -> str:
        return repr(unknown.site) + (f" in sum {unknown.play + 1}" if plays > 1 else "")

    if len(combination) == 1:
        return f"the input of {named(*combination)}"
    if len(set(combination.values())) == 1:
        return "the total of " + ", ".join(map(named, combination))
    return " ".join(f"{weight:+d} × {named(unknown)}" for unknown, weight in combination.items())
