"""The rule of extreme values: when one person's row could be read from sums of products.

The sum of x³·y over all rows, divided by that of x⁴, is the y of the person with the most extreme x, with an error of
sqrt((1 − share) / share) standard deviations. Here share is that person's part of the sum of x⁶. For products of three
columns it is their part of the sum of x⁴, and for a covariance of x².

A site knows that sum for its own rows only. If one of them dominates it, the sites sum a rough lower bound, the tail.
"""

import hashlib
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from securefed.arrays import Flags, Matrix, Position
from securefed.tables.rows import Rows

Order = Annotated[int, msgspec.Meta(ge=2, le=4)]

# A sixth power spans more than any encoding, so a tail is sent as one number in each of three ranges.
BANDS = 2.0 ** np.array([-400, 0, 400])


class Moment(NamedTuple):
    """Sums of products of `order` columns, which are released separately for this many `parts` of the rows."""

    order: Order
    parts: Annotated[int, msgspec.Meta(ge=1)] = 1


class Tail(NamedTuple):
    """At most the sum, over all sites, of a column's deviations to the power that matters for this order."""

    order: Order
    column: Position
    total: Annotated[float, msgspec.Meta(ge=0)]


def dominating(rows: Rows, moment: Moment, tails: Iterable[Tail]) -> Flags:
    """Mark the variables in which one of this site's people has more than `max_row_share` of the sum."""
    limit, (top, rest) = rows.coverage.study.rules.max_row_share, _power_sums(rows, moment.order)
    elsewhere, own = np.zeros(len(top)), _blurred(top + rest)
    for tail in tails:
        if tail.order == moment.order and tail.column < len(top):
            elsewhere[tail.column] = max(tail.total - own[tail.column], 0)
    marked = top * (1 - limit) > limit * (rest + elsewhere) / moment.parts
    # A statistic brings the lower orders with it.
    return np.asarray(np.any([marked, *(own for order, own in rows.exposed.items() if order <= moment.order)], axis=0))


def dominates_part(rows: Rows, name: str, marked: Flags) -> bool:
    """Say whether one of the marked people has more than `max_row_share` of their part's sum of squares.

    No tail is summed for parts. Each other site is taken to add as many ordinary people as this one has there.
    """
    study, values = rows.coverage.study, rows[name]
    present = values[~np.isnan(values)]
    if not marked.any() or rows.coverage.schema.of(name).levels or len(np.unique(present)) <= 2:
        return False  # the rule of rare values sees to flags and levels
    centre, limit = np.median(present), study.rules.max_row_share
    squares, everyone = np.square(values[marked] - centre), np.sort(np.square(present - centre))
    ordinary = everyone[: len(everyone) - min(study.rules.min_differing, len(everyone) // 10)].mean()
    elsewhere = ordinary * max(marked.sum(), study.rules.min_differing) * (len(study.sites) - 1)
    return bool(squares.max() * (1 - limit) > limit * (squares.sum() - squares.max() + elsewhere))


def own_tail(rows: Rows, order: int, column: int) -> Matrix:
    """Return this site's part of a tail, in `BANDS`."""
    top, rest = _power_sums(rows, order)
    in_bands = float(_blurred((top + rest)[[column]])[0]) / BANDS
    return np.where((in_bands >= 2.0**-200) & (in_bands < 2.0**200), in_bands, 0).astype(float)


def _power_sums(rows: Rows, order: int) -> tuple[Matrix, Matrix]:
    top, rests = rows.extremes
    return rows.spread(top ** (order - 1)), rows.spread(rests[order - 2])


def _blurred(sums: Matrix) -> Matrix:
    """Shrink each by a factor from 1/2 to 1 that a hash of it picks, so that no total shows a site's sum exactly."""
    fractions = np.frexp(sums)[0].astype(np.float32)  # sorting the rows changes the last digits
    return np.asarray(sums * [0.5 + hashlib.sha256(fraction.tobytes()).digest()[0] / 512 for fraction in fractions])
