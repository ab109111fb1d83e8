"""The one list of disclosure rules. The coordinator runs it before it asks, and each site again before it answers."""

from __future__ import annotations

from collections.abc import Iterator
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

SCREENING_COUNTS: tuple[type[ScreeningCount], ...] = (*RULES, IsolatedPeople)

SomeCount = TypeVar("SomeCount", bound=ScreeningCount)


class Screened(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What the opening sums of an analysis have found so far. Each later question carries it to the sites."""

    flow: PatientFlow
    plan: AnalysisPlan = msgspec.field(name="survey")
    totals: dict[str, Any] | None = None
    """By each rule's name, once the rules' counts have been summed."""

    def of(self, rule: type[SomeCount]) -> SomeCount:
        try:
            return msgspec.convert((self.totals or {})[rule.name], rule)
        except (KeyError, msgspec.ValidationError):
            raise unscreened() from None


def objections(proposal: Proposal, screened: Screened | None) -> Iterator[tuple[type[Rule], InputError]]:
    """Yield each rule that forbids the sum, with its reason.

    The opening sums have no `screened`, and come only under the rules that rest on no totals.
    """
    for kind in RULES:
        if screened is None and kind.__struct_fields__:
            continue
        rule = kind() if screened is None else screened.of(kind)
        if objection := rule.objection(proposal):
            yield kind, objection


def unscreened() -> InputError:
    return InputError(TABLE_REFUSALS[UNSCREENED], UNSCREENED)
