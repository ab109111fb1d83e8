"""The keys and keyed digests that a site derives from its private key and its table."""

import hmac
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.array_types import Matrix
from securefed.crypto.keyed import keyed_digests
from securefed.names import key
from securefed.protocol.question import packed
from securefed.tables.rows import Rows
from securefed.tables.table import Table


class TableSecret:
    """The table's rows must be in the order of `Table.sorted`."""

    def __init__(self, private_key: bytes, table: Table) -> None:
        self.table, self._private_key = table, private_key

    def key(self, *purpose: object) -> bytes:
        """Return a key that stays the same when the table changes."""
        return hmac.digest(self._private_key, packed(["securefed blurring", *purpose]), "sha256")

    def key_of_table(self, *purpose: object) -> bytes:
        return self.key(self.table.digest, *purpose)

    def seed(self) -> int:
        """Return this site's part of `PatientFlow.seed`."""
        return int.from_bytes(self.key_of_table("seed")[:5])

    def fingerprint(self, rows: Rows, name: str) -> int:
        """Return this site's part of one of `PatientFlow.fingerprints`. It does not depend on the order of the rows."""
        return int.from_bytes(self.key("fingerprint", key(name), int(pd.util.hash_array(rows[name]).sum()))[:5])

    def column(self, name: str) -> Matrix | None:
        """Return a column for all rows of the table, or None if the site does not hold it."""
        named = [own for own in self.table.columns if key(own) == key(name)]
        return self.table.column(named[0]) if named else None

    def digests_of(self, names: tuple[str, ...]) -> NDArray[np.uint64]:
        """Return a digest of each row's values in these columns, which the site must hold."""
        digests, digest_key = np.zeros(len(self.table.values), np.uint64), self.key("rows")
        for name in names:
            values = self.column(name)
            assert values is not None
            digests = keyed_digests(digest_key, digests ^ values.view(np.uint64))
        return digests

    @cached_property
    def people(self) -> NDArray[np.uint64]:
        """A digest of each whole row. Equal rows are numbered, so that each person has their own."""
        digests = self.digests_of(self.table.columns)
        repeats = pd.Series(digests).groupby(digests).cumcount().to_numpy(np.uint64)
        return keyed_digests(self.key("people"), digests + repeats)
