"""Checks that a backend, run by the real parties, shows a coalition nothing but the sum."""

from __future__ import annotations

import hashlib
import io
import logging
import random
import secrets
import struct
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from securefed import progress
from securefed.aggregator.in_process import KEY_HOLDER
from securefed.audit.findings import Finding, Outcome, Report, outcome_of
from securefed.audit.protocol_attacks import scenarios
from securefed.audit.protocol_attacks.distinguisher import LongSum, distinguish
from securefed.audit.protocol_attacks.entropy import check_entropy
from securefed.audit.protocol_attacks.enumeration import compare_distributions
from securefed.audit.protocol_attacks.federation import BOUND, DEFAULT, NARROW, Federation
from securefed.audit.protocol_attacks.games import Game
from securefed.audit.protocol_attacks.relations import find_relations
from securefed.audit.recovery import guesses, recoveries
from securefed.audit.views import Opened, safe_coalitions
from securefed.backends import Backend, load_backend
from securefed.backends.altering import altered
from securefed.crypto.pairs import NONCE_BYTES
from securefed.errors import InputError, SecureFedError, explain, quoted, whole_number
from securefed.protocol.connection import Connection
from securefed.protocol.envelopes import split

_LENGTH, _MEDIUM, _LONG = 6, 2**12 + 300, 2**16 + 300


def audit_backend(
    backend: str | Backend, /, *, sites: int = 5, coalitions: Sequence[Sequence[str]] | None = None, **options: Any
) -> Report:
    """Run the protocol checks on data that the audit makes.

    Args:
        sites: How many take part. They are called "site 1" and so on.
        coalitions: Who pools their views, among the sites, "coordinator" and "key holder". The default is every
            largest coalition that the backend should withstand.
        options: The backend's.
    """
    bench = _BackendAudit(load_backend(backend, **options), whole_number("sites", sites, 3, 20), coalitions)
    findings = []
    for done, (check, claim, run) in enumerate(_CHECKS):
        progress.report(f"checking: {claim}", done, len(_CHECKS))
        try:
            findings.append(Finding(check, claim, *run(bench)))
        except Exception as error:  # a backend may refuse an encoding, or not survive being altered
            findings.append(Finding(check, claim, "not examined", f"the check stopped at {explain(error)}"))
    return Report(f"the {bench.backend.name} backend with {sites} sites", tuple(findings))


