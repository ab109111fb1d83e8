"""A party's identity: it signs with Ed25519 (RFC 8032), and is sealed to with HPKE (RFC 9180) or a pair's key."""

import os

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from securefed.arithmetic.integers import Buffer
from securefed.crypto.pairs import PairKey
from securefed.errors import MessageError, StudyError

KEY_BYTES = 64  # a signing key, then a sealing key
SIGNATURE_BYTES = 64

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


def new_secret() -> bytes:
    return os.urandom(KEY_BYTES)


def fingerprint(digest: bytes) -> str:
    """Shorten a hash to what can be read out on the telephone: 128 bits."""
    return digest[:16].hex("-", 2)


class PublicIdentity:
    """Checks one party's signatures, and seals bytes to it."""

    def __init__(self, public: bytes) -> None:
        _check_length(public)
        self._verifying = Ed25519PublicKey.from_public_bytes(public[:32])
        self._sealing = X25519PublicKey.from_public_bytes(public[32:])

    def check(self) -> None:
        """Refuse a sealing key of low order, to which nothing can be sealed."""
        try:
            self.seal(b"", b"")
        except ValueError:
            raise StudyError("an identity key is not usable; make it again") from None

    def signed(self, digest: bytes, signature: bytes) -> bool:
        try:
            self._verifying.verify(signature, digest)
        except InvalidSignature:
            return False
        return True

    def seal(self, plaintext: bytes, context: bytes) -> bytes:
        return _SUITE.encrypt(plaintext, self._sealing, info=context)


class SecretIdentity:
    """Signs as one party, and opens what was sealed to it."""

    def __init__(self, secret: bytes) -> None:
        _check_length(secret)
        self._signing = Ed25519PrivateKey.from_private_bytes(secret[:32])
        self._opening = X25519PrivateKey.from_private_bytes(secret[32:])
        self.public = self._signing.public_key().public_bytes_raw() + self._opening.public_key().public_bytes_raw()
        self._pair_keys: dict[bytes, PairKey] = {}

    def pair_key(self, other: bytes) -> PairKey:
        """Return the key that is shared with the party of this public identity."""
        if (key := self._pair_keys.get(other)) is None:
            shared = self._opening.exchange(X25519PublicKey.from_public_bytes(other[32:]))
            key = self._pair_keys[other] = PairKey(shared, [self.public, other])
        return key

    def sign(self, digest: bytes) -> bytes:
        return self._signing.sign(digest)

    def open(self, sealed: Buffer, context: bytes) -> bytes:
        if (plaintext := self._decrypt(sealed, context)) is not None:
            return plaintext
        # The library swallows a Ctrl-C and reports a bad tag. A tag that is really bad is bad again.
        if self._decrypt(sealed, context) is not None:
            raise KeyboardInterrupt
        raise MessageError("the message was sealed to another key", "wrong-key")

    def _decrypt(self, sealed: Buffer, context: bytes) -> bytes | None:
        try:
            return _SUITE.decrypt(sealed, self._opening, info=context)
        except (InvalidTag, ValueError):
            return None


def _check_length(key: bytes) -> None:
    if not isinstance(key, bytes) or len(key) != KEY_BYTES:
        raise StudyError(f"an identity key must be {KEY_BYTES} bytes; this one is damaged")
