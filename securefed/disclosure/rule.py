"""What a disclosure rule is given, and what it must provide.

An analysis starts with a few opening sums, in which the sites count what the rules need to know. A rule then judges
each later sum by those counts:

1. The coordinator announces an `AnalysisPlan`, which says what kinds of sums will follow.
2. Each site runs the rule's `count` on its own rows, and the counts are added by a secure sum.
3. The rule's `read` turns the total into an instance of the rule. Every later question carries that instance, and each
   site checks it against the total, so that no site has to take the coordinator's word.
4. Before each later sum, the coordinator and every site call the instance's `objection` with a `Proposal`.
"""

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
    """The kind of products that a statistic sums, which decides how much an extreme value can show.

    `Moment(2)` is a covariance, and `Moment(3, 8)` is third cumulants, summed separately in 8 folds of the rows.
    """

    order: Annotated[int, msgspec.Meta(ge=2, le=4)]
    """How many columns are multiplied."""
    parts: Annotated[int, msgspec.Meta(ge=1)] = 1
    """For how many separate groups of rows the sums are released."""


class Tail(NamedTuple):
    """A rough summary of one column over all sites. With it a site can tell how extreme its own farthest value is."""

    column: Position
    power_sums: tuple[float, float, float]
    """Roughly the sums of the second, fourth and sixth powers of the deviations from each site's mean."""
    centre: float | None = None
    """Roughly the mean over all sites, if the analysis measures deviations from that mean."""


class TooRare(NamedTuple):
    """The values that so few people have that the sites must leave them out of their exact counts.

    Some rules count sites exactly, such as "the sites that have the level 'rare disease'". If only three people have
    that level, such a count nearly counts those people. So people are counted first, with noise, to find these values.
    """

    places: tuple[Position, ...] = ()
    """The rare columns and levels, as positions in `Coverage.columns_and_levels`."""
    small_sites: bool = False
    """Whether to leave the small sites out too: they have few people in all, and there are enough larger sites."""


class AnalysisPlan(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Announces which kinds of sums an analysis will ask for, so that the sites count what the rules will need.

    Questions carry the plan, and ledgers hold the questions' digests, so the fields' encoded names must not change.
    """

    partial_sites: bool = True
    """Whether a site that lacks some of the columns takes part."""
    complete_in: Columns | None = None
    """The only columns in which a missing value drops a row, as in a baseline table. None means all the columns."""
    moments: tuple[Moment, ...] = ()
    """The kinds of products that may be summed."""
    has_cumulants: bool = False
    """Whether third or fourth cumulants may be summed, which needs heavier blurring."""
    is_pooled: bool = False
    """Whether values are measured from the mean over all sites, and not from each site's own."""
    split: Split | None = None
    """The models that will be fitted, and their subgroups."""
    tails: tuple[Tail, ...] = ()
    """A summary of each column in which a value stood out at its own site."""
    outcomes: Columns = ()
    """The columns whose effects will be corrected exactly, or whose events will be counted exactly."""
    too_rare: TooRare | None = msgspec.field(default=None, name="scarce")
    """None until the people have been counted. Sites are counted only after that."""

    @property
    def keeps_incomplete_rows(self) -> bool:
        """Whether each column uses all the rows that have a value in it, as in a baseline table."""
        return self.complete_in is not None

    @property
    def strata_columns(self) -> Columns:
        """The columns whose levels cut the rows into subgroups or arms that are summed separately."""
        return self.split.strata_columns if self.split else ()

    @property
    def by(self) -> str | None:
        """The column whose levels are the subgroups, if there are any."""
        return self.split.by if self.split else None

    @property
    def exact_columns(self) -> Columns:
        """The columns about which the analysis wants numbers without blurring. See `exact_numbers.py`."""
        return tuple(dict.fromkeys([*self.outcomes, *self.strata_columns]))


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """Describes a sum that is about to be made, so that the rules can allow or refuse it."""

    coverage: Coverage
    plan: AnalysisPlan = field(default_factory=AnalysisPlan)
    columns: Columns = ()
    """The columns that are summed over all the rows."""
    columns_in_strata: Columns = ()
    """The columns that are summed separately in each subgroup or arm."""
    cells: Sequence[Indices] = ()
    """The combinations of columns behind the released numbers. See `tensor_cells.py`."""
    moment: Moment | None = None
    """The kind of products that are summed, if any are."""
    weighting: tuple[str, str] | None = None
    """The statistic's name and how it weights the sites, if it has a choice of weightings."""
    numbers: int = 0
    """How many numbers the sum releases. The coordinator also includes those of the analysis's earlier sums."""
    largest_releases: Mapping[Columns, int] = field(default_factory=dict)
    """For each earlier choice of columns, the most numbers of this statistic that the study has released at once."""
    flow: PatientFlow | None = None
    is_optional: bool = False
    """Whether the analysis has an answer without this sum."""

    # Only a site can fill in the remaining fields. At the coordinator they keep their defaults.
    rows: Rows | None = None
    earlier_equations: Mapping[Columns, int] = field(default_factory=dict)
    """For each choice of columns, how many numbers the study's earlier fits have released."""
    earlier_cohort: Mapping[str, str] = field(default_factory=dict)
    """The sites and weightings with which this site was last summed. See `cohorts.py`."""


class ScreeningCount(msgspec.Struct, forbid_unknown_fields=True):
    """Something that the sites count in the opening sums of an analysis. An instance holds what the total showed.

    Questions carry the instances, so `name`, the fields' encoded names and the keys of `shape` must not change.
    """

    name: ClassVar[str]
    """The key under which the counts travel."""
    is_counted_first: ClassVar[bool] = False
    """Whether `TooRare` is worked out from these counts.

    Under blurring such counts are summed twice: first by themselves, and then again with all the other counts. The
    second sum repeats them so that each site can check every rule's instance against one total. The counts and their
    noise are the same both times, so the repeat shows nothing new.
    """

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        """Return zeros in the structure of `count`'s result. An empty dict means that there is nothing to count."""
        return {}

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        """Return one site's counts. Pass any count of people through `small_counts.to_send`, which adds noise."""
        return {}

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        """Make an instance from the total of all the sites' counts. Every party must get the very same instance."""
        return cls()


class Rule(ScreeningCount):
    """One disclosure rule: the counts on which it rests, and the check that refuses a sum."""

    title: ClassVar[str]
    """Completes "rule of ...", with which each of the rule's messages starts."""
    code: ClassVar[str] = "not-allowed"
    """All that the coordinator is told when a site refuses. It must be one of the protocol's refusal codes."""
    is_always_enforced: ClassVar[bool] = False
    """Whether the rule refuses even an exact analysis in one process.

    There the caller already holds every table, so most rules only warn.
    """

    def objection(self, proposal: Proposal) -> InputError | None:
        """Return the error that explains why this sum is refused, or None to allow the sum."""
        raise NotImplementedError

    @classmethod
    def refusal(cls, reason: str) -> InputError:
        """Make the rule's error. The reason should say what the sum would show, and what the user can do."""
        return InputError(f"rule of {cls.title}: " + reason, cls.code)
