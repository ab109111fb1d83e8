"""The curved pieces that a site can add to its columns, so that a linear combination can follow a curve."""

from __future__ import annotations

from itertools import pairwise
from typing import Annotated

import msgspec
import numpy as np

from securefed.array_types import Matrix
from securefed.tables.expressions.derived import natural_spline

KNOT_COUNTS = (9, 5)
"""How many knots a spline may have, from the most flexible choice to the least."""


class Spline(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A natural cubic spline of one column. A curve is the column itself, plus any combination of the pieces.

    The first pieces bend only at every other knot, and give a gentle curve by themselves. The others add the detail.
    """

    column: str
    knots: tuple[Annotated[float, msgspec.Meta(ge=-1e60, le=1e60)], ...]
    """In the column's own units."""

    def __post_init__(self) -> None:
        if len(self.knots) not in KNOT_COUNTS or any(first >= second for first, second in pairwise(self.knots)):
            raise ValueError("a spline needs 5 or 9 knots, in rising order")

    @property
    def size(self) -> int:
        """The number of pieces."""
        return len(self.knots) - 2

    @property
    def gentle_size(self) -> int:
        return len(self.knots[::2]) - 2

    def pieces(self, values: Matrix) -> Matrix:
        """Return [piece, row]. Each piece is 1 at one of the inner knots, and 0 at the other knots where it bends."""
        gentle = natural_spline(self.knots[::2], np.eye(len(self.knots[::2]))[1:-1], values)
        detail = natural_spline(self.knots, np.eye(len(self.knots))[1::2], values)
        return np.vstack([gentle, detail])
