"""Checks that enough sites contribute to each cell of a statistic.

Sites may hold different columns. A cell, such as the covariance of two columns, then sums only the sites that hold
both, and with too few of them the total would show their own statistics. In each function here, `counts` has the
number of sites behind each cell.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.option_text import option, setting
from securefed.protocol.study import BaseStudy


def has_enough_holders(study: BaseStudy, counts: NDArray[np.intp]) -> bool:
    return bool((counts >= study.min_contributors).all())


def check_contributors(study: BaseStudy, counts: NDArray[np.intp], name: Callable[[NDArray[np.bool_]], str]) -> None:
    """Apply the check at the coordinator. `name` returns the names of the cells that a mask marks, for the message."""
    if not has_enough_holders(study, counts):
        least = study.min_contributors
        raise InputError(
            f"rule of contributors per cell: fewer than {least} sites hold {name(counts < least)}, so a sum would "
            "show their own statistics; leave those columns out, or allow it with "
            + option("min_contributors", int(counts.min())),
            "too-few-holders",
        )


def check_holders(study: BaseStudy, counts: NDArray[np.intp]) -> None:
    """Apply the check again at a site, which does not rely on the coordinator to have applied it."""
    if not has_enough_holders(study, counts):
        raise InputError(
            "the question uses columns that fewer sites hold together than "
            + setting("min_contributors")
            + ", so its total would show those sites' own statistics; ask without those columns",
            "too-few-holders",
        )
