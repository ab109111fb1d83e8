"""Makes sure that a column has one unit at all the sites, where some have percentages or durations in it."""

from collections.abc import Mapping

import numpy as np

from securefed.errors import InputError, warn
from securefed.tables.cells import durations, percentages
from securefed.tables.cells.columns import Words
from securefed.tables.cells.raw import Values
from securefed.tables.reader import SiteColumns
from securefed.tables.reading import Reading

SitesOfColumn = Mapping[str, tuple[SiteColumns, str]]
"""The tables that hold one column. Maps each table's label to the table, and its spelling of the column's name."""


def settle_scale(tables: SitesOfColumn, reading: Reading) -> str:
    """Convert one column in place, or raise. Return the unit that its cells show, as a schema has it, or else ""."""
    scales = {label: site.scales[name] for label, (site, name) in tables.items() if name in site.scales}
    if not scales:
        return ""
    _, name = next(iter(tables.values()))
    plain: dict[str, Values] = {}
    for label, (site, spelling) in tables.items():
        content = site.contents[spelling]
        if label not in scales and not isinstance(content, Words) and (np.abs(content) > 0).any():
            plain[label] = content

    timed = [label for label, scale in scales.items() if scale == durations.DAYS]
    if not timed:
        return percentages.UNIT_OF_SCALE[_settle_percentages(name, tables, scales, plain, reading)]
    if len(timed) < len(scales):
        raise InputError(f"column {name!r} holds durations in {timed[0]}, but percentages elsewhere; code it alike")
    if not reading.schema.of(name).unit:
        _check_plain_numbers_are_days(name, tables[timed[0]], timed[0], plain)
        if durations.unit_in_name(name) not in (None, durations.DAYS):
            warn(f"the durations in {name!r} were read as days, despite its name; " + durations.DECLARE_THE_UNIT)
    return durations.DAYS


def check_scales_are_declared(site: SiteColumns, reading: Reading) -> None:
    """In a deployment, raise if the other sites could mean a column's numbers in another way than this site does."""
    for name, scale in site.scales.items():
        if scale == durations.DAYS:
            named_unit = durations.unit_in_name(name)
            if not reading.schema.of(name).unit and named_unit not in (None, durations.DAYS):
                raise InputError(
                    f"column {name!r}: its durations would be read as days, but by its name other sites may have "
                    f"{named_unit}; write them as plain numbers, or " + durations.DECLARE_THE_UNIT
                )
        elif not percentages.declared_scale(name, reading):
            raise InputError(
                f"column {name!r}: it holds percentages, and other sites may have 45 or 0.45 for 45%; "
                + percentages.DECLARE_THE_SCALE
            )


def _check_plain_numbers_are_days(
    name: str, timed: tuple[SiteColumns, str], timed_label: str, plain: Mapping[str, Values]
) -> None:
    """Plain numbers pass for days only if the column's name says so, and they are as large as the durations."""
    site, spelling = timed
    is_called_days = durations.unit_in_name(name) == durations.DAYS
    for label, values in plain.items():
        if not (is_called_days and percentages.are_alike(values, site.values(spelling))):
            raise InputError(
                f"column {name!r} holds durations in {timed_label}, but plain numbers of an unknown unit in {label}; "
                + durations.DECLARE_THE_UNIT
            )


def _settle_percentages(
    name: str, tables: SitesOfColumn, scales: Mapping[str, str], plain: Mapping[str, Values], reading: Reading
) -> str:
    """Convert each site's percentages to the scale of the other sites' plain numbers, and return that scale.

    Args:
        scales: For each site that has percentages, the scale on which they are so far.
    """
    held = {label: tables[label][0].values(tables[label][1]) for label in scales}
    points = np.concatenate([held[label] * (1 if scales[label] == percentages.POINTS else 100) for label in scales])
    found = {label: percentages.scale_of(values, points) for label, values in plain.items()}
    declared = percentages.declared_scale(name, reading)
    if declared:
        scale, fitting = declared, {declared, None}
    else:
        own_scale = percentages.POINTS if percentages.POINTS in scales.values() else percentages.FRACTION
        scale = next(filter(None, found.values()), own_scale)
        fitting = {scale}
    for label, plain_scale in found.items():
        if plain_scale not in fitting:
            raise InputError(
                f"column {name!r} holds percentages in {next(iter(scales))}, but in {label} plain numbers that may be "
                "on another scale; code it alike at every site"
                + ("" if declared else ", or " + percentages.DECLARE_THE_SCALE)
            )

    for label in scales:
        site, spelling = tables[label]
        if scales[label] != scale:
            site.contents[spelling] = percentages.converted(held[label], scale)
        if not declared:
            site.warnings.append(
                f"{name!r} holds percentages, and 45% was read as {45 if scale == percentages.POINTS else 0.45}; for a "
                "deployment, " + percentages.DECLARE_THE_SCALE
            )
    return scale
