"""Looks for bits of a view that say which of two inputs a site had, when the total is the same either way."""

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
"""Of one long sum, over all its bits and coalitions."""

_TRAINING_RUNS = 40
_BYTES_PER_END = 512
_MOST_SPARE_BYTES = 64  # of a header or a tag beside a vector
_SAMPLE, _TAIL = 20_000, 256

Bits = NDArray[np.uint8]


class LongSum:
    """One sum in which a coin decides, for each site and position, which of two values it holds."""

    def __init__(self, federation: Federation, length: int, values: tuple[float, float]) -> None:
        self.federation, self.length = federation, length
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
    return outcome_of(leaks(), f"no bit of a view, nor a high bit of two parts' sum or difference, told, in: {tried}")


def _by_steady_bits(game: Game, coalition: Coalition) -> str | None:
    """Learn which bits hardly ever change on one input, and see whether they do on another."""
    names = list(game.training(0).pieces(coalition))

    def bits(opened: Opened) -> Bits:
        parts = opened.pieces(coalition)
        return np.array([_ends(parts[name][1] if name in parts else b"") for name in names], np.uint8)

    if not names:
        return None
    share = np.mean([bits(game.training(number)) for number in range(_TRAINING_RUNS)], axis=0)
    is_steady, usual, flipped = np.abs(share - 0.5) > 0.4, share > 0.5, np.zeros(len(names))

    def score(opened: Opened) -> float:
        flipped[:] = ((bits(opened) != usual) & is_steady).sum(axis=1)
        return float(flipped.sum())

    if not game.is_won_by(coalition, score):
        return None
    return f"{quoted(coalition)} tell the inputs by {flipped.max():.0f} bits of {names[flipped.argmax()]}, in {game}"


def _ends(data: bytes) -> Bits:
    ends = data[:_BYTES_PER_END].ljust(_BYTES_PER_END) + data[-_BYTES_PER_END:].rjust(_BYTES_PER_END)
    return np.unpackbits(np.frombuffer(ends + len(data).to_bytes(4), np.uint8))


def _by_position(long_sum: LongSum, coalitions: Sequence[Coalition]) -> Iterator[str]:
    """Each position is a trial. Where two sites' coins differ, swapping them keeps the total.

    So for a sound backend, a bit's agreement with them is a sum of fair coin flips, which Hoeffding's bound limits.
    """
    length, sites = long_sum.length, long_sum.federation.sites
    sample = np.linspace(0, length - 1, min(length, _SAMPLE)).astype(int)
    for positions in (sample, np.arange(length)[-_TAIL:]):
        coins, agreements, trials = long_sum.coins[:, positions].astype(np.float32), {}, []
        for coalition in coalitions:
            parts = long_sum.opened.pieces(coalition)
            for names in [*((name,) for name in parts), *combinations(parts, 2)]:
                if names not in agreements:
                    bits = _features([parts[name] for name in names], positions)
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


def _features(parts: Sequence[tuple[Job, bytes]], positions: NDArray[np.intp]) -> Bits:
    """Return [position, bit]: a part's own bits, and the high bits of its sum and difference with another."""
    columns = [np.empty((len(positions), 0), np.uint8), *(_layouts(*parts[0], positions) if len(parts) == 1 else ())]
    with suppress(SecureFedError):
        first, second = (
            _integers(*part, at)
            for part, at in zip([parts[0], parts[-1]], [positions, positions - (len(parts) == 1)], strict=True)
        )
        for combined in (first + second, first - second):
            columns.append(np.floor(combined.to_floats(8 - combined.bits)).astype(np.int8).view(np.uint8)[:, None])
    return np.unpackbits(np.hstack(columns), axis=1)


def _layouts(job: Job, data: bytes, positions: NDArray[np.intp]) -> Iterator[Bits]:
    """Yield each position's bytes, as they would lie value by value, or in rows of 8 or 4 bytes."""
    width, spare = divmod(len(data), job.length)
    for start in {0, spare} if 0 < width <= 128 and spare <= _MOST_SPARE_BYTES else ():
        body = np.frombuffer(data, np.uint8)[start : start + width * job.length]
        for size in (size for size in {width, 8, 4} if width % size == 0):
            yield body.reshape(-1, job.length, size)[:, positions].swapaxes(0, 1).reshape(len(positions), width)


def _integers(job: Job, data: bytes, positions: NDArray[np.intp]) -> Integers:
    size = 8 * word_count(job.bits) * job.length
    words = words_of(memoryview(data)[:size] if len(data) - size <= _MOST_SPARE_BYTES else data, job.length, job.bits)
    return Integers.wrap(np.ascontiguousarray(words[:, positions]), job.bits)
