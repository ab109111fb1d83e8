"""Keyed digests of many 64-bit words at once: AES-256 as a pseudorandom function of one block."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray


def keyed_digests(key: bytes, words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return a digest of each word, which is never 0. Equal words get equal digests, so keep the digests secret."""
    blocks = np.zeros((len(words), 2), "<u8")
    blocks[:, 0] = words
    digests = Cipher(algorithms.AES256(key), modes.ECB()).encryptor().update(blocks.tobytes())
    return np.asarray(np.frombuffer(digests, "<u8")[::2] | np.uint64(1))
