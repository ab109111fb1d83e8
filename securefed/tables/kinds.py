"""Settles from all the tables at hand whether a column is a number, binary or a category, and with which levels."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from securefed.errors import InputError, quoted, warn
from securefed.names import key
from securefed.option_text import option
from securefed.tables.columns import MAX_LEVELS, NONE, Words, level_key
from securefed.tables.identifiers import label_kind, names_an_identifier
from securefed.tables.raw import Values
from securefed.tables.reader import SiteColumns
from securefed.tables.reading import Reading
from securefed.tables.schema import Column

_FEW_LEVELS = 20
"""More different texts than this make a category only of a column that is named."""
_UNCLEAR_FLAGS = ({"f"}, {"n"}, {"t", "n"})
"""By itself, F could be female."""
_NO = ("no", "false")

Holders = Mapping[str, tuple[SiteColumns, str]]
"""By what messages call each table: its columns, and how it spells the name of one."""


def settle_kinds(
    sites: Mapping[str, SiteColumns], reading: Reading, needed: Collection[str], all_categories: bool = False
) -> dict[str, Column]:
    """Turn every column's words into numbers, or leave it out. Return what each column is, by its key.

    Args:
        needed: The keys of the columns that were named. Other columns of words stay out, unless `all_categories`.
    """
    kinds = {}
    for name, holders in _by_column(sites).items():
        _scale_percentages(holders)
        is_named = name in needed or reading.has_levels(name)
        levels = _read_words(holders, is_named, all_categories, reading.has_levels(name))
        held = [site.values(own) for site, own in holders.values() if own in site.contents]
        if name in reading.schema:
            kinds[name] = reading.schema[name]
        elif levels:
            kinds[name] = Column("binary" if len(levels) == 2 else "category", tuple(levels))
        else:
            kinds[name] = Column("binary" if all(map(_is_binary, held)) else "number")
    return kinds


def settle_as_declared(site: SiteColumns) -> None:
    """At a site of a deployment, a column without declared levels is a number. Levels are never taken from the data."""
    _scale_percentages_as_written(site)
    for name, words in site.contents.items():
        if not isinstance(words, Words):
            continue
        if words.are_flags and words.keys not in ({"f"}, {"t", "n"}):
            site.contents[name] = words.as_flags()
        elif len(words.keys) <= 2 and (numbers := _numbers(words.texts)) is not None:
            site.contents[name] = words.recoded(numbers)
        else:
            raise InputError(
                f"column {name!r}: it holds the categories {quoted(sorted(words.texts), 6)}, but the study has it as a "
                "number; agree on a study whose schema declares its levels, or that it is binary; or code it as "
                "plain numbers"
            )


def _by_column(sites: Mapping[str, SiteColumns]) -> dict[str, dict[str, tuple[SiteColumns, str]]]:
    columns: dict[str, dict[str, tuple[SiteColumns, str]]] = {}
    for label, site in sites.items():
        for name in site.contents:
            columns.setdefault(key(name), {})[label] = site, name
    return columns


def _read_words(holders: Holders, is_named: bool, if_few: bool, is_categorical: bool) -> Sequence[str]:
    """Return the levels, if the column is read as a category."""
    contents = {label: site.contents[name] for label, (site, name) in holders.items()}
    words = {label: content for label, content in contents.items() if isinstance(content, Words)}
    if not words:
        return ()
    plain = {label: content for label, content in contents.items() if not isinstance(content, Words)}
    numbers = {label: values for label, values in plain.items() if not np.isnan(values).all()}
    keys, name = set().union(*(own.keys for own in words.values())), next(iter(holders.values()))[1]
    are_flags = all(own.are_flags for own in words.values()) and (
        keys - {NONE} not in _UNCLEAR_FLAGS or (keys - {NONE} == {"n"} and bool(numbers or is_named))
    )
    are_numbers = _numbers(keys) is not None
    filled = sum(int((own.codes >= 0).sum()) for own in words.values())
    is_few = 2 <= len(keys) <= min(_FEW_LEVELS, filled / 2) and not names_an_identifier(name)
    # Two numbers keep their scale, as they do in a deployment.
    is_category = (
        not are_flags
        and (is_named or (if_few and is_few))
        and (is_categorical or if_few or len(keys) > 2 or not are_numbers)
    )
    if are_flags and keys - {NONE}:
        unlike = [
            label
            for label in numbers
            if not _is_binary(numbers[label]) or any(own.overrules_codes for own in words.values())
        ]
    else:
        unlike = list(numbers) if is_category and not are_numbers else []
    if unlike:
        raise InputError(
            f"column {name!r} holds numbers in {unlike[0]}, but {quoted(sorted(keys), 4)} in {next(iter(words))}; code "
            "it alike at every site"
        )
    if is_category:
        words |= {label: Words.of(values) for label, values in numbers.items()}
        levels = _levels(name, list(words.values()), may_be_many=is_categorical or are_numbers)
        _recode(holders, words, levels)
        _warn_of_twins(name, levels)
        return levels
    for label, own in words.items():
        site, spelling = holders[label]
        is_flag = are_flags or (own.are_flags and own.keys - {NONE} not in _UNCLEAR_FLAGS and own.order is None)
        if is_flag and (is_named or not label_kind(name, own.as_flags())):
            site.contents[spelling] = own.as_flags()
        elif len(keys) <= 2 and (values := _numbers(own.texts)) is not None:
            site.contents[spelling] = own.recoded(values)
        else:
            del site.contents[spelling]
            site.warnings.append(
                f"{spelling!r} holds {'text' if own.order is None else 'categories'} and was left out"
                + ("; to use its levels, name it in " + option("categorical") if is_few else "")
            )
    return ()


def _levels(name: str, words: Sequence[Words], may_be_many: bool) -> list[str]:
    """List the levels that occur, under their first spellings. The first is the reference."""
    spellings = {level_key(text): text for own in reversed(words) for text in reversed(own.texts)}
    if len(spellings) < 2:
        raise InputError(f"the column {name!r} is constant; leave it out")
    filled = sum(int((own.codes >= 0).sum()) for own in words)
    if len(spellings) > MAX_LEVELS or (len(spellings) > max(filled / 2, 2) and not may_be_many):
        raise InputError(
            f"column {name!r} has {len(spellings):,} different values in {filled:,} rows, too many for a category (the "
            f"limit is {MAX_LEVELS}); group them, or leave it out"
        )
    orders = [list(map(level_key, own.order)) for own in words if own.order]
    if stated := next((order for order in orders if spellings.keys() <= set(order)), None):
        return [spellings[level] for level in dict.fromkeys(stated) if level in spellings]
    rank = dict(zip(spellings, _numbers(spellings) or spellings, strict=True))
    levels = sorted(spellings, key=lambda level: (level not in _NO, rank[level]))
    return [spellings[level] if level_key(spellings[level]) == key(spellings[level]) else level for level in levels]


def _recode(holders: Holders, words: Mapping[str, Words], levels: Sequence[str]) -> None:
    positions = {level_key(level): position for position, level in enumerate(levels)}
    for label, own in words.items():
        site, name = holders[label]
        site.contents[name] = own.recoded([positions[level_key(text)] for text in own.texts])
        if NONE in own.keys:
            site.warnings.append(
                f"in {name!r}, {levels[positions[NONE]]!r} was read as a level; if it stands for a missing value, "
                "declare it with " + option("missing")
            )


def _warn_of_twins(name: str, levels: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for level in levels:
        # A sign, or a point between digits, makes another level.
        if (twin := seen.setdefault(re.sub(r"[\s_]|[.,;:]$|(?<=\w)-(?=\w)", "", key(level)), level)) != level:
            warn(f"{name!r} has both the levels {twin!r} and {level!r}; if they are one, spell them alike")


def _numbers(texts: Collection[str]) -> list[float] | None:
    try:
        return [float(text) for text in texts]
    except ValueError:
        return None


def _is_binary(values: Values) -> bool:
    return all(((part == 0) | (part == 1) | np.isnan(part)).all() for part in (values[:20], values))


def _scale_percentages(holders: Holders) -> None:
    """A spreadsheet shows 0.45 as 45%, and people type 45% for 45. Other sites' plain numbers tell which it is."""
    marked = [(site, name) for site, name in holders.values() if name in site.percentages]
    plain = [_size(site.contents[name]) for site, name in holders.values() if marked and name not in site.percentages]
    usual = np.median(sizes) if (sizes := [size for size in plain if size > 0]) else np.inf
    for site, name in marked:
        if _size(values := site.values(name)) > 10 * usual:
            site.contents[name] = values / 100
            site.warnings.append(
                f"{name!r} has percent signs, and 45% was read as 0.45, like the other sites' values; a deployment "
                "does so only if the schema's bounds end at 1"
            )
        else:
            site.warnings.append(f"{name!r} has percent signs, and 45% was read as 45")


def _scale_percentages_as_written(site: SiteColumns) -> None:
    for name in sorted(site.percentages & site.contents.keys()):
        _scale_percentages({"": (site, name)})


def _size(values: Values | Words) -> float:
    present = np.zeros(0) if isinstance(values, Words) else np.abs(values[~np.isnan(values)])
    return float(present.mean()) if len(present) else 0
