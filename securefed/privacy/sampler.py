"""The discrete Gaussian, drawn exactly and in integers alone (Canonne, Kamath and Steinke, 2020, algorithms 1 to 3).

Each step is taken for a whole vector at once.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from securefed.crypto.stream import Stream

Numbers = NDArray[np.int64]
Flags = NDArray[np.bool_]
Places = NDArray[np.intp]

MOST_SCALE = 2**50
REACH = 64
"""No draw is this many scales from 0. The true distribution gets there with a chance under 2^-2900."""

_BATCH = 2**16


def discrete_gaussian(stream: Stream, scale: int, size: int) -> Numbers:
    """Draw integers whose chances are in proportion to exp(−x² / 2·scale²)."""
    if not 1 <= scale <= MOST_SCALE:
        raise ValueError("the scale would overflow 64 bits")
    drawn, wanted = [np.zeros(0, np.int64)], size
    while wanted > 0:
        drawn.append(_accepted(stream, scale, min(5 * wanted // 2 + 32, _BATCH)))  # nearly half are accepted
        wanted -= len(drawn[-1])
    return np.concatenate(drawn)[:size]


def _accepted(stream: Stream, scale: int, tries: int) -> Numbers:
    """Keep each discrete Laplace draw with the chance exp(−(|x| − scale)² / 2·scale²)."""
    proposed = _discrete_laplace(stream, scale, tries)
    # With ||x| − scale| = whole · scale + rest, the exponent falls into two terms, and neither overflows.
    whole, rest = np.divmod(np.abs(np.abs(proposed) - scale), scale)
    kept = _exp_of_fraction(stream, whole * (whole * scale + 2 * rest), 2 * scale)
    proposed, rest = proposed[kept], rest[kept]

    def half_square(at: Places) -> Flags:
        return np.asarray(np.maximum(_below(stream, scale, len(at)), _below(stream, 2 * scale, len(at))) < rest[at])

    return proposed[_exp_of_coin(stream, half_square, len(rest))]


def _discrete_laplace(stream: Stream, scale: int, tries: int) -> Numbers:
    rest = _below(stream, scale, tries)
    rest = rest[_exp_of_fraction(stream, rest, scale)]
    sizes = rest + scale * (whole := _geometric(stream, len(rest)))
    is_negative = _below(stream, 2, len(sizes)) == 1
    return np.compress(~(is_negative & (sizes == 0)) & (whole < REACH), np.where(is_negative, -sizes, sizes))


def _exp_of_fraction(stream: Stream, numerators: Numbers, denominator: int) -> Flags:
    """Toss a coin with the chance exp(−numerator / denominator) for each numerator."""
    whole, rest = np.divmod(numerators, denominator)
    heads = _exp_of_coin(stream, lambda at: _below(stream, denominator, len(at)) < rest[at], len(rest))
    pending = np.flatnonzero(heads & (whole > 0))
    heads[pending] = _geometric(stream, len(pending)) >= whole[pending]
    return heads


def _geometric(stream: Stream, size: int) -> Numbers:
    """Count how often a coin with the chance 1/e comes up heads before its first tails."""
    counts, running = np.zeros(size, np.int64), np.arange(size)
    while len(running := running[_exp_of_coin(stream, lambda at: np.ones(len(at), bool), len(running))]):
        counts[running] += 1
    return counts


def _exp_of_coin(stream: Stream, toss: Callable[[Places], Flags], size: int) -> Flags:
    """Turn coins with the chances p into coins with the chances exp(−p). `toss` tosses those at the given places."""
    heads, running, turn = np.ones(size, bool), np.arange(size), 1
    while len(running := running[toss(running)]):
        running = running[_below(stream, turn, len(running)) == 0] if turn > 1 else running
        heads[running], turn = turn % 2 == 0, turn + 1
    return heads


def _below(stream: Stream, limit: int, size: int) -> Numbers:
    """Draw uniformly. The words under 2^64 mod `limit` are drawn again, since they would favour some remainders."""
    words, least = stream.read(8 * size).view("<u8"), 2**64 % limit
    while len(again := np.flatnonzero(words < least)):
        words[again] = stream.read(8 * len(again)).view("<u8")
    return np.asarray(words % np.uint64(limit), np.int64)
