"""Checks that a backend, run by the real parties, shows a coalition nothing but the sum.

`_CHECKS` lists the checks. The simple ones are in this file, and the others in `protocol_attacks/`.
"""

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
from securefed.forking import cached_property
from securefed.protocol.connection import Connection
from securefed.protocol.envelopes import split

# The lengths of the vectors. The longer two pass a power of two, where a backend may start a new block.
_SHORT = 6
_MEDIUM = 2**12 + 300
_LONG = 2**16 + 300


def audit_backend(
    backend: str | Backend, /, *, sites: int = 5, coalitions: Sequence[Sequence[str]] | None = None, **options: Any
) -> Report:
    """Attack a backend on made-up data, and report whether any coalition learns more than the sum.

    Args:
        sites: How many sites take part. They are called "site 1" and so on.
        coalitions: The groups of parties that pool what they see, such as [["coordinator", "site 1"]]. The parties are
            the sites, "coordinator" and any "key holder". The default is every largest coalition that the backend
            should withstand.
        options: Passed to the backend, such as `threshold=3`.
    """
    audit = _BackendAudit(load_backend(backend, **options), whole_number("sites", sites, 3, 20), coalitions)
    findings = []
    for done, (check, claim, run) in enumerate(_CHECKS):
        progress.report(f"checking: {claim}", done, len(_CHECKS))
        try:
            findings.append(Finding(check, claim, *run(audit)))
        except Exception as error:  # a backend may refuse an encoding, or not survive being altered
            findings.append(Finding(check, claim, "not examined", f"the check stopped at an error: {explain(error)}"))
    return Report(f"the {audit.backend.name} backend with {sites} sites", tuple(findings))


