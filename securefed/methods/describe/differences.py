"""The standardised differences between the arms of a baseline table. They follow from the table's own cells."""

import math
from collections import Counter

from msgspec.structs import replace

from securefed.methods.describe.result import EVERYONE, MISSING, Cell


def with_differences(table: list[Cell], arms: dict[str, int]) -> list[Cell]:
    """Give each mean and each level's share its difference from the first arm, in pooled standard deviations."""
    missing = Counter({(cell.variable, cell.arm): cell.count or 0 for cell in table if cell.level == MISSING})

    def mean_and_variance(cell: Cell) -> tuple[float, float] | None:
        if cell.level is None:
            return None if cell.mean is None or cell.std is None else (cell.mean, cell.std**2)
        if cell.level == MISSING or cell.count is None:
            return None
        share = cell.count / max(arms[cell.arm] - missing[cell.variable, cell.arm], 1)
        return share, share * (1 - share)

    first_arm = next(iter(arms))
    of_first_arm = {(cell.variable, cell.level): mean_and_variance(cell) for cell in table if cell.arm == first_arm}
    compared = []
    for cell in table:
        own, reference = mean_and_variance(cell), of_first_arm[cell.variable, cell.level]
        if cell.arm in (first_arm, EVERYONE) or own is None or reference is None or own[1] + reference[1] <= 0:
            compared.append(cell)
        else:
            compared.append(
                replace(cell, std_difference=(own[0] - reference[0]) / math.sqrt((own[1] + reference[1]) / 2))
            )
    return compared
