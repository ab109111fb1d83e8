"""Looks for a linear relation, among all the parts and positions of a view, that changes with the inputs.

Whatever linear relations hold on one input, all its views lie in one subspace. If the views of another input with the
same total fall outside it, some combination of the view is a combination of the inputs that the total does not give.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import gmpy2
import numpy as np
from numpy.typing import NDArray

from securefed.audit.findings import Outcome, outcome_of
from securefed.audit.protocol_attacks.games import Game
from securefed.audit.views import Coalition, Opened
from securefed.backends import Backend, Integers, Job
from securefed.backends.shamir import Shamir
from securefed.crypto.field import Field
from securefed.crypto.stream import SEED_BYTES, apply_masks
from securefed.errors import quoted

_MOST_NUMBERS = 200  # of one view, since each takes a run
_SPARE_RUNS = 20
_WORDS_PER_PART = 8


@dataclass(frozen=True)
class _Reading:
    """One way to take a view's bytes for numbers."""

    modulus: int
    numbers: Callable[[Job, bytes], Sequence[int]]

    def __str__(self) -> str:
        is_power_of_two = self.modulus.bit_count() == 1
        return f"modulo 2^{self.modulus.bit_length() - 1}" if is_power_of_two else "modulo the backend's prime"


def find_relations(games: Sequence[Game], coalitions: Sequence[Coalition]) -> Outcome:
    sizes: list[int] = []

    def leaks() -> Iterator[str]:
        for game in games:
            for reading in _readings(game):
                for coalition in coalitions:
                    search = _Search(game, coalition, reading)
                    sizes.append(search.size)
                    if search.succeeds(parts := list(search.parts)):
                        for part in tuple(parts):  # keep only those that the relation needs
                            if search.succeeds(fewer := [other for other in parts if other != part]):
                                parts = fewer
                        yield (
                            f"{quoted(coalition)} get a combination of the other sites' inputs, which the total does "
                            f"not give, by adding multiples of {' and '.join(parts)} {reading}, in {game}"
                        )
                        return

    found = list(leaks())
    cut = f", of which only the first {_MOST_NUMBERS} were tried" * (max(sizes) > _MOST_NUMBERS)
    return outcome_of(
        found, f"none, in {' and '.join(map(str, games))}, among up to {max(sizes)} numbers of a view{cut}"
    )


class _Search:
    def __init__(self, game: Game, coalition: Coalition, reading: _Reading) -> None:
        self._game, self._coalition, self._modulus = game, coalition, reading.modulus

        @cache
        def read(opened: Opened) -> dict[str, Sequence[int]]:
            return {name: reading.numbers(*part) for name, part in opened.pieces(coalition).items()}

        self._read = read
        self.parts = {name: len(numbers) for name, numbers in read(game.training(0)).items() if numbers}
        self.size = sum(self.parts.values())

    def succeeds(self, parts: Sequence[str]) -> bool:
        def row(opened: Opened) -> list[int]:
            read = self._read(opened)
            # A part whose length varies is cut or filled, so that the others keep their places.
            numbers = (n for name in parts for n in [*read.get(name, ()), *[0] * self.parts[name]][: self.parts[name]])
            return [1, *(number % self._modulus for number in numbers)][: _MOST_NUMBERS + 1]

        runs = min(sum(self.parts[name] for name in parts), _MOST_NUMBERS) + _SPARE_RUNS
        span = Span([row(self._game.training(number)) for number in range(runs)], self._modulus)
        return self._game.is_won_by(self._coalition, lambda opened: row(opened) not in span)


class Span:
    """All combinations of some rows modulo a prime or a power of one, in Howell's echelon form."""

    def __init__(self, rows: Sequence[Sequence[int]], modulus: int) -> None:
        self._modulus, self._pivots = modulus, dict[int, NDArray[Any]]()
        pool = self._array(rows)
        for column in range(pool.shape[1]):
            divisors = [math.gcd(entry, modulus) for entry in pool[:, column].tolist()]
            if (divisor := min(divisors)) < modulus:
                row = divisors.index(divisor)
                pivot = pool[row] * pow(int(pool[row, column]) // divisor, -1, modulus) % modulus
                pool = self._less(pool, pool[:, [column]] // divisor * pivot)
                pool[row] = pivot * (modulus // divisor) % modulus  # zero in this column, but perhaps not in later ones
                self._pivots[column] = pivot

    def __contains__(self, row: Sequence[int]) -> bool:
        rest = self._array(row)
        for column, pivot in self._pivots.items():
            rest = self._less(rest, rest[column] // pivot[column] * pivot)
        return not rest.any()

    def _array(self, numbers: Any) -> NDArray[Any]:
        return np.array(numbers, np.uint64 if self._modulus <= 2**32 else object)

    def _less(self, first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
        return np.asarray((first + self._modulus - second % self._modulus) % self._modulus)


def _readings(game: Game) -> Iterator[_Reading]:
    backend, bits = game.federation.backend, game.training(0).whole[0].job.bits
    if isinstance(backend, Shamir):
        yield _Reading(Field.holding(bits).primes[0], partial(residues_of, backend.packing))
    ring = 2 ** min(bits, 32)
    yield _Reading(ring, _words)
    yield _Reading(ring, partial(elements_of, "big"))
    for prime in own_primes(backend):
        yield from (_Reading(prime, partial(elements_of, order)) for order in ("little", "big"))


@lru_cache(maxsize=1 << 13)
def _words(job: Job, data: bytes) -> list[int]:
    """Read the first and last words, or for a seed the mask that it gives."""
    if len(data) == SEED_BYTES != len(Integers.zeros(job.length, job.bits).to_buffer()):
        return apply_masks(Integers.zeros(job.length, job.bits), [data]).to_ints()
    starts = dict.fromkeys([*range(0, len(data), 8)[:_WORDS_PER_PART], *range(len(data) - 8, -1, -8)[:_WORDS_PER_PART]])
    return [int.from_bytes(data[start : start + 8], "little") for start in starts if len(data) <= 256 or start < 16]


def elements_of(order: Any, job: Job, data: bytes) -> list[int]:
    """Read one number of equal width for each value."""
    width, rest = divmod(len(data), job.length)
    return [] if rest or width > 512 else [int.from_bytes(data[k * width :][:width], order) for k in range(job.length)]


def residues_of(packing: int, job: Job, data: bytes) -> list[int]:
    field, length = Field.holding(job.bits), -(-job.length // packing)
    if len(data) == SEED_BYTES:
        expanded: list[int] = field.random(data, length)[0].tolist()
        if len(data) != 4 * len(field.primes) * length:
            return expanded
        return [*expanded, *np.frombuffer(data, "<u4")[:length].tolist()]
    return [int.from_bytes(data[4 * k :][:4], "little") for k in range(length)]


def own_primes(backend: Backend) -> list[int]:
    """A backend with a field of its own usually keeps the prime as a constant, in its class or module."""
    kinds = type(backend).__mro__
    places = [backend, *kinds, *(sys.modules.get(kind.__module__) for kind in kinds)]
    numbers = {value for place in places for value in getattr(place, "__dict__", {}).values() if type(value) is int}
    return sorted(number for number in numbers if number > 2**16 and gmpy2.is_prime(number))[-3:]
