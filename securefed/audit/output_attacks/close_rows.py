"""Looks for totals whose rows differ by only a few people, so that subtracting them gives those people's values."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, combinations, islice

import numpy as np
import pandas as pd

from securefed.analysis.registry import BUILT_IN
from securefed.analysis.screening.group_counts import GroupCounts
from securefed.analysis.screening.patient_flow import FlowCounts
from securefed.analysis.screening.rule_counts import Counts
from securefed.analysis.screening.scales import ColumnScales
from securefed.array_types import Indices, Matrix
from securefed.audit.findings import Outcome, outcome_of, shown
from securefed.audit.observing import ObservedSum
from securefed.audit.output_attacks.subtracting import FEWEST_PEOPLE, differences
from securefed.errors import quoted
from securefed.names import key
from securefed.tables.questions import Columns
from securefed.tables.rows import Rows
from securefed.tables.study import Study

_MOST_CHOICES = 300


@dataclass(frozen=True)
class _Answer:
    """An exact total, with the rows of all the sites behind it in one frame."""

    name: str
    observed: ObservedSum
    rows: pd.DataFrame


def check_close_rows(sums: Sequence[ObservedSum]) -> Outcome:
    """Try each way of subtracting totals in turn, and report the leaks of the first way that finds any."""
    answers = _exact_answers(sums)
    shared, choices = _column_choices(answers)

    def attempts() -> Iterator[Iterator[str]]:
        yield _through_noise(sums)
        yield _close_questions(sums)
        for columns in choices[:_MOST_CHOICES]:
            having_columns = [answer for answer in answers if set(columns) <= set(answer.rows)]
            yield _few_people(having_columns, list(columns), is_all_shared=columns in shared)
        yield differences(sums)

    for attempt in attempts():
        if leaks := list(attempt):
            return outcome_of(leaks, "")
    if not any(observed.tables for observed in sums):
        return "not applicable", "no statistic of tables was summed"
    if not answers:
        return "passed", "no difference of two noisy or blurred sums comes close to the few rows by which they differ"
    detail = f"no combination of {len(answers)} sets of rows leaves fewer than {FEWEST_PEOPLE} people"
    if len(choices) > _MOST_CHOICES:
        detail += f"; only {_MOST_CHOICES} of {len(choices)} choices of columns were tried"
    return "passed", detail


def _exact_answers(sums: Sequence[ObservedSum]) -> list[_Answer]:
    """Return the first exact total that was made of each different set of rows. Mere counts are left out."""
    answers: dict[object, _Answer] = {}
    for number, observed in enumerate(sums, start=1):
        if (
            observed.tables
            and not isinstance(observed.asked, GroupCounts | FlowCounts | Counts)
            and _is_exact(observed)
        ):
            rows = observed.stacked
            contents = tuple(rows.columns), len(rows), int(_hashes(rows).sum())
            answers.setdefault(contents, _Answer(f"sum {number} ({observed.statistic})", observed, rows))
    return list(answers.values())


def _column_choices(answers: list[_Answer]) -> tuple[set[Columns], list[Columns]]:
    """Return the sets of columns that two answers share, and the choices to try: those sets, then single columns."""
    shared = {tuple(name for name in first.rows if name in second.rows) for first, second in combinations(answers, 2)}
    shared.discard(())
    singles = {(name,) for names in shared for name in names} - shared
    return shared, [*sorted(shared, key=len, reverse=True), *singles]


def _is_exact(observed: ObservedSum) -> bool:
    """Say whether a total has no noise. Even in a blurred study, a user's own statistic may ignore the weights."""
    if not Study.of(observed.study).is_blurred:
        return not observed.study.privacy
    if observed.statistic in BUILT_IN:
        return False
    exact = np.sum([observed.as_vector(own) for own in observed.without_weights()], axis=0)
    return bool(np.allclose(observed.flat_total, exact, 1e-9, observed.total.error_bound))


def _through_noise(sums: Sequence[ObservedSum]) -> Iterator[str]:
    """Subtract the private sums whose rows nearly agree, and see whether the noise hides what is left."""

    def without_noise(observed: ObservedSum) -> Matrix:
        return np.asarray(
            np.sum([observed.as_vector(observed.asked.without_noise(rows)) for rows in observed.rows.values()], axis=0)
        )

    def people(observed: ObservedSum) -> Counter[bytes]:
        return Counter(row.tobytes() for table in observed.tables.values() for row in table.values)

    private = [(number, one, people(one)) for number, one in enumerate(sums, 1) if one.tables and one.study.privacy]
    for (a, first, before), (b, second, after) in islice(combinations(private, 2), _MOST_CHOICES):
        differing = (before - after).total() + (after - before).total()
        if first.total._layout == second.total._layout and 0 < differing < FEWEST_PEOPLE:
            change = second.flat_total - first.flat_total
            true = without_noise(second) - without_noise(first)
            if np.linalg.norm(change - true) < 0.1 * np.linalg.norm(true):
                yield f"sum {b} − sum {a} ({first.statistic}) gives what {differing} row(s) add, in spite of the noise"


