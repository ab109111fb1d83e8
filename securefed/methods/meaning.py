"""Settles which value of an outcome is the event, and that a time is a length of time.

A model that takes "living" for the event, or a date for a follow-up time, still gives a plausible ratio. So whatever
is not plain is refused, with the option that settles it. Where a function takes `given_as`, that is the name of the
option by which the user gives the event.
"""

from __future__ import annotations

from itertools import combinations
from typing import NamedTuple

from securefed.analysis.profile import Profile
from securefed.analysis.screening.needs import Range
from securefed.errors import InputError, quoted
from securefed.option_text import option
from securefed.tables.cells.columns import level_key
from securefed.tables.event_words import means_event, means_no_event
from securefed.tables.expressions.syntax import name_text
from securefed.tables.identifiers import names_a_date
from securefed.tables.schema import Column
from securefed.tables.spelling import TRUTH

_LARGE_SITE = 50
"""A site of so many patients is expected to have every common level of an outcome."""


class Event(NamedTuple):
    """The value of an outcome that the user named as the event."""

    label: str
    value: int
    """The position of a declared level, or else the number itself."""
    other_value: int | None = None
    """If the outcome declares no levels: the only other number that it holds."""

    @property
    def direction(self) -> int:
        """-1 if the event is the lower of two values, so that effects on it and on the column have opposite signs."""
        if self.other_value is None:
            is_lower = self.value == 0  # the first of the declared levels
        else:
            is_lower = self.value < self.other_value
        return -1 if is_lower else 1


def declared_event(name: str, column: Column, event: object, learns_graph: bool) -> Event | None:
    """Return a model's event, if one is named and the outcome declares its levels. A category must have one."""
    found = event_among_levels(name, column, event) if event is not None and column.levels else None
    if column.kind == "category" and found is None:
        raise InputError(
            f"the outcome {name!r} is a category; name the level that is the event with "
            + option("event")
            + ", or code the outcome as a number"
        )
    if column.kind == "category" and learns_graph:
        raise InputError(
            f"a graph cannot be learned for {name!r}, an outcome with more than two levels; state what to adjust for "
            "with " + option("adjustment_set")
        )
    return found


def check_has_reference_level(treatment: str, profile: Profile) -> None:
    if 0 not in profile.present_levels(treatment):
        raise InputError(
            f"no one has {profile.coverage.level_name(treatment, 0)!r}, the reference level of {treatment!r}; declare "
            "its levels with another level first"
        )


def event_among_levels(name: str, column: Column, event: object, given_as: str = "event") -> Event:
    """Find the event among an outcome's levels. For levels such as "no" and "yes", True and 1 also mean yes."""
    for match in (level_key, _truth):
        for position, level in enumerate(column.levels):
            if match(level) is not None and match(level) == match(event):
                return Event(str(level), position)
    raise InputError(f"{name!r} has no level {event!r}; give one of {quoted(column.levels)} as " + option(given_as))


def event_among_numbers(name: str, values: Range, event: object, given_as: str = "event") -> Event:
    """Find the event in an outcome without levels, which must be a flag or be coded as 1 and 2."""
    if not values.is_not_binary:
        pair, value = (0, 1), _truth(event)
    elif not values.is_not_one_or_two:
        pair, value = (1, 2), {"1": 1, "2": 2}.get(level_key(event))
    else:
        raise InputError(
            option(given_as)
            + f" needs a column of levels, but {name!r} is a number with other values than 0 and 1, or 1 and 2; "
            "declare its levels with " + option("categorical") + ", which in a deployment is part of the study"
        )
    if value is None:
        raise InputError(
            f"{name!r} is read as {pair[0]} and {pair[1]}, and is never {event!r}; give one of those as "
            + option(given_as)
        )
    return Event(str(event), value, other_value=sum(pair) - value)


