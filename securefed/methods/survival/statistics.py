"""What a site sends for survival curves: its part of the log-rank test, and its counts over a public grid of times."""

from __future__ import annotations

from itertools import pairwise
from typing import Annotated, Any

import msgspec
import numpy as np

from securefed.analysis.screening.rule_counts import NOISY_COUNTS
from securefed.analysis.statistic import Statistic
from securefed.arithmetic.encoding import Encoding
from securefed.array_types import Flags, Matrix, Position
from securefed.methods.regression.correction import JITTER
from securefed.methods.regression.model import event_values
from securefed.methods.survival import grids
from securefed.tables.coverage import Coverage
from securefed.tables.noise import noise_label, noise_labels
from securefed.tables.rows import Rows, not_allowed

MOST_EDGES = 6000
_ON_EDGE = "events on the edge"
_COUNTED = "events", _ON_EDGE, "censored", "stay"


class FollowUp(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The columns that say how long each row was at risk, and how that ended. See `Model` for the event's coding."""

    time: str
    outcome: str
    by: str | None = None
    start: str | None = None
    event: Position | None = None
    no_event: Position | None = None

    def arm_count(self, coverage: Coverage) -> int:
        return coverage.level_count(self.by) if self.by else 1

    def in_arms(self, rows: Rows) -> Flags:
        """Return [row, arm]: whether the row is in the arm."""
        if self.by is None:
            return np.ones((len(rows), 1), bool)
        if not rows.has_levels(self.by):
            raise not_allowed("the column of arms must have levels")
        return np.equal.outer(rows[self.by], range(self.arm_count(rows.coverage)))

    def is_event(self, rows: Rows) -> Flags:
        if self.event is None and not rows.has_levels(self.outcome):
            raise not_allowed("the event must be a flag, or be named")
        return event_values(rows, self.outcome, self.event, self.no_event) > 0


class _OfFollowUp(Statistic):
    follow_up: FollowUp

    def columns(self) -> list[str]:
        follow_up = self.follow_up
        return [name for name in (follow_up.time, follow_up.outcome, follow_up.by, follow_up.start) if name]

    def subgroups(self) -> tuple[str, ...]:
        return (self.follow_up.by,) if self.follow_up.by else ()


class LogRankSums(_OfFollowUp):
    """Each arm's patients and events, and the site's stratum of the log-rank test, which uses the exact times."""

    name = "log-rank"
    encoding = Encoding(2.0**40, 2.0**-60)

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for survival curves, by arm: the patients, the events, and the events beyond those expected, with their "
            "variance. No event time leaves the site"
        )

    def label(self) -> str:
        return "patients and events by arm, and the log-rank test's sums"

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        arms = self.follow_up.arm_count(coverage)
        by_arm = dict.fromkeys(("patients", "events", "excess"), np.zeros(arms))
        return by_arm | {
            "variance": np.zeros((arms, arms)),
            "blurred events": 0,
            "blurred sizes": 0,
            "several spells": 0,
        }

    def compute(self, rows: Rows) -> dict[str, Any]:
        follow_up, sums = self.follow_up, self.shape(rows.coverage)
        in_arms, is_event = follow_up.in_arms(rows), follow_up.is_event(rows)
        if follow_up.start:
            is_so = rows.patients.have_several_spells(rows[follow_up.start], rows[follow_up.time], is_event)
            label = noise_labels(follow_up.outcome, [0], "spells")
            (sums["several spells"],) = rows.blur.presence(np.array([is_so]), label)
        if follow_up.by is None:
            weights = rows.blur.for_exact_count(follow_up.outcome)
            counts = {"patients": np.array([rows.patient_count]), "events": weights.values * is_event @ in_arms}
            return sums | counts | {"blurred events": weights.variances.any()}

        for_sizes = rows.blur.for_exact_count(follow_up.by)
        weights = rows.blur.for_exact_number(follow_up.outcome, follow_up.by, follow_up.time)
        excess, _ = self._log_rank(rows, in_arms, is_event, weights.values)
        _, variance = self._log_rank(rows, in_arms, is_event, rows.weights)
        labels = noise_labels(follow_up.by, range(len(excess)), repr(follow_up))
        jitter = JITTER * np.sqrt(variance.diagonal() / len(rows)) * rows.blur.count_noise(labels)
        return sums | {
            "patients": rows.patients.first(for_sizes.values) @ rows.patients.sum(in_arms),
            "events": weights.values * is_event @ in_arms,
            "excess": excess + jitter,
            "variance": variance * (1 + weights.variances.mean()),
            "blurred events": weights.variances.any(),
            "blurred sizes": for_sizes.variances.any(),
        }

    def _log_rank(self, rows: Rows, in_arms: Flags, is_event: Flags, weights: Matrix) -> tuple[Matrix, Matrix]:
        """Return each arm's observed less expected events, and the hypergeometric covariance of those."""
        stop = rows[self.follow_up.time]
        times, tied = np.unique(stop[is_event], return_counts=True)
        # The last column counts the rows without their weights.
        members = np.column_stack([in_arms * weights[:, None], np.ones(len(rows))])
        at_risk = _not_before(times, stop, members)
        if self.follow_up.start:
            at_risk -= _not_before(times, rows[self.follow_up.start], members)
        people, shares = at_risk[:, -1], at_risk[:, :-1] / at_risk[:, :-1].sum(axis=1, keepdims=True)
        events = np.bincount(np.searchsorted(times, stop[is_event]), weights[is_event], len(times))
        spread = events * (people - tied) / np.maximum(people - 1, 1)
        variance = np.diag(spread @ shares) - (shares.T * spread) @ shares
        np.fill_diagonal(variance, np.maximum(variance.diagonal(), 0))
        return weights * is_event @ in_arms - events @ shares, variance


