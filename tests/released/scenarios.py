"""The parties, data and settings behind the samples. The release played them to each stop, and the tests play on."""

import json
import warnings
from functools import partial

import numpy as np
import pandas as pd

import securefed as sf
from securefed import deploy

BACKENDS = ["plaintext", "shamir", "masking", "paillier", "ckks"]
SITES = ["north", "south", "east"]
FOUR_SITES = [*SITES, "west"]
COLUMNS = ["age", "dose", "bp"]
VALUES = {
    site: ({"layer": np.array([[0.1, -2.5], [1e6, 0.0]]) * k, "steps": k}, 10 * k + 0.5)
    for k, site in enumerate(FOUR_SITES, start=1)
}
LIKE = VALUES["north"][0]

ANALYSES = {
    "discovery": sf.fed_ishc,
    "adjusted": partial(sf.fed_ece, treatment="dose", outcome="bp", adjustment_set=["age"]),
    "vote": partial(sf.fed_ece, treatment="dose", outcome="bp", method="vote"),
    "values": lambda connection: _sum_values(connection),
}


def made_up_tables(sites=SITES, seed=0):
    """Return tables in which age drives dose and both drive bp, each with two gaps."""
    generator, tables = np.random.default_rng(seed), {}
    for number, site in enumerate(sites):
        age, dose, bp = generator.exponential(size=(3, 150 + 10 * number))
        dose += 0.7 * age
        bp += 0.9 * age - 0.6 * dose
        tables[site] = pd.DataFrame({"age": age, "dose": dose, "bp": bp}).round(3)
        tables[site].iloc[[5, 40], number % 3] = np.nan
    return tables


def studies_with_options(public):
    """Return a function for each study, which makes it from the parties' public keys by name."""
    parties = [public[site] for site in FOUR_SITES], public["hub"]
    values = partial(sf.Study, *parties)
    tables = partial(deploy.causal_study, *parties, columns=COLUMNS)
    return {
        "default-values": values,
        "default-tables": tables,
        "threshold": lambda: values(backend=sf.load_backend("shamir", threshold=4)),
        "packing": lambda: values(backend=sf.load_backend("shamir", threshold=2, packing=2)),
        "key-bits": lambda: values(public["vault"], backend=sf.load_backend("paillier", key_bits=2048)),
        "min-sites": partial(values, min_sites=2, min_contributors=2),
        "limits": partial(values, backend="masking", max_sums=7, max_message_bytes=50_000),
        "encodings": partial(values, statistics={"values": sf.Encoding(2**20, 2**-32), "counts": sf.Encoding(1e6, 1)}),
        "columns-by-site": partial(tables, columns=dict.fromkeys(SITES, COLUMNS) | {"west": ["BP", " age"]}),
        "non-ascii-columns": partial(tables, columns=["Größe", "dose, mg", "血压"]),
        "rules": partial(tables, rules=sf.Rules(min_rows=25, min_differing=0, max_release_ratio=None)),
        "all-methods": partial(tables, methods=["tensor", "ishc", "hc", "score", "pc", "vote"], max_sums=None),
    }


def findings(result):
    """Return what was found, as JSON values, without the wording around it."""
    if isinstance(result, sf.Total):
        exact = {name: [str(number) for number in np.ravel(part)] for name, part in result.exact.items()}
        mean = {name: np.asarray(part).tolist() for name, part in result.mean.items()}
        return {"exact": exact, "mean": mean, "weight": result.weight, "contributors": list(result.contributors)}
    found = json.loads(json.dumps(result if isinstance(result, dict) else result.to_dict()))
    for conclusion in found.get("conclusions", ()):
        del conclusion["text"]
    return {key: value for key, value in found.items() if key not in ("notes", "warnings", "disclosure")}


def _sum_values(connection):
    total = connection.sum(LIKE, params={"round": 1}, weighted=True)
    connection.conclude()
    return total


