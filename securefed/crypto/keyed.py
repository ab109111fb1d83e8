"""Keyed hashes of many 64-bit words at once, using AES-256 on single blocks as a pseudorandom function."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray


def keyed_digests(key: bytes, words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return a 64-bit digest of each word under this key. A digest is never 0.

    Equal words get equal digests. So the digests show which words repeat, and must be kept secret.
    """
    blocks = np.zeros((len(words), 2), "<u8")
    blocks[:, 0] = words
    digests = Cipher(algorithms.AES256(key), modes.ECB()).encryptor().update(blocks.tobytes())
    return np.asarray(np.frombuffer(digests, "<u8")[::2] | np.uint64(1))
