"""The rules that all parties approved. Their hash is bound into every message."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal

import msgspec

from securefed.arithmetic.encoding import Encoding
from securefed.backends import Backend, Job, load_backend
from securefed.backends.agreement import Agreement
from securefed.backends.base import options_of
from securefed.backends.topology import draw_places
from securefed.crypto.sealing import fingerprint
from securefed.errors import StudyError, quoted, require, unknown, whole_number
from securefed.migrations.studies import EarlierStudy, convert_study, hash_in_version_1
from securefed.names import key
from securefed.option_text import setting
from securefed.privacy.guarantee import Privacy
from securefed.privacy.mechanism import grid_for
from securefed.protocol.documents import Stored, read_with, write_document
from securefed.protocol.keys import PublicKeys
from securefed.protocol.rules import Rules
from securefed.protocol.schema import Column, Schema
from securefed.protocol.trained_models import model_encoding

VALUES = "values"
"""The statistic that stands for whatever a site offers."""

PRIVATE_MOMENTS, PRIVATE_BASELINE = PRIVATE_STATISTICS = "private moments", "private baseline"
"""The statistics of tables that a private study can allow. One row moves each by a length of at most 1."""

DEFAULT_MAX_SUMS = 200
"""The budget of a study that `causal_study` or the command line makes: about a hundred different analyses."""

MAX_SITES = 1000
MAX_MESSAGE_BYTES = 2**31 - 1
_NEWEST_VERSION = 3
_RULES_OF_EVERY_STUDY = ("min_rows", "min_differing", "max_release_ratio")


class _Stored(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Part of a study as it is written and hashed.

    A field that is added must default to what earlier studies meant. It is then left out of them, and their hashes,
    and so their approvals, stay as they were.
    """


class _Grid(_Stored):
    bound: float
    resolution: float


class _Rules(_Stored):
    min_rows: int
    min_differing: int
    max_release_ratio: float | None
    max_row_share: float = 0.9
    small_sites: str = "take part"
    blur: bool = True


class _Privacy(_Stored):
    epsilon: float
    delta: float
    colluders: int
    shares: int
    sensitivity: float | None = None


