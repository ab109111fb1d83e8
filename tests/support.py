import hashlib
import multiprocessing
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import securefed as sf
from securefed import deploy
from securefed.backends.paillier import Paillier
from securefed.crypto.sealing import SecretIdentity
from securefed.methods.graphs.simulation import LinearModel

BACKENDS = ["plaintext", "shamir", "paillier", "ckks", "masking", "secagg"]

EXACT = sf.Rules(blur=False)


@dataclass(frozen=True)
class QuickPaillier(Paillier):
    """Reuses one small key, since making keys is most of a test's time."""

    key_bits: int = 2048

    def generate_keys(self):
        return _paillier_keys(self.key_bits)


@cache
def _paillier_keys(bits):
    return Paillier(bits).generate_keys()


def quick(name):
    return QuickPaillier() if name == "paillier" else sf.load_backend(name)


def slow(*cases):
    """Mark some of a test's cases, each a tuple of arguments, for `pytest -m slow`."""
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


def exact_total(rows, weights=None, step=Fraction(1, 2**64)):
    """The specified result, in Python's rational arithmetic."""
    weights = weights or [1] * len(rows)
    return [
        sum(round(Fraction(w) * Fraction(x) / step) for w, x in zip(weights, column, strict=True)) * step
        for column in zip(*rows, strict=True)
    ]


class Parties:
    """Separate parties, for tests that carry the messages themselves."""

    def __init__(self, backend="shamir", names="abc", **rules):
        backend = sf.load_backend(backend)
        self.keys = {name: sf.PrivateKeys.generate(name) for name in [*names, "hub"]}
        if backend.holders == "key holder":
            self.keys["vault"] = sf.PrivateKeys.generate("vault", backend)
        public = {name: keys.public for name, keys in self.keys.items()}
        self.study = sf.Study([public[n] for n in names], public["hub"], public.get("vault"), backend=backend, **rules)
        self.hub = sf.Coordinator(self.study, self.keys["hub"])
        self.others = {name: sf.Site(self.study, self.keys[name]) for name in names}
        if "vault" in self.keys:
            self.others["vault"] = sf.KeyHolder(self.study, self.keys["vault"])

    def ask(self):
        """Start a sum in which the k-th site gives [k, -10k]."""
        for k, name in enumerate(self.study.site_names, start=1):
            self.others[name].offer([k, -10 * k])
        return dict(self.hub.ask([0, 0]))

    def answers(self, requests):
        return {name: self.others[name].receive(message) for name, message in requests.items()}

    def deliver(self, answers):
        for answer in answers.values():
            self.hub.receive(answer)
        return dict(self.hub.advance())

    def finish(self, requests):
        while requests:
            requests = self.deliver(self.answers(requests))
        return list(self.hub.total.value)


def simulated(seed=0, size=6, density=0.5, sites=3, rows=600, noise="exponential"):
    """Return a random linear model, and one table of it per site."""
    generator = np.random.default_rng(seed)
    model = LinearModel.random(generator, size, density, (0.4, 0.9))
    return model, [model.sample(generator, rows, noise) for _ in range(sites)]


def from_edges(edges, rows=1000, sites=3, noise="gaussian", seed=0):
    """Return tables of the model whose edges are written as "ab bc", each with weight 0.8."""
    names = sorted(set(edges) - {" "})
    weights = np.array([[0.8 * (cause + effect in edges.split()) for cause in names] for effect in names])
    generator = np.random.default_rng(seed)
    return [LinearModel(names, weights).sample(generator, rows, noise) for _ in range(sites)]


def trial(rows=300, sites=4, seed=0):
    """Return tables in which age and ward confound a drug, with an outcome of each kind."""
    generator, tables = np.random.default_rng(seed), []
    for site in range(sites):
        age, ward, arm = generator.normal(60, 10, rows), *generator.integers(0, 3, (2, rows))
        drug = 1 * (generator.logistic(size=rows) < (age - 60) / 15 + 0.5 * (ward == 1) - 0.1 * site)
        risk = (age - 60) / 20 + 0.6 * (ward == 1) - 0.9 * drug + 0.2 * site
        days = np.ceil(generator.uniform(0, 30, rows))
        columns = {
            "age": age.round(),
            "sex": generator.choice(["F", "M"], rows),
            "ward": np.array(["a", "b", "c"])[ward],
            "drug": drug,
            "arm": np.array(["placebo", "low", "high"])[arm],
            "dose": generator.exponential(20, rows),
            "bp": 120 + 4 * risk + arm + generator.normal(size=rows) * (2 + 2 * drug),
            "died": 1 * (generator.logistic(size=rows) < risk),
            "days": days,
            "visits": generator.poisson(np.exp(risk) * days / 10),
        }
        tables.append(pd.DataFrame(columns))
    return tables


def visits(patients=150, sites=3, seed=0):
    """Return `trial` with one to five rows for each patient. Only bp, died, days and visits vary within a patient."""
    generator, tables = np.random.default_rng(seed), []
    for table in trial(patients, sites, seed):
        table.insert(0, "patient_id", [f"P{number}" for number in range(patients)])
        rows = table.loc[table.index.repeat(generator.integers(1, 6, patients))].reset_index(drop=True)
        rows["bp"] += generator.normal(size=len(rows))
        rows["died"] ^= 1 * (generator.random(len(rows)) < 0.1)
        rows["days"] += generator.random(len(rows))
        rows["visits"] += generator.poisson(0.3, len(rows))
        tables.append(rows.sample(frac=1, random_state=seed, ignore_index=True))
    return tables


