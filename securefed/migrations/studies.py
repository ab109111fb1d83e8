"""A study from a file of version 1 or 2 opens as a study under today's rules and protocol.

A study of tables that is not private gets blurred totals and a new hash, so every party approves it once more. So does
a study that claimed to withstand more colluders than its `min_sites` allows. Any other keeps its hash.
"""

import hashlib
import math
from typing import Any, NamedTuple

import msgspec


class EarlierStudy(NamedTuple):
    """The file from which a study was converted."""

    text: str
    hash: bytes
    is_unchanged: bool
    """Whether its sites release just what they did, so that its hash and its approvals stand."""

    def hash_after_conversion(self, version: int, converted: object) -> bytes:
        """Return the converted study's hash. If conversion changed the study, the new hash also covers the old one."""
        if self.is_unchanged:
            return self.hash
        return hashlib.sha256(msgspec.msgpack.encode((version, converted, self.hash), order="sorted")).digest()


# The layout of versions 1 and 2, from which their hashes are computed. A field at its default was left out.


class _Part(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class _Party(msgspec.Struct):
    name: str
    identity: bytes
    backend_key: bytes = b""


class _Grid(_Part):
    bound: float
    resolution: float


class _Column(_Part):
    kind: str = "number"
    levels: tuple[str, ...] | None = None
    unit: str = ""
    bounds: tuple[float, float] | None = None


class _Rules(_Part):
    min_rows: int
    min_differing: int
    max_release_ratio: float | None
    close_rows: str = "allow"
    max_row_share: float | None = None
    small_sites: str = "refuse"


class _Privacy(_Part):
    epsilon: float
    delta: float
    colluders: int
    shares: int
    sensitivity: float | None = None


class _Study(_Part):
    backend: str
    backend_options: dict[str, Any]
    statistics: dict[str, _Grid]
    min_contributors: int
    min_sites: int
    max_sums: int | None
    max_message_bytes: int
    rules: _Rules
    columns: dict[str, tuple[str, ...]]
    sites: tuple[_Party, ...]
    coordinator: _Party
    key_holder: _Party | None
    schema: dict[str, _Column] = {}
    versions: dict[str, int] = {}
    edition: int = 1
    messages: int = 1
    models: bool = False
    privacy: _Privacy | None = None


_NOISY_COUNTS, _WIDE = _Grid(2.0**40, 2.0**-16), _Grid(2.0**240, 2.0**-260)
_COMBINATIONS, _FITS = _Grid(2.0**50, 2.0**-40), _Grid(2.0**100, 2.0**-80)
_OPENING = {"flow": _Grid(2.0**50, 1.0), "counts": _NOISY_COUNTS, "tails": _WIDE, "screening": _WIDE}
_BASELINE = {"baseline counts": _NOISY_COUNTS, "baseline means": _WIDE}
_ADDED_TO_THE_FIRST_EDITION = {
    "cumulants": dict.fromkeys(("adjusted cumulants", "entropies", "fit check"), _COMBINATIONS),
    "scatter": dict.fromkeys(("residuals", "regression", "site fits", "weighted outcomes"), _FITS)
    | {"fit check": _COMBINATIONS}
    | _BASELINE,
    "edge votes": {"site fits": _FITS},
}
"""By a statistic that a study of the first edition allows: the others that its method now uses."""


def convert_study(version: int, document: dict[str, Any]) -> tuple[dict[str, Any], EarlierStudy | None]:
    """Return a study's document in today's layout and, if it had to be converted, what it was before."""
    if version > 2:
        return document, None
    stored = msgspec.convert(document, _Study)
    converted = {name: value for name, value in document.items() if name != "edition"} | {"messages": 2}
    if stored.columns:
        converted["rules"] = _rules(stored)
    is_blurred_now = bool(stored.columns) and stored.privacy is None
    if is_blurred_now:
        converted["statistics"] = msgspec.to_builtins(_statistics(stored))
    converted["backend_options"] = _backend_options(stored)
    if converted == document and not stored.columns:
        return document, None
    header = {"format": "securefed study", "version": version}
    earlier = EarlierStudy(
        msgspec.json.format(msgspec.json.encode(header | msgspec.to_builtins(stored)), indent=2).decode() + "\n",
        _hash(version, stored),
        is_unchanged=not is_blurred_now and converted["backend_options"] == stored.backend_options,
    )
    return converted, earlier


def hash_in_version_1(document: dict[str, Any]) -> bytes:
    """Return the hash that the first release gave a study of arrays with these parties and settings."""
    if document["columns"]:
        return b""
    stored = msgspec.convert(document | {"messages": 1}, _Study)
    return _hash(2 if stored.versions else 1, stored)


def _hash(version: int, stored: _Study) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode((version, stored), order="sorted")).digest()


def _backend_options(stored: _Study) -> dict[str, Any]:
    """Lower secagg's `collusion` until two of any `min_sites` contributors are honest."""
    options, sites, most = stored.backend_options, len(stored.sites), max(stored.min_sites - 2, 0)
    collusion = options.get("collusion") if stored.backend == "secagg" and stored.min_sites < sites else None
    if isinstance(collusion, float) and math.floor(collusion * sites + 1e-9) > most:
        return options | {"collusion": most / sites}
    return options


def _rules(stored: _Study) -> dict[str, Any]:
    """Keep what the sites chose. That small sites refuse was the default, and so is not taken for a choice."""
    rules = {name: getattr(stored.rules, name) for name in ("min_rows", "min_differing", "max_release_ratio")}
    if stored.edition > 1:
        rules["max_row_share"] = stored.rules.max_row_share or 1.0
    if stored.rules.small_sites == "sit out":
        rules["small_sites"] = "sit out"
    return rules


def _statistics(stored: _Study) -> dict[str, _Grid]:
    statistics = _OPENING | {name: grid for name, grid in stored.statistics.items() if name not in _OPENING}
    if stored.edition == 1:
        for name in stored.statistics:
            statistics |= _ADDED_TO_THE_FIRST_EDITION.get(name, {})
    return statistics | (_BASELINE if "baseline counts" in statistics else {})
