"""Tells from its words whether a column's name or a level stands for an event, or for the lack of one."""

import re

_EVENT = "dead|death|deceased|died|expired|event|relapse"
_NO_EVENT = re.compile(
    "(?<!li)(?<!un)(?<!not)[cz]ens(?!us)|cnsr|^cen$"  # but not "licensed", "uncensored" or "census"
    f"|alive|living|surviv(ed|or|ing)|free(?!surv)|(no[nt]?|without)({_EVENT})"
)


def means_no_event(text: str) -> bool:
    """Say whether a text is like "censored", "CNSR", "alive", "relapse free" or "no event"."""
    return bool(_NO_EVENT.search(_letters(text)))


def means_event(text: str) -> bool:
    return bool(re.search(_EVENT, _letters(text))) and not means_no_event(text)


def _letters(text: str) -> str:
    return re.sub("[^a-z]", "", text.casefold())
