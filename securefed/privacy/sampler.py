"""Draws from the discrete Gaussian exactly, in integer arithmetic.

Noise that is drawn in floating point has gaps in its low bits, which can reveal the value that it was added to. This
module follows algorithms 1 to 3 of Canonne, Kamath and Steinke (2020), which need only fair random bits. Each step is
taken for a whole vector at once.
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
"""Draws are cut off at this many times the scale. The true distribution goes further with a chance under 2^-2900."""

_BATCH = 2**16


def discrete_gaussian(stream: Stream, scale: int, size: int) -> Numbers:
    """Draw `size` integers, each x with a probability proportional to exp(−x² / (2·scale²))."""
    if not 1 <= scale <= MOST_SCALE:
        raise ValueError("the noise's scale must be from 1 to 2**50, or its draws would overflow 64 bits")
    drawn, wanted = [np.zeros(0, np.int64)], size
    while wanted > 0:
        drawn.append(_rejection_sample(stream, scale, min(5 * wanted // 2 + 32, _BATCH)))  # nearly half are accepted
        wanted -= len(drawn[-1])
    return np.concatenate(drawn)[:size]


def _rejection_sample(stream: Stream, scale: int, tries: int) -> Numbers:
    """Return up to `tries` discrete Gaussian draws, by rejection from the discrete Laplace distribution.

    A proposal x is kept with probability exp(−(|x| − scale)² / (2·scale²)).
    """
    proposed = _discrete_laplace(stream, scale, tries)
    # The square would overflow. Writing ||x| − scale| = whole · scale + rest splits the exponent into two terms that
    # do not, and a proposal must pass a test for each.
    whole, rest = np.divmod(np.abs(np.abs(proposed) - scale), scale)
    kept = _bernoulli_exp(stream, whole * (whole * scale + 2 * rest), 2 * scale)
    proposed, rest = proposed[kept], rest[kept]

    def half_square(at: Places) -> Flags:
        """Toss coins that show heads with probability rest² / (2·scale²), which is the second term."""
        return np.asarray(
            np.maximum(_uniform_below(stream, scale, len(at)), _uniform_below(stream, 2 * scale, len(at))) < rest[at]
        )

    return proposed[_bernoulli_exp_of_coin(stream, half_square, len(rest))]


def _discrete_laplace(stream: Stream, scale: int, tries: int) -> Numbers:
    """Return up to `tries` integers, each x with a probability proportional to exp(−|x| / scale)."""
    rest = _uniform_below(stream, scale, tries)
    rest = rest[_bernoulli_exp(stream, rest, scale)]
    whole = _geometric(stream, len(rest))
    sizes = rest + scale * whole
    is_negative = _uniform_below(stream, 2, len(sizes)) == 1
    is_negative_zero = is_negative & (sizes == 0)  # keeping it would make 0 twice as likely
    return np.compress(~is_negative_zero & (whole < REACH), np.where(is_negative, -sizes, sizes))


def _bernoulli_exp(stream: Stream, numerators: Numbers, denominator: int) -> Flags:
    """For each numerator, return True with probability exp(−numerator / denominator)."""
    whole, rest = np.divmod(numerators, denominator)
    heads = _bernoulli_exp_of_coin(
        stream, lambda at: _uniform_below(stream, denominator, len(at)) < rest[at], len(rest)
    )
    pending = np.flatnonzero(heads & (whole > 0))
    heads[pending] = _geometric(stream, len(pending)) >= whole[pending]
    return heads


def _geometric(stream: Stream, size: int) -> Numbers:
    """Count, `size` times, how often a coin that shows heads with probability 1/e does so before its first tails."""
    counts = np.zeros(size, np.int64)
    running = np.arange(size)
    while len(running):
        running = running[_bernoulli_exp_of_coin(stream, lambda at: np.ones(len(at), bool), len(running))]
        counts[running] += 1
    return counts


def _bernoulli_exp_of_coin(stream: Stream, toss: Callable[[Places], Flags], size: int) -> Flags:
    """Given coins that show heads with probabilities p, return flags that are True with probabilities exp(−p).

    `toss` tosses the coins at the given positions. In turn k, a position goes on with probability p / k. Its flag is
    True if it stops in an odd turn.
    """
    heads = np.ones(size, bool)
    running = np.arange(size)
    turn = 1
    while len(running):
        running = running[toss(running)]
        if turn > 1:
            running = running[_uniform_below(stream, turn, len(running)) == 0]
        heads[running] = turn % 2 == 0
        turn += 1
    return heads


def _uniform_below(stream: Stream, limit: int, size: int) -> Numbers:
    """Draw integers uniformly below the limit. Words under 2^64 mod `limit` are redrawn, since they would add bias."""
    words = stream.read(8 * size).view("<u8")
    least = 2**64 % limit
    while len(again := np.flatnonzero(words < least)):
        words[again] = stream.read(8 * len(again)).view("<u8")
    return np.asarray(words % np.uint64(limit), np.int64)