class _BackendAudit(Federation):
    """The parties and coalitions of one audit. Each check is a method, which runs its own sums among them."""

    def __init__(self, backend: Backend, sites: int, coalitions: Sequence[Sequence[str]] | None) -> None:
        super().__init__(backend, [f"site {number}" for number in range(1, sites + 1)])
        self.secret = self.keys[KEY_HOLDER].backend_secret if KEY_HOLDER in self.keys else b""
        self._given_coalitions = [*map(tuple, coalitions or ())]
        self.coalitions = self._given_coalitions or safe_coalitions(self.study)
        for coalition in self.coalitions:
            if not set(coalition) <= set(self.keys) or len(set(self.sites) - set(coalition)) < 2:
                raise InputError(
                    f"a coalition must be a list of names from {quoted(self.keys)} that leaves at least two sites out, "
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
        """Long sums whose values are large or small and negative, or else large or zero.

        The first is longer than any block that a backend might use, unless the backend is too slow for that.
        """
        default = self.with_encoding(DEFAULT)
        large = DEFAULT.bound * 0.9
        values = (large, -1e-4 / 3)
        started = time.process_time()
        longest = LongSum(default, _MEDIUM, values)
        if time.process_time() - started < 0.5:
            longest = LongSum(default, _LONG, values)
        narrow = LongSum(self.with_encoding(NARROW), _MEDIUM, (NARROW.bound - 1, -NARROW.bound // 3))
        return [longest, narrow, LongSum(default, _MEDIUM // 8, (large, 0))]

    def random_inputs(self) -> list[list[int]]:
        return [[BOUND // 2 + secrets.randbits(61) for _ in range(_SHORT)] for _ in self.sites]

    def planted_values(self) -> Outcome:
        """Give the sites recognisable random values, and search for those in messages, logs and errors."""
        inputs = self.random_inputs()
        past_bound = BOUND + inputs[-1][0]
        with _capturing() as log:
            observed = self.run(inputs)
            log.write(self._error_of_refused_sum([*inputs[:-1], [past_bound, *inputs[-1][1:]]]))
        places = {
            "a log or an error": log.getvalue().encode(),
            "the messages as they were sent": b"".join(record.data for record in observed.transcript),
        }
        # The values of the last two sites are sought, so only the coalitions without those sites count.
        opened = Opened(observed)
        for coalition in self.coalitions:
            if not set(coalition) & set(self.sites[-2:]):
                places |= opened.seen_by(coalition)[0].everything()
        planted = [*inputs[-2], *inputs[-1], past_bound]
        spellings = [spelling for value in planted for spelling in _spellings(value)]
        leaks = [
            f"a site's planted value can be read in {name}"
            for name, data in places.items()
            if any(spelling in data for spelling in spellings)
        ]
        return outcome_of(
            [*leaks, *self._planted_in_a_long_sum()],
            f"{len(planted)} values were sought, as integers, floats and text, in {len(places)} opened places; "
            f"and {self.long_sums[0].length:,} more from each site as integers",
        )

    def _error_of_refused_sum(self, inputs: list[list[int]]) -> str:
        """Return the error that a coordinator on another machine would see when a site refuses its input."""
        for site, values in zip(self.rehearsal.sites.values(), inputs, strict=True):
            site.offer(values)
        try:
            Connection.sum(self.rehearsal, inputs[0])
        except SecureFedError as error:
            return str(error)
        return ""

    def _planted_in_a_long_sum(self) -> Iterator[str]:
        """Search a long sum too, since a backend may leave only some block of a vector unmasked."""
        length = self.long_sums[0].length
        inputs = np.random.default_rng().integers(BOUND // 2, BOUND, (len(self.sites), length))
        opened = Opened(self.run(inputs))
        for site, values in zip(self.sites, inputs, strict=True):
            pieces: dict[str, bytes] = {}
            for coalition in self.coalitions:
                if site not in coalition:
                    pieces |= opened.seen_by(coalition)[0].sent_by(site)
            for name, data in pieces.items():
                found = np.flatnonzero(np.isin(values, np.frombuffer(data, "<i8", len(data) // 8)))
                if len(found):
                    yield f"{len(found):,} of {length:,} values can be read in {name}, from position {found[0]:,} on"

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
            f"{len(self.coalitions)} coalitions, such as {quoted(self.coalitions[0])}, recovered no input",
        )

    def partial_sums(self) -> Outcome:
        return scenarios.check_partial_sums(self, self._given_coalitions)

    def freshness(self) -> Outcome:
        """Run one sum twice, with the same inputs, keys and global random seeds. No masked piece may repeat."""
        federation = self.with_encoding(DEFAULT)
        inputs = np.random.default_rng().normal(size=(len(self.sites), _SHORT))
        runs = []
        for _ in range(2):
            with _seeded_globals():
                observed = federation.run(inputs)
            pieces = Opened(observed).seen_by(tuple(self.keys))[0].protected()
            for record in observed.transcript:
                for envelope in split(federation.study, record.data):
                    name = f"the nonce of {envelope.kind.name} from {envelope.sender!r} to {envelope.recipient!r}"
                    pieces[name] = hashlib.sha256(envelope.stamp[:NONCE_BYTES]).digest()
            runs.append({name: _blocks(data) for name, data in pieces.items() if len(data) >= 16})
        earlier = set().union(*runs[0].values())
        return outcome_of(
            (
                f"{name} repeats in a second run"
                for name, blocks in runs[1].items()
                if 2 * len(blocks & earlier) > len(blocks)
            ),
            f"{len(runs[1])} pieces were new in a second run with the same inputs and keys",
        )

    def releases(self) -> Outcome:
        """Sum two sets of inputs that have the same total. Neither the result nor a decryption may differ."""
        runs = []
        for inputs in _equal_total_inputs(len(self.sites), 30):
            # With the same masks, a key holder's reply may depend on nothing but the total.
            seeds = (hashlib.sha256(bytes(number)).digest() for number in count())
            pinned = altered(self.backend, _new_seed=lambda _, seeds=seeds: next(seeds))
            runs.append(self.with_backend(pinned).run(inputs))
        views = [Opened(observed).seen_by(tuple(self.keys))[0] for observed in runs]
        first, second = (observed.released[0].to_bytes() for observed in runs)
        if first != second:
            return "failed", "two sets of inputs with the same total gave different results"
        if self.backend.holders != "key holder" or views[0].notes != views[1].notes:
            return "passed", "the results are identical; any replies are randomised, and other checks cover them"
        if views[0].replies != views[1].replies:
            return "failed", "the key holder's replies differ for the same total, so they show more than the total"
        return "passed", "the results and the key holder's replies are identical"

    def secret_keys(self) -> Outcome:
        """Search the study and every opened message for each party's secret keys."""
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
            if _occurs_in(secret, sent)
        ]
        victim = self.sites[-1]
        tried = guesses(replace(view, secret=view.job.public_key), victim) if self.secret else ()
        if any(guess.to_bytes() == observed.inputs[victim][0].to_bytes() for _, guess in tried):
            leaks.append("the public key can decrypt an upload")
        return outcome_of(
            leaks, f"no party's secrets are in the {len(sent):,} bytes of the study and the opened messages"
        )

    def sizes(self) -> Outcome:
        """Compare the messages' sizes for zeros, extremes and random values."""
        cases = [[[value] * _SHORT] * len(self.sites) for value in (0, BOUND, -BOUND)] + [self.random_inputs()]
        first, *others = (self.run(inputs).transcript for inputs in cases)
        return outcome_of(
            (
                f"the {a.kind} from {a.sender!r} has {len(a.data)} or {len(b.data)} bytes, depending on the inputs"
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
    ("entropy", "every mask and seed has enough randomness", _BackendAudit.entropy),
    ("coalition", "a coalition under the stated limit recovers no input", _BackendAudit.recovery),
    ("partial-sums", "no coalition of any size learns a sum of fewer sites", _BackendAudit.partial_sums),
    ("dropouts", "sites that drop out at any step leave only a total", scenarios.check_dropouts),
    ("late-upload", "an upload that is left out of the sum stays hidden", scenarios.check_late_uploads),
    ("deviation", "a coordinator that deviates learns one total at most", scenarios.check_deviations),
    ("freshness", "no share, nonce or ciphertext repeats across runs", _BackendAudit.freshness),
    ("release", "equal totals give identical releases", _BackendAudit.releases),
    ("keys", "no secret key is in the study or in a message", _BackendAudit.secret_keys),
    ("sizes", "message sizes do not depend on the data", _BackendAudit.sizes),
)
"""Each check's name, what it claims if it passes, and the function that runs it."""


def _equal_total_inputs(sites: int, length: int) -> list[list[list[int]]]:
    """Return two sets of inputs that differ in size and sign at the last two sites, and in every carry of their sum."""
    large = BOUND // 2
    others = [[0] * length] * (sites - 2)
    patterns = ((pattern * length)[:length] for pattern in ([large, 0, large // 3], [-large, -1, 0]))
    return [[*others, moved, [-value for value in moved]] for moved in patterns]


def _spellings(value: int) -> list[bytes]:
    """List the ways in which a value might appear in a message or a log: as an integer, a float or text."""
    binary = [value.to_bytes(8, "little"), value.to_bytes(8, "big"), struct.pack("<d", value), struct.pack(">d", value)]
    return [*binary, str(value)[:14].encode(), repr(float(value))[:15].encode(), f"{value:x}".encode()]


def _blocks(data: bytes) -> set[bytes]:
    """Cut bytes into blocks of 16. Leave out blocks with few different bytes, which are padding and may repeat."""
    blocks = (data[start : start + 16] for start in range(0, len(data) - 15, 16))
    return {block for block in blocks if len(set(block)) > 8}


def _occurs_in(secret: bytes, data: bytes) -> bool:
    """Say whether at least a quarter of the secret occurs in the data. A few of its bytes may be public parameters."""
    starts = range(0, len(secret) - 15, max(16, len(secret) // 32))
    return bool(secret) and 4 * sum(secret[start : start + 16] in data for start in starts) >= len(starts)


@contextmanager
def _capturing() -> Iterator[io.StringIO]:
    """Collect what is printed, logged or warned."""
    text = io.StringIO()
    handler = logging.StreamHandler(text)
    root = logging.getLogger()
    level = root.level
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
