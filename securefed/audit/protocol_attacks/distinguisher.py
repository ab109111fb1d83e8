"""Looks for bits of a coalition's view that show which of two inputs a site had, when the total is the same."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations, pairwise

import numpy as np
from numpy.typing import NDArray

from securefed.arithmetic.integers import word_count, words_of
from securefed.audit.findings import Outcome, outcome_of
from securefed.audit.protocol_attacks.federation import Federation
from securefed.audit.protocol_attacks.games import Game
from securefed.audit.views import Coalition, Opened
from securefed.backends import Integers, Job
from securefed.errors import SecureFedError, quoted

FALSE_ALARM = 1e-7
"""The probability, at most, that one test of a long sum blames a sound backend, over all bits and coalitions."""

_TRAINING_RUNS = 40
_BYTES_PER_END = 512
_MOST_SPARE_BYTES = 64  # of a header or a tag beside a vector
_SAMPLED_POSITIONS = 20_000
_LAST_POSITIONS = 256

Bits = NDArray[np.uint8]


class LongSum:
    """One long sum in which a coin flip decides, for each site and position, which of two values the site has."""

    def __init__(self, federation: Federation, length: int, values: tuple[float, float]) -> None:
        self.federation = federation
        self.length = length
        self.coins = np.random.default_rng().integers(2, size=(len(federation.sites), length))
        self.opened = Opened(federation.run(np.array(values)[self.coins]))

    def __str__(self) -> str:
        return f"{self.length:,} values of {self.opened.whole[0].job.bits} bits"


def distinguish(games: Sequence[Game], long_sums: Sequence[LongSum], coalitions: Sequence[Coalition]) -> Outcome:
    def leaks() -> Iterator[str]:
        for game in games:
            yield from filter(None, (_by_steady_bits(game, coalition) for coalition in coalitions))
        for long_sum in long_sums:
            yield from _by_position(long_sum, coalitions)

    tried = "; ".join(map(str, [*games, *long_sums]))
    return outcome_of(
        leaks(),
        f"no bit of a view, and no high bit of two pieces' sum or difference, depended on the inputs in: {tried}",
    )


def _by_steady_bits(game: Game, coalition: Coalition) -> str | None:
    """Learn which bits of the view hardly ever change on one input, and see whether they change on another."""
    names = list(game.training(0).pieces(coalition))

    def bits(opened: Opened) -> Bits:
        pieces = opened.pieces(coalition)
        return np.array([_ends(pieces[name][1] if name in pieces else b"") for name in names], np.uint8)

    if not names:
        return None
    share = np.mean([bits(game.training(number)) for number in range(_TRAINING_RUNS)], axis=0)
    is_steady = np.abs(share - 0.5) > 0.4
    usual = share > 0.5
    flipped = np.zeros(len(names))  # for each piece, in the run that was scored last

    def score(opened: Opened) -> float:
        flipped[:] = ((bits(opened) != usual) & is_steady).sum(axis=1)
        return float(flipped.sum())

    if not game.is_won_by(coalition, score):
        return None
    return (
        f"{quoted(coalition)} can tell inputs with the same total apart by {flipped.max():.0f} bits of "
        f"{names[flipped.argmax()]}, in {game}"
    )


def _ends(data: bytes) -> Bits:
    """Return the bits of a piece's first and last bytes and of its length, so that all pieces give equally many."""
    ends = data[:_BYTES_PER_END].ljust(_BYTES_PER_END) + data[-_BYTES_PER_END:].rjust(_BYTES_PER_END)
    return np.unpackbits(np.frombuffer(ends + len(data).to_bytes(4), np.uint8))


def _by_position(long_sum: LongSum, coalitions: Sequence[Coalition]) -> Iterator[str]:
    """Look for a bit that follows the sites' coin flips, taking each position of a long sum as one trial.

    Where two sites' coins differ, swapping them keeps the total. So for a sound backend, a bit's agreement with the
    coins is a sum of fair coin flips, and Hoeffding's inequality says how large that can be by chance.
    """
    length, sites = long_sum.length, long_sum.federation.sites
    sample = np.linspace(0, length - 1, min(length, _SAMPLED_POSITIONS)).astype(int)
    for positions in (sample, np.arange(length)[-_LAST_POSITIONS:]):
        coins = long_sum.coins[:, positions].astype(np.float32)
        agreements = {}  # for a piece or a pair of pieces: [site, bit], how often the bit agrees with the site's coin
        trials = []
        for coalition in coalitions:
            pieces = long_sum.opened.pieces(coalition)
            for names in [*((name,) for name in pieces), *combinations(pieces, 2)]:
                if names not in agreements:
                    bits = _features([pieces[name] for name in names], positions)
                    agreements[names] = coins @ (2 * bits.astype(np.float32) - 1)
                honest = [number for number, site in enumerate(sites) if site not in coalition]
                trials += [(coalition, names, *pair) for pair in pairwise(honest)]
        count = sum(agreements[names].shape[1] for _, names, *_ in trials)
        for coalition, names, first, second in trials:
            best = np.abs(agreements[names][first] - agreements[names][second]).max(initial=0)
            flips = np.abs(coins[first] - coins[second]).sum()
            if best**2 > 2 * flips * math.log(4 * max(count, 1) / FALSE_ALARM):
                yield (
                    f"{quoted(coalition)} guessed which of {sites[first]!r} and {sites[second]!r} had which value at "
                    f"{(1 + best / flips) / 2:.0%} of positions, by one bit of {' with '.join(names)}, in {long_sum}"
                )
                return


def _features(pieces: Sequence[tuple[Job, bytes]], positions: NDArray[np.intp]) -> Bits:
    """Return the bits to test at each position, as [position, bit].

    For two pieces, they are the high bits of the pieces' sum and difference. For one piece, they are its own bits, and
    the high bits of each value's sum and difference with the value before it.
    """
    columns = [np.empty((len(positions), 0), np.uint8)]
    other_positions = positions
    if len(pieces) == 1:
        columns += _layouts(*pieces[0], positions)
        other_positions = positions - 1
    with suppress(SecureFedError):  # a piece may not be a vector of integers
        first = _integers(*pieces[0], positions)
        second = _integers(*pieces[-1], other_positions)
        for combined in (first + second, first - second):
            columns.append(np.floor(combined.to_floats(8 - combined.bits)).astype(np.int8).view(np.uint8)[:, None])
    return np.unpackbits(np.hstack(columns), axis=1)


def _layouts(job: Job, data: bytes, positions: NDArray[np.intp]) -> Iterator[Bits]:
    """Yield each position's bytes under each likely layout: value by value, or in planes of 8 or 4 bytes."""
    width, spare = divmod(len(data), job.length)
    if not 0 < width <= 128 or spare > _MOST_SPARE_BYTES:
        return
    for start in {0, spare}:  # the spare bytes may come last or first
        body = np.frombuffer(data, np.uint8)[start : start + width * job.length]
        for size in (size for size in {width, 8, 4} if width % size == 0):
            yield body.reshape(-1, job.length, size)[:, positions].swapaxes(0, 1).reshape(len(positions), width)


def _integers(job: Job, data: bytes, positions: NDArray[np.intp]) -> Integers:
    size = 8 * word_count(job.bits) * job.length
    words = words_of(memoryview(data)[:size] if len(data) - size <= _MOST_SPARE_BYTES else data, job.length, job.bits)
    return Integers.wrap(np.ascontiguousarray(words[:, positions]), job.bits)
