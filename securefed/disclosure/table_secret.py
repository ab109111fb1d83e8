"""The keys and keyed digests that a site derives from its private key and its table."""

import hmac

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.array_types import Flags, Matrix
from securefed.crypto.keyed import keyed_digests
from securefed.forking import cached_property
from securefed.names import key
from securefed.protocol.question import packed
from securefed.tables.table import Table


class TableSecret:
    """Derives the secrets of the blurring from one site's private key and table.

    The same key and table always give the same secrets, so a repeated question gets the same answer. The table's rows
    must be in the order of `Table.sorted`, so that saving them in another order changes nothing.
    """

    def __init__(self, private_key: bytes, table: Table) -> None:
        self.table = table
        self._private_key = private_key

    def key(self, *purpose: object) -> bytes:
        """Return a key that stays the same when the table changes."""
        return hmac.digest(self._private_key, packed(["securefed blurring", *purpose]), "sha256")

    def key_of_table(self, *purpose: object) -> bytes:
        """Return a key that changes whenever any value in the table does."""
        return self.key(self.table.digest, *purpose)

    def seed(self) -> int:
        """Return what this site adds to `PatientFlow.seed`."""
        return int.from_bytes(self.key_of_table("seed")[:5])

    def fingerprint(self, used: Flags, name: str) -> int:
        """Return what this site adds to a column's entry in `PatientFlow.fingerprints`, whatever the rows' order."""
        sum_of_hashes = int(pd.util.hash_array(self.table.column(name)[used]).sum())
        return int.from_bytes(self.key("fingerprint", key(name), sum_of_hashes)[:5])

    def fingerprint_of(self, selection: str | bytes) -> int:
        """Return a keyed digest of a filter's text, or of the marks on its rows."""
        return int.from_bytes(self.key_of_table("selected", selection)[:5])

    def column(self, name: str) -> Matrix | None:
        """Return a column for all rows of the table, or None if the site does not hold it."""
        named = [own for own in self.table.columns if key(own) == key(name)]
        return self.table.column(named[0]) if named else None

    def digests_of(self, names: tuple[str, ...]) -> NDArray[np.uint64]:
        """Return a digest of each row's values in these columns, which the site must hold."""
        digests = np.zeros(len(self.table.values), np.uint64)
        digest_key = self.key("rows")
        for name in names:
            values = self.column(name)
            assert values is not None
            digests = keyed_digests(digest_key, digests ^ values.view(np.uint64))
        return digests

    @cached_property
    def people(self) -> NDArray[np.uint64]:
        """A digest of each whole row, to stand for that person. Equal rows are numbered, so their digests differ."""
        digests = self.digests_of(self.table.columns)
        repeats = pd.Series(digests).groupby(digests).cumcount().to_numpy(np.uint64)
        return keyed_digests(self.key("people"), digests + repeats)
