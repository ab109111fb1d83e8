"""A party's identity keys: an Ed25519 key for signatures (RFC 8032), and an X25519 key for encryption.

To seal bytes to a party is to encrypt them so that only that party can open them. This module does that with HPKE (RFC
9180). The X25519 key also yields the `PairKey` that a party shares with each other party.
"""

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
    """Shorten a hash to 128 bits, written so that people can compare it over the telephone."""
    return digest[:16].hex("-", 2)


class PublicIdentity:
    """The public half of a party's keys, with which others check its signatures and encrypt to it."""

    def __init__(self, public: bytes) -> None:
        _check_length(public)
        self._verifying = Ed25519PublicKey.from_public_bytes(public[:32])
        self._sealing = X25519PublicKey.from_public_bytes(public[32:])

    def check(self) -> None:
        """Refuse an X25519 key of low order. Key agreement with such a key gives no secret."""
        try:
            self.seal(b"", b"")
        except ValueError:
            raise StudyError(
                "a party's public key cannot be used for encryption; make new keys with `securefed keygen`"
            ) from None

    def signed(self, digest: bytes, signature: bytes) -> bool:
        """Say whether this party made this signature of the digest."""
        try:
            self._verifying.verify(signature, digest)
        except InvalidSignature:
            return False
        return True

    def seal(self, plaintext: bytes, context: bytes) -> bytes:
        """Encrypt to this party. It must give the same `context` to open the result."""
        return _SUITE.encrypt(plaintext, self._sealing, info=context)


class SecretIdentity:
    """The secret half of a party's keys, with which it signs, and decrypts what was sealed to it."""

    def __init__(self, secret: bytes) -> None:
        _check_length(secret)
        self._signing = Ed25519PrivateKey.from_private_bytes(secret[:32])
        self._opening = X25519PrivateKey.from_private_bytes(secret[32:])
        self.public = self._signing.public_key().public_bytes_raw() + self._opening.public_key().public_bytes_raw()
        self._pair_keys: dict[bytes, PairKey] = {}

    def pair_key(self, other: bytes) -> PairKey:
        """Return the key that this party shares with the party whose public identity is `other`."""
        key = self._pair_keys.get(other)
        if key is None:
            shared = self._opening.exchange(X25519PublicKey.from_public_bytes(other[32:]))
            key = self._pair_keys[other] = PairKey(shared, [self.public, other])
        return key

    def sign(self, digest: bytes) -> bytes:
        return self._signing.sign(digest)

    def open(self, sealed: Buffer, context: bytes) -> bytes:
        plaintext = self._decrypt(sealed, context)
        if plaintext is not None:
            return plaintext
        # The library turns a Ctrl-C during decryption into a bad tag. So if a second try works, it was a Ctrl-C.
        if self._decrypt(sealed, context) is not None:
            raise KeyboardInterrupt
        raise MessageError(
            "the message cannot be decrypted: it was sealed to another key than this party's", "wrong-key"
        )

    def _decrypt(self, sealed: Buffer, context: bytes) -> bytes | None:
        try:
            return _SUITE.decrypt(sealed, self._opening, info=context)
        except (InvalidTag, ValueError):
            return None


def _check_length(key: bytes) -> None:
    if not isinstance(key, bytes) or len(key) != KEY_BYTES:
        raise StudyError(f"a party's key is damaged: it must have {KEY_BYTES} bytes; get a fresh copy of the key file")
