"""CKKS encryption of small integers, with Microsoft SEAL through TenSEAL.

SEAL can crash the interpreter on malformed input. So SEAL's own file format is never sent between parties. Keys and
ciphertexts travel as bare coefficients of a fixed size. This module checks their range, and then wraps them in a header
that the local SEAL wrote.
"""

from __future__ import annotations

import math
import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tenseal
import zstandard
from numpy.typing import NDArray
from tenseal import sealapi

from securefed.errors import ProtocolError, StudyError

# A ciphertext has DEGREE / 2 complex slots. Each holds two integers, as its real and imaginary parts.
DEGREE = 4096
CIPHERTEXT_BYTES = 2 * DEGREE * 8
# This has 60 bits. At degree 4096, 128-bit security allows up to 109.
_MODULUS = 1152921504606830593
# TenSEAL makes keys only with a second modulus, which multiplication would need. We drop that half of the public key.
_KEY_MODULUS_BITS = [_MODULUS.bit_length(), 49]

# The noise that encryption adds to each integer has a standard deviation σ under 2**_NOISE_BITS / 2**scale.
_NOISE_BITS = 13.5
# Rounding fails only if the noise passes 64σ. The margin is so wide because the noise has exponential tails.
_MARGIN_BITS = 7
# A decrypted value that is further than this from an integer means that something is damaged.
_TOLERANCE = 0.25

_HEADER = struct.Struct("<5sB2sQ")  # SEAL's: magic and version, compression, reserved, total size

Coefficients = NDArray[np.uint64]


def scale_bits(limb_bits: int, sites: int) -> int:
    """Return the largest scale at which no sum of limbs overflows the modulus."""
    # Half a bit, because a complex slot is up to √2 times the size of its parts.
    return math.floor(_MODULUS.bit_length() - 0.5 - limb_bits - math.log2(sites))


def widest_limb(sites: int) -> int:
    """Return the most bits that one encrypted integer may have, if the sum over this many sites is to be exact."""
    return scale_bits(0, sites) - math.ceil(_NOISE_BITS + math.log2(sites) / 2 + _MARGIN_BITS)


def generate_keys() -> tuple[bytes, bytes]:
    """Return a new public key, as bare coefficients, and its secret key in TenSEAL's own format."""
    context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, DEGREE, coeff_mod_bit_sizes=_KEY_MODULUS_BITS, n_threads=1)
    if not _seal().fits(context):
        raise ProtocolError(
            "the installed TenSEAL makes keys with other parameters than securefed needs; install tenseal 0.3.18"
        )
    with _scratch_file() as path:
        residues = _save(context.public_key().data, path)[-2 * CIPHERTEXT_BYTES :]
    public = np.frombuffer(residues, "<u8").reshape(2, len(_KEY_MODULUS_BITS), DEGREE)[:, 0].tobytes()
    secret = context.serialize(
        save_public_key=False, save_secret_key=True, save_galois_keys=False, save_relin_keys=False
    )
    return public, secret


def check_public_key(key: bytes) -> None:
    if len(key) == CIPHERTEXT_BYTES:
        coefficients = np.frombuffer(key, "<u8")
        # A real key is uniformly random, so it has almost no zeros. A key of zeros would leave the input unencrypted.
        if coefficients.max() < _MODULUS and (coefficients == 0).sum() < 8:
            return
    raise StudyError(
        "the key holder's key is not a CKKS public key; make one with `securefed keygen NAME --key-holder ckks`"
    )


