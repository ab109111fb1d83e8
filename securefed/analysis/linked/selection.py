"""Finds out whether the patients who are analysed differ from those who are lost in the linking.

If a registry has archived half of its dead, every remaining identifier still matches, and the effect on death is
simply wrong. Only the other sites can notice: the patients whom they lose are older and sicker than the rest.
"""

import math

import numpy as np

from securefed.array_types import Flags
from securefed.tables.table import Table

_NOTABLE_DIFFERENCE = 0.1
"""In standard deviations."""
_STANDARD_ERRORS = 4


def differs(table: Table, name: str, is_used: Flags, fewest: int) -> bool:
    """Say whether a column's mean, or a level's share, clearly differs between a site's used and other patients."""
    has_value = table.is_complete([name])
    column, is_used = table.column(name)[has_value], is_used[has_value]
    used, others = int(is_used.sum()), int((~is_used).sum())
    if min(used, others) < max(fewest, 1):
        return False
    least = max(_NOTABLE_DIFFERENCE, _STANDARD_ERRORS * math.sqrt(1 / used + 1 / others))
    is_category = table.schema.of(name).kind == "category"
    terms = [column == level for level in np.unique(column)] if is_category else [column]
    return any(abs(term[is_used].mean() - term[~is_used].mean()) > least * term.std() > 0 for term in terms)
