from dataclasses import dataclass
from fractions import Fraction
from functools import cache

import numpy as np

import securefed as sf
from securefed.backends.paillier import Paillier
from securefed.causal.simulation import LinearModel

BACKENDS = ["plaintext", "shamir", "paillier", "ckks", "masking"]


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