class LifeTable(_OfFollowUp):
    """By arm, four counts for each edge of a grid of times. An entry after time 0 counts as minus one censoring.

    - "events": those after this edge, up to and including the next.
    - "events on the edge": those at the very time of the edge.
    - "censored": those who leave without an event from this edge to before the next.
    - "stay": for what share of that interval the censored patients were still at risk, in all.

    Weights could not make an interval with one event look empty. So under blurring each count gets noise instead. The
    intervals must then be of `grids.is_round`. Few of those hold any one time, and each always gets the same noise, so
    the coordinator cannot average the noise away by shifting the edges.
    """

    name = "life table"
    encoding = NOISY_COUNTS
    is_table_of_counts = True

    edges: Annotated[list[Annotated[float, msgspec.Meta(ge=0, le=1e30)]], msgspec.Meta(max_length=MOST_EDGES)]

    def __post_init__(self) -> None:
        if self.edges[:1] != [0] or any(low >= high for low, high in pairwise(self.edges)):
            raise ValueError("a grid of times must rise from 0")

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        if coverage.study.is_blurred:
            how = "in intervals between round times, each count with noise"
        else:
            how = "in intervals of time that the coordinator chooses, exactly, however few they are"
        return f"for survival curves, by arm: the patients who have an event, are censored or enter, {how}"

    def label(self) -> str:
        return "events and patients at risk by interval of time"

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        return dict.fromkeys(_COUNTED, np.zeros((self.follow_up.arm_count(coverage), len(self.edges))))

    def compute(self, rows: Rows) -> dict[str, Any]:
        follow_up, edges = self.follow_up, np.array(self.edges)
        stop, is_event = rows[follow_up.time], follow_up.is_event(rows)
        start = rows[follow_up.start] if follow_up.start else np.zeros(len(rows))
        by_arm = []
        for in_arm in follow_up.in_arms(rows).T:
            events = stop[in_arm & is_event]
            on_edge = _leaving(edges, events[np.isin(events, edges)])[0]
            after_edge = np.bincount(np.searchsorted(edges, events[events > 0]) - 1, None, len(edges))
            censored = _leaving(edges, stop[in_arm & ~is_event]) - _leaving(edges, start[in_arm & (start > 0)])
            by_arm.append([after_edge, on_edge, *censored])
        counts = np.swapaxes(by_arm, 0, 1)
        if rows.coverage.study.is_blurred:
            counts = counts + self._noise(rows)
        return dict(zip(_COUNTED, counts, strict=True))

    def _noise(self, rows: Rows) -> Matrix:
        if {self.follow_up.time, self.follow_up.start}.intersection(rows.coverage.derived):
            raise not_allowed("a time must be a column, since each term of it would get new noise")
        narrowest = grids.least_width(float(np.median(rows[self.follow_up.time])))
        if not all(grids.is_round(low, high) and high - low >= narrowest for low, high in pairwise(self.edges)):
            raise not_allowed("the intervals of time must be round, and not too narrow")
        spans = [(f"{low:.12g}", f"{high:.12g}") for low, high in pairwise([*self.edges, np.inf])]
        labels = [
            [noise_label("", None, repr((what, span[0] if what == _ON_EDGE else span))) for span in spans]
            for what in _COUNTED
        ]
        of_arms = noise_labels("", range(self.follow_up.arm_count(rows.coverage)), repr(self.follow_up))
        return rows.blur.count_noise(np.array(labels)[:, None, :] + of_arms[:, None])


def _not_before(times: Matrix, values: Matrix, members: Matrix) -> Matrix:
    """For each time, add up the rows of `members` whose value is at least that time."""
    order = np.argsort(values)
    from_each_row = np.vstack([members[order][::-1].cumsum(axis=0)[::-1], np.zeros(members.shape[1])])
    return np.asarray(from_each_row[np.searchsorted(values[order], times)])


def _leaving(edges: Matrix, times: Matrix) -> Matrix:
    """For each edge, count the times from there to before the next. Also add up how far into that interval they are."""
    share, before = np.modf(np.interp(times, edges, np.arange(len(edges))))
    return np.array([np.bincount(before.astype(np.intp), weights, len(edges)) for weights in (None, share)], float)
