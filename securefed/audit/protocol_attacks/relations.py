"""Looks for a linear relation, among all the pieces and positions of a view, that changes with the inputs.

If two sites share a mask, say, the difference of their uploads is the same in every run on the same inputs. In general,
all the views of one set of inputs lie in one subspace, which training runs reveal. If the views of other inputs with
the same total fall outside that subspace, then some combination of the view shows more than the total.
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

_MOST_NUMBERS = 200
"""How many numbers of a view are tried. Each further number takes one more training run."""
_SPARE_RUNS = 20
_WORDS_PER_PIECE = 8


@dataclass(frozen=True)
class _Interpretation:
    """One way to read a view's bytes as numbers, with the modulus in which to look for relations among them."""

    modulus: int
    numbers: Callable[[Job, bytes], Sequence[int]]

    def __str__(self) -> str:
        is_power_of_two = self.modulus.bit_count() == 1
        return f"modulo 2^{self.modulus.bit_length() - 1}" if is_power_of_two else "modulo the backend's prime"


def find_relations(games: Sequence[Game], coalitions: Sequence[Coalition]) -> Outcome:
    sizes: list[int] = []

    def leaks() -> Iterator[str]:
        for game in games:
            for interpretation in _interpretations(game):
                for coalition in coalitions:
                    search = _Search(game, coalition, interpretation)
                    sizes.append(search.size)
                    if search.succeeds(list(search.pieces)):
                        pieces = search.needed_pieces()
                        yield (
                            f"{quoted(coalition)} get a combination of the other sites' inputs, which the total does "
                            f"not give, by adding multiples of {' and '.join(pieces)} {interpretation}, in {game}"
                        )
                        return

    found = list(leaks())
    tried = f"no relation was found in {' and '.join(map(str, games))}, among up to {max(sizes)} numbers of a view"
    if max(sizes) > _MOST_NUMBERS:
        tried += f", of which only the first {_MOST_NUMBERS} were tried"
    return outcome_of(found, tried)


class _Search:
    """The search for a relation in one coalition's view, under one interpretation of its bytes."""

    def __init__(self, game: Game, coalition: Coalition, interpretation: _Interpretation) -> None:
        self._game = game
        self._coalition = coalition
        self._modulus = interpretation.modulus

        @cache
        def read(opened: Opened) -> dict[str, Sequence[int]]:
            return {name: interpretation.numbers(*piece) for name, piece in opened.pieces(coalition).items()}

        self._read = read
        self.pieces = {name: len(numbers) for name, numbers in read(game.training(0)).items() if numbers}
        self.size = sum(self.pieces.values())

    def succeeds(self, pieces: Sequence[str]) -> bool:
        """Say whether these pieces obey a linear relation on the usual inputs that fails on other inputs."""

        def row(opened: Opened) -> list[int]:
            read = self._read(opened)
            numbers = [1]  # so that a relation may have a constant term
            for name in pieces:
                # A piece whose length varies is cut or padded, so that the other pieces keep their places.
                size = self.pieces[name]
                own = [number % self._modulus for number in read.get(name, ())[:size]]
                numbers += own + [0] * (size - len(own))
            return numbers[: _MOST_NUMBERS + 1]

        runs = min(sum(self.pieces[name] for name in pieces), _MOST_NUMBERS) + _SPARE_RUNS
        span = Span([row(self._game.training(number)) for number in range(runs)], self._modulus)
        return self._game.is_won_by(self._coalition, lambda opened: row(opened) not in span)

    def needed_pieces(self) -> list[str]:
        """Once the search has succeeded, drop each piece without which it still succeeds."""
        needed = list(self.pieces)
        for piece in self.pieces:
            fewer = [other for other in needed if other != piece]
            if self.succeeds(fewer):
                needed = fewer
        return needed


class Span:
    """All linear combinations of some rows, modulo a prime or a prime's power. `row in span` tests membership.

    Modulo a power of two, not every number has an inverse, so the rows are kept in Howell's echelon form.
    """

    def __init__(self, rows: Sequence[Sequence[int]], modulus: int) -> None:
        self._modulus = modulus
        self._pivots: dict[int, NDArray[Any]] = {}
        pool = self._array(rows)
        for column in range(pool.shape[1]):
            divisors = [math.gcd(entry, modulus) for entry in pool[:, column].tolist()]
            divisor = min(divisors)
            if divisor < modulus:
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


def _interpretations(game: Game) -> Iterator[_Interpretation]:
    backend, bits = game.federation.backend, game.training(0).whole[0].job.bits
    if isinstance(backend, Shamir):
        yield _Interpretation(Field.holding(bits).primes[0], partial(residues_of, backend.packing))
    ring = 2 ** min(bits, 32)
    yield _Interpretation(ring, _words)
    yield _Interpretation(ring, partial(elements_of, "big"))
    for prime in own_primes(backend):
        for order in ("little", "big"):
            yield _Interpretation(prime, partial(elements_of, order))


@lru_cache(maxsize=1 << 13)
def _words(job: Job, data: bytes) -> list[int]:
    """Read a piece's first and last few 64-bit words. If the piece is a seed, return the mask that it gives."""
    if len(data) == SEED_BYTES:
        zeros = Integers.zeros(job.length, job.bits)
        if len(zeros.to_buffer()) != SEED_BYTES:  # or else the bytes may be a vector, and not a seed
            return apply_masks(zeros, [data]).to_ints()
    starts = dict.fromkeys(
        [*range(0, len(data), 8)[:_WORDS_PER_PIECE], *range(len(data) - 8, -1, -8)[:_WORDS_PER_PIECE]]
    )
    return [int.from_bytes(data[start : start + 8], "little") for start in starts if len(data) <= 256 or start < 16]


def elements_of(order: Any, job: Job, data: bytes) -> list[int]:
    """Read a piece as one number of equal width for each value, in this byte order. Return none if it does not fit."""
    width, rest = divmod(len(data), job.length)
    if rest or width > 512:
        return []
    return [int.from_bytes(data[k * width :][:width], order) for k in range(job.length)]


def residues_of(packing: int, job: Job, data: bytes) -> list[int]:
    """Read a Shamir share modulo the field's first prime. If the share is a seed, expand it first."""
    field = Field.holding(job.bits)
    length = math.ceil(job.length / packing)
    if len(data) == SEED_BYTES:
        expanded: list[int] = field.random(data, length)[0].tolist()
        if len(data) != 4 * len(field.primes) * length:
            return expanded
        return [*expanded, *np.frombuffer(data, "<u4")[:length].tolist()]
    return [int.from_bytes(data[4 * k :][:4], "little") for k in range(length)]


def own_primes(backend: Backend) -> list[int]:
    """Guess the primes that a backend computes with, from the large prime constants of its class and its module."""
    kinds = type(backend).__mro__
    places = [backend, *kinds, *(sys.modules.get(kind.__module__) for kind in kinds)]
    numbers = {value for place in places for value in getattr(place, "__dict__", {}).values() if type(value) is int}
    return sorted(number for number in numbers if number > 2**16 and gmpy2.is_prime(number))[-3:]
