"""Works out every linear combination of the honest sites' inputs that a coalition can compute from some sums.

All that the coalition holds is read as vectors: shares, replies, the masks that its seeds give, and whatever the
backend's own code finishes from them. Gaussian elimination then finds which combinations of the true inputs lie in the
span of those vectors. Inputs are long and random, so no combination lies there by chance.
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
"""Masked integers are compared by their lowest 32 bits, where a relation modulo a larger power of two holds too."""
_SPARE_POSITIONS = 40
"""Vectors must be this much longer than their rank, or a relation among them might hold by chance."""
_MOST_SEEDS_IN_A_PIECE = 8


class Unknown(NamedTuple):
    """One honest site's input to one of the sums."""

    sum_number: int
    site: str


Combination = dict[Unknown, int]
"""A linear combination of inputs, as the multiple of each."""
Reader = Callable[[Job, bytes], Sequence[int]]
Vector = NDArray[Any]


def leak(sums: Sequence[ScriptedSum], coalition: Coalition) -> str | None:
    """Describe what the coalition learns that it should not, or return None.

    It may learn one plain total from each sum, if that total covers at least `min_sites` sites with its own.
    """
    colluders = len(set(coalition) & set(sums[0].study.site_names))
    for combinations in _by_modulus(sums, coalition):
        totals: dict[int, Combination] = {}
        for combination in combinations:
            number, *other_sums = {unknown.sum_number for unknown in combination}
            is_plain_total = not other_sums and len(set(combination.values())) == 1
            if not is_plain_total or len(combination) + colluders < sums[number].study.min_sites:
                return _described(combination, len(sums))
            if number in totals:
                return f"both {_described(totals[number], len(sums))} and {_described(combination, len(sums))}"
            totals[number] = combination
    return None


def learned(sums: Sequence[ScriptedSum], coalition: Coalition) -> list[Combination]:
    """Return a basis of the combinations that the coalition learns, modulo a power of two."""
    return next(_by_modulus(sums, coalition))


def _by_modulus(sums: Sequence[ScriptedSum], coalition: Coalition) -> Iterator[list[Combination]]:
    """Yield a basis of what the coalition learns: modulo a power of two, then modulo each of the backend's primes."""
    job, backend = sums[0].job, sums[0].backend
    pieces = {piece for scripted in sums for piece in _pieces(scripted, coalition)}
    if isinstance(backend, SecAgg):
        pieces = _with_shared_seeds(sums, backend, pieces)
    inputs = {
        Unknown(number, site): own for number, scripted in enumerate(sums) for site, own in scripted.inputs.items()
    }
    unknowns = {unknown: own for unknown, own in inputs.items() if unknown.site not in coalition}
    worked_out = [Integers.from_ints([1] * job.length, job.bits), *(inputs[name] for name in inputs.keys() - unknowns)]
    distinct = {vector.to_bytes(): vector for scripted in sums for vector in _worked_out(scripted, coalition)}
    worked_out += distinct.values()

    read = (vector for piece in pieces for vector in _as_integers(job, piece))
    known = [_low_words(vector) for vector in [*worked_out, *read]]
    yield _relations(known, {unknown: _low_words(own) for unknown, own in unknowns.items()}, _RING)

    readings: list[tuple[int, Reader]] = []
    if isinstance(backend, Shamir) and backend.packing == 1:
        readings.append((Field.holding(job.bits).primes[0], partial(residues_of, 1)))
    readings += [(prime, partial(elements_of, order)) for prime in own_primes(backend) for order in ("little", "big")]
    for prime, reader in readings:
        as_numbers = (reader(job, piece) for piece in pieces)
        elements = [numbers for numbers in as_numbers if len(numbers) == job.length and max(numbers) < prime]
        if not elements:
            continue
        known = [_residues(prime, vector) for vector in [*(integers.to_ints() for integers in worked_out), *elements]]
        yield _relations(known, {unknown: _residues(prime, own.to_ints()) for unknown, own in unknowns.items()}, prime)