def encrypt(limbs: NDArray[np.int64], scale: int, public_key: bytes) -> bytes:
    """Encrypt small signed integers, multiplied by 2**scale. Each ciphertext holds `DEGREE` of them."""
    check_public_key(public_key)
    seal = _seal()
    slots = np.zeros(-(-limbs.size // DEGREE) * DEGREE)
    slots[: limbs.size] = limbs
    key, plaintext, ciphertext = sealapi.PublicKey(), sealapi.Plaintext(), sealapi.Ciphertext()
    encrypted = []
    with _scratch_file() as path:
        seal.load(key, seal.key_frame + public_key, path)
        encryptor = sealapi.Encryptor(seal.context, key)
        for block in slots.view(np.complex128).reshape(-1, DEGREE // 2):
            seal.encoder.encode(block.tolist(), 2.0**scale, plaintext)
            encryptor.encrypt(plaintext, ciphertext)
            encrypted.append(_save(ciphertext, path)[-CIPHERTEXT_BYTES:])
    return b"".join(encrypted)


def parse(data: bytes, limbs: int) -> Coefficients:
    """Read the ciphertexts of this many limbs, and check their size and range."""
    size = -(-limbs // DEGREE) * CIPHERTEXT_BYTES
    if len(data) != size:
        raise ProtocolError(f"a CKKS ciphertext is damaged: expected {size} bytes, but got {len(data)}")
    coefficients = np.frombuffer(data, "<u8")
    if coefficients.max(initial=0) >= _MODULUS:
        raise ProtocolError("a CKKS ciphertext is damaged: it holds a coefficient outside the modulus")
    return coefficients


def add(left: Coefficients, right: Coefficients) -> bytes:
    """Add ciphertexts as SEAL does: coefficient by coefficient."""
    total = left + right
    # This reduces modulo _MODULUS. Where the total is below it, the unsigned subtraction wraps to a larger number.
    np.minimum(total, total - _MODULUS, out=total)
    return total.tobytes()


def decrypt(ciphertexts: Coefficients, scale: int, secret_key: bytes) -> NDArray[np.int64]:
    """Decrypt, and round to integers.

    The unrounded values must never leave the key holder, because their noise reveals the secret key.
    """
    slots = decrypt_unrounded(ciphertexts, scale, secret_key)
    rounded = np.rint(slots)
    if not (np.abs(slots - rounded) <= _TOLERANCE).all():
        raise ProtocolError("a ciphertext decrypted to noise: it is damaged or was made under another key")
    return rounded.astype(np.int64)


def decrypt_unrounded(ciphertexts: Coefficients, scale: int, secret_key: bytes) -> NDArray[np.float64]:
    seal, decryptor = _seal(), _decryptor(secret_key)
    plaintext, ciphertext = sealapi.Plaintext(), sealapi.Ciphertext()
    blocks = ciphertexts.reshape(-1, 2 * DEGREE)
    slots = np.empty((len(blocks), DEGREE // 2), np.complex128)
    with _scratch_file() as path:
        for row, block in zip(slots, blocks, strict=True):
            seal.load(ciphertext, seal.ciphertext_frame + block.tobytes(), path)
            ciphertext.scale = 2.0**scale
            decryptor.decrypt(ciphertext, plaintext)
            row[:] = seal.encoder.decode_complex(plaintext)
    return slots.view(np.float64).reshape(-1)


def _decryptor(secret_key: bytes) -> Any:
    with suppress(ValueError, RuntimeError):
        owner = tenseal.context_from(secret_key, n_threads=1)
        if _seal().fits(owner):
            return sealapi.Decryptor(owner.seal_context().data, owner.secret_key().data)
    raise ProtocolError("the key holder's key file holds no CKKS key that can be used; restore it from a backup")


class _Seal:
    """SEAL's objects for our public parameters, and the headers (frames) that this version of SEAL expects."""

    def __init__(self) -> None:
        parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
        parameters.set_poly_modulus_degree(DEGREE)
        parameters.set_coeff_modulus([sealapi.Modulus(_MODULUS)])
        # SEAL refuses parameters that fall short of the homomorphic encryption standard's 128-bit level.
        self.context = sealapi.SEALContext(parameters, True, sealapi.SEC_LEVEL_TYPE.TC128)
        self.encoder = sealapi.CKKSEncoder(self.context)
        key, sample = sealapi.PublicKey(), sealapi.Ciphertext()
        sealapi.KeyGenerator(self.context).create_public_key(key)
        sealapi.Encryptor(self.context, key).encrypt_zero(sample)
        with _scratch_file() as path:
            self.key_frame = _save(key, path)[:-CIPHERTEXT_BYTES]
            self.ciphertext_frame = _save(sample, path)[:-CIPHERTEXT_BYTES]
            self._version = path.read_bytes()[:5]

    def fits(self, owner: Any) -> bool:
        """Say whether a TenSEAL context's ciphertexts have these parameters."""
        return bool(owner.seal_context().data.first_parms_id() == self.context.first_parms_id())

    def load(self, target: Any, body: bytes, path: Path) -> None:
        """Load bytes into one of SEAL's objects, by way of the scratch file."""
        path.write_bytes(_HEADER.pack(self._version, 0, b"", _HEADER.size + len(body)) + body)
        target.load(self.context, str(path))


@cache
def _seal() -> _Seal:
    return _Seal()


def _save(source: Any, path: Path) -> bytes:
    """Return the bytes of one of SEAL's objects, without its outer header and uncompressed."""
    source.save(str(path))
    return zstandard.ZstdDecompressor().decompressobj().decompress(path.read_bytes()[_HEADER.size :])


@contextmanager
def _scratch_file() -> Iterator[Path]:
    """Provide a temporary path, because SEAL's bindings can load and save only through files.

    On Linux the file is in memory. Only public keys and ciphertexts are ever written to it.
    """
    if hasattr(os, "memfd_create") and Path("/proc/self/fd").is_dir():
        descriptor = os.memfd_create("securefed")
        try:
            yield Path(f"/proc/self/fd/{descriptor}")
        finally:
            os.close(descriptor)
    else:
        with tempfile.TemporaryDirectory(prefix="securefed-") as folder:
            yield Path(folder) / "object"
