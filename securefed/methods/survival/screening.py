"""The opening sums for survival curves, which also settle what the event is and that the times are lengths of time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from securefed.analysis.screening.needs import Needs, Range
from securefed.analysis.screening.scales import ColumnScales
from securefed.analysis.session import Session
from securefed.disclosure.rule import Moment
from securefed.disclosure.subgroups import Split
from securefed.errors import InputError
from securefed.methods import meaning
from securefed.methods.regression.families import COX
from securefed.methods.survival.statistics import FollowUp, LifeTable, LogRankSums
from securefed.option_text import option

_OPTION = "event_level"


def screen(session: Session, variables: Mapping[str, str], event_level: object) -> tuple[FollowUp, str]:
    """Return the follow-up that the sites are to be asked about, and its event in words.

    Args:
        variables: The variable for each of the roles "time" and "event", and for any "by" and "start".
    """
    if len(set(variables.values())) < len(variables):
        raise InputError(f"one column is given in two roles, among {', '.join(variables)}; name it only once")
    time, outcome, by, start = variables["time"], variables["event"], variables.get("by"), variables.get("start")
    schema, is_declared = session.coverage.schema, session.has_declared_levels(outcome)

    event = None
    if event_level is None:
        meaning.check_event_is_plain(outcome, schema.of(outcome), is_declared, _OPTION)
    elif schema.of(outcome).levels:
        event = meaning.event_among_levels(outcome, schema.of(outcome), event_level, _OPTION)
    checks: dict[str, Callable[[Range], None] | None] = {outcome: None}
    for name in filter(None, (time, start)):
        if name in session.coverage.derived:
            raise InputError(f"the time {name!r} is a term, but survival curves take a column; name the column itself")
        meaning.check_has_no_levels(name, schema.of(name))
        checks[name] = partial(_check_time, session, name)
    if by and not schema.of(by).levels:
        checks[by] = partial(meaning.check_has_arms, by)
    if event is None:
        checks[outcome] = partial(_check_outcome, outcome, event_level)

    session.screen(
        Needs(
            [LogRankSums, LifeTable],
            scales=ColumnScales(pooled=True, collinear=False, partial_sites=False),
            partial_sites=False,
            moments=[Moment(2)],
            split=Split((), by) if by else None,
            ranges=checks,
            outcomes=(outcome,),
            interval=(start, time) if start else None,
        )
    )
    if start is None:
        session.profile.check_one_row_each("a survival curve", "give each row's start with " + option("start"))
    if event is None and event_level is not None:
        event = meaning.event_among_numbers(outcome, session.profile.ranges[outcome], event_level, _OPTION)
    if event is None:
        levels = schema.of(outcome).levels
        return FollowUp(time, outcome, by, start), f"{outcome} being {levels[1]}" if levels else outcome
    meaning.check_sites_code_alike(outcome, session.profile, is_declared)
    return FollowUp(time, outcome, by, start, event.value, event.other_value), f"{outcome} being {event.label}"


def _check_time(session: Session, name: str, values: Range) -> None:
    meaning.check_not_dates(name, session.coverage.schema.of(name), values)
    COX.check_time(name, values)


def _check_outcome(name: str, event_level: object, values: Range) -> None:
    if event_level is not None:
        meaning.event_among_numbers(name, values, event_level, _OPTION)
    elif values.is_not_binary:
        raise InputError(
            f"the event {name!r} has other values than 0 and 1; name the value that marks an event with "
            + option(_OPTION)
        )
