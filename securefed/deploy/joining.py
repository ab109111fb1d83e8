"""A site's own table, in a study with other machines."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from securefed.analysis.opening import site_statistics
from securefed.deploy.ledger import Ledger
from securefed.deploy.party import Data, Participant
from securefed.deploy.studies import describe
from securefed.errors import InputError
from securefed.federation import envelopes
from securefed.federation.keys import PrivateKeys
from securefed.federation.study import Study
from securefed.tables.names import find
from securefed.tables.reading import Reading
from securefed.tables.sites import read_sites
from securefed.tables.table import Table
from securefed.version import __version__


def participant(
    study: Study,
    keys: PrivateKeys,
    ledger: Ledger,
    table: Any = None,
    confirm: Callable[[str], bool] = lambda description: True,
    **reading: Any,
) -> Participant:
    """Return a site, whose DataFrame or file is read at the first question; or, with no table, a key holder."""

    @cache
    def data() -> Data:
        own = _read(study, keys.name, table, reading)
        return Data(site_statistics(study, keys.name, own), list(own.values.T))

    if keys.public == study.coordinator:
        raise InputError(f"{keys.name!r} is the coordinator, which answers nothing: it runs discover or effect")
    _check_role(study, keys, table)
    return Participant(study, keys, ledger, data, confirm)


def check(study: Study, keys: PrivateKeys, table: Any = None, **reading: Any) -> list[str]:
    """Raise if the keys, the table or this installation do not fit the study. Else say what would leave."""
    envelopes.Mailbox(study, keys)
    _check_role(study, keys, table)
    lines = [
        *describe(study),
        f"securefed {__version__} fits: it loads the study and its backend (messages version {envelopes.VERSION}).",
    ]
    if table is not None:
        site_statistics(study, keys.name, own := _read(study, keys.name, table, reading))
        lines.append(
            f"The table fits: {len(own.values):,} complete rows of {len(own.columns)} columns. Nothing was sent."
        )
    return lines


def _check_role(study: Study, keys: PrivateKeys, table: Any) -> None:
    if keys.name in study.columns and table is None:
        raise InputError(f"{keys.name!r} is a site and needs its table; on the command line, that is --data")
    if keys.name in study.numbers and keys.name not in study.columns and table is not None:
        raise InputError(f"{keys.name!r} has no table in this study; leave it out, or use a site's key")


def _read(study: Study, site: str, source: Any, reading: dict[str, Any]) -> Table:
    columns = study.columns[site]
    table = read_sites({site: source}, Reading(columns=columns, **reading))[site]
    return replace(table, columns=tuple(columns[find(name, columns)] for name in table.columns))
