"""A study: the settings that all parties approved. Its hash is bound into every message."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, Self

import msgspec

from securefed.arithmetic.encoding import Encoding
from securefed.backends import Backend, Job, load_backend
from securefed.backends.agreement import Agreement
from securefed.backends.base import options_of
from securefed.backends.topology import draw_places
from securefed.crypto.sealing import fingerprint
from securefed.errors import StudyError, quoted, require, whole_number
from securefed.forking import cached_property
from securefed.migrations.studies import EarlierStudy, convert_study, hash_in_version_1
from securefed.option_text import setting
from securefed.privacy.guarantee import Privacy
from securefed.privacy.mechanism import grid_for
from securefed.protocol.documents import Stored, read_with, write_document
from securefed.protocol.keys import PublicKeys
from securefed.protocol.refusals import REFUSALS
from securefed.protocol.study_file import (
    EMPTY_SECTION,
    NEWEST_VERSION,
    Section,
    StoredEncoding,
    StoredPrivacy,
    StudyFile,
)
from securefed.protocol.trained_models import model_encoding

VALUES = "values"
"""The name of the statistic that is answered with whatever values a site offers."""

DEFAULT_MAX_SUMS = 400
"""The budget of a study that `causal_study` or the command line makes: about seventy different analyses."""

MAX_SITES = 1000
MAX_MESSAGE_BYTES = 2**31 - 1


class ProofKind(Enum):
    """How the sites prove a total, so that they can check it when it is passed back to them. See `evidence.py`."""

    MASKED_INPUT = auto()
    """Needs no shared secret, but is as long as the input. The sites' secret is dealt during such a sum."""
    MAC = auto()
    """One number, however long the input is. It needs the secret, and so an earlier sum of the other kind."""