class Folder:
    """A study whose parties keep their files side by side, as docs/how-to/deploy.md has them."""

    def __init__(self, path, study="study.json"):
        self.path, self.study = path, sf.Study.load(path / study)
        self.sites = [site.name for site in self.study.sites]
        self.others = self.sites + ["vault"] * (self.study.key_holder is not None)
        self.parties = ["hub", *self.others]
        self.warnings, self._serving = [], {}

    def keys(self, name):
        return sf.PrivateKeys.load(self.path / f"{name}.key")

    def ledger(self, name):
        return deploy.Ledger(self.path / f"{name}.ledger")

    def approve(self, **options):
        for name in self.parties:
            self.ledger(name).approve(self.study, self.keys(name), **options)

    def book(self, name):
        """Return what the party's ledger says, as JSON values."""
        book = self.ledger(name).read()
        entries = [
            {field: getattr(entry, field) for field in ("event", "statistic", "numbers", "time")}
            | {field: getattr(entry, field).hex() for field in ("study", "run", "data", "message")}
            | {"cohort": list(entry.cohort)}
            for entry in book.entries
        ]
        return {"approved": book.approved.hex(), "may_change_cohort": book.may_change_cohort, "entries": entries}

    def uploads(self):
        return {site: sum(entry["event"] == "uploaded" for entry in self.book(site)["entries"]) for site in self.sites}

    def write_tables(self, tables):
        for site, table in tables.items():
            table.to_csv(self.path / f"{site}.csv", index=False)

    def participant(self, name):
        arguments = self.study, self.keys(name), self.ledger(name)
        if name not in self.sites:
            return deploy.participant(*arguments)
        if self.study.columns:
            return deploy.participant(*arguments, self.path / f"{name}.csv")
        return deploy.Participant(*arguments, lambda: deploy.Data(values=VALUES[name][0], weight=VALUES[name][1]))

    def serve(self, names=None):
        # The gaps in the tables are warned of. As an error, that would turn into a refusal.
        with warnings.catch_warnings(record=True, action="always", category=sf.SecureFedWarning) as caught:
            for name in names or self.others:
                if name not in self._serving:  # kept, because reading the table takes most of the time
                    self._serving[name] = self.participant(name)
                deploy.serve_folder(self._serving[name], self.path / "exchange", timeout=0)
        self.warnings += [str(warning.message) for warning in caught]

    def coordinate(self, analysis):
        """Return the result, or None while answers are missing."""
        transport = deploy.FolderTransport(self.path / "exchange", self.study, timeout=0)
        connection = deploy.ResumableConnection(self.study, self.keys("hub"), transport, self.ledger("hub"))
        try:
            with warnings.catch_warnings(action="ignore", category=sf.SecureFedWarning):
                return ANALYSES[analysis](connection)
        except sf.WaitingError:
            return None

    def finish(self, analysis):
        for _ in range(30):
            if (result := self.coordinate(analysis)) is not None:
                return result
            self.serve()
        raise AssertionError(f"the analysis does not end; the parties warned of {set(self.warnings)}")


class BareParties:
    """Parties without ledgers in one weighted sum, and the messages between them, oldest first."""

    def __init__(self, path):
        self.study, self.parties = sf.Study.load(path / "study.json"), {}
        for file in path.glob("*.key"):
            name, state = file.stem, file.with_suffix(".state")
            kind = {"hub": sf.Coordinator, "vault": sf.KeyHolder}.get(name, sf.Site)
            keys = sf.PrivateKeys.load(file)
            self.parties[name] = kind(self.study, keys, state=state.read_bytes() if state.exists() else None)
            if kind is sf.Site:
                self.parties[name].offer(*VALUES[name])  # an offer is not part of the state
        self.hub = self.parties["hub"]
        self.in_flight = [(file.stem.split("-")[-1], file.read_bytes()) for file in sorted(path.glob("*.message"))]

    def step(self):
        """Deliver one message or, if there is none, close the round. Say whether the sum goes on."""
        if not self.in_flight:
            self.in_flight = list(self.hub.advance().items())
            return bool(self.in_flight)
        recipient, message = self.in_flight.pop(0)
        answer = self.parties[recipient].receive(message)
        if recipient != "hub":
            self.in_flight.append(("hub", answer))
        return True

    def finish(self):
        while self.step():
            pass
        return self.hub.total

    def save(self, path):
        for name, party in self.parties.items():
            (path / f"{name}.state").write_bytes(party.save())
        for number, (recipient, message) in enumerate(self.in_flight):
            (path / f"{number}-to-{recipient}.message").write_bytes(message)
