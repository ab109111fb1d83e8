"""Hides the total of the example counts, whose fall from one round to the next would be an absent site's count.

All sites multiply their counts by one factor, which the server does not know and which cancels in the mean. One site
deals the secret from which they derive it.
"""

import hmac
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.crypto.stream import Stream, new_seed
from securefed.protocol.envelopes import HEADER
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.site_secret import open_secret
from securefed.protocol.study import BaseStudy
from securefed.protocol.trained_models import LEAST_CONSTANT

SECRET = "securefed.secret"
_SPREAD = 16
LEAST_FACTOR = _SPREAD**-2


def is_needed(study: BaseStudy) -> bool:
    return study.min_sites < len(study.sites)


def is_of(study: BaseStudy, dealt: Mapping[str, bytes]) -> bool:
    """Say whether a node dealt for this study, and not for one that it replaced."""
    return all(study.hash in dealt.get(site, b"")[: HEADER.size] for site in study.site_names)


def dithered(array: NDArray[Any]) -> NDArray[Any]:
    """Move each float32 or float16 at random within its own rounding error.

    Otherwise all sites' values are multiples of one spacing, and a mean is a fraction over the total count.
    """
    if array.dtype.kind != "f" or array.dtype.itemsize > 4:
        return array
    shift = Stream(new_seed()).read(4 * array.size).view("<i4").reshape(array.shape) * 2.0**-32
    size = np.abs(np.where(np.abs(array) < np.float64(LEAST_CONSTANT), array, 0))
    return np.asarray(array + shift * (size - np.nextafter(size, 0)))


def factor(study: BaseStudy, keys: PrivateKeys, dealer: object, sealed: bytes, run: bytes) -> float:
    """Return one number that stays for the study, which many rounds cannot average out, times one for this round."""
    secret = open_secret(Mailbox(study, keys), sealed, dealer)
    fixed, fresh = (int.from_bytes(hmac.digest(secret, label, "sha256")[:8]) / 2**64 for label in (b"", run))
    return float(_SPREAD ** -(fixed + fresh))