class _Document(_Stored):
    backend: str
    backend_options: dict[str, Any]
    statistics: dict[str, _Grid]
    min_contributors: int
    min_sites: int
    max_sums: int | None
    max_message_bytes: int
    rules: _Rules
    columns: dict[str, tuple[str, ...]]
    sites: tuple[PublicKeys, ...]
    coordinator: PublicKeys
    key_holder: PublicKeys | None
    schema: dict[str, Column] = {}
    versions: dict[str, int] = {}
    messages: Literal[2] | None = None
    """Always 2. It means nothing, and stays because stored studies have it in their hashes."""
    models: bool = False
    privacy: _Privacy | None = None

    @property
    def version(self) -> int:
        """The lowest that can hold this study. It is part of the hash."""
        return _NEWEST_VERSION if self.columns else 2


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Study(Stored):
    """Who takes part, what may be summed, and how.

    Args:
        sites: Each site's public keys.
        coordinator: The public keys of the party that asks and receives the totals.
        key_holder: For Paillier and CKKS, the public keys of the party that decrypts.
        backend: A name, or a backend with options from `load_backend`.
        statistics: What may be asked for, each with its encoding. The default is "values" alone.
        min_contributors: The fewest sites whose total may be released.
        min_sites: The fewest sites that must contribute. The default is all.
        max_sums: The query budget: the most sums that a site contributes to. The default is no limit.
        max_message_bytes: The largest message that a party sends or reads.
        columns: For statistics of tables, the columns that each site holds.
        rules: For statistics of tables, the disclosure rules.
        schema: For statistics of tables, what each column is.
        versions: The version of each `Statistic` that is past its first. A site with another one does not answer.
        models: Sum models at 8 bytes per parameter, and count only sites with examples towards `min_contributors`.
        privacy: Make every sum differentially private, within this budget. It takes the place of `rules`.

    Attributes:
        earlier: If the study was converted from a file of an earlier version, what is known of that file.
    """

    sites: tuple[PublicKeys, ...]
    coordinator: PublicKeys
    key_holder: PublicKeys | None
    backend: Backend
    statistics: Mapping[str, Encoding]
    min_contributors: int
    min_sites: int
    max_sums: int | None
    max_message_bytes: int
    columns: Mapping[str, tuple[str, ...]]
    rules: Rules
    schema: Schema
    versions: Mapping[str, int]
    earlier: EarlierStudy | None
    models: bool
    privacy: Privacy | None

    def __init__(
        self,
        sites: Iterable[PublicKeys],
        coordinator: PublicKeys,
        key_holder: PublicKeys | None = None,
        *,
        backend: str | Backend = "shamir",
        statistics: Mapping[str, Encoding] | None = None,
        min_contributors: int = 3,
        min_sites: int | None = None,
        max_sums: int | None = None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        columns: Mapping[str, Sequence[str]] | None = None,
        rules: Rules = Rules(),  # noqa: B008
        schema: Mapping[str, Any] | None = None,
        versions: Mapping[str, int] | None = None,
        models: bool = False,
        privacy: Privacy | None = None,
    ) -> None:
        sites = tuple(ordered("sites", sites))
        for keys in (*sites, coordinator, key_holder or coordinator):
            require("each party of a study", keys, PublicKeys)
        if statistics is None:
            statistics = {VALUES: model_encoding(len(sites)) if models else Encoding()}
        require("rules", rules, Rules)
        require("statistics", statistics, Mapping)
        require("columns", columns or {}, Mapping)
        require("versions", versions or {}, Mapping)
        min_contributors = check_roster([site.name for site in sites], min_contributors)
        min_sites = _check_min_sites(min_sites, min_contributors, len(sites))
        backend, schema = load_backend(backend).suited_to(len(sites), min_sites), Schema(schema)
        if privacy is not None:
            require("privacy", privacy, Privacy)
            schema, privacy = schema.with_bounds(privacy.bounds), privacy.settled(backend, len(sites), bool(columns))
        vars(self).update(
            sites=sites,
            rules=rules,
            schema=schema,
            privacy=privacy,
            versions=MappingProxyType(
                {
                    str(name): whole_number("versions", number, 2)
                    for name, number in (versions or {}).items()
                    if number != 1
                }
            ),
            earlier=None,
            coordinator=coordinator,
            key_holder=key_holder,
            backend=backend,
            models=bool(models),
            statistics=MappingProxyType({str(name): encoding for name, encoding in statistics.items()}),
            min_contributors=min_contributors,
            min_sites=min_sites,
            max_sums=None if max_sums is None else whole_number("max_sums", max_sums, 1),
            max_message_bytes=whole_number("max_message_bytes", max_message_bytes, 1024, MAX_MESSAGE_BYTES),
            columns=MappingProxyType(
                {str(site): tuple(map(str, ordered("columns", held))) for site, held in (columns or {}).items()}
            ),
        )
        self._check_parties()
        self._check_columns()
        if privacy:
            self._check_private()
        elif noisy := [name for name in self.statistics if name in PRIVATE_STATISTICS]:
            raise StudyError(f"{quoted(noisy)} is for a private study, and this one adds no noise; leave it out")
        if not self.statistics:
            raise StudyError("statistics is empty, so the study would allow nothing")
        for name, encoding in self.statistics.items():
            require(f"the encoding of {name!r}", encoding, Encoding)
            self.backend.check(self.job(self.encoding(name), 0))

    @cached_property
    def site_names(self) -> tuple[str, ...]:
        return tuple(site.name for site in self.sites)

    @cached_property
    def parties(self) -> tuple[PublicKeys, ...]:
        """Everyone, in the order by which messages number them."""
        return (self.coordinator, *self.sites, *([self.key_holder] if self.key_holder else []))

    @cached_property
    def numbers(self) -> Mapping[str, int]:
        return {party.name: number for number, party in enumerate(self.parties)}

    @cached_property
    def holders(self) -> tuple[str, ...]:
        """The parties that reply once the uploads are in."""
        return self.backend.holder_names(self.job(Encoding(), 0))

    @cached_property
    def needs_every_reply(self) -> bool:
        """Whether no sum finishes without a reply from each site, which then vouches for its own contribution."""
        return self.backend.holders == "sites" and self.backend.replies_needed(len(self.sites)) == len(self.sites)

    @property
    def quorum(self) -> int:
        """How many holders must confirm a list of contributors from which a site is missing. 0 if none need to."""
        return self._agreement.quorum

    @property
    def colluders(self) -> int:
        """The most sites that may side with a coordinator that deviates, without it learning more than a total."""
        return self._agreement.colluders

    @cached_property
    def _agreement(self) -> Agreement:
        required = 0
        # If each site adds only part of the noise, the privacy budget's colluders must not isolate a site either.
        if self.privacy and self.privacy.honest(self.min_sites) > 1:
            required = self.privacy.colluders or 0
        return self.backend.agreement(self.job(Encoding(), 0), self.min_sites, required)

    @property
    def dealer(self) -> str:
        """The site that deals the secret with which all of them check totals."""
        return self.site_names[0]

    @cached_property
    def shuffled(self) -> tuple[str, ...]:
        return draw_places({site.name: site.identity for site in self.sites})

    @cached_property
    def hash(self) -> bytes:
        if self.earlier and self.earlier.is_unchanged:
            return self.earlier.hash
        document = self._document()
        contents = document.version, document, *([self.earlier.hash] if self.earlier else [])
        return hashlib.sha256(msgspec.msgpack.encode(contents, order="sorted")).digest()

    @property
    def is_blurred(self) -> bool:
        """Whether totals are blurred. Sums of arrays are exact, and a private study has noise of its own."""
        return bool(self.columns) and self.rules.blur and not self.privacy

    @cached_property
    def holding(self) -> Mapping[str, tuple[str, ...]]:
        """The sites that hold each column, with the columns in the order in which they first appear."""
        holding: dict[str, list[str]] = {}
        for site in self.site_names:
            for name in self.columns.get(site, ()):
                holding.setdefault(name, []).append(site)
        return {name: tuple(sites) for name, sites in holding.items()}

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.hash)

    def in_order(self, sites: Iterable[str]) -> tuple[str, ...]:
        """Return those that are sites of the study, once each, in the roster's order."""
        chosen = set(sites)
        return tuple(site for site in self.site_names if site in chosen) if chosen else ()

    def encoding(self, statistic: str) -> Encoding:
        """Return the grid on which a statistic is summed."""
        if statistic not in self.statistics:
            raise StudyError(
                f"the study does not allow the statistic {statistic!r}, only {quoted(self.statistics)}; "
                "use another method, or agree on a new study",
                "not-allowed",
            )
        if self.privacy:
            return grid_for(self.privacy.sensitivity or 1, self.statistics[statistic].bound)
        return self.statistics[statistic]

    def job(self, encoding: Encoding, length: int, invited: tuple[str, ...] = ()) -> Job:
        key, name = (holder.backend_key, holder.name) if (holder := self.key_holder) else (b"", Job.key_holder)
        return Job(self.site_names, length, encoding.bits(len(self.sites)), key, name, self.shuffled, invited)

    @property
    def earlier_hash(self) -> bytes:
        """The hash under which an earlier release knew this study, and under which ledgers may have spent on it."""
        return self.earlier.hash if self.earlier else hash_in_version_1(msgspec.to_builtins(self._document()))

    def to_json(self) -> str:
        if self.earlier:
            return self.earlier.text  # all parties convert it alike, and only this says which study it replaces
        return write_document("study", (document := self._document()).version, document)

    @classmethod
    def from_json(cls, text: str | bytes) -> Study:
        def convert(version: int, document: dict[str, Any]) -> tuple[_Document, EarlierStudy | None]:
            document, earlier = convert_study(version, document)
            return msgspec.convert(document, _Document), earlier

        document, earlier = read_with("study", _NEWEST_VERSION, text, convert)
        settings = msgspec.structs.asdict(document)
        del settings["messages"]
        backend = load_backend(settings.pop("backend"), **settings.pop("backend_options"))
        statistics = {name: Encoding(grid.bound, grid.resolution) for name, grid in settings.pop("statistics").items()}
        rules = msgspec.structs.asdict(settings.pop("rules"))
        settings["privacy"] = settings["privacy"] and Privacy(**msgspec.structs.asdict(settings["privacy"]))
        study = cls(backend=backend, statistics=statistics, rules=Rules(**rules), **settings)
        vars(study).update(earlier=earlier)
        return study

    def __reduce__(self) -> tuple[Any, ...]:
        return Study.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return f"<Study {self.fingerprint}: {len(self.sites)} sites, {self.backend!r}>"

    def _document(self) -> _Document:
        settings = {name: getattr(self, name, None) for name in _Document.__struct_fields__}
        rules = asdict(self.rules).items()
        settings.update(
            messages=2,
            backend=self.backend.name,
            # Defaults are left out, so that an option which a later release adds changes no study's hash.
            backend_options={
                option.name: value
                for option in options_of(self.backend)
                if (value := getattr(self.backend, option.name)) != option.default
            },
            statistics={name: _Grid(**asdict(encoding)) for name, encoding in self.statistics.items()},
            columns=dict(self.columns),
            schema=dict(self.schema),
            versions=dict(self.versions),
            privacy=self.privacy and msgspec.convert(self.privacy, _Privacy, from_attributes=True),
            # The other rules concern only tables, and so stay out of the hash of a study that has none.
            rules=_Rules(**{name: rule for name, rule in rules if self.columns or name in _RULES_OF_EVERY_STUDY}),
        )
        return _Document(**settings)  # type: ignore[arg-type]

    def _check_parties(self) -> None:
        if (self.backend.holders == "key holder") != (self.key_holder is not None):
            needs = "has no" if self.key_holder else "needs a"
            raise StudyError(f"the {self.backend.name} backend {needs} key holder")
        if repeated := _repeated(party.name for party in self.parties):
            raise StudyError(f"the name {quoted(repeated)} stands for two parties; rename one")
        halves = [half for party in self.parties for half in (party.identity[:32], party.identity[32:])]
        if shared := _repeated(halves):
            names = [party.name for party in self.parties if shared[0] in party.identity]
            raise StudyError(f"{quoted(names)} have the same keys; each party must make its own")
        if names := [party.name for party in (self.coordinator, *self.sites) if party.backend_key]:
            raise StudyError(f"only the key holder may have a decryption key, but {quoted(names)} has one")

    def _check_private(self) -> None:
        if self.models:
            raise StudyError("training cannot be private yet, since nothing bounds what one row does to a model")
        if self.columns and (exact := [name for name in self.statistics if name not in PRIVATE_STATISTICS]):
            raise StudyError(f"the statistic {quoted(exact)} cannot be private yet; leave it out", "not-allowed")
        self.schema.check_bounded(self.holding)

    def _check_columns(self) -> None:
        names = [name for held in self.columns.values() for name in held]
        for declared in self.schema:
            if key(declared) not in map(key, names):
                raise StudyError(f"the schema declares an {unknown('column', declared, names)}")
        if not self.columns:
            return
        if set(self.columns) != set(self.site_names):
            raise StudyError("columns must list the columns of every site, and of no one else")
        for site, held in self.columns.items():
            if _repeated(held):
                raise StudyError(f"the columns of site {site!r} must be distinct names")
        if self.min_sites < len(self.sites):
            # A missing site would leave cells with fewer contributors than the columns promise.
            raise StudyError("a study of tables needs every site; leave " + setting("min_sites") + " out")


