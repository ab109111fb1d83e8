"""The large items that a party keeps for a sum under way, such as its shares and its latest answers.

They would make the append-only ledger grow without bound. So each payload is a file of its own in a folder beside the
ledger, and is deleted when it is no longer needed. The signed ledger holds each file's digest.
"""

import hashlib
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from pathlib import Path

from securefed.errors import InputError
from securefed.files import make_folder, read_bytes, write_atomically


class Payloads(MutableMapping[bytes, bytes]):
    """A ledger's payloads, by name. One whose file is lost or damaged is still listed, but `get` returns None."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._digests: dict[bytes, bytes] = {}
        self._unwritten: dict[bytes, bytes] = {}  # by digest
        self._obsolete: set[bytes] = set()  # the digests of files to delete
        self._has_deleted_orphans = False
        self.changes: dict[bytes, bytes | None] = {}
        """What the ledger has yet to record: each name's new digest, or None if it was removed."""

    def __getitem__(self, name: bytes) -> bytes:
        digest = self._digests[name]
        if digest in self._unwritten:
            return self._unwritten[digest]
        with suppress(InputError):
            data = read_bytes(self._folder / digest.hex(), 2**32)
            if _digest(name, data) == digest:
                return data
        raise KeyError(name)

    def __setitem__(self, name: bytes, data: bytes) -> None:
        self.discard(name)
        digest = _digest(name, data)
        self._digests[name] = self.changes[name] = digest
        self._unwritten[digest] = data
        self._obsolete.discard(digest)

    def __delitem__(self, name: bytes) -> None:
        digest = self._digests.pop(name)
        self._obsolete.add(digest)
        self._unwritten.pop(digest, None)
        self.changes[name] = None

    def __contains__(self, name: object) -> bool:
        return name in self._digests

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._digests)

    def __len__(self) -> int:
        return len(self._digests)

    def names_starting(self, prefix: bytes) -> list[bytes]:
        return [name for name in self._digests if name.startswith(prefix)]

    def set_large(self, name: bytes, data: bytes) -> None:
        """Set a payload and write its file at once, so that many large payloads are never in memory together."""
        self[name] = data
        self.write()

    def discard(self, name: bytes) -> None:
        if name in self:
            del self[name]

    def clear(self) -> None:
        for name in list(self):
            del self[name]

    def apply(self, changes: Mapping[bytes, bytes | None]) -> None:
        """Apply changes that were read from the ledger's file."""
        for name, digest in changes.items():
            self._digests.pop(name, None)
            if digest is not None:
                self._digests[name] = digest

    def write(self) -> None:
        """Write the new files. Call this before the ledger records `changes`."""
        for digest, data in self._unwritten.items():
            make_folder(self._folder, 0o700)
            write_atomically(self._folder / digest.hex(), data, private=True)
        self._unwritten = {}

    def mark_recorded(self) -> None:
        """Delete the files that are no longer needed. Call this once the ledger has recorded `changes`.

        The first call also deletes any files that a crash left behind, and that the ledger therefore does not list.
        """
        paths = [self._folder / digest.hex() for digest in self._obsolete]
        if not self._has_deleted_orphans:
            live = {digest.hex() for digest in self._digests.values()}
            paths = [path for path in self._folder.glob("*") if path.name not in live]
        for path in paths:
            with suppress(OSError):
                path.unlink()
        self.changes = {}
        self._unwritten = {}
        self._obsolete = set()
        self._has_deleted_orphans = True


def _digest(name: bytes, data: bytes) -> bytes:
    hashed = hashlib.sha256(hashlib.sha256(name).digest())
    hashed.update(data)
    return hashed.digest()
