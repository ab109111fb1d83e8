"""Tells what the value labels of a Stata, SPSS or SAS column mean: levels, points of a scale, or missing values."""

import re
from collections.abc import Collection, Mapping

import numpy as np

from securefed.errors import InputError
from securefed.names import key
from securefed.option_text import option
from securefed.tables.cells.codes import looks_like_a_code
from securefed.tables.cells.raw import RawColumn, RawTable, Values
from securefed.tables.cells.widths import is_among
from securefed.tables.event_words import means_event, means_no_event
from securefed.tables.schema import Column
from securefed.tables.spelling import as_written

Labels = Mapping[float, str]

_NO_ANSWER = re.compile(
    r"\b(refus\w+|declined|missing|unknown|inapplicable|invalid|skipped|dk|n/?a|no (answer|data|information|reply)"
    r"|(do|does|did|can|could) ?n.?t (know|remember|recall|say)|prefers? not|not (yet )?(applicable|available|done"
    r"|known|answered|ascertained|asked|assessed|collected|measured|recorded|reported|specified|stated|tested)"
    r"|(no|none|never) (measure\w*|record\w*|report\w*|assess\w*|tested|collected))\b"
)
_NOTHING = re.compile(
    r"(no(?!.(answer|data|information|reply|response|result|value))|non(?!.?response)|none|never|nil|zero|not at all"
    r"|absent|less than|under)\b|<"
)
"""Matches the start of a label that suits the measurement 0."""
_COMPARISON = re.compile(r"[<>≤≥+]|\b(or|and|over|under|above|below|than|least|plus)\b")
_DEGREE = re.compile(
    r"\b(no|not|none|never|always|very|strongly|extremely|low\w*|high\w*|min\w*|max\w*|least|most|less|more|mild|severe"
    r"|poor|excellent|good|bad|best|better|worst|worse|(dis)?agree|normal|easy|hard)\b"
)
"""Matches a word with which the end of a scale is described."""
_SHORT_SCALE, _WIDEST_SCALE = 5, 100
_FEW_CODES = 20
_DONT_KNOW = frozenset({8.0, 9.0})
"""The usual codes for a missing value beside a scale of one digit."""


def is_category(labels: Labels, values: Values, is_nominal: bool = False) -> bool:
    """Say whether a column's values are codes of levels: all have labels, or most of the file's codes do.

    Args:
        is_nominal: The file says that the values have no order. Two labels among few codes are then enough. That mark
            alone is not, since SPSS gives it to many measurements too.
    """
    if all(_means_no_answer(code, label) for code, label in labels.items()):
        return False
    unlabelled = np.unique(values[~np.isnan(values) & ~is_among(values, labels)])
    if not len(unlabelled):
        return True
    described = labels.keys() - _sure_codes(labels, unlabelled[0])
    if {*described, *unlabelled} <= {0, 1}:
        # It is binary as it stands, unless a label says that 1 is no event.
        return means_no_event(labels.get(1, "")) or means_event(labels.get(0, ""))
    if is_nominal and len(described) > 1 and len(unlabelled) <= _FEW_CODES:
        return True
    anchors = _anchors(described, unlabelled[0], unlabelled[-1])
    has_labels_only_at_ends = len(anchors) == 2 and max(anchors) - min(anchors) > 2
    return len(described) > len(unlabelled) and not has_labels_only_at_ends


def missing_codes(column: RawColumn, values: Values, declared: Column, table: RawTable) -> list[float]:
    """List the labelled values that stand for a missing value in a column of numbers. Raise if one is doubtful."""
    labels = column.value_labels
    unlabelled = values[~np.isnan(values) & ~is_among(values, labels)]
    are_levels = not len(unlabelled) or is_category(labels, values)
    is_declared_binary = declared.kind == "binary" or declared.bounds == (0, 1)
    if is_declared_binary or (not are_levels and np.isin(unlabelled, (0, 1)).all()):
        labels = _without_truth_values(labels)
    if are_levels:  # the schema asks for their codes
        codes = _sure_codes(labels, min(unlabelled, default=0))
        highest = max({*labels, *unlabelled} - codes - _DONT_KNOW, default=9)
        return list(codes | _set_apart(labels.keys() - codes, highest + 1))
    codes = _sure_codes(labels, unlabelled.min()) | _beyond_bounds(labels, declared)
    anchors = _anchors(labels.keys() - codes, unlabelled.min(), unlabelled.max())
    if _may_be_levels(anchors, labels) and not declared.bounds:
        anchors = set()
    for code in sorted(labels.keys() - codes - anchors):
        has_code = is_among(values, [code])
        if has_code.any() and not _is_quantity(code, labels[code]):
            raise InputError(
                f"{as_written(code)} on {table.place(has_code.argmax())} has the label {labels[code][:40]!r}, and most "
                "values have none; if it is a code for a missing value, declare it with "
                + option("missing")
                + ". If it is a measurement, name the column in "
                + option("keep_labelled")
                + ", and if the column is a category, in "
                + option("categorical")
            )
    return list(codes)


