"""The long-lived secret key that each pair of parties shares.

Both parties derive it from their X25519 identity keys with HKDF-SHA256, so they need no messages to agree on it. One
half encrypts with AES-256-GCM. The other half makes seeds and tags with HMAC-SHA256.
"""

import hmac
import os
from collections.abc import Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from securefed.arithmetic.integers import Buffer

NONCE_BYTES, TAG_BYTES = 12, 16
_LONG_MESSAGE = 1 << 16


class PairKey:
    """A key that only two parties know. To seal is to encrypt and authenticate with it.

    Nonces are random, so the key keeps no counter, and a party that is restored from a backup cannot reuse a nonce.
    """

    __slots__ = ("_sealing", "_seeding")

    def __init__(self, shared_secret: bytes, identities: Sequence[bytes]) -> None:
        keys = HKDF(SHA256(), 64, None, b"securefed pair" + b"".join(sorted(identities))).derive(shared_secret)
        self._sealing, self._seeding = keys[:32], keys[32:]

    def seal(self, plaintext: Sequence[Buffer], header: bytes, relayed: Sequence[Buffer] = ()) -> tuple[bytes, ...]:
        """Encrypt a plaintext that is given in pieces. Join the returned pieces to get what `open` takes.

        `header` and `relayed` are not encrypted, but the tag covers them, so nobody can change them unnoticed.
        """
        nonce = os.urandom(NONCE_BYTES)
        if len(plaintext) == 1 and not relayed:  # this call is faster, but takes only a single piece
            return nonce, AESGCM(self._sealing).encrypt(nonce, plaintext[0], header)
        cipher = Cipher(algorithms.AES256(self._sealing), modes.GCM(nonce)).encryptor()
        for piece in (header, *relayed):
            cipher.authenticate_additional_data(piece)
        return nonce, *map(cipher.update, plaintext), cipher.finalize(), cipher.tag

    def open(self, sealed: Buffer, header: Buffer, relayed: Buffer = b"") -> Buffer | None:
        """Return the plaintext, or None if any byte of the three arguments differs from what was sealed."""
        if len(sealed) < NONCE_BYTES + TAG_BYTES:
            return None
        nonce = sealed[:NONCE_BYTES]
        try:
            if len(sealed) < _LONG_MESSAGE and not relayed:  # this call is quicker to set up
                return AESGCM(self._sealing).decrypt(nonce, sealed[NONCE_BYTES:], header)
            cipher = Cipher(algorithms.AES256(self._sealing), modes.GCM(nonce, bytes(sealed[-TAG_BYTES:]))).decryptor()
            cipher.authenticate_additional_data(header)
            cipher.authenticate_additional_data(relayed)
            # New `bytes` would first be filled with zeros, while other threads wait for the interpreter lock.
            space = np.empty(len(sealed), np.uint8).data
            size = cipher.update_into(sealed[NONCE_BYTES:-TAG_BYTES], space)
            cipher.finalize()
            return space[:size].toreadonly()
        except InvalidTag:
            return None

    def digest(self, purpose: bytes) -> bytes:
        """Derive 32 bytes for this purpose, such as a mask's seed, which only the two parties can compute."""
        return hmac.digest(self._seeding, purpose, "sha256")

    def tag(self, statement: bytes) -> bytes:
        """Return a tag that proves to the other party that this party made the statement.

        Both parties can compute the same tag. So the statement must name its author, or it could be reflected back.
        """
        return self.digest(statement)[:TAG_BYTES]

    def is_tag_of(self, statement: bytes, tag: bytes) -> bool:
        return hmac.compare_digest(tag, self.tag(statement))
