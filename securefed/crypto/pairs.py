"""The keys that two parties agree on once: static X25519 and HKDF-SHA256, then AES-256-GCM and HMAC-SHA256."""

import hmac
import os
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from securefed.arithmetic.integers import Buffer

NONCE_BYTES, TAG_BYTES = 12, 16


class PairKey:
    """Only the two parties can seal, open or derive seeds with it. Nonces are random, so it keeps no counter."""

    __slots__ = ("_sealing", "_seeding")

    def __init__(self, shared_secret: bytes, identities: Sequence[bytes]) -> None:
        keys = HKDF(SHA256(), 64, None, b"securefed pair" + b"".join(sorted(identities))).derive(shared_secret)
        self._sealing, self._seeding = keys[:32], keys[32:]

    def seal(self, plaintext: Sequence[Buffer], header: bytes, relayed: Sequence[Buffer] = ()) -> tuple[bytes, ...]:
        """Return the nonce, the ciphertext of the pieces, and a tag that also covers the header and relayed bytes."""
        nonce = os.urandom(NONCE_BYTES)
        if len(plaintext) == 1 and not relayed:  # the quicker call, but it takes no pieces
            return nonce, AESGCM(self._sealing).encrypt(nonce, plaintext[0], header)
        cipher = Cipher(algorithms.AES256(self._sealing), modes.GCM(nonce)).encryptor()
        for piece in (header, *relayed):
            cipher.authenticate_additional_data(piece)
        return nonce, *map(cipher.update, plaintext), cipher.finalize(), cipher.tag

    def open(self, sealed: Buffer, header: Buffer, relayed: Buffer = b"") -> bytes | None:
        """Return the plaintext, or None if any byte is not as it was sealed."""
        if len(sealed) < NONCE_BYTES + TAG_BYTES:
            return None
        nonce = sealed[:NONCE_BYTES]
        try:
            if not relayed:
                return AESGCM(self._sealing).decrypt(nonce, sealed[NONCE_BYTES:], header)
            cipher = Cipher(algorithms.AES256(self._sealing), modes.GCM(nonce, bytes(sealed[-TAG_BYTES:]))).decryptor()
            cipher.authenticate_additional_data(header)
            cipher.authenticate_additional_data(relayed)
            return cipher.update(sealed[NONCE_BYTES:-TAG_BYTES]) + cipher.finalize()
        except InvalidTag:
            return None

    def digest(self, purpose: bytes) -> bytes:
        """Return 32 bytes that only the two parties can work out, such as a seed."""
        return hmac.digest(self._seeding, purpose, "sha256")

    def tag(self, statement: bytes) -> bytes:
        """Return what shows the other party that this one made the statement. The statement must name its maker."""
        return self.digest(statement)[:TAG_BYTES]

    def is_tag_of(self, statement: bytes, tag: bytes) -> bool:
        return hmac.compare_digest(tag, self.tag(statement))