def missing_codes_by_bounds(labels: Labels, declared: Column) -> list[float]:
    """Like `missing_codes`, for differential privacy. The bounds stand in for the values, and a doubt is a code."""
    assert declared.bounds is not None
    low, high = declared.bounds
    if (low, high) == (0, 1):
        labels = _without_truth_values(labels)
    beyond = _beyond_bounds(labels, declared)
    codes = _sure_codes(labels, low) | set(filter(looks_like_a_code, beyond))
    # Bounds may be somewhat wider or narrower than a scale, so its ends need only enclose their middle.
    margin = (high - low) / 3
    anchors = _anchors(labels.keys() - codes, low + margin, high - margin, reach=high)
    return [code for code in labels if code in codes or not (code in anchors or _is_quantity(code, labels[code]))]


def dropped_code_warnings(column: RawColumn, values: Values, codes: Collection[float]) -> list[str]:
    """Say which of these labelled codes occur among the values."""
    found = [code for code in sorted(codes) if is_among(values, [code]).any()]
    if not found:
        return []
    listing = ", ".join(f"{as_written(code)} ({column.value_labels[code][:40]!r})" for code in found)
    return [
        f"in {column.name!r}, each labelled {listing} was read as a missing value; if these are measurements, name the "
        "column in " + option("keep_labelled")
    ]


def _may_be_levels(anchors: set[float], labels: Labels) -> bool:
    """Say whether labelled points suit a category too: their steps are uneven, or they are close and not degrees."""
    if len(set(np.diff(sorted(anchors)))) > 1:
        return True
    are_close = bool(anchors) and max(anchors) - min(anchors) < _SHORT_SCALE
    return are_close and not any(_DEGREE.search(key(labels[code])) for code in anchors)


def _sure_codes(labels: Labels, lowest: float) -> set[float]:
    """Collect the codes that their wording or their value shows to be no measurement.

    Args:
        lowest: The least value that the column measures. If it is not negative, a negative value is a code, unless
            the labels describe a scale around 0.
    """
    codes = {code for code, label in labels.items() if _means_no_answer(code, label)}
    rest = labels.keys() - codes
    if lowest < 0 or not rest or min(rest) == -max(rest) or -7 < min(rest) == -max(rest) - 1 < -2:
        return codes
    return codes | {code for code in rest if code < 0 and not _is_quantity(code, labels[code])}


def _means_no_answer(code: float, label: str) -> bool:
    """Say whether the label's words show that, or else a code such as 99 does, whatever the language."""
    if code == 0 and _NOTHING.match(key(label)):
        return bool(_NO_ANSWER.match(key(label)))
    is_large_code = abs(code) > 10 and looks_like_a_code(code) and not _is_quantity(code, label)
    return is_large_code or bool(_NO_ANSWER.search(key(label)))


def _without_truth_values(labels: Labels) -> Labels:
    return {code: label for code, label in labels.items() if code not in (0, 1)}


def _is_quantity(code: float, label: str) -> bool:
    """Say whether a label only puts its value into words, as 0 = "none" and 90 = "90 or older" do."""
    if code == 0 and _NOTHING.match(key(label)):
        return True
    if as_written(code) not in re.findall(r"(?<![0-9])-?[0-9]+(?:\.[0-9]+)?", label):
        return False
    if _COMPARISON.search(key(label)):
        return True
    # "Ward 3" is a name, and some files start every label with its code, as in "3. Verweigert" or "999 Verweigert".
    return bool(re.match(r"[-0-9.]*[0-9]( ?\w|$)", label)) and not looks_like_a_code(code)


def _beyond_bounds(labels: Labels, declared: Column) -> set[float]:
    low, high = (0, 1) if declared.kind == "binary" else declared.bounds or (-np.inf, np.inf)
    return {code for code, label in labels.items() if not low <= code <= high and not _is_quantity(code, label)}


def _set_apart(codes: Collection[float], reach: float) -> set[float]:
    """Return the labelled 8 and 9, if they follow a gap after a short scale that can `reach` only so far."""
    if max(codes, default=0) > 9 or (reach >= 8 and 8 in codes):
        return set()
    return {code for code in _DONT_KNOW.intersection(codes) if code > reach}


def _anchors(codes: Collection[float], low: float, high: float, reach: float | None = None) -> set[float]:
    """Return the labelled points of a scale whose labelled ends enclose `low` and `high`, or nothing.

    Args:
        reach: As for `_set_apart`. By default it is the next value after `high`.
    """
    points = set(codes) - _set_apart(codes, high + 1 if reach is None else reach)
    if len(points) < 2 or max(points) - min(points) > _WIDEST_SCALE:
        return set()
    return points if min(points) <= low and high <= max(points) else set()