class _BackendAudit(Federation):
    """One federation, on which each check runs its own sums."""

    def __init__(self, backend: Backend, sites: int, coalitions: Sequence[Sequence[str]] | None) -> None:
        super().__init__(backend, [f"site {number}" for number in range(1, sites + 1)])
        self.secret = self.keys[KEY_HOLDER].backend_secret if KEY_HOLDER in self.keys else b""
        self._given_coalitions = [*map(tuple, coalitions or ())]
        self.coalitions = self._given_coalitions or safe_coalitions(self.study)
        for coalition in self.coalitions:
            if not set(coalition) <= set(self.keys) or len(set(self.sites) - set(coalition)) < 2:
                raise InputError(
                    f"a coalition is a list of names from {quoted(self.keys)} that leaves two sites out, "
                    f"not {coalition!r}"
                )
        self.run(self.random_inputs())  # a backend that cannot add at all is an error, and not a finding

    @cached_property
    def games(self) -> list[Game]:
        return [
            Game(self.with_encoding(DEFAULT), 2, weighted=True),
            Game(self.with_encoding(NARROW), 3, weighted=False),
        ]

    @cached_property
    def long_sums(self) -> list[LongSum]:
        """Large against small and negative, and against zero; the first is longer than any block, if time allows."""
        default, large = self.with_encoding(DEFAULT), DEFAULT.bound * 0.9
        started, values = time.process_time(), (large, -1e-4 / 3)
        longest = LongSum(default, _MEDIUM, values)
        if time.process_time() - started < 0.5:
            longest = LongSum(default, _LONG, values)
        narrow = LongSum(self.with_encoding(NARROW), _MEDIUM, (NARROW.bound - 1, -NARROW.bound // 3))
        return [longest, narrow, LongSum(default, _MEDIUM // 8, (large, 0))]

    def random_inputs(self) -> list[list[int]]:
        return [[BOUND // 2 + secrets.randbits(61) for _ in range(_LENGTH)] for _ in self.sites]

    def planted_values(self) -> Outcome:
        inputs = self.random_inputs()
        with _capturing() as log:
            observed = self.run(inputs)
            refused = [*inputs[:-1], [BOUND + inputs[-1][0], *inputs[-1][1:]]]
            for site, values in zip(self.rehearsal.sites.values(), refused, strict=True):
                site.offer(values)
            try:
                Connection.sum(self.rehearsal, inputs[0])  # as a coordinator that does not operate the sites
            except SecureFedError as error:
                log.write(str(error))
        places = {
            "a log or an error": log.getvalue().encode(),
            "the wire": b"".join(r.data for r in observed.transcript),
        }
        opened = Opened(observed)
        for coalition in (coalition for coalition in self.coalitions if not set(coalition) & set(self.sites[-2:])):
            places |= opened.seen_by(coalition)[0].everything()
        planted = [*inputs[-2], *inputs[-1], refused[-1][0]]
        forms = [form for value in planted for form in _spellings(value)]
        return outcome_of(
            [
                *(
                    f"a planted value stands in {name}"
                    for name, data in places.items()
                    if any(form in data for form in forms)
                ),
                *self._in_a_long_sum(),
            ],
            f"{len(planted)} values were sought, as integers, floats and text, in {len(places)} opened places; "
            f"and {self.long_sums[0].length:,} more from each site as integers",
        )

    def _in_a_long_sum(self) -> Iterator[str]:
        inputs = np.random.default_rng().integers(BOUND // 2, BOUND, (len(self.sites), self.long_sums[0].length))
        opened, sent = Opened(self.run(inputs)), dict[tuple[str, str], bytes]()
        for coalition in self.coalitions:
            (view,) = opened.seen_by(coalition)
            sent |= {
                (site, name): data
                for site in self.sites
                if site not in coalition
                for name, data in view.sent_by(site).items()
            }
        for (site, name), data in sent.items():
            if len(
                found := np.flatnonzero(
                    np.isin(inputs[self.sites.index(site)], np.frombuffer(data, "<i8", len(data) // 8))
                )
            ):
                yield f"{len(found):,} of {inputs.shape[1]:,} values stand in {name}, from position {found[0]:,} on"

    def distributions(self) -> Outcome:
        return compare_distributions(self, self.coalitions)

    def classifier(self) -> Outcome:
        return distinguish(self.games, self.long_sums, self.coalitions)

    def relations(self) -> Outcome:
        return find_relations(self.games, self.coalitions)

    def entropy(self) -> Outcome:
        return check_entropy(self.long_sums[0], self.coalitions)

    def recovery(self) -> Outcome:
        runs = [Opened(self.run(self.random_inputs())), *(game.usual(0) for game in self.games)]
        return outcome_of(
            (leak for opened in runs for leak in recoveries(opened, self.coalitions, thorough=True)),
            f"none of {len(self.coalitions)} did, such as {quoted(self.coalitions[0])}",
        )

    def partial_sums(self) -> Outcome:
        return scenarios.check_partial_sums(self, self._given_coalitions)

    def freshness(self) -> Outcome:
        federation, inputs, runs = (
            self.with_encoding(DEFAULT),
            np.random.default_rng().normal(size=(len(self.sites), _LENGTH)),
            [],
        )
        for _ in range(2):
            with _seeded_globals():
                observed = federation.run(inputs)
            parts = Opened(observed).seen_by(tuple(self.keys))[0].protected()
            for record in observed.transcript:
                for envelope in split(federation.study, record.data):
                    name = f"the nonce of {envelope.kind.name} from {envelope.sender!r} to {envelope.recipient!r}"
                    parts[name] = hashlib.sha256(envelope.stamp[:NONCE_BYTES]).digest()
            runs.append({name: _blocks(data) for name, data in parts.items() if len(data) >= 16})
        earlier = set().union(*runs[0].values())
        return outcome_of(
            (f"{name} repeats" for name, blocks in runs[1].items() if 2 * len(blocks & earlier) > len(blocks)),
            f"{len(runs[1])} parts were new in a second run with the same inputs and keys",
        )

    def releases(self) -> Outcome:
        runs = []
        for inputs in _equal_total_inputs(len(self.sites), 30):
            # With the same masks, a key holder's reply may depend on nothing but the total.
            seeds = (hashlib.sha256(bytes(number)).digest() for number in count())
            pinned = altered(self.backend, _new_seed=lambda _, seeds=seeds: next(seeds))
            runs.append(self.with_backend(pinned).run(inputs))
        views = [Opened(observed).seen_by(tuple(self.keys))[0] for observed in runs]
        first, second = (observed.released[0].to_bytes() for observed in runs)
        if first != second:
            return "failed", "the results differ"
        if self.backend.holders != "key holder" or views[0].notes != views[1].notes:
            return "passed", "the results are identical; any replies are randomised, and other checks cover them"
        if views[0].replies != views[1].replies:
            return "failed", "the key holder's replies differ, so they say more than the total"
        return "passed", "the results and the key holder's replies are identical"

    def secret_keys(self) -> Outcome:
        observed = self.run(self.random_inputs())
        view = Opened(observed).seen_by(tuple(self.keys))[0]
        public = [party.identity + party.backend_key for party in self.study.parties]
        sent = b"".join(
            [
                *public,
                *(record.data for record in observed.transcript),
                *replace(view, secret=b"").everything().values(),
            ]
        )
        leaks = [
            f"a secret key of {name!r} is in the study or a message"
            for name, keys in self.keys.items()
            for secret in (keys.identity, keys.backend_secret)
            if _stands_in(secret, sent)
        ]
        victim = self.sites[-1]
        tried = guesses(replace(view, secret=view.job.public_key), victim) if self.secret else ()
        if any(guess.to_bytes() == observed.inputs[victim][0].to_bytes() for _, guess in tried):
            leaks.append("the public key decrypts")
        return outcome_of(
            leaks, f"no party's secrets are in the {len(sent):,} bytes of the study and the opened messages"
        )

    def sizes(self) -> Outcome:
        cases = [[[value] * _LENGTH] * len(self.sites) for value in (0, BOUND, -BOUND)] + [self.random_inputs()]
        first, *others = (self.run(inputs).transcript for inputs in cases)
        return outcome_of(
            (
                f"the {a.kind} from {a.sender!r} has {len(a.data)} or {len(b.data)} bytes"
                for other in others
                for a, b in zip(first, other, strict=True)
                if len(a.data) != len(b.data)
            ),
            f"all {len(first)} messages kept their sizes for zeros, extremes and random values",
        )


_CHECKS: tuple[tuple[str, str, Callable[[_BackendAudit], Outcome]], ...] = (
    ("planted", "no planted value is in a view, a log or an error", _BackendAudit.planted_values),
    (
        "enumeration",
        "in a tiny field, inputs with equal sums give identically distributed views",
        _BackendAudit.distributions,
    ),
    ("distinguisher", "no bit of a view tells inputs with equal sums apart", _BackendAudit.classifier),
    ("relations", "no linear combination of a view says more than the total", _BackendAudit.relations),
    ("entropy", "no mask or seed is short of randomness", _BackendAudit.entropy),
    ("coalition", "a coalition under the stated limit recovers no input", _BackendAudit.recovery),
    ("partial-sums", "no coalition of any size learns a sum of fewer sites", _BackendAudit.partial_sums),
    ("dropouts", "sites that drop out at any step leave only a total", scenarios.check_dropouts),
    ("late-upload", "an upload that is left out of the sum stays hidden", scenarios.check_late_uploads),
    ("deviation", "a coordinator that deviates learns one total at most", scenarios.check_deviations),
    ("freshness", "no share, nonce or ciphertext repeats across runs", _BackendAudit.freshness),
    ("release", "equal totals give identical releases", _BackendAudit.releases),
    ("keys", "no secret key travels", _BackendAudit.secret_keys),
    ("sizes", "message sizes do not depend on the data", _BackendAudit.sizes),
)


def _equal_total_inputs(sites: int, length: int) -> list[list[list[int]]]:
    """Return two sets of inputs that differ in size and sign at the last two sites, and in every carry of their sum."""
    large, others = BOUND // 2, [[0] * length] * (sites - 2)
    patterns = ((pattern * length)[:length] for pattern in ([large, 0, large // 3], [-large, -1, 0]))
    return [[*others, moved, [-value for value in moved]] for moved in patterns]


def _spellings(value: int) -> list[bytes]:
    binary = [value.to_bytes(8, "little"), value.to_bytes(8, "big"), struct.pack("<d", value), struct.pack(">d", value)]
    return [*binary, str(value)[:14].encode(), repr(float(value))[:15].encode(), f"{value:x}".encode()]


def _blocks(data: bytes) -> set[bytes]:
    """Leave out padding, which has few different bytes."""
    return {block for start in range(0, len(data) - 15, 16) if len(set(block := data[start : start + 16])) > 8}


def _stands_in(secret: bytes, data: bytes) -> bool:
    """Look for a quarter of the secret, since a few of its bytes may be public parameters."""
    starts = range(0, len(secret) - 15, max(16, len(secret) // 32))
    return bool(secret) and 4 * sum(secret[start : start + 16] in data for start in starts) >= len(starts)


@contextmanager
def _capturing() -> Iterator[io.StringIO]:
    """Collect what is printed, logged or warned."""
    text, root = io.StringIO(), logging.getLogger()
    handler, level = logging.StreamHandler(text), root.level
    root.addHandler(handler)
    root.setLevel(logging.DEBUG)
    try:
        with (
            redirect_stdout(text),
            redirect_stderr(text),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            yield text
        text.writelines(str(warning.message) for warning in caught or ())
    finally:
        root.removeHandler(handler)
        root.setLevel(level)


@contextmanager
def _seeded_globals() -> Iterator[None]:
    """Seed Python's and NumPy's global generators as a pipeline might, to expose a backend that relies on them."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
