"""Runs sums on inputs that the audit chooses, through the real parties."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from securefed.audit.observing import ObservedSum, observing
from securefed.backends import Backend
from securefed.encoding import Encoding
from securefed.federation.keys import PrivateKeys
from securefed.federation.study import VALUES
from securefed.rehearsal.parties import Rehearsal

BOUND = 2**62


class Stage:
    """A rehearsal that adds whole numbers of size up to `BOUND`."""

    def __init__(self, backend: Backend, sites: Sequence[str], keys: Mapping[str, PrivateKeys] | None = None) -> None:
        self.rehearsal = Rehearsal(sites, backend, keys=keys, statistics={VALUES: Encoding(BOUND, 1)})
        self.backend, self.sites, self.study, self.keys = backend, sites, self.rehearsal.study, self.rehearsal.keys

    def with_backend(self, variant: Backend) -> Stage:
        """Return the same parties, running a variant of the backend."""
        return Stage(variant, self.sites, self.keys)

    def run(self, inputs: Sequence[Sequence[int]]) -> ObservedSum:
        observed: list[ObservedSum] = []
        with observing(observed.append, alone=True):
            self.rehearsal.add({site: np.array(values) for site, values in zip(self.sites, inputs, strict=True)})
        return observed[0]
