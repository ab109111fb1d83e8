"""Runs sums on inputs that the audit chooses, through the real parties."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from securefed.aggregator.in_process import InProcessConnection
from securefed.arithmetic.encoding import Encoding
from securefed.audit.observing import ObservedSum, observing
from securefed.backends import Backend
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.study import VALUES

BOUND = 2**62
WHOLE_NUMBERS = Encoding(BOUND, 1)
NARROW = Encoding(2**20, 1)
DEFAULT = Encoding()


class Federation:
    """A coordinator and sites in this process, with one backend and one encoding, on which attacks run their sums."""

    def __init__(
        self,
        backend: Backend,
        sites: Sequence[str],
        keys: Mapping[str, PrivateKeys] | None = None,
        encoding: Encoding = WHOLE_NUMBERS,
        **settings: Any,
    ) -> None:
        self.rehearsal = InProcessConnection(
            sites, backend, keys=keys, statistics={VALUES: encoding}, part_bytes=2**30, **settings
        )
        self.backend = backend
        self.sites = sites
        self.study = self.rehearsal.study
        self.keys = self.rehearsal.keys
        self.encoding = encoding

    def with_backend(self, variant: Backend) -> Federation:
        """Return the same parties, running a variant of the backend."""
        return Federation(variant, self.sites, self.keys, self.encoding)

    def with_encoding(self, encoding: Encoding) -> Federation:
        return Federation(self.backend, self.sites, self.keys, encoding)

    def with_settings(self, **settings: Any) -> Federation:
        """Return the same parties in a study with other settings, such as `min_sites`."""
        return Federation(self.backend, self.sites, self.keys, self.encoding, **settings)

    def run(self, inputs: Any, weights: Sequence[Any] | None = None) -> ObservedSum:
        """Sum one vector from each site, weighted if `weights` is given. Return all that happened."""
        observed: list[ObservedSum] = []
        with observing(observed.append, alone=True):
            self.rehearsal.add(
                {site: np.array(values) for site, values in zip(self.sites, inputs, strict=True)},
                dict(zip(self.sites, weights, strict=True)) if weights else None,
            )
        return observed[0]
