"""What a site finds in its own columns, among the matched patients, and what the disclosure rules make of that.

A column that suits the rules in the whole table may not suit them among the matched patients, so each site looks only
after the matching. The coordinator gets the findings, which are coarse, and both apply the rules to them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from securefed.analysis.linked import weights
from securefed.array_types import Matrix
from securefed.disclosure.blurring import CUMULANT_VARIANCE
from securefed.disclosure.extreme_values import FAR, ExtremeValues
from securefed.disclosure.rare_values import RareValues
from securefed.errors import InputError, quoted
from securefed.option_text import setting
from securefed.tables.collinearity import leverages
from securefed.tables.study import Study
from securefed.tables.table import Table

_DISCRETE_SHARE = 0.2
_NOISE_PER_PERSON = 2
"""The weights' noise has this many times the variance that the patient who stands out most adds to a sum."""
_SMALLEST_TAIL = 20


class Findings(NamedTuple):
    """What the coordinator is told about one column. A secure sum carries it, so every field is a whole number."""

    is_constant: int = 0
    is_rare: int = 0
    """Whether too few patients differ from the rest, in the column or in one of its levels."""
    has_two_values: int = 0
    is_discrete: int = 0
    is_sparse: int = 0
    """Whether it has three values, or more than two and one of them in most rows. It may then act as a flag."""
    exponent: int = 0
    """The 4-norm of the centred column is below 2**exponent."""
    highest_order: int = 0
    """Products of up to this many columns show no one's row. It is below 2 if the covariance would."""
    order_for_rare_values: int = 0
    """Likewise, if the column has few values. x·(x − 1) isolates the patients with a 2 in a column of 0, 1 and 2."""
    noise: int = 0
    """The level of noise that hides the patient who stands out most."""
    noise_for_fourth: int = 0
    """The level that does so in fourth moments."""
    tail: int = 0
    """The largest share that one patient has in the sum of fourth powers is at most 2**(−tail / 2)."""

    def noise_for(self, order: int) -> int:
        """Return the level of noise that is needed if moments of this order are opened."""
        if order == 2:
            return self.noise
        return max(self.noise_for_fourth if order == 4 else self.noise, weights.level_for(CUMULANT_VARIANCE))

    @property
    def share_of_fourth_powers(self) -> float:
        return math.pow(2, -self.tail / 2)


def exponent_of_flag(rows: int, gap: float = 1) -> int:
    """Return the exponent for a column of two values that are `gap` apart. It does not show how common either is."""
    return math.frexp(gap * rows**0.25)[1]


def examine(table: Table, study: Study) -> tuple[dict[str, Findings], dict[str, float]]:
    """Return the findings about each column of the matched rows, and the value from which each is to be measured."""
    if not (table.columns and len(table.values)):
        return {}, {}
    leverage, leading_columns = _largest_leverage(table)
    findings, centres = {}, {}
    for name in table.columns:
        found, centres[name] = _examine_column(table, name, study)
        if name in leading_columns:
            found = _with_leverage(found, leverage, study)
        # A column that will be refused says no more than why.
        if found.is_constant or found.is_rare:
            found = Findings(found.is_constant, found.is_rare)
        findings[name] = Findings._make(map(int, found))
    return findings, centres


def rare_values(findings: Mapping[str, Findings], study: Study) -> InputError | None:
    """Return the error for constant columns, or for the rule of rare values. Neither is ever waived."""
    if constant := [name for name, found in findings.items() if found.is_constant]:
        return InputError(f"the column {quoted(constant)} is constant among the matched patients; leave it out")
    if rare := [name for name, found in findings.items() if found.is_rare]:
        return RareValues.refusal(
            f"fewer than {study.rules.min_differing} of the matched patients differ from the rest in {quoted(rare)}, "
            "or have one of its levels, so the moments could give those patients' rows away; leave that column out, "
            "merge its rare levels in the site's table, or lower " + setting("min_differing")
        )
    return None


def objection_to_order(findings: Mapping[str, Findings], order: int, study: Study) -> InputError | None:
    """Return the error of the rule of extreme or of rare values, if one forbids moments of this order."""
    if extreme := [name for name, found in findings.items() if found.highest_order < order]:
        return too_far(quoted(extreme))
    if rare := [name for name, found in findings.items() if found.order_for_rare_values < order]:
        return RareValues.refusal(
            f"{quoted(rare)} has few values, and fewer than {study.rules.min_differing} of the matched patients have "
            "the rarest, so the higher moments could give their rows away; leave that column out, merge those values "
            "in the site's table, or lower " + setting("min_differing")
        )
    return None


