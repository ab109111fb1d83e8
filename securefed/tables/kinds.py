"""Decides whether each column is a number, binary or a category, and finds a category's levels.

In one process, all the sites' tables decide together, so that a level has the same code everywhere. In a deployment,
the study's schema decides.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from securefed.errors import InputError, quoted, warn
from securefed.names import key
from securefed.option_text import option
from securefed.tables.cells import garbling
from securefed.tables.cells.columns import MAX_LEVELS, NONE, Words, level_key
from securefed.tables.cells.raw import Values
from securefed.tables.cells.widths import is_among
from securefed.tables.identifiers import names_an_identifier, non_measurement_kind
from securefed.tables.reader import SiteColumns
from securefed.tables.reading import Reading
from securefed.tables.scales import SitesOfColumn, check_scales_are_declared, settle_scale
from securefed.tables.schema import Column
from securefed.tables.spelling import LEADING_ZERO
from securefed.tables.table import is_zero_or_one

_FEW_LEVELS = 20
"""A column with more different words than this is a category only if the user names it."""
_UNCLEAR_FLAGS = ({"f"}, {"n"}, {"t", "n"})
"""Sets of words that may not mean yes and no. A column of nothing but F could mean female."""
_NO = ("no", "false")


def settle_kinds(
    sites: Mapping[str, SiteColumns], reading: Reading, needed: Collection[str], all_categories: bool = False
) -> dict[str, Column]:
    """Turn each column of words into numbers, or leave it out, in place. Return what each column is, by its key.

    Args:
        sites: Each table's columns, by what messages call the table.
        needed: The keys of the columns that the user named.
        all_categories: Also read as a category each unnamed column of a few different words.
    """
    kinds = {}
    for name, tables in _by_column(sites).items():
        if any(name in site.with_leading_zeros for site in sites.values()):
            is_too_varied = any(
                name in site.with_leading_zeros and label not in tables for label, site in sites.items()
            )
            _read_as_codes(tables, is_too_varied)
            tables = {label: (site, own) for label, (site, own) in tables.items() if own in site.contents}
        _check_codes_are_labelled_everywhere(tables)
        unit = settle_scale(tables, reading)
        is_named = name in needed or reading.has_levels(name)
        levels = _settle_words(tables, is_named, all_categories, reading.has_levels(name))
        held = [site.values(own) for site, own in tables.values() if own in site.contents]
        if name in reading.schema:
            kinds[name] = reading.schema[name]
        elif levels:
            kinds[name] = Column("binary" if len(levels) == 2 else "category", tuple(levels))
        elif unit:
            kinds[name] = Column(unit=unit)
        else:
            kinds[name] = Column("binary" if all(map(is_zero_or_one, held)) else "number")
    return kinds


def settle_as_declared(site: SiteColumns, reading: Reading) -> None:
    """Turn one site's remaining words into numbers, in a deployment. Raise if a column is a category.

    A column without declared levels must be a number or a flag. Levels are never taken from the data, since the other
    sites could not know them.
    """
    check_scales_are_declared(site, reading)
    for name, words in site.contents.items():
        if not isinstance(words, Words):
            continue
        if words.are_flags and words.keys not in ({"f"}, {"t", "n"}):
            site.contents[name] = words.as_flags()
        elif len(words.keys) <= 2 and (numbers := _as_numbers(words.texts)) is not None:
            site.contents[name] = words.recoded(numbers)
        else:
            raise InputError(
                f"column {name!r}: it holds the categories {quoted(sorted(words.texts), 6)}, but the study has it as a "
                "number; either code the column as plain numbers, or agree on a study whose schema declares its levels"
            )


def _by_column(sites: Mapping[str, SiteColumns]) -> dict[str, dict[str, tuple[SiteColumns, str]]]:
    columns: dict[str, dict[str, tuple[SiteColumns, str]]] = {}
    for label, site in sites.items():
        for name in site.contents:
            columns.setdefault(key(name), {})[label] = site, name
    return columns


def _read_as_codes(tables: SitesOfColumn, is_too_varied: bool) -> None:
    """Turn a column's numbers into words, since another site has codes such as 031 in it.

    Args:
        is_too_varied: Some site has left the column out, because it has too many codes for a category.
    """
    for site, name in tables.values():
        content = site.contents[name]
        site.scales.pop(name, None)
        words = content if isinstance(content, Words) else replace(Words.of(content), order=[])
        if is_too_varied or len(words.texts) > MAX_LEVELS:
            del site.contents[name]
            site.warnings.append(f"{name!r} holds codes, with leading zeros at some site, and was left out")
        else:
            site.contents[name] = words


def _check_codes_are_labelled_everywhere(tables: SitesOfColumn) -> None:
    """Raise if a value that one site's label makes a missing value stands at another site as a plain number."""
    codes = {code: label for label, (site, name) in tables.items() for code in site.labelled_codes.get(name, ())}
    for label, (site, name) in tables.items():
        content = site.contents[name]
        if not codes or isinstance(content, Words):
            continue
        for code, labelled_in in codes.items():
            if is_among(content, [code]).any():
                raise InputError(
                    f"in column {name!r}, {code:g} is labelled as a missing value in {labelled_in}, but is a plain "
                    f"number in {label}; declare it with " + option("missing") + ", or label it alike at every site"
                )