def _pieces(scripted: ScriptedSum, coalition: Coalition) -> Iterator[bytes]:
    """Yield the bytes that the coalition's members sent, or could open."""
    view = _view(scripted, coalition)
    yield from (*view.summands.values(), *view.notes.values())
    yield from (share for held in view.shares.values() for share in held.values())
    for opening in scripted.openings:
        yield from _replies(scripted, view, opening.contributors, opening.summed, opening.replies).values()
        if set(coalition) & {scripted.study.coordinator.name, *scripted.study.holders}:
            yield opening.summed
    for site in set(coalition) & set(scripted.inputs):
        yield from scripted.pair_seeds_of(site)


def _view(scripted: ScriptedSum, coalition: Coalition) -> View:
    has_coordinator = scripted.study.coordinator.name in coalition
    secret = b"".join(scripted.keys[name].backend_secret for name in coalition)
    view = View(scripted.backend, scripted.job, secret=secret, members=coalition)
    for site in scripted.inputs:
        if has_coordinator or site in coalition:
            view.summands[site], view.notes[site] = scripted.summands[site], scripted.notes[site]
    for (dealer, holder), share in scripted.shares.items():
        has_arrived = has_coordinator or (dealer, holder) in scripted.relayed
        if dealer in coalition or (holder in coalition and has_arrived):
            view.shares.setdefault(holder, {})[dealer] = share
    return view


def _replies(
    scripted: ScriptedSum, view: View, contributors: Sequence[str], summed: bytes, received: dict[str, bytes]
) -> dict[str, bytes]:
    """Return the replies that the coalition has received, with those that its members can make."""
    replies = dict(received) if scripted.study.coordinator.name in view.members else {}
    for holder in set(view.members) & set(scripted.study.holders):
        shares = {dealer: view.shares.get(holder, {}).get(dealer, b"") for dealer in contributors}
        with suppress(Exception):  # a backend may fail in any way on what no honest party would give it
            replies[holder] = bytes(scripted.backend.reply(scripted.job, holder, summed, shares, view.secret))
    return replies


def _worked_out(scripted: ScriptedSum, coalition: Coalition) -> Iterator[Integers]:
    """Yield what the backend's own code makes of the coalition's view, in every way that it can be put together."""
    view, backend = _view(scripted, coalition), scripted.backend
    for site in scripted.inputs:
        yield from (guess for _, guess in guesses(view, site))
    if scripted.study.coordinator.name not in coalition:
        return
    received: dict[tuple[tuple[str, ...], bytes], dict[str, bytes]] = {}
    for opening in scripted.openings:
        received.setdefault((opening.contributors, opening.summed), {}).update(opening.replies)
    for (contributors, summed), honest in received.items():
        replies = _replies(scripted, view, contributors, summed, honest)
        replies = {holder: replies[holder] for holder in scripted.study.holders if holder in replies}
        notes = {site: scripted.notes.get(site, b"") for site in contributors}
        for added in {summed, *scripted.summands.values()}:
            with suppress(Exception):
                yield backend.finish(scripted.job, added, notes, replies)


def _with_shared_seeds(sums: Sequence[ScriptedSum], backend: SecAgg, pieces: set[bytes]) -> set[bytes]:
    """Replace SecAgg's shares of seeds by the seeds themselves, wherever the coalition has enough shares of one."""
    needed = backend.replies_needed(len(sums[0].job.sites))
    blocks = {piece: {piece[at : at + SEED_BYTES] for at in range(0, len(piece), SEED_BYTES)} for piece in pieces}
    held = set[bytes]().union(*blocks.values())
    seeds: set[bytes] = set()
    all_shares: set[bytes] = set()
    for scripted in sums:
        for site in scripted.inputs:
            dealt = {holder: share for (dealer, holder), share in scripted.shares.items() if dealer == site}
            with suppress(ProtocolError, LookupError, ValueError):  # a subclass may lay its shares out otherwise
                for seed, shares in backend.seeds_shared(scripted.job, dealt):
                    all_shares.update(shares)
                    if seed in held or len(held.intersection(shares)) >= needed:
                        seeds.add(seed)
    return seeds | {piece for piece in pieces if not blocks[piece] <= all_shares}


