"""The large things that a party keeps for a sum under way. They lie beside its ledger, which holds their digests."""

import hashlib
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from pathlib import Path

from securefed.errors import InputError
from securefed.files import make_folder, read_bytes, write_atomically


class Payloads(MutableMapping[bytes, bytes]):
    """Bytes by name. One whose file is lost or damaged is still listed, but `get` returns None for it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._digests: dict[bytes, bytes] = {}
        self._unwritten: dict[bytes, bytes] = {}
        self._obsolete: set[bytes] = set()
        self._is_swept = False
        self.changes: dict[bytes, bytes | None] = {}
        """What the ledger has yet to record: each name's new digest, or None if it was removed."""

    def __getitem__(self, name: bytes) -> bytes:
        digest = self._digests[name]
        if digest in self._unwritten:
            return self._unwritten[digest]
        with suppress(InputError):
            if _digest(name, data := read_bytes(self._folder / digest.hex(), 2**32)) == digest:
                return data
        raise KeyError(name)

    def __setitem__(self, name: bytes, data: bytes) -> None:
        self.discard(name)
        self._digests[name] = self.changes[name] = digest = _digest(name, data)
        self._unwritten[digest] = data
        self._obsolete.discard(digest)

    def __delitem__(self, name: bytes) -> None:
        self._obsolete.add(digest := self._digests.pop(name))
        self._unwritten.pop(digest, None)
        self.changes[name] = None

    def __contains__(self, name: object) -> bool:
        return name in self._digests

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._digests)

    def __len__(self) -> int:
        return len(self._digests)

    def set_large(self, name: bytes, data: bytes) -> None:
        """Write the file at once, so that many such payloads are never in memory together."""
        self[name] = data
        self.write()

    def discard(self, name: bytes) -> None:
        if name in self:
            del self[name]

    def clear(self) -> None:
        for name in list(self):
            del self[name]

    def replay(self, changes: Mapping[bytes, bytes | None]) -> None:
        """Take changes that the ledger recorded earlier."""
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

    def tidy(self) -> None:
        """Delete the old files, and the first time also any that a crash left. Call this after the ledger's record."""
        paths = [self._folder / digest.hex() for digest in self._obsolete]
        if not self._is_swept:
            live = {digest.hex() for digest in self._digests.values()}
            paths = [path for path in self._folder.glob("*") if path.name not in live]
        for path in paths:
            with suppress(OSError):
                path.unlink()
        self.changes, self._unwritten, self._obsolete, self._is_swept = {}, {}, set(), True


def _digest(name: bytes, data: bytes) -> bytes:
    hashed = hashlib.sha256(hashlib.sha256(name).digest())
    hashed.update(data)
    return hashed.digest()