def _settle_words(tables: SitesOfColumn, is_named: bool, all_categories: bool, is_categorical: bool) -> Sequence[str]:
    """Decide what one column's words are: a category, flags, two numbers, or text to leave out. Recode them in place.

    Args:
        is_named: The question or an option names the column.
        is_categorical: An option says that the column is a category.

    Returns:
        The levels if the column is read as a category, and otherwise nothing.
    """
    words: dict[str, Words] = {}
    numbers: dict[str, Values] = {}
    for label, (site, spelling) in tables.items():
        content = site.contents[spelling]
        if isinstance(content, Words):
            words[label] = content
        elif not np.isnan(content).all():
            numbers[label] = content
    if not words:
        return ()

    _, name = next(iter(tables.values()))
    keys = set().union(*(own.keys for own in words.values()))
    filled_keys = keys - {NONE}
    # A column of nothing but N does mean no if another site has numbers there, or if the user named the column.
    are_clear = filled_keys not in _UNCLEAR_FLAGS or (filled_keys == {"n"} and bool(numbers or is_named))
    are_flags = are_clear and all(own.are_flags for own in words.values())
    are_numbers = _as_numbers(keys) is not None
    has_few_levels = 2 <= len(keys) <= min(_FEW_LEVELS, _filled_cells(words.values()) / 2)
    looks_like_category = has_few_levels and not names_an_identifier(name)
    is_wanted = is_named or (all_categories and looks_like_category)
    # Two numbers keep their scale, as they do in a deployment.
    stays_numbers = are_numbers and len(keys) <= 2 and not (is_categorical or all_categories)
    is_category = is_wanted and not are_flags and not stays_numbers

    clashing = []
    if are_flags and filled_keys:
        has_other_codes = any(own.overrules_codes for own in words.values())
        clashing = [label for label, values in numbers.items() if has_other_codes or not is_zero_or_one(values)]
    elif is_category and not are_numbers:
        clashing = list(numbers)
    if clashing:
        raise InputError(
            f"column {name!r} holds numbers in {clashing[0]}, but {quoted(sorted(keys), 4)} in {next(iter(words))}; "
            "code it alike at every site"
        )

    if is_category:
        words |= {label: Words.of(values) for label, values in numbers.items()}
        levels = _levels(name, list(words.values()), may_be_many=is_categorical or are_numbers)
        _check_spelled_alike(name, words, levels)
        _recode(tables, words, levels)
        _warn_of_similar_levels(name, levels)
        return levels

    for label, own in words.items():
        site, spelling = tables[label]
        is_flag = are_flags or (own.are_flags and own.keys - {NONE} not in _UNCLEAR_FLAGS and own.order is None)
        if is_flag and (is_named or not non_measurement_kind(name, own.as_flags())):
            site.contents[spelling] = own.as_flags()
        elif are_numbers and len(keys) <= 2 and (values := _as_numbers(own.texts)) is not None:
            site.contents[spelling] = own.recoded(values)
        else:
            _leave_out(site, spelling, own, looks_like_category)
    return ()


def _leave_out(site: SiteColumns, name: str, words: Words, looks_like_category: bool) -> None:
    del site.contents[name]
    warning = f"{name!r} holds {'text' if words.order is None else 'categories'} and was left out"
    if looks_like_category:
        warning += "; to use its levels, name it in " + option("categorical")
    site.warnings.append(warning)


def _filled_cells(words: Iterable[Words]) -> int:
    return sum(int((own.codes >= 0).sum()) for own in words)


