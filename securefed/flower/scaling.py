"""Hides how many training examples each site has.

FedAvg weights each site by its number of examples, and the server learns the total weight. If a site is absent from one
round, the drop in that total is the site's count. To prevent this, all sites multiply their counts by the same secret
factor. The factor cancels in the mean, and changes in each round. One site deals the secret from which the others
derive it.

This is no guarantee. Any site can tell the server the factor, and values that are left exact, such as integer arrays
and metrics, can still reveal the total.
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
    """Say whether counts must be scaled, which is so only if the study lets a site be absent."""
    return study.min_sites < len(study.sites)


def is_dealt_for(study: BaseStudy, dealt: Mapping[str, bytes]) -> bool:
    """Say whether a node's sealed secrets are for this study. A node may still be running an earlier one."""
    return all(study.hash in dealt.get(site, b"")[: HEADER.size] for site in study.site_names)


def dithered(array: NDArray[Any]) -> NDArray[Any]:
    """Add random noise to each float32 or float16 value, smaller than the value's own rounding error.

    Without it, all sites' values are whole multiples of one small spacing. Their weighted mean is then a fraction whose
    denominator is the total count, which the server could recover from it.
    """
    if array.dtype.kind != "f" or array.dtype.itemsize > 4:
        return array
    shift = Stream(new_seed()).read(4 * array.size).view("<i4").reshape(array.shape) * 2.0**-32  # within ±1/2
    size = np.abs(np.where(np.abs(array) < np.float64(LEAST_CONSTANT), array, 0))
    spacing = size - np.nextafter(size, 0)
    return np.asarray(array + shift * spacing)


def factor(study: BaseStudy, keys: PrivateKeys, dealer: object, sealed: bytes, run: bytes) -> float:
    """Return the secret number by which this site multiplies its example count in this round.

    It is the product of two numbers from 1/16 to 1. The first changes in each round. The second stays fixed for the
    study, so that averaging the totals of many rounds does not reveal the true one.
    """
    secret = open_secret(Mailbox(study, keys), sealed, dealer)
    return float(_SPREAD ** -(_uniform(secret, b"") + _uniform(secret, run)))


def _uniform(secret: bytes, label: bytes) -> float:
    """Derive a number from 0 to 1 that is the same at every site."""
    return int.from_bytes(hmac.digest(secret, label, "sha256")[:8]) / 2**64
