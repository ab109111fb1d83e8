"""Looks for sums of tables whose rows differ by only a few people."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, combinations, islice

import numpy as np
import pandas as pd

from securefed.analysis.registry import BUILT_IN
from securefed.analysis.screening.patient_flow import FlowCounts
from securefed.analysis.screening.rule_counts import Counts
from securefed.analysis.screening.scales import Screening
from securefed.array_types import Indices, Matrix
from securefed.audit.findings import Outcome, outcome_of, shown
from securefed.audit.observing import ObservedSum
from securefed.audit.output_attacks.subtracting import FEWEST_PEOPLE, differences
from securefed.errors import quoted
from securefed.names import key
from securefed.tables.rows import Rows
from securefed.tables.study import Study

_MOST_CHOICES = 300


@dataclass(frozen=True)
class _Answer:
    """The first sum that was made of some rows, with those of all sites stacked."""

    name: str
    observed: ObservedSum
    rows: pd.DataFrame


def check_close_rows(sums: Sequence[ObservedSum]) -> Outcome:
    if leaks := list(_through_noise(sums)):
        return outcome_of(leaks, "")
    answers: dict[object, _Answer] = {}
    for number, observed in enumerate(sums, start=1):
        if observed.tables and not isinstance(observed.asked, FlowCounts | Counts) and _is_exact(observed):
            contents = tuple((rows := observed.stacked).columns), len(rows), int(_hashes(rows).sum())
            answers.setdefault(contents, _Answer(f"sum {number} ({observed.statistic})", observed, rows))
    if leaks := list(_close_questions(sums)):
        return outcome_of(leaks, "")
    pairs = combinations(answers.values(), 2)
    shared = {tuple(name for name in first.rows if name in second.rows) for first, second in pairs} - {()}
    choices = [*sorted(shared, key=len, reverse=True), *{(name,) for names in shared for name in names} - shared]
    cut = f"; only {_MOST_CHOICES} of {len(choices)} choices of columns were tried" * (len(choices) > _MOST_CHOICES)
    for columns in choices[:_MOST_CHOICES]:
        family = [answer for answer in answers.values() if set(columns) <= set(answer.rows)]
        if leaks := list(_few_people(family, list(columns), is_all_shared=columns in shared)):
            return outcome_of(leaks, "")
    if leaks := list(differences(sums)):
        return outcome_of(leaks, "")
    if not any(observed.tables for observed in sums):
        return "not applicable", "no statistic of tables was summed"
    if not answers:
        return "passed", "no difference of two noisy or blurred sums comes close to the few rows by which they differ"
    return "passed", f"no combination of {len(answers)} sets of rows leaves fewer than {FEWEST_PEOPLE} people{cut}"


def _is_exact(observed: ObservedSum) -> bool:
    """In a blurred study that is so for a user's own statistic, if its total is what it would be without weights."""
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
            change, true = second.flat_total - first.flat_total, without_noise(second) - without_noise(first)
            if np.linalg.norm(change - true) < 0.1 * np.linalg.norm(true):
                yield f"sum {b} − sum {a} ({first.statistic}) gives what {differing} row(s) add, in spite of the noise"


def _few_people(answers: list[_Answer], columns: list[str], is_all_shared: bool) -> Iterator[str]:
    """A person is known by their values in these columns, since the totals can tell no more either."""
    hashes = [_hashes(answer.rows[columns].dropna()) for answer in answers]
    people = [(own + own.groupby(own).cumcount().astype(np.uint64)).to_numpy() for own in hashes]
    # With few different values, large changes can cancel by chance, and nobody could tell that they had.
    are_distinct = all(2 * own.nunique() > len(own) for own in hashes)
    everyone = np.unique(np.concatenate(people))
    groups, sizes = np.unique([np.isin(everyone, own) for own in people], axis=1, return_counts=True)
    for (a, first), (b, second) in combinations(enumerate(answers), 2):
        gone, new = sizes[groups[a] > groups[b]].sum(), sizes[groups[a] < groups[b]].sum()
        is_nested = is_all_shared and not (gone and new) and set(columns) in (set(first.rows), set(second.rows))
        if 0 < gone + new < FEWEST_PEOPLE and (are_distinct or is_nested):
            values = _one_person(first.observed, second.observed, columns) if gone + new == 1 else ""
            yield f"{first.name} and {second.name} differ by {gone + new} row(s) of {quoted(columns)}{values}"
    if are_distinct:
        solutions = np.linalg.pinv(groups.astype(float))
        for size, multiples, share in zip(sizes, solutions, (solutions * groups.T).sum(axis=1), strict=True):
            if size < FEWEST_PEOPLE and share > 1 - 1e-9 and len(used := np.flatnonzero(np.abs(multiples) > 1e-9)) > 2:
                how = " ".join(f"{multiples[k]:+.3g} × {answers[k].name}" for k in used)
                yield f"{how} leaves {size} row(s) of {quoted(columns)}"


def _close_questions(sums: Sequence[ObservedSum]) -> Iterator[str]:
    """A user's statistic may pick rows by its parameters, as with an age limit. Find who makes two answers differ."""

    def concerned(rows: Rows, among: Indices) -> Iterator[int]:
        part = rows.subset(np.isin(np.arange(len(rows)), among))
        if not np.allclose(first.computed(part), second.computed(part), 1e-9, 0):
            yield from (
                among if len(among) == 1 else chain(*(concerned(rows, half) for half in np.array_split(among, 2)))
            )

    own = [(number, one) for number, one in enumerate(sums, 1) if one.asked and one.statistic not in BUILT_IN]
    own = [(number, one) for number, one in own if _is_exact(one)]
    for (a, first), (b, second) in islice(combinations(own, 2), _MOST_CHOICES):
        if (
            type(first.asked) is type(second.asked)
            and first.total._layout == second.total._layout
            and _same_rows(first, second)
        ):
            people = chain(*(concerned(rows, np.arange(len(rows))) for rows in first.rows.values()))
            # A statistic that cannot be computed on a single row is no sum over people.
            with suppress(Exception), np.errstate(all="ignore"):
                if 0 < (count := len(list(islice(people, FEWEST_PEOPLE)))) < FEWEST_PEOPLE:
                    change = second.flat_total - first.flat_total
                    yield f"sum {b} − sum {a} ({first.statistic}) comes from {count} row(s): {shown(change)}"


def _same_rows(first: ObservedSum, second: ObservedSum) -> bool:
    tables = zip(first.tables.values(), second.tables.values(), strict=False)
    return all(a.columns == b.columns and np.array_equal(a.values, b.values) for a, b in tables)


def _one_person(first: ObservedSum, second: ObservedSum, columns: list[str]) -> str:
    """Say what the difference of two screening sums shows of the one person."""
    if (
        not all(isinstance(one.asked, Screening) for one in (first, second))
        or first.asked.pooled != second.asked.pooled
    ):
        return ""
    larger, smaller = sorted((first, second), key=lambda one: -one.total.value["rows"])
    entry = "sums" if first.asked.pooled else "squares"
    both = [
        one.total.value[entry][[list(map(key, one.coverage.variables)).index(name) for name in columns]]
        for one in (larger, smaller)
    ]
    if first.asked.pooled:
        return f", and subtracting gives that person's values: {shown(both[0] - both[1])}"
    distances = np.sqrt(np.abs(both[0] - both[1]))
    return f", and subtracting gives that person's distances from their site's means: {shown(distances)}"


def _hashes(rows: pd.DataFrame) -> pd.Series:
    return pd.util.hash_pandas_object(rows, index=False).reset_index(drop=True)