def _as_integers(job: Job, data: bytes) -> list[Integers]:
    """Read bytes as whole vectors of integers, end to end, or else as a few seeds, which stand for their masks."""
    size = 8 * word_count(job.bits) * job.length
    if len(data) % size == 0:
        return [view_of(data[start : start + size], job.length, job.bits) for start in range(0, len(data), size)]
    if len(data) % SEED_BYTES == 0 and len(data) <= _MOST_SEEDS_IN_A_PIECE * SEED_BYTES:
        return [_mask(job, data[start : start + SEED_BYTES]) for start in range(0, len(data), SEED_BYTES)]
    return []


def _mask(job: Job, seed: bytes) -> Integers:
    return apply_masks(Integers.zeros(job.length, job.bits), [seed])


def _low_words(integers: Integers) -> Vector:
    return np.asarray(integers.words[0], np.uint32)


def _residues(prime: int, numbers: Sequence[int]) -> Vector:
    return np.array([number % prime for number in numbers], np.uint64 if prime < _RING else object)


def _relations(known: list[Vector], unknowns: dict[Unknown, Vector], modulus: int) -> list[Combination]:
    """Find the combinations of the unknown vectors that lie in the span of the known vectors.

    Each unknown vector is extended by a row of the identity matrix. If elimination reduces the vector to zeros, its
    extension says which combination of the unknowns that was. `relations.Span` only tests membership, and keeps no such
    record.
    """
    vectors = np.array([*known, *unknowns.values()])
    length = vectors.shape[1]
    found = []
    rank = 0
    rows = np.hstack([vectors, np.eye(len(vectors), len(unknowns), -len(known), vectors.dtype)])
    for number, row in enumerate(rows):
        if rows.dtype == object:
            row %= modulus
        invertible = np.flatnonzero(row[:length] % 2 if modulus == _RING else row[:length])
        if len(invertible):
            rank += 1
            _eliminate(rows[number + 1 :], row, invertible[0], modulus)
        elif row[length:].any() and not row[:length].any():
            signed = ((entry + modulus // 2) % modulus - modulus // 2 for entry in row[length:].tolist())
            found.append({unknown: weight for unknown, weight in zip(unknowns, signed, strict=True) if weight})
    if rank > length - _SPARE_POSITIONS:
        raise ProtocolError(
            f"a coalition holds {rank} independent vectors of length {length}, too many for the audit to tell a leak "
            "from a chance relation"
        )
    return found


def _eliminate(rows: Vector, pivot_row: Vector, column: int, modulus: int) -> None:
    multiples = rows[:, [column]] * pow(int(pivot_row[column]), -1, modulus)
    if modulus == _RING:  # 32-bit words wrap round by themselves
        rows -= multiples * pivot_row
    elif rows.dtype == object:  # dividing is slow, so Python's integers are reduced only when their row's turn comes
        rows -= multiples % modulus * pivot_row
    else:
        rows[:] = (rows + (modulus - multiples % modulus) * pivot_row) % modulus


def _described(combination: Combination, sums: int) -> str:
    def named(unknown: Unknown) -> str:
        return repr(unknown.site) + (f" in sum {unknown.sum_number + 1}" if sums > 1 else "")

    if len(combination) == 1:
        return f"the input of {named(*combination)}"
    if len(set(combination.values())) == 1:
        return "the total of " + ", ".join(map(named, combination))
    return " ".join(f"{weight:+d} × {named(unknown)}" for unknown, weight in combination.items())
