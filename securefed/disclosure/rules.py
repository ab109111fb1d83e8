"""The one list of disclosure rules. The coordinator runs it before it asks, and each site again before it answers.

To add a rule, subclass `Rule` in a file of its own, and add the class to `RULES`. A rule reads its limits from
`coverage.study.rules`. A new limit that users can set is part of the study's file, and so is declared in
`tables/rule_settings.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from securefed.disclosure.cohorts import SameCohort
from securefed.disclosure.contributors import Contributors
from securefed.disclosure.differences import Differences
from securefed.disclosure.extreme_values import ExtremeValues
from securefed.disclosure.isolated_people import IsolatedPeople
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rare_values import RareValues, RareValuesInStrata
from securefed.disclosure.released_numbers import ReleasedNumbers
from securefed.disclosure.rule import AnalysisPlan, Proposal, Rule, ScreeningCount
from securefed.disclosure.small_sites import SmallSites
from securefed.errors import InputError
from securefed.tables.questions import TABLE_REFUSALS, UNSCREENED

RULES: tuple[type[Rule], ...] = (
    SameCohort,
    RareValues,
    SmallSites,
    Contributors,
    RareValuesInStrata,
    Differences,
    ExtremeValues,
    ReleasedNumbers,
)
"""If several rules object to a sum, the user gets the message of the first."""

SCREENING_COUNTS: tuple[type[ScreeningCount], ...] = (*RULES, IsolatedPeople)
"""All that the sites count in the opening sums."""

SomeCount = TypeVar("SomeCount", bound=ScreeningCount)


class Screened(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What the opening sums of an analysis have found so far. Each later question carries it to the sites."""

    flow: PatientFlow
    plan: AnalysisPlan = msgspec.field(name="survey")
    totals: dict[str, Any] | None = None
    """The fields of each `ScreeningCount`, by its name. None until the counts have been summed."""

    def of(self, rule: type[SomeCount]) -> SomeCount:
        """Return what the totals showed for one rule. Raise if the question does not carry that."""
        try:
            return msgspec.convert((self.totals or {})[rule.name], rule)
        except (KeyError, msgspec.ValidationError):
            raise unscreened() from None


def objections(
    proposal: Proposal, screened: Screened | None, rules: Iterable[type[Rule]] = RULES
) -> Iterator[tuple[type[Rule], InputError]]:
    """Yield each rule that refuses the proposed sum, with the error that explains why.

    For the opening sums, `screened` is None. Nothing has been counted yet, so only the rules without counts apply.
    """
    for kind in rules:
        needs_counts = bool(kind.__struct_fields__)
        if screened is not None:
            rule = screened.of(kind)
        elif needs_counts:
            continue
        else:
            rule = kind()
        if objection := rule.objection(proposal):
            yield kind, objection


def unscreened() -> InputError:
    """Make the error for a question whose claims do not match the totals of the opening sums."""
    return InputError(TABLE_REFUSALS[UNSCREENED], UNSCREENED)
