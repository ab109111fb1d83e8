"""The result of `fed_survival`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import msgspec
import pandas as pd

from securefed.results import content
from securefed.results.result import Result, StoredResult
from securefed.results.sections import Curve, CurvePoint, CurvesSection, Section, TableSection


class LogRank(msgspec.Struct, frozen=True):
    """The log-rank test, stratified by site, that all the arms have the same survival."""

    statistic: float
    df: int
    p_value: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Survival(Result):
    """Kaplan-Meier curves, one for each arm."""

    kind = "survival"

    time: str
    event: str
    """The event in words, such as "died" or "status being deceased"."""
    by: str | None
    confidence: float
    curves: list[Curve]
    logrank: LogRank | None
    """None if there is only one curve."""
    has_chosen_times: bool
    """Whether the user chose the times of the table."""

    @property
    def medians(self) -> dict[str, float]:
        """Each arm's median survival time, which is NaN if the curve does not fall to one half."""
        return {curve.arm: _or_nan(curve.median) for curve in self.curves}

    @property
    def median_intervals(self) -> dict[str, tuple[float, float]]:
        return {curve.arm: (_or_nan(curve.median_low), _or_nan(curve.median_high)) for curve in self.curves}

    @property
    def arms(self) -> pd.DataFrame:
        """The patients and the events in each arm."""
        return pd.DataFrame([(curve.arm, curve.patients, curve.events) for curve in self.curves], columns=_OF_ARMS)

    def to_frame(self) -> pd.DataFrame:
        """Return arm, time, at_risk, survival, ci_low and ci_high: at the chosen times, or else after every step."""
        rows = [
            (curve.arm, *msgspec.structs.astuple(point))
            for curve in self.curves
            for point in (curve.table if self.has_chosen_times else curve.steps)
        ]
        frame = pd.DataFrame(rows, columns=["arm", *CurvePoint.__struct_fields__])
        return frame.astype(dict.fromkeys(("time", "survival", "ci_low", "ci_high"), float))

    @property
    def title(self) -> str:
        return "Survival curves"

    @property
    def headings(self) -> list[str]:
        heading = f"Survival curves: {self.event}" + (f", by {self.by}" if self.by else "") + self._among
        return [heading, f"{heading}, over {self.time}"]

    @property
    def patients_by_arm(self) -> list[tuple[str, int]]:
        return [(curve.label, curve.patients) for curve in self.curves] if self.by else []

    def __repr__(self) -> str:
        return f"<Survival curves: {self.subtitle}>"

    def _own_sections(self) -> tuple[Section, ...]:
        level = f"{100 * self.confidence:g}%"
        medians: list[list[Any]] = [
            [
                curve.label,
                curve.patients,
                curve.events,
                _time_text(curve.median),
                " to ".join(dict.fromkeys(map(_time_text, (curve.median_low, curve.median_high)))),
            ]
            for curve in self.curves
        ]
        test = ""
        if self.logrank:
            p_value = content.p_value_text(self.logrank.p_value)
            test = f"Log-rank test, stratified by site: χ² = {self.logrank.statistic:.3g} on "
            test += f"{self.logrank.df} df, p {p_value if p_value.startswith('<') else '= ' + p_value}."
        return (
            CurvesSection(self.curves, self.time, self.event, self.confidence, self._end_of_plot, test),
            TableSection([*_OF_ARMS, f"median {self.time}", f"{level} interval"], medians, title="Events and medians"),
        )

    @property
    def _end_of_plot(self) -> float:
        """The plot ends at the last chosen time. By default it goes on for one more step of its table, at most."""
        times, end = [point.time for point in self.curves[0].table], max(curve.end for curve in self.curves)
        if self.has_chosen_times or len(times) < 2:
            return min(times[-1], end) or end
        return min(2 * times[-1] - times[-2], end)

    def _stored(self, **common: Any) -> StoredSurvival:
        return StoredSurvival(**{name: getattr(self, name) for name in _OWN_FIELDS}, **common)


_OF_ARMS = ["arm", "patients", "events"]
_OWN_FIELDS = "time", "event", "by", "confidence", "curves", "logrank", "has_chosen_times"


class StoredSurvival(StoredResult, tag=Survival.kind):
    time: str
    event: str
    by: str | None
    confidence: float
    curves: list[Curve]
    logrank: LogRank | None
    has_chosen_times: bool

    def to_result(self) -> Survival:
        return Survival(**self.common_fields(), **{name: getattr(self, name) for name in _OWN_FIELDS})


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value


def _time_text(time: float | None) -> str:
    return "not reached" if time is None else content.number(time, 6)
