"""Finds the patients whom all sites have, without showing an identifier to anyone.

The sites agree on a key that no other party has. Each sends the key holder a sorted list of *tags*: its identifiers'
BLAKE2b hashes under that key (RFC 7693). The key holder says which tags are on every list. It lacks the key, so it
cannot test a guess at an identifier. The key stays the same until some site's table changes, because the weights are
drawn from the tags, and a repeated question must get the same weights.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from securefed.array_types import Flags, Indices
from securefed.errors import ProtocolError
from securefed.protocol.question import packed

TAG = np.dtype("S16")
Message = TypeVar("Message")


class TagList(msgspec.Struct, array_like=True):
    """What a site sends to the key holder: the tags of its complete rows, and those of its other rows. Both sorted."""

    complete: bytes
    incomplete: bytes


class MatchCounts(msgspec.Struct, frozen=True, array_like=True):
    at_each_site: tuple[int, ...]
    at_any_site: int
    matched: int
    """The patients whom every site has."""
    complete: int
    """The matched patients who have a value in every column. Only those are analysed."""


class Matches(msgspec.Struct, array_like=True):
    """The key holder's answer to a site."""

    counts: MatchCounts
    is_used: bytes
    """One bit for each of the site's complete tags."""


def joint_key(parts: Sequence[bytes]) -> bytes:
    """Return the key of the tags, given each site's part of it, in the study's order of the sites."""
    return hashlib.sha256(packed(parts)).digest()


def tags_of(key: bytes, link_keys: Iterable[str]) -> NDArray[np.bytes_]:
    keyed = hashlib.blake2b(key=key, digest_size=TAG.itemsize)

    def tag_of(link_key: str) -> bytes:
        hashed = keyed.copy()
        hashed.update(link_key.encode(errors="surrogatepass"))
        return hashed.digest()

    return np.fromiter(map(tag_of, link_keys), TAG)


def tag_list(tags: NDArray[np.bytes_], is_complete: Flags) -> tuple[TagList, Indices]:
    """At a site: return its list, and the row of each complete tag."""
    rows = np.flatnonzero(is_complete)
    rows = rows[np.argsort(tags[rows])]
    return TagList(tags[rows].tobytes(), np.sort(tags[~is_complete]).tobytes()), rows


def match(lists: Sequence[TagList], fewest: int) -> tuple[list[Matches], NDArray[np.bytes_]]:
    """At the key holder: return the answer to each site, and the usable tags. If they are too few, it marks none."""
    complete = [np.frombuffer(tags.complete, TAG) for tags in lists]
    everyone = [np.frombuffer(tags.complete + tags.incomplete, TAG) for tags in lists]
    _, sites_of_patient = np.unique(np.concatenate(everyone), return_counts=True)
    tags, sites_with_values = np.unique(np.concatenate(complete), return_counts=True)
    is_usable = sites_with_values == len(lists)
    counts = MatchCounts(
        at_each_site=tuple(map(len, everyone)),
        at_any_site=len(sites_of_patient),
        matched=int((sites_of_patient == len(lists)).sum()),
        complete=int(is_usable.sum()),
    )
    is_usable &= counts.complete >= fewest
    answers = [Matches(counts, np.packbits(is_usable[np.searchsorted(tags, own)]).tobytes()) for own in complete]
    return answers, tags[is_usable]


def used_rows(matches: Matches, row_of_tag: Indices) -> Indices:
    """At a site: return the rows to analyse, in the order of their tags. That order is the same at every site."""
    is_used = np.unpackbits(np.frombuffer(matches.is_used, np.uint8), count=len(row_of_tag)).astype(bool)
    return np.asarray(row_of_tag[is_used])


def decode(data: bytes, kind: type[Message]) -> Message:
    """Read a message that another party has sent, or a workspace."""
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.MsgspecError:
        raise ProtocolError("a party has left out a step of the analysis, or sent damaged data; run it again") from None
