"""A deployment with ledgers in one process, which also notes every total that its coordinator sees."""

import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import securefed as sf
from securefed import deploy


class Seen(NamedTuple):
    statistic: str
    params: dict
    value: Any


class Deployed:
    """Takes one table for each site. Replace an entry of `tables` to update that site's data."""

    def __init__(self, tables, backend="plaintext", **settings):
        self._scratch = tempfile.TemporaryDirectory()
        self.folder, self.tables = Path(self._scratch.name), {f"site{k}": table for k, table in enumerate(tables)}
        self.keys = {name: sf.PrivateKeys.generate(name) for name in [*self.tables, "hub"]}
        sites = [self.keys[name].public for name in self.tables]
        settings = {"columns": list(tables[0]), "max_sums": None} | settings
        self.study = deploy.causal_study(sites, self.keys["hub"].public, backend=backend, **settings)
        self._serving, self.seen = {}, []
        for name, keys in self.keys.items():
            self.ledger(name).approve(self.study, keys)
            shutil.copy(self.ledger(name).path, self.folder / f"{name}.backup")

    def ledger(self, name):
        return deploy.Ledger(self.folder / f"{name}.ledger")

    def restore(self, name):
        """Put back the party's ledger as it was before the first question."""
        shutil.copy(self.folder / f"{name}.backup", self.ledger(name).path)

    def exchange(self, requests):
        for name, request in requests.items():
            table, site = self._serving.get(name, (None, None))
            if table is not self.tables[name]:
                site = deploy.participant(self.study, self.keys[name], self.ledger(name), self.tables[name])
                self._serving[name] = self.tables[name], site
            yield site.respond(request)

    def run(self, analysis, *arguments, **options):
        """Return the analysis's result. `seen` then lists its totals."""
        connection = deploy.ResumableConnection(self.study, self.keys["hub"], self, self.ledger("hub"))
        ask, self.seen = connection.sum, []

        def noting(like, statistic="values", params=None, weighted=False):
            total = ask(like, statistic, params, weighted)
            self.seen.append(Seen(statistic, params, total.value))
            return total

        connection.sum = noting
        return analysis(connection, *arguments, **options)
