"""`fed_survival`: screens the columns, sums the log-rank test and the life table, and assembles the curves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import chdtrc

from securefed.analysis.analysis import Analysis
from securefed.analysis.column_selection import ColumnSelection
from securefed.analysis.opening import is_private, open_analysis
from securefed.analysis.private_session import cannot_be_private
from securefed.backends import Backend
from securefed.disclosure.small_counts import whole_numbers
from securefed.errors import InputError, check_level
from securefed.methods.survival import screening, wording
from securefed.methods.survival.life_table import SummedLifeTable
from securefed.methods.survival.product_limit import ProductLimit
from securefed.methods.survival.result import LogRank, Survival
from securefed.methods.survival.statistics import FollowUp, LifeTable, LogRankSums
from securefed.names import listed
from securefed.option_text import as_keywords, option
from securefed.results.sections import Curve

STATISTICS = (LogRankSums, LifeTable)

_MOST_TIMES = 1000
_EVERYONE = "all"


def fed_survival(
    sites: Any,
    time: str,
    event: str,
    by: str | None = None,
    backend: str | Backend | None = None,
    *,
    times: float | Sequence[float] | None = None,
    start: str | None = None,
    event_level: str | float | None = None,
    where: str | None = None,
    confidence: float = 0.95,
    **options: Any,
) -> Survival:
    """Estimate Kaplan-Meier curves with their numbers at risk and medians, and compare them by the log-rank test.

    Args:
        sites: A mapping or sequence of DataFrames, arrays or file paths; or a `Connection` to real sites.
        time: The column of times to the event or to censoring.
        event: The column that says whether the time ended in the event.
        by: The column, or a term such as "cut(age, 65)", whose levels are the arms. Each arm gets a curve.
        backend: "shamir" by default. With a connection, the study decides.
        times: The times at which to give the survival and the numbers at risk. By default, a few round times.
        start: The column of times after which each row is at risk: for late entry, or for a patient with several rows.
        event_level: The level or value of `event` that is the event, such as "deceased". The others are censoring.
        where: A filter that selects the rows, such as "age >= 18".
        confidence: The level of the confidence intervals.
        options: How to read the tables, the disclosure rules, and the backend's options: see docs/reference/api.md.
    """
    roles = {"time": time, "event": event, "by": by, "start": start}
    for role, name in roles.items():
        if not (isinstance(name, str) or (name is None and role in ("by", "start"))):
            raise InputError(option(role) + f" takes the name of one column, not {name!r}")
    confidence = check_level("confidence", confidence)
    chosen_times = None if times is None else _checked_times(times)
    if is_private(sites, options.pop("privacy", None)):
        raise cannot_be_private("survival curves", "use a study whose totals are blurred")

    if where is not None:
        options["where"] = where
    selection = ColumnSelection(only_named=True, by_level=[] if event_level is None else [event])
    selection, columns = selection.with_terms([name for name in roles.values() if name])
    with open_analysis(sites, STATISTICS, backend, options, replace(selection, named=columns), None) as analysis:
        given = roles | {"times": chosen_times, "event_level": event_level}
        given = {name: value for name, value in given.items() if value is not None}
        analysis.command = f"securefed.fed_survival(sites{as_keywords(given | options)})"
        variables = {role: analysis.variable(name, role) for role, name in roles.items() if name}
        follow_up, event_in_words = screening.screen(analysis.session, variables, event_level)
        return _estimate(analysis, follow_up, event_in_words, chosen_times, confidence)


def _checked_times(times: Any) -> list[float]:
    chosen = listed(times)
    if not all(isinstance(time, Real) and 0 <= float(time) < 1e30 for time in chosen) or not chosen:
        raise InputError(option("times") + f" takes one or more numbers of at least 0, not {times!r:.100}")
    if len(chosen) > _MOST_TIMES:
        raise InputError(option("times") + f" takes at most {_MOST_TIMES:,} times; leave it out to get every step")
    return sorted(set(map(float, chosen)))


def _estimate(
    analysis: Analysis, follow_up: FollowUp, event: str, chosen_times: list[float] | None, confidence: float
) -> Survival:
    session, profile, by = analysis.session, analysis.session.profile, follow_up.by
    sums = session.sum(LogRankSums(follow_up)).value
    if sums["several spells"]:
        raise InputError(
            "some patient is at risk in two rows at once, or again after an event, but a survival curve follows each "
            "patient to their first event; keep only the rows up to that event"
        )
    arms = profile.present_levels(by) if by else [0]
    patients, events = (whole_numbers(sums[what][arms], round(sums[what].sum())) for what in ("patients", "events"))

    least = 0 if session.shows_everything else profile.study.rules.min_differing
    life_table = SummedLifeTable(session, follow_up, chosen_times, least, events.tolist())
    table_times, kept = life_table.table_times, life_table.edges_for_times
    curves, with_gaps = [], []
    for arm, patients_in_arm, events_in_arm in zip(arms, patients.tolist(), events.tolist(), strict=True):
        estimate = ProductLimit(life_table.of_arm(arm, patients_in_arm, events_in_arm), least, kept, confidence)
        name, label = (
            (profile.coverage.level_name(by, arm), profile.coverage.label(by, arm)) if by else (_EVERYONE,) * 2
        )
        table = list(map(estimate.at, table_times))
        curves.append(
            Curve(
                name,
                label,
                patients_in_arm,
                events_in_arm,
                estimate.steps,
                table,
                estimate.end,
                estimate.drops,
                *estimate.median(),
            )
        )
        if follow_up.start and estimate.has_gaps:
            with_gaps.append(label)

    if least:
        analysis.add([wording.merged_steps(least)])
    if moved := {time: edge for time, edge in kept.items() if not math.isclose(time, edge)}:
        analysis.add([wording.times_moved(moved)])
    if profile.study.is_blurred:
        analysis.add([wording.NOISY_COUNTS])
    if sums["blurred sizes"]:
        analysis.add([wording.blurred_too("The arms' sizes")])
    if sums["blurred events"]:
        analysis.add([wording.blurred_too("The counts of events, and any log-rank test,")])
    if with_gaps:
        analysis.add([wording.few_at_risk(with_gaps)])
    return Survival(
        method="survival",
        time=follow_up.time,
        event=event,
        by=by,
        confidence=confidence,
        curves=curves,
        logrank=_log_rank(sums, arms),
        has_chosen_times=chosen_times is not None,
        events=int(events.sum()),
        **analysis.result_fields(),
    )


def _log_rank(sums: dict[str, Any], arms: list[int]) -> LogRank | None:
    compared = arms[1:]
    if not compared:
        return None
    excess, variance = sums["excess"][compared], sums["variance"][np.ix_(compared, compared)]
    statistic = float(excess @ np.linalg.pinv(variance, rcond=1e-10, hermitian=True) @ excess)
    freedom = max(int(np.linalg.matrix_rank(variance, rtol=1e-10, hermitian=True)), 1)
    return LogRank(statistic, freedom, float(chdtrc(freedom, statistic)))