def too_far(columns: str) -> InputError:
    return ExtremeValues.refusal(
        f"one patient is so far from the rest in {columns} that their row could be read from the moments; correct the "
        "value, take logarithms in the site's table, leave a column out, or switch this rule off by setting "
        + setting("max_row_share")
        + " to 1"
    )


def _examine_column(table: Table, name: str, study: Study) -> tuple[Findings, float]:
    column, rows, least = table.column(name), len(table.values), study.rules.min_differing
    values, counts = np.unique(column, return_counts=True)
    is_category = table.schema.of(name).kind == "category"
    found = Findings(
        is_constant=len(values) == 1,
        is_rare=(counts.min() if is_category else rows - counts.max()) < least,
        is_discrete=counts.max() > _DISCRETE_SHARE * rows,
        highest_order=4,
        order_for_rare_values=4,
        tail=_SMALLEST_TAIL,
    )
    if is_category or len(values) <= 2:
        # Measured from its lower value, a flag is 0 or a constant, so that its moments count patients.
        exponent = exponent_of_flag(rows, 1 if is_category else values[-1] - values[0])
        return found._replace(has_two_values=not is_category, exponent=exponent), float(values[0])

    centre = float(column.mean())
    largest = np.abs(column - centre).max()
    squares = np.square((column - centre) / largest)
    # The sums of the second, fourth and sixth powers, in each of which the farthest patient counts as 1.
    second, fourth, sixth = (float((squares**power).sum()) for power in (1, 2, 3))
    is_far = rows - 1 > FAR**2 * (second - 1)
    noise_for_fourth = weights.level_for(1 / max(sixth - 1, 1e-9)) if is_far else 0
    limit, highest_order = study.rules.max_row_share, 4
    if 1 / sixth > limit or _is_too_much(noise_for_fourth, study):
        highest_order = 3
    if 1 / fourth > limit:
        highest_order = 2
    found = found._replace(
        is_sparse=len(values) == 3 or 2 * counts.max() > rows,
        order_for_rare_values=min((k for k in (2, 3) if 0 < np.sort(counts)[:-k].sum() < least), default=4),
        exponent=math.frexp(largest * fourth**0.25)[1],
        highest_order=highest_order,
        noise_for_fourth=min(noise_for_fourth, weights.HIGHEST_LEVEL),
        tail=min(math.floor(2 * math.log2(fourth)), _SMALLEST_TAIL),
    )
    return found, centre


def _with_leverage(found: Findings, leverage: float, study: Study) -> Findings:
    noise = weights.level_for(_NOISE_PER_PERSON * leverage / max(1 - leverage, 1e-9))
    if leverage > study.rules.max_row_share + 1e-9 or _is_too_much(noise, study):
        found = found._replace(highest_order=1)
    noise = min(noise, weights.HIGHEST_LEVEL)
    return found._replace(noise=noise, noise_for_fourth=max(noise, found.noise_for_fourth))


def _is_too_much(noise: int, study: Study) -> bool:
    """Say whether blurring would need more noise than weights can have."""
    return study.is_blurred and study.rules.max_row_share < 1 and noise > weights.HIGHEST_LEVEL


def _largest_leverage(table: Table) -> tuple[float, set[str]]:
    """Return the largest share that a patient has in any combination of the columns, and that combination's columns."""
    owners, terms = [], []
    for name in table.columns:
        column = table.column(name)
        is_category = table.schema.of(name).kind == "category"
        own_terms = [column == level for level in np.unique(column)] if is_category else [column]
        owners += [name] * len(own_terms)
        terms += own_terms
    design: Matrix = np.array(terms, float).T
    of_rows = leverages(design)
    design -= design.mean(axis=0)
    spread = design.std(axis=0)
    design /= np.where(spread > 0, spread, 1)
    row = design[of_rows.argmax()]
    parts = row * (np.linalg.pinv(design.T @ design, hermitian=True, rcond=1e-10) @ row)
    return float(of_rows.max()), {owners[at] for at in np.flatnonzero(parts >= parts.max() / 10)}