def ordered(what: str, items: Any) -> list[Any]:
    """Refuse a string, which would be taken apart, and a set, whose order changes from run to run."""
    if not isinstance(items, str | bytes | set | frozenset):
        with suppress(TypeError):
            return list(items)
    raise StudyError(f"{what} must be a list, not a {type(items).__name__}")


def check_roster(names: Sequence[str], min_contributors: int) -> int:
    """Refuse a roster that cannot work, which is worth doing before any key is made."""
    min_contributors = whole_number("min_contributors", min_contributors, 1)
    if repeated := _repeated(names):
        raise StudyError(f"duplicate site {quoted(repeated)}; give each site once, under its own name")
    if len(names) > MAX_SITES:
        raise StudyError(f"{len(names)} sites are more than the limit of {MAX_SITES}")
    if len(names) < min_contributors:
        raise StudyError(
            f"too few sites: {len(names)} given, and min_contributors is {min_contributors}, because a sum of "
            "two shows each site the other's input; add sites, or lower "
            + setting("min_contributors")
            + " to accept that"
        )
    return min_contributors


def _check_min_sites(min_sites: int | None, min_contributors: int, sites: int) -> int:
    if min_sites is None:
        return sites
    min_sites = whole_number("min_sites", min_sites, 1, sites)
    if min_sites < min_contributors:
        raise StudyError(
            setting("min_sites")
            + f" {min_sites} is below "
            + setting("min_contributors")
            + f" {min_contributors}; change one"
        )
    return min_sites


def _repeated(items: Iterable[Any]) -> list[Any]:
    return [item for item, count in Counter(items).items() if count > 1]