def check_event_is_plain(name: str, column: Column, are_levels_declared: bool, given_as: str = "event") -> None:
    """For a model of times without `event=`: raise unless the outcome's 1, or its second level, must be the event."""
    if not column.levels:
        if means_no_event(name):
            raise InputError(
                f"by its name, {name!r} may be 1 for the patients who had no event; give the value that marks an "
                "event, as in " + option(given_as, 0) + " or " + option(given_as, 1)
            )
        return
    first, second = map(str, column.levels[:2])
    # Levels that were drafted from the data are merely sorted, so declared levels may be the wrong way round too.
    if {_truth(first), _truth(second)} == {0, 1}:
        event_by_name = 0 if means_no_event(name) else 1  # in a column called "alive", the event is "no"
        seems_reversed = _truth(second) != event_by_name
    else:
        seems_reversed = means_no_event(second) or means_event(first)
    if seems_reversed or not are_levels_declared or len(column.levels) > 2:
        raise InputError(
            f"{name!r} has the levels {quoted(column.levels)}, and it is not plain which is the event; name that level "
            "with " + option(given_as)
        )


def check_sites_code_alike(name: str, profile: Profile, are_levels_declared: bool) -> None:
    """Raise if two of an outcome's levels seem to share the sites between them, as "dead" and "deceased" might.

    The event would then be missed at some sites.
    """
    coverage = profile.coverage
    if profile.patients < _LARGE_SITE * profile.sites:
        return
    counted = zip(coverage.levels, profile.site_counts.having_level, strict=True)
    sites_with = {coverage.level_name(*level): sites for level, sites in counted if level[0] == name and sites}
    for first, second in combinations(sites_with, 2):
        sites = sites_with[first] + sites_with[second]
        if sites == profile.sites or (sites < profile.sites and not are_levels_declared):
            raise InputError(
                f"in {name!r}, {first!r} occurs at {sites_with[first]} of the {profile.sites} sites and {second!r} at "
                f"{sites_with[second]}, so the sites seem to code the outcome differently; code it alike at every "
                "site, with one level for the event and one for all else"
            )


def check_not_coded_one_and_two(name: str, column: Column, values: Range) -> None:
    """Raise if an outcome of only 1 and 2 would be taken for a count, unless its bounds say that it is one."""
    is_so_everywhere = values.is_not_binary and not values.is_not_one_or_two
    is_declared_count = column.bounds is not None and column.bounds[1] > 2
    if is_declared_count or not (is_so_everywhere or values.has_site_of_ones_and_twos):
        return
    raise InputError(
        f"at one site or more, the outcome {name!r} is only ever 1 or 2, which looks like a code; code it alike at "
        "every site, and give the value that marks an event, as in "
        + option("event", 2)
        + ". If it does count events, give it bounds "
        "beyond 2 in the schema"
    )


def check_has_arms(name: str, values: Range) -> None:
    """Raise unless a column without declared levels is a flag."""
    if values.is_not_binary:
        raise InputError(
            f"{name!r} has other values than 0 and 1. Arms and subgroups need levels: cut it into bands, as in "
            f"cut({name_text(name)}, …) with the cut points, or name it in " + option("categorical")
        )


def check_has_no_levels(name: str, column: Column) -> None:
    if column.levels:
        raise InputError(
            f"the time {name!r} has the levels {quoted(column.levels)}; give each patient's length of follow-up as a "
            "number"
        )


def check_not_dates(name: str, column: Column, values: Range) -> None:
    """Raise if a time seems to hold calendar dates, unless the schema gives it a unit."""
    if column.unit or not (values.has_dates or names_a_date(name)):
        return
    raise InputError(
        f"the time {name!r} seems to hold calendar dates, at one site or more; subtract each patient's date of entry, "
        "to give the length of follow-up. If it is such a length already, declare its unit in the schema"
    )


def _truth(level: object) -> int | None:
    truth = (TRUTH | {"0": 0, "1": 1}).get(level_key(level))
    return None if truth is None else int(truth)