def _levels(name: str, words: Sequence[Words], may_be_many: bool) -> list[str]:
    """List the levels that occur at any site, each as it is first spelled. The first level is the reference.

    The order is the one that some site's file gives, if that covers all the levels. Otherwise "no" or "false" comes
    first, and the rest are sorted.
    """
    spellings = {level_key(text): text for own in reversed(words) for text in reversed(own.texts)}
    if len(spellings) < 2:
        raise InputError(f"the column {name!r} is constant: everyone has the same level in it; leave it out")
    filled = _filled_cells(words)
    if len(spellings) > MAX_LEVELS or (len(spellings) > max(filled / 2, 2) and not may_be_many):
        raise InputError(
            f"column {name!r} has {len(spellings):,} different values in {filled:,} rows, too many for a category (the "
            f"limit is {MAX_LEVELS}); merge them into fewer levels, or leave the column out"
        )
    for own in words:
        order = dict.fromkeys(map(level_key, own.order or ()))
        if spellings.keys() <= order.keys():
            return [spellings[level] for level in order if level in spellings]
    rank = dict(zip(spellings, _as_numbers(spellings) or spellings, strict=True))
    levels = sorted(spellings, key=lambda level: (level not in _NO, rank[level]))
    # A level that is spelled "2.0" is shown as "2".
    return [spellings[level] if level_key(spellings[level]) == key(spellings[level]) else level for level in levels]


def _check_spelled_alike(name: str, words: Mapping[str, Words], levels: Sequence[str]) -> None:
    """Raise if two levels may be one, which a wrong encoding or a spreadsheet has changed at some site."""
    held = {label: own.keys for label, own in words.items()}

    def describe(level: str) -> str:
        return f"{level!r} in {next(label for label, keys in held.items() if level_key(level) in keys)}"

    if pair := garbling.garbled_pair(levels, levels):
        raise InputError(
            f"column {name!r} has {describe(pair[0])} and {describe(pair[1])}, which seem to be one level in two "
            "encodings; " + garbling.REMEDY + ", or list the column's levels in " + option("categorical")
        )
    for label, own in words.items():
        for level in levels:
            if level in own.labels and level not in own.labels.values():
                raise InputError(
                    f"column {name!r} has the code {describe(level)}, which is labelled {own.labels[level]!r} in "
                    f"{label}; label it alike at every site, or list the column's codes in " + option("categorical")
                )
    for level, other in product(levels, levels):
        are_held_together = any({level_key(level), level_key(other)} <= keys for keys in held.values())
        if level_key(other) in _as_a_spreadsheet_stores(level) and not are_held_together:
            raise InputError(
                f"column {name!r} has {describe(level)} and {describe(other)}, which may be one level; code it alike "
                "at every site, or if they differ, list the column's levels in " + option("categorical")
            )


def _as_a_spreadsheet_stores(level: str) -> list[str]:
    """List the plain numbers that a level such as "031" or "45%" may have become."""
    if re.fullmatch(LEADING_ZERO, level):
        return [level_key(f"{float(level.replace(',', '.')):.15g}")]
    if re.fullmatch(r"[0-9]+(\.[0-9]+)? ?%", level):
        return [f"{float(level[:-1]) / divisor:.12g}" for divisor in (1, 100)]
    return []


def _recode(tables: SitesOfColumn, words: Mapping[str, Words], levels: Sequence[str]) -> None:
    """Replace each site's words by their positions among the levels."""
    positions = {level_key(level): position for position, level in enumerate(levels)}
    for label, own in words.items():
        site, name = tables[label]
        site.contents[name] = own.recoded([positions[level_key(text)] for text in own.texts])
        if NONE in own.keys:
            site.warnings.append(
                f"in {name!r}, {levels[positions[NONE]]!r} was read as a level; if it stands for a missing value, "
                "declare it with " + option("missing")
            )


def _warn_of_similar_levels(name: str, levels: Sequence[str]) -> None:
    """Warn of levels such as "low dose" and "low-dose". A sign or a decimal point is a real difference, as in A-."""
    seen: dict[str, str] = {}
    for level in levels:
        without_punctuation = re.sub(r"[\s_]|[.,;:]$|(?<=\w)-(?=\w)", "", key(level))
        similar = seen.setdefault(without_punctuation, level)
        if similar != level:
            warn(f"{name!r} has both the levels {similar!r} and {level!r}; if they mean the same, spell them alike")


def _as_numbers(texts: Collection[str]) -> list[float] | None:
    if any(re.fullmatch(LEADING_ZERO, text) for text in texts):
        return None
    try:
        return [float(text) for text in texts]
    except ValueError:
        return None
