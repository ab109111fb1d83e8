"""A site's data, ready for analysis."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Table:
    """Finite numbers, in complete rows. `warnings` are for the site alone."""

    columns: tuple[str, ...]
    values: NDArray[np.float64] = field(repr=False)
    warnings: tuple[str, ...] = ()
