"""Subtracts two totals whose rows nearly agree, and sees whether what is left is those few people's values.

This attack works on exact and blurred totals alike, and so tests the blurring. The true rows serve only to choose which
totals to try, and to say how close the result came.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np
import pandas as pd

from securefed.audit.findings import shown
from securefed.audit.observing import ObservedSum
from securefed.errors import quoted
from securefed.methods.describe.statistics import BaselineMeans
from securefed.methods.ece.statistics import Scatter
from securefed.methods.ishc.statistics import CumulantSums
from securefed.names import key
from securefed.tables.tensor_cells import cells

FEWEST_PEOPLE = 10
"""A number that is about fewer people than this counts as a leak."""
_MOST_PAIRS = 2000
_MOST_CELLS = 20_000
_CLOSE = 0.25
"""The median relative error below which a difference counts as recovered."""
_BY_CHANCE = 1e-4

Cell = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class _Group:
    """What one total released about one group of people: means or sums of products, in the columns' own units."""

    name: str
    rows: pd.DataFrame
    released: dict[Cell, float]
    exact: dict[Cell, float]
    """What would have been released without blurring."""


def differences(sums: Sequence[ObservedSum]) -> Iterator[str]:
    """Describe each pair of totals whose difference comes close to what the few people between them really add."""
    groups = [group for number, observed in enumerate(sums, 1) for group in _groups(f"sum {number}", observed)]
    for first, second in islice(combinations(groups, 2), _MOST_PAIRS):
        shared = [cell for cell in first.released if cell in second.released]
        if not shared:
            continue
        columns = list(dict.fromkeys(name for cell in shared for name in cell))
        before, after = (Counter(pd.util.hash_pandas_object(one.rows[columns], index=False)) for one in (first, second))
        people = max((before - after).total(), (after - before).total())
        # Third cumulants are so many equations that they determine more people than a covariance does.
        has_cumulants = len(shared[-1]) > 2
        safe_number = max(FEWEST_PEOPLE, len(shared) / len(columns)) if has_cumulants else FEWEST_PEOPLE
        if not 0 < people < safe_number:
            continue
        found = np.array([second.released[cell] - first.released[cell] for cell in shared])
        true = np.array([second.exact[cell] - first.exact[cell] for cell in shared])
        has_changed = np.abs(true) > 1e-9 * np.abs([first.exact[cell] for cell in shared])
        # With few numbers, noise can come close to 0 by chance, so they must then agree more closely.
        tolerance = min(_CLOSE, _BY_CHANCE ** (2 / (has_changed.sum() + 1)))
        if has_changed.any() and np.median(np.abs(found[has_changed] / true[has_changed] - 1)) < tolerance:
            yield f"{second.name} − {first.name} gives what {people} row(s) of {quoted(columns)} add: {shown(found)}"


def _groups(name: str, observed: ObservedSum) -> Iterator[_Group]:
    if isinstance(observed.asked, BaselineMeans):
        yield from _arms(name, observed)
    elif isinstance(observed.asked, Scatter | CumulantSums):
        yield _products(name, observed)


def _arms(name: str, observed: ObservedSum) -> Iterator[_Group]:
    asked, rows, sums = observed.asked, observed.stacked, observed.total.value

    def group(label: str, people: pd.DataFrame, columns: Sequence[str], totals: np.ndarray) -> _Group:
        present = {key(column): own for column, own in zip(columns, totals, strict=True) if own[0]}
        released: dict[Cell, float] = {(column,): own[1] / own[0] for column, own in present.items()}
        return _Group(f"{name} ({label})", people, released, {(column,): people[column].mean() for column in present})

    everyone = np.concatenate([sums["by arm"].sum(axis=1), sums["overall"].sum(axis=1)])
    yield group("a baseline table", rows, asked.columns(), everyone)
    if not asked.by:
        return
    for arm in range(asked.arms(observed.coverage)):
        label = observed.coverage.label(asked.by, arm)
        yield group(f"the means for {label}", rows[rows[key(asked.by)] == arm], asked.by_arm, sums["by arm"][:, arm])


def _products(name: str, observed: ObservedSum) -> _Group:
    asked = observed.asked
    names = [key(name) for name in observed.coverage.variables]
    entries = {"products": cells(len(names), 2)}
    if isinstance(asked, CumulantSums):
        entries = {f"order {order}": at for order, at in asked.by_order().items() if order < 4}
    units = np.ldexp(1.0, asked.exponents)
    without_weights = observed.without_weights()
    released: dict[Cell, float] = {}
    exact: dict[Cell, float] = {}
    for entry, at in entries.items():
        if len(at) <= _MOST_CELLS:
            labels = [tuple(sorted(names[k] for k in cell)) for cell in at]
            scale = units[at].prod(axis=1)
            released |= dict(zip(labels, observed.total.value[entry] * scale, strict=True))
            exact |= dict(zip(labels, sum(own[entry] for own in without_weights) * scale, strict=True))
    return _Group(f"{name} ({observed.statistic})", observed.stacked, released, exact)