def seeded_keys(name, seed=0):
    """A site's key decides its rows' secret weights, so tests fix it."""
    secret = hashlib.sha512(f"{name} {seed}".encode()).digest()
    return sf.PrivateKeys(sf.PublicKeys(name, SecretIdentity(secret).public), secret)


class Deployment:
    """Each party's own folder, with its key, the study, its ledger and any table; and one folder to exchange in."""

    def __init__(self, root, backend="shamir", sites="abc", tables=None, seed=0, **settings):
        self.root, self.exchange, backend = root, root / "exchange", sf.load_backend(backend)
        self.exchange.mkdir()
        self.keys = {name: seeded_keys(name, seed) for name in [*sites, "hub"]}
        if backend.holders == "key holder":
            self.keys["vault"] = sf.PrivateKeys.generate("vault", backend)
        self.others = [name for name in self.keys if name != "hub"]
        for name, keys in self.keys.items():
            (root / name).mkdir()
            keys.save(self.file(name, "key"))
        self.tables = {name: self.file(name, "csv") for name in sites}
        for path, table in zip(
            self.tables.values(), tables or from_edges("xy yz", 200, len(sites), "exponential"), strict=False
        ):
            table.to_csv(path, index=False)
        self.agree(sites, backend=backend, **settings)

    def agree(self, sites, values=False, **settings):
        """Write a study of these sites, and have each of its parties approve it."""
        parties = (
            [self.keys[name].public for name in sites],
            self.keys["hub"].public,
            self.keys["vault"].public if "vault" in self.keys else None,
        )
        tables = {"columns": list("xyz"), "methods": ["tensor", "score", "vote"]}
        self.study = sf.Study(*parties, **settings) if values else deploy.causal_study(*parties, **tables | settings)
        for name in self.study.numbers:
            self.file(name, "json").write_text(self.study.to_json())
            self.ledger(name).approve(self.study, self.keys[name])

    def file(self, name, ending):
        return self.root / name / f"{name}.{ending}"

    def ledger(self, name):
        return deploy.Ledger(self.file(name, "ledger"))

    def party(self, name, **options):
        return deploy.participant(self.study, self.keys[name], self.ledger(name), self.tables.get(name), **options)

    def arguments(self, name):
        return [
            str(self.file(name, "json")),
            "--key",
            str(self.file(name, "key")),
            *(["--data", str(self.tables[name])] if name in self.tables else []),
        ]

    def connection(self):
        transport = deploy.FolderTransport(self.exchange, self.study, timeout=0)
        return deploy.ResumableConnection(self.study, self.keys["hub"], transport, self.ledger("hub"))

    def step(self, analysis=sf.fed_ishc):
        """Let each party, newly started, take one step. Return the result once there is one."""
        try:
            return analysis(self.connection())
        except sf.WaitingError:
            for name in list(self.study.numbers)[1:]:
                deploy.serve_folder(self.party(name), self.exchange, timeout=0)

    def run(self, analysis=sf.fed_ishc):
        return next(filter(None, (self.step(analysis) for _ in range(40))))


class Calls:
    """A transport that calls the parties, unless the next of `failures` says that no one answers."""

    def __init__(self, parties, failures=()):
        self.parties, self.failures = parties, list(failures)

    def exchange(self, requests):
        if not (self.failures and self.failures.pop(0)):
            yield from (self.parties[name].respond(request) for name, request in requests.items())


def with_data(federation, data):
    return {
        name: deploy.Participant(federation.study, federation.keys[name], federation.ledger(name), partial(data, name))
        for name in federation.others
    }


def connect(federation, transport):
    return deploy.ResumableConnection(federation.study, federation.keys["hub"], transport, federation.ledger("hub"))


def at_once(federation, analysis):
    """Run an analysis with newly started parties, and no folder between them."""
    return analysis(connect(federation, Calls({name: federation.party(name) for name in federation.study.site_names})))


def undisturbed(federation, analysis=sf.fed_ishc):
    """Return the findings of the same sites and tables, with new ledgers and nothing in their way."""
    with tempfile.TemporaryDirectory() as folder:
        twin = Deployment(Path(folder), "plaintext", federation.study.site_names)
        twin.tables = federation.tables
        return findings(at_once(twin, analysis))


def findings(result):
    """Return a result without its disclosure, which names the study and the backend."""
    return {
        key: value
        for key, value in (result if isinstance(result, dict) else result.to_dict()).items()
        if key != "disclosure"
    }


def in_a_child(work):
    """Return what the work returns in a forked process, or the text of its error."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def report():
        try:
            writer.send(work())
        except sf.SecureFedError as error:
            writer.send(f"{type(error).__name__}: {error}")

    child = context.Process(target=report)
    child.start()
    try:
        assert reader.poll(120), "the child hangs"
        return reader.recv()
    finally:
        child.kill()
        child.join()


@contextmanager
def interruptible(command, **options):
    """Run a command that obeys Ctrl-C, which it would ignore if a shell had started the tests in the background."""
    obey = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, preexec_fn=obey, **options) as process:
        try:
            yield process
        finally:
            process.kill()
