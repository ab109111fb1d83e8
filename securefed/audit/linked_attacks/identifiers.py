"""Looks for the patients' identifiers in the messages, and for anything by which a guess at one could be tested."""

import hashlib
import hmac
import math
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from securefed.analysis.linked import matching
from securefed.audit.findings import Outcome, outcome_of
from securefed.audit.linked_attacks.searching import Secrets
from securefed.audit.linked_attacks.views import LinkedAnalysis
from securefed.errors import quoted

_MOST_AT_A_SITE = 1000
_HASHES = "md5", "sha1", "sha256", "sha512", "sha3_256", "blake2b", "blake2s"


def check_identifiers(analyses: Sequence[LinkedAnalysis]) -> Outcome:
    leaks: list[str] = []
    tags_by_patients: dict[frozenset[str], set[bytes]] = {}
    for analysis in analyses:
        identifiers, tags = _sampled_identifiers(analysis), _tags(analysis)
        leaks += _in_messages(analysis, identifiers)
        if tags.intersection(identifiers):  # this also finds identifiers that are too short to search for
            leaks.append(f"the tags that {analysis.dealer!r} receives are the identifiers themselves")
        tags_by_patients.setdefault(_patients(analysis), set()).update(tags)
    # A repeated analysis has the same tags by design. Once the tables have changed, the key must be new.
    for earlier, later in combinations(tags_by_patients.values(), 2):
        if recurring := earlier & later:
            leaks.append(f"{len(recurring):,} tags recur after the tables changed, so the dealer can follow patients")
    return outcome_of(leaks, "no message holds a sampled identifier, or an unkeyed hash of one")


def _patients(analysis: LinkedAnalysis) -> frozenset[str]:
    return frozenset(patient for table in analysis.tables.values() for patient in np.asarray(table.link_keys))


def _in_messages(analysis: LinkedAnalysis, identifiers: Sequence[bytes]) -> Iterator[str]:
    forms = {form: what for identifier in identifiers for form, what in _forms_of(identifier)}
    secrets = Secrets(forms)
    for piece in analysis.pieces:
        if found := secrets.found_in(piece.data):
            yield f"{quoted(piece.readers)} can read {forms[found[0]]} in {piece.name}"


def _forms_of(identifier: bytes) -> Iterator[tuple[bytes, str]]:
    yield identifier, "identifiers"
    yield identifier.upper(), "identifiers"  # the sites keep them in lower case
    digests = {name: hashlib.new(name, identifier, usedforsecurity=False).digest() for name in _HASHES}
    digests["HMAC"] = hmac.digest(b"", identifier, "sha256")
    for name, digest in digests.items():
        what = f"unkeyed hashes ({name}) of identifiers"
        yield digest[:8], what
        yield digest[:8].hex().encode(), what


def _sampled_identifiers(analysis: LinkedAnalysis) -> list[bytes]:
    sampled: set[str] = set()
    for table in analysis.tables.values():
        assert table.link_keys is not None
        sampled.update(table.link_keys[:: math.ceil(len(table.link_keys) / _MOST_AT_A_SITE)])
    return [identifier.encode(errors="surrogatepass") for identifier in sorted(sampled)]


def _tags(analysis: LinkedAnalysis) -> set[bytes]:
    tags: set[bytes] = set()
    for site in analysis.sites:
        tag_list = matching.decode(analysis.matching.parcel(site, 1, analysis.dealer), matching.TagList)
        tags.update(np.frombuffer(tag_list.complete + tag_list.incomplete, matching.TAG).tolist())
    return tags