def _few_people(answers: list[_Answer], columns: list[str], is_all_shared: bool) -> Iterator[str]:
    """Find two exact totals, or a combination of more, whose rows differ by only a few people.

    A person is recognised by their values in these columns, since the totals cannot tell people apart any better.

    Args:
        is_all_shared: These are all the columns that some two of the answers share, and not just one of them.
    """
    hashes = [_hashes(answer.rows[columns].dropna()) for answer in answers]
    # Equal rows are numbered, so that each stands for another person.
    people = [(own + own.groupby(own).cumcount().astype(np.uint64)).to_numpy() for own in hashes]
    # With few different values, large changes can cancel by chance, and nobody could tell that they had.
    are_distinct = all(2 * own.nunique() > len(own) for own in hashes)
    # A group is the people who are in the very same answers. `groups` is [answer, group].
    everyone = np.unique(np.concatenate(people))
    groups, sizes = np.unique([np.isin(everyone, own) for own in people], axis=1, return_counts=True)

    for (a, first), (b, second) in combinations(enumerate(answers), 2):
        gone = sizes[groups[a] > groups[b]].sum()
        new = sizes[groups[a] < groups[b]].sum()
        is_nested = is_all_shared and not (gone and new) and set(columns) in (set(first.rows), set(second.rows))
        if 0 < gone + new < FEWEST_PEOPLE and (are_distinct or is_nested):
            values = _one_person(first.observed, second.observed, columns) if gone + new == 1 else ""
            yield f"{first.name} and {second.name} differ by {gone + new} row(s) of {quoted(columns)}{values}"

    if not are_distinct:
        return
    solutions = np.linalg.pinv(groups.astype(float))
    is_isolated = (solutions * groups.T).sum(axis=1) > 1 - 1e-9
    for group in np.flatnonzero(is_isolated & (sizes < FEWEST_PEOPLE)):
        multiples = solutions[group]
        used = np.flatnonzero(np.abs(multiples) > 1e-9)
        if len(used) > 2:
            how = " ".join(f"{multiples[k]:+.3g} × {answers[k].name}" for k in used)
            yield f"{how} leaves {sizes[group]} row(s) of {quoted(columns)}"


def _close_questions(sums: Sequence[ObservedSum]) -> Iterator[str]:
    """Find two exact answers to a user's own statistic that differ through only a few people.

    Such a statistic may pick rows by its parameters, as with the age limits 89 and 90.
    """
    custom = [
        (number, observed)
        for number, observed in enumerate(sums, 1)
        if observed.asked and observed.statistic not in BUILT_IN and _is_exact(observed)
    ]
    for (a, first), (b, second) in islice(combinations(custom, 2), _MOST_CHOICES):
        are_alike = type(first.asked) is type(second.asked) and first.total._layout == second.total._layout
        if not (are_alike and _same_rows(first, second)):
            continue
        people = chain(*(_differing_rows(first, second, rows, np.arange(len(rows))) for rows in first.rows.values()))
        # A statistic that cannot be computed on a single row is not a sum over people.
        with suppress(Exception), np.errstate(all="ignore"):
            count = len(list(islice(people, FEWEST_PEOPLE)))
            if 0 < count < FEWEST_PEOPLE:
                change = second.flat_total - first.flat_total
                yield f"sum {b} − sum {a} ({first.statistic}) comes from {count} row(s): {shown(change)}"


def _differing_rows(first: ObservedSum, second: ObservedSum, rows: Rows, among: Indices) -> Iterator[int]:
    """Find by bisection the rows on which two questions give different answers."""
    subset = rows.subset(np.isin(np.arange(len(rows)), among))
    if np.allclose(first.computed(subset), second.computed(subset), 1e-9, 0):
        return
    if len(among) == 1:
        yield among[0]
    else:
        for half in np.array_split(among, 2):
            yield from _differing_rows(first, second, rows, half)


def _same_rows(first: ObservedSum, second: ObservedSum) -> bool:
    tables = zip(first.tables.values(), second.tables.values(), strict=False)
    return all(a.columns == b.columns and np.array_equal(a.values, b.values) for a, b in tables)


def _one_person(first: ObservedSum, second: ObservedSum, columns: list[str]) -> str:
    """If both totals are sums of the columns' scales, finish a finding with what they show of the one person."""
    are_scales = isinstance(first.asked, ColumnScales) and isinstance(second.asked, ColumnScales)
    if not are_scales or first.asked.pooled != second.asked.pooled:
        return ""

    def totals(observed: ObservedSum) -> Matrix:
        keys = [key(name) for name in observed.coverage.variables]
        entry = observed.total.value["sums" if observed.asked.pooled else "squares"]
        return np.asarray(entry[[keys.index(name) for name in columns]])

    larger, smaller = sorted((first, second), key=lambda observed: -observed.total.value["rows"])
    difference = totals(larger) - totals(smaller)
    if first.asked.pooled:
        return f", and subtracting gives that person's values: {shown(difference)}"
    distances = np.sqrt(np.abs(difference))
    return f", and subtracting gives that person's distances from their site's means: {shown(distances)}"


def _hashes(rows: pd.DataFrame) -> pd.Series:
    return pd.util.hash_pandas_object(rows, index=False).reset_index(drop=True)
