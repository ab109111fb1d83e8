import numpy as np
import pandas as pd

import securefed as sf
from securefed import deploy
from tests.support import seeded_keys, simulated, trial

POOLED = {"backend": "plaintext", "min_contributors": 1}
TRIAL_COLUMNS = {"hospital": ["age", "sex", "drug"], "lab": ["ward", "dose", "arm"], "registry": ["bp", "died"]}


def with_identifiers(table):
    return table.reset_index(drop=True).assign(mrn=[f"M{number:06}" for number in range(len(table))])


def cut(everyone, columns, share=0.95):
    """Give each site its columns for a share of the patients, in an order of its own."""
    return {
        site: everyone.sample(frac=share, random_state=number)[["mrn", *names]].reset_index(drop=True)
        for number, (site, names) in enumerate(columns.items())
    }


def joined(sites):
    return pd.concat([table.set_index("mrn") for table in sites.values()], axis=1, join="inner").reset_index(drop=True)


def linked_model(seed=0, size=6, sites=3, rows=2000, noise="exponential", density=0.5):
    """Return the tables of a random linear model, whose columns are dealt out to the sites in turn."""
    _, (table,) = simulated(seed, size, density, 1, rows, noise)
    return cut(with_identifiers(table), {f"site{k}": list(table.columns[k::sites]) for k in range(sites)})


def linked_trial(rows=2000, seed=0, share=0.95):
    return cut(with_identifiers(trial(rows, 1, seed)[0]), TRIAL_COLUMNS, share)


def flag(rows, ones):
    return np.isin(np.arange(rows), list(ones)).astype(int)


class Linked:
    """A deployed study of linked tables. Every message goes to a party that has just been started from its ledger.

    Attributes:
        tables: Each site's table. Replace one to update it.
        tamper: Takes a party's name and its answer, and returns what reaches the coordinator, or None.
    """

    def __init__(self, root, tables, seed=0, backend="shamir", **settings):
        self.root, self.tables = root, dict(tables)
        self.keys = {name: seeded_keys(name, seed) for name in [*tables, "hub", "dealer"]}
        if sf.load_backend(backend).holders == "key holder":
            self.keys["dealer"] = sf.PrivateKeys.generate("dealer", backend)
        columns = {site: [name for name in table if name != "mrn"] for site, table in tables.items()}
        levels = {
            name: sorted(table[name].dropna().unique())
            for site, table in tables.items()
            for name in columns[site]
            if table[name].dtype.kind not in "iuf"
        }
        self.study = deploy.causal_study(
            [self.keys[site].public for site in tables],
            self.keys["hub"].public,
            self.keys["dealer"].public,
            columns=columns,
            categorical=levels,
            link="mrn",
            backend=backend,
            **settings,
        )
        for name in self.keys:
            self.ledger(name).approve(self.study, self.keys[name])
        self.tamper = lambda name, answer: answer

    def ledger(self, name):
        return deploy.Ledger(self.root / f"{name}.ledger")

    def party(self, name, **options):
        return deploy.participant(self.study, self.keys[name], self.ledger(name), self.tables.get(name), **options)

    def exchange(self, requests):
        for name, request in requests.items():
            if answer := self.tamper(name, self.party(name).respond(request)):
                yield answer

    def connection(self, **options):
        return deploy.ResumableConnection(self.study, self.keys["hub"], self, self.ledger("hub"), **options)
