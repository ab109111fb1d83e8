"""What a method tells the screening about the sums that it is going to ask for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

import numpy as np

from securefed.analysis.screening.scales import ColumnScales
from securefed.analysis.statistic import Statistic
from securefed.array_types import Matrix
from securefed.disclosure.rule import Moment
from securefed.disclosure.subgroups import Split
from securefed.tables.calendar_numbers import look_like_dates
from securefed.tables.questions import Columns

FEW_OUTLIERS = "few-outliers"
_MANY_VALUES = 20
"""A site with fewer values than this may have only counts of 1 and 2 by chance."""


class Range(NamedTuple):
    """Which kinds of value a column has, at any site."""

    has_negative: bool
    has_zero: bool
    has_positive: bool
    is_not_binary: bool
    """Whether it has a value other than 0 and 1."""
    is_not_one_or_two: bool
    has_site_of_ones_and_twos: bool
    """Whether some site has many values, of which some are 1 and all the others 2."""
    has_dates: bool
    """Whether nearly all of some site's values look like calendar dates that are stored as numbers."""

    @classmethod
    def of(cls, values: Matrix) -> "Range":
        """Return the range of one site's values. The range over all sites has whatever some site's has."""
        ones, twos = np.count_nonzero(values == 1), np.count_nonzero(values == 2)
        return cls(
            has_negative=bool((values < 0).any()),
            has_zero=bool((values == 0).any()),
            has_positive=bool((values > 0).any()),
            is_not_binary=bool(((values != 0) & (values != 1)).any()),
            is_not_one_or_two=bool(ones + twos < len(values)),
            has_site_of_ones_and_twos=bool(ones and twos and ones + twos == len(values) >= _MANY_VALUES),
            has_dates=look_like_dates(values),
        )


RangeChecks = Mapping[str, Callable[[Range], None] | None]
"""The columns whose `Range` is wanted. Each may have a function that raises if the values do not suit the method."""


@dataclass(frozen=True)
class Needs:
    """The sites count for the disclosure rules only once, so a method has to say beforehand what it may ask."""

    statistics: Sequence[type[Statistic]]
    """The statistics that the method cannot do without. The study must allow them."""
    _: KW_ONLY
    scales: ColumnScales | None = None
    """The sum of the columns' scales, if the method needs them."""
    partial_sites: bool = True
    """Whether a site that lacks some of the columns takes part."""
    moments: Sequence[Moment] = ()
    """The highest products of columns that the method may ask for."""
    split: Split | None = None
    """The models that the method will fit, and their subgroups."""
    ranges: RangeChecks = field(default_factory=dict)
    finds_discrete: bool = False
    """Find out which numeric columns have few values, for `Profile.is_discrete`."""
    complete_in: Columns | None = None
    """By default a row is dropped if any of its values is missing. If this is given, only these columns count."""
    outcomes: Columns = ()
    """The columns about which the method wants exact numbers, such as a count of events."""
    interval: tuple[str, str] | None = None
    """A start and a stop. The analysis is refused if some row does not start before it stops."""
    trims: bool = False
    """Have each site leave out its outlying rows."""
    fewest_trimmed: int = 0
    """If there are outliers, but fewer than this, refuse with the code `FEW_OUTLIERS` before any value is summed."""