@dataclass(frozen=True, init=False, eq=False, repr=False)
class BaseStudy(Stored):
    """Who takes part in the secure sums, what may be summed, and with which backend.

    This is all that the protocol knows of a study. Users make the subclass `securefed.Study`, which documents the
    arguments. That subclass adds a section of further settings, and overrides the hooks at the end of this class.

    Attributes:
        earlier: The original file, if the study was converted from an earlier file version.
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
    versions: Mapping[str, int]
    earlier: EarlierStudy | None
    models: bool
    privacy: Privacy | None
    _loaded_section: dict[str, Any] | None
    """If the study was loaded: the section's fields as its file has them."""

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
        versions: Mapping[str, int] | None = None,
        models: bool = False,
        privacy: Privacy | None = None,
    ) -> None:
        sites = tuple(ordered("sites", sites))
        for keys in (*sites, coordinator, key_holder or coordinator):
            require("each party of a study", keys, PublicKeys)
        if statistics is None:
            statistics = {VALUES: model_encoding(len(sites)) if models else Encoding()}
        require("statistics", statistics, Mapping)
        min_contributors = check_roster([site.name for site in sites], min_contributors)
        min_sites = _checked_min_sites(min_sites, min_contributors, len(sites))
        backend = load_backend(backend).suited_to(len(sites), min_sites)
        if privacy is not None:
            require("privacy", privacy, Privacy)
            privacy = self._settle_privacy(privacy, backend, len(sites))
        vars(self).update(  # a frozen dataclass allows no ordinary assignment
            sites=sites,
            coordinator=coordinator,
            key_holder=key_holder,
            backend=backend,
            statistics=MappingProxyType({str(name): encoding for name, encoding in statistics.items()}),
            min_contributors=min_contributors,
            min_sites=min_sites,
            max_sums=None if max_sums is None else whole_number("max_sums", max_sums, 1),
            max_message_bytes=whole_number("max_message_bytes", max_message_bytes, 1024, MAX_MESSAGE_BYTES),
            versions=_later_versions(versions or {}),
            earlier=None,
            _loaded_section=None,
            models=bool(models),
            privacy=privacy,
        )
        self._check_parties()
        self._check_statistics()

    # The parties

    @cached_property
    def site_names(self) -> tuple[str, ...]:
        return tuple(site.name for site in self.sites)

    @cached_property
    def parties(self) -> tuple[PublicKeys, ...]:
        """The coordinator, the sites and any key holder, in the order by which messages number them."""
        if self.key_holder is None:
            return (self.coordinator, *self.sites)
        return (self.coordinator, *self.sites, self.key_holder)

    @cached_property
    def numbers(self) -> Mapping[str, int]:
        """Each party's position in `parties`, by name."""
        return {party.name: number for number, party in enumerate(self.parties)}

    @cached_property
    def holders(self) -> tuple[str, ...]:
        """The parties that hold shares or the decryption key, and so must reply before a total can be read."""
        return self.backend.holder_names(self.job(Encoding(), 0))

    @cached_property
    def needs_every_reply(self) -> bool:
        """Whether a sum needs a reply from every site. Each site's reply then vouches for its own contribution."""
        return self.backend.holders == "sites" and self.backend.replies_needed(len(self.sites)) == len(self.sites)

    @property
    def uploads_all_parts_first(self) -> bool:
        """Whether all parts of a long vector are uploaded before any is opened, as under SecAgg."""
        return self.backend.holders_unmask

    @property
    def sites_keep_own_share(self) -> bool:
        """Whether a site keeps the share that it deals to itself. Under SecAgg that share is relayed like any other."""
        return not self.backend.holders_unmask

    @property
    def quorum(self) -> int:
        """How many holders must confirm a list of contributors from which a site is missing. 0 if none need to."""
        return self._agreement.quorum

    @property
    def colluders(self) -> int:
        """The most sites that may collude with a cheating coordinator while it still learns no more than a total."""
        return self._agreement.colluders

    @cached_property
    def _agreement(self) -> Agreement:
        required_colluders = 0
        # If each site adds only a share of the noise, a site's input is not private by itself. So the colluders for
        # which the privacy budget allows must not be able to isolate that input.
        if self.privacy and self.privacy.honest(self.min_sites) > 1:
            required_colluders = self.privacy.colluders or 0
        return self.backend.agreement(self.job(Encoding(), 0), self.min_sites, required_colluders)

    @property
    def exposure(self) -> str:
        """Who could learn one site's input, in words."""
        if not self.has_dealer:
            return self.backend.exposure(len(self.sites))
        # A site's input to the sum is a random share, which only the dealer's masks can give a meaning.
        with_coordinator = "" if self.backend.holders == "sites" else ", or with the coordinator"
        return "the key holder together with any one site" + with_coordinator

    @property
    def secret_giver(self) -> str:
        """The site that sends all sites the shared secret with which they check totals."""
        return self.site_names[0]

    @cached_property
    def shuffled(self) -> tuple[str, ...]:
        """The sites in an order that is drawn from their keys. SecAgg picks neighbours and holders by this order."""
        return draw_places({site.name: site.identity for site in self.sites})

    def in_order(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return the names that are sites of the study, once each, in the order in which the study lists them."""
        chosen = set(names)
        if not chosen:
            return ()
        return tuple(site for site in self.site_names if site in chosen)

    # What may be summed

    def check_allows(self, statistic: str) -> None:
        if statistic not in self.statistics:
            raise StudyError(
                f"the study does not allow the statistic {statistic!r}, only {quoted(self.statistics)}; "
                "use another method, or agree on a new study",
                "not-allowed",
            )

    def encoding(self, statistic: str) -> Encoding:
        """Return how a statistic's values are rounded to integers. Raise if the study does not allow the statistic."""
        self.check_allows(statistic)
        if self.privacy:
            return grid_for(self.privacy.sensitivity or 1, self.statistics[statistic].bound)
        return self.statistics[statistic]

    def job(self, encoding: Encoding, length: int, invited: tuple[str, ...] = ()) -> Job:
        """Describe to the backend the sum of one vector of `length` integers."""
        holder_key = self.key_holder.backend_key if self.key_holder else b""
        holder_name = self.key_holder.name if self.key_holder else Job.key_holder
        bits = encoding.bits(len(self.sites))
        return Job(self.site_names, length, bits, holder_key, holder_name, self.shuffled, invited)

    # The hash and the file

    @cached_property
    def hash(self) -> bytes:
        """The SHA-256 of all settings. Parties with the same hash have the same study."""
        version, contents = self._file()
        if self.earlier:
            return self.earlier.hash_after_conversion(version, contents)
        return hashlib.sha256(msgspec.msgpack.encode((version, contents), order="sorted")).digest()

    @property
    def fingerprint(self) -> str:
        """A short form of the hash, for people to compare."""
        return fingerprint(self.hash)

    @property
    def earlier_hash(self) -> bytes:
        """The hash that an earlier release gave this study. A ledger may have recorded spending under that hash."""
        if self.earlier:
            return self.earlier.hash
        _, contents = self._file()
        return hash_in_version_1(msgspec.to_builtins(contents))

    def to_json(self) -> str:
        if self.earlier:
            # Every party converts the original text alike, and only that text shows which study was converted.
            return self.earlier.text
        return write_document("study", *self._file())

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        def parse(version: int, document: dict[str, Any]) -> tuple[StudyFile, dict[str, Any], EarlierStudy | None]:
            document, earlier = convert_study(version, document)
            stored = msgspec.convert(document, StudyFile)
            return stored, cls._arguments_from_section(stored.section_fields()), earlier

        stored, section_arguments, earlier = read_with("study", NEWEST_VERSION, text, parse)
        study = cls(
            stored.sites,
            stored.coordinator,
            stored.key_holder,
            backend=load_backend(stored.backend, **stored.backend_options),
            statistics={name: Encoding(grid.bound, grid.resolution) for name, grid in stored.statistics.items()},
            min_contributors=stored.min_contributors,
            min_sites=stored.min_sites,
            max_sums=stored.max_sums,
            max_message_bytes=stored.max_message_bytes,
            versions=stored.versions,
            models=stored.models,
            privacy=Privacy(**msgspec.structs.asdict(stored.privacy)) if stored.privacy else None,
            **section_arguments,
        )
        vars(study).update(earlier=earlier, _loaded_section=stored.section_fields())
        return study

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return f"<Study {self.fingerprint}: {len(self.sites)} sites, {self.backend!r}>"

    def _file(self) -> tuple[int, StudyFile]:
        """Return the version and the contents of the study's file."""
        section = self._section()
        return section.version, StudyFile(
            backend=self.backend.name,
            backend_options=_changed_options(self.backend),
            statistics={name: StoredEncoding(grid.bound, grid.resolution) for name, grid in self.statistics.items()},
            min_contributors=self.min_contributors,
            min_sites=self.min_sites,
            max_sums=self.max_sums,
            max_message_bytes=self.max_message_bytes,
            sites=self.sites,
            coordinator=self.coordinator,
            key_holder=self.key_holder,
            versions=dict(self.versions),
            messages=2,
            models=self.models,
            privacy=msgspec.convert(self.privacy, StoredPrivacy, from_attributes=True) if self.privacy else None,
            **section.fields,
        )

    # Checks of a new study

    def _check_parties(self) -> None:
        needs_key_holder = self.backend.holders == "key holder"
        if self.has_dealer and self.key_holder is None:
            raise StudyError(
                "this study needs a key holder, a party without data that deals the random masks; make keys for that "
                "party, and add its public keys to the study"
            )
        if needs_key_holder and self.key_holder is None:
            raise StudyError(
                f"the {self.backend.name} backend needs a key holder, the party that decrypts the totals; add that "
                "party's public keys to the study"
            )
        if self.key_holder is not None and not (needs_key_holder or self.has_dealer):
            raise StudyError(f"the {self.backend.name} backend has no key holder; leave that party out of the study")
        if names := repeated(party.name for party in self.parties):
            raise StudyError(f"the name {quoted(names)} stands for two parties; rename one of them")
        # An identity is a signing key followed by a key-agreement key. Neither may be shared.
        keys = [key for party in self.parties for key in (party.identity[:32], party.identity[32:])]
        if shared := repeated(keys):
            names = [party.name for party in self.parties if shared[0] in party.identity]
            raise StudyError(f"the parties {quoted(names)} have the same keys; each party must make its own")
        if names := [party.name for party in (self.coordinator, *self.sites) if party.backend_key]:
            raise StudyError(
                f"only the key holder may have a decryption key, but {quoted(names)} has one; make new keys for that "
                "party, without naming a backend"
            )

    def _check_statistics(self) -> None:
        if self.privacy and self.models:
            raise StudyError(
                "training cannot be private yet, since nothing bounds how far one example can change a model; leave "
                "the privacy budget out"
            )
        if not self.statistics:
            raise StudyError("statistics is empty, so the study would allow no sum; name at least one statistic")
        for name, encoding in self.statistics.items():
            require(f"the encoding of {name!r}", encoding, Encoding)
            self.backend.check(self.job(self.encoding(name), 0))

    # Hooks: all that a subclass can change in how the protocol runs

    def proof_kind(self, statistic: str) -> ProofKind | None:
        """Say how the sites prove this statistic's total, or return None if they never check that total."""
        return None

    @property
    def has_dealer(self) -> bool:
        """Whether the key holder deals masks for multiplications. It could then unmask any one site's messages."""
        return False

    def is_prepared(self, statistic: str) -> bool:
        """Say whether rounds of preparation come before a sum of this statistic. See `preparation.py`."""
        return False

    @property
    def questions_state_cost(self) -> bool:
        """Whether each private question says how much of the privacy budget it takes. If not, each takes one share."""
        return False

    @property
    def refusals(self) -> Mapping[str, str]:
        """Every code with which a site may refuse a question, and the words that explain the code."""
        return REFUSALS

    def limits_of_totals(self) -> list[str]:
        """Return the sentences in which a disclosure says how far the totals themselves protect the data."""
        if self.privacy:
            return [f"The guarantee needs that no row moves a site's input by more than {self.privacy.sensitivity:g}."]
        return ["Totals are exact: they equal those of the pooled data, and are not differentially private."]

    def _settle_privacy(self, privacy: Privacy, backend: Backend, sites: int) -> Privacy:
        """Check the privacy budget, and fill in its defaults."""
        return privacy.settled(backend, sites, False)

    def _section(self) -> Section:
        """Return the subclass's settings, as they are stored and hashed."""
        return EMPTY_SECTION

    @classmethod
    def _arguments_from_section(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Turn a stored section back into keyword arguments of the constructor."""
        if fields != EMPTY_SECTION.fields:
            raise StudyError("this study has settings that only securefed.Study can read; load it with that class")
        return {}


def ordered(what: str, items: Any) -> list[Any]:
    """Return the items as a list. Refuse a string, which would be split into letters, and a set, which has no order."""
    if not isinstance(items, str | bytes | set | frozenset):
        with suppress(TypeError):
            return list(items)
    raise StudyError(f"{what} must be a list, not a {type(items).__name__}")


def repeated(items: Iterable[Any]) -> list[Any]:
    """List the items that occur more than once."""
    return [item for item, count in Counter(items).items() if count > 1]


def check_roster(names: Sequence[str], min_contributors: int) -> int:
    """Refuse a list of sites that cannot work, and return `min_contributors` as an int. No keys are needed yet."""
    min_contributors = whole_number("min_contributors", min_contributors, 1)
    if duplicates := repeated(names):
        raise StudyError(f"duplicate site {quoted(duplicates)}; give each site once, under its own name")
    if len(names) > MAX_SITES:
        raise StudyError(f"{len(names)} sites are more than the limit of {MAX_SITES} for one study; use fewer sites")
    if len(names) < min_contributors:
        raise StudyError(
            f"too few sites: {len(names)} given, and min_contributors is {min_contributors}. With only two sites, each "
            "could subtract its own input from the total and learn the other's; add sites, or lower "
            + setting("min_contributors")
            + " to accept that"
        )
    return min_contributors


def _checked_min_sites(min_sites: int | None, min_contributors: int, sites: int) -> int:
    if min_sites is None:
        return sites
    min_sites = whole_number("min_sites", min_sites, 1, sites)
    if min_sites < min_contributors:
        raise StudyError(
            setting("min_sites")
            + f" {min_sites} is below "
            + setting("min_contributors")
            + f" {min_contributors}, the fewest sites whose total may be released; raise the first or lower the second"
        )
    return min_sites


def _later_versions(versions: Mapping[str, int]) -> Mapping[str, int]:
    """Keep only the statistics that are past version 1, so that stating version 1 does not change the hash."""
    require("versions", versions, Mapping)
    later = {str(name): whole_number("versions", number, 2) for name, number in versions.items() if number != 1}
    return MappingProxyType(later)


def _changed_options(backend: Backend) -> dict[str, Any]:
    """Leave out the options at their defaults, so that an option which a later release adds changes no hash."""
    defaults = {option.name: option.default for option in options_of(backend)}
    return {name: getattr(backend, name) for name, default in defaults.items() if getattr(backend, name) != default}
