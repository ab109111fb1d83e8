"""What a disclosure rule is given, and what it must provide."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import msgspec

from securefed.array_types import Indices, Position
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.subgroups import Split
from securefed.errors import InputError
from securefed.tables.coverage import Coverage
from securefed.tables.questions import Columns
from securefed.tables.rows import Rows


class Moment(NamedTuple):
    """Sums of products of `order` columns, which are released separately for this many `parts` of the rows."""

    order: Annotated[int, msgspec.Meta(ge=2, le=4)]
    parts: Annotated[int, msgspec.Meta(ge=1)] = 1


class Tail(NamedTuple):
    """What all sites together say of one column, so that a site can tell how far out its own largest value is."""

    column: Position
    power_sums: tuple[float, float, float]
    """Roughly the sums of the second, fourth and sixth powers of the deviations from each site's mean."""
    centre: float | None = None
    """Roughly the mean over all sites, if the analysis measures from there."""


class TooRare(NamedTuple):
    """What too few people have. An exact count of the sites that have it would count those people, or show them."""

    places: tuple[Position, ...] = ()
    """In `Coverage.columns_and_levels`."""
    small_sites: bool = False
    """Whether the small sites have only a few people in all, and the rules can do without counting those sites."""


class AnalysisPlan(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What an analysis goes on to sum, and so what the rules have to count."""

    partial_sites: bool = True
    """Whether a site that lacks some of the columns takes part."""
    complete_in: Columns | None = None
    """If each column uses all the rows that have it, as in a baseline table: the columns that every row needs."""
    moments: tuple[Moment, ...] = ()
    has_cumulants: bool = False
    is_pooled: bool = False
    """Whether values are measured from the mean over all sites, and not from each site's own."""
    split: Split | None = None
    tails: tuple[Tail, ...] = ()
    """Of the columns in which a value stood out at its own site."""
    outcomes: Columns = ()
    too_rare: TooRare | None = msgspec.field(default=None, name="scarce")
    """None until the people have been counted. Sites are counted only after that."""

    @property
    def keeps_incomplete_rows(self) -> bool:
        return self.complete_in is not None

    @property
    def strata_columns(self) -> Columns:
        """The columns whose levels cut the rows into parts that are summed separately."""
        return self.split.strata_columns if self.split else ()

    @property
    def by(self) -> str | None:
        return self.split.by if self.split else None

    @property
    def exact_columns(self) -> Columns:
        """The columns about which the analysis wants exact numbers: corrections, events, and the parts' sizes."""
        return tuple(dict.fromkeys([*self.outcomes, *self.strata_columns]))


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """A sum that is about to be made, as the rules see it."""

    coverage: Coverage
    plan: AnalysisPlan = field(default_factory=AnalysisPlan)
    columns: Columns = ()
    """The columns that it sums over all the rows."""
    columns_in_strata: Columns = ()
    """The columns that it sums in each subgroup or arm."""
    cells: Sequence[Indices] = ()
    moment: Moment | None = None
    weighting: tuple[str, str] | None = None
    """The statistic's name and how it weights the sites, if it has a choice."""
    numbers: int = 0
    """How many numbers it releases. The coordinator includes the analysis's earlier sums."""
    largest_releases: Mapping[Columns, int] = field(default_factory=dict)
    """By choice of columns, the most numbers of this statistic that the study has released at once."""

    # Only a site knows the rest.
    rows: Rows | None = None
    flow: PatientFlow | None = None
    earlier_equations: Mapping[Columns, int] = field(default_factory=dict)
    """By choice of columns, the numbers that the study's earlier fits have released."""
    earlier_cohort: Mapping[str, str] = field(default_factory=dict)
    """The sites and weightings with which this site was last summed. See `cohorts.py`."""


class ScreeningCount(msgspec.Struct, forbid_unknown_fields=True):
    """Something that the sites count before an analysis. An instance holds what the totals showed.

    Each site sends `count`, and the coordinator makes the instance with `read`. It passes that on with every later
    question, and each site checks it against the total.
    """

    name: ClassVar[str]
    is_counted_first: ClassVar[bool] = False
    """Whether its totals go into `TooRare`."""

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        """Return zeros in the structure of `count`'s result."""
        return {}

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        """Return one site's counts."""
        return {}

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        return cls()


class Rule(ScreeningCount):
    """One disclosure rule: the counts on which it rests, and the check that refuses a sum."""

    is_always_enforced: ClassVar[bool] = False
    """An exact analysis in one process shows its caller nothing new, so there most rules only warn."""

    def objection(self, proposal: Proposal) -> InputError | None:
        """Return why the sum may not be made, if it may not."""
        raise NotImplementedError
