"""A party's keys. The public keys go into the study, and the private keys never leave the party."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any

from securefed.backends import Backend, load_backend
from securefed.crypto.sealing import PublicIdentity, SecretIdentity, fingerprint, new_secret
from securefed.errors import StudyError, require
from securefed.forking import cached_property
from securefed.protocol.documents import Stored, read_document, write_document

_VERSION = 1
_LONGEST_NAME = 1000


@dataclass(frozen=True)
class PublicKeys(Stored):
    """A party's name and public keys, as a study lists them.

    Attributes:
        identity: An Ed25519 key for signatures, followed by an X25519 key for key agreement.
        backend_key: For a key holder only, the key with which the sites encrypt their inputs.
    """

    name: str
    identity: bytes = field(repr=False)
    backend_key: bytes = field(default=b"", repr=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and 0 < len(self.name) <= _LONGEST_NAME and self.name.isprintable()):
            raise StudyError(f"a party's name must be 1 to {_LONGEST_NAME} printable characters, not {self.name!r:.80}")
        require("backend_key", self.backend_key, bytes)
        object.__setattr__(self, "name", str.__str__(self.name))  # msgspec cannot write NumPy's subclass of str
        self.verifier.check()

    def __reduce__(self) -> tuple[Any, ...]:
        return PublicKeys, (self.name, self.identity, self.backend_key)

    @property
    def fingerprint(self) -> str:
        """A short digest of the keys, which people can compare to make sure that they have the right ones."""
        return fingerprint(hashlib.sha256(self.identity + self.backend_key).digest())

    @cached_property
    def verifier(self) -> PublicIdentity:
        return PublicIdentity(self.identity)

    def to_json(self) -> str:
        return write_document("public keys", _VERSION, self)

    @classmethod
    def from_json(cls, text: str | bytes) -> PublicKeys:
        return read_document("public keys", _VERSION, text, cls)


@dataclass(frozen=True)
class PrivateKeys(Stored):
    """A party's secret keys, together with their `public` half. Only a key holder has a `backend_secret`."""

    _is_private = True

    public: PublicKeys
    identity: bytes = field(repr=False)
    backend_secret: bytes = field(default=b"", repr=False)

    def __post_init__(self) -> None:
        require("public", self.public, PublicKeys)
        if self.signer.public != self.public.identity:
            raise StudyError(
                f"the private keys of {self.name!r} do not match their public half; restore the key file from a backup"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return PrivateKeys, (self.public, self.identity, self.backend_secret)

    @classmethod
    def generate(cls, name: str, backend: str | Backend | None = None) -> PrivateKeys:
        """Make keys from the operating system's randomness. Only a key holder passes `backend`."""
        backend_key = backend_secret = b""
        if backend is not None:
            backend_key, backend_secret = load_backend(backend).generate_keys()
        identity = new_secret()
        return cls(PublicKeys(name, SecretIdentity(identity).public, backend_key), identity, backend_secret)

    @property
    def name(self) -> str:
        return self.public.name

    @cached_property
    def signer(self) -> SecretIdentity:
        return SecretIdentity(self.identity)

    def to_json(self) -> str:
        return write_document("private keys", _VERSION, self)

    @classmethod
    def from_json(cls, text: str | bytes) -> PrivateKeys:
        return read_document("private keys", _VERSION, text, cls)
