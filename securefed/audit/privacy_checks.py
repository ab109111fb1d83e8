"""Tests a claim of differential privacy, by trying to tell apart two data sets that differ by one row.

The attacker scores each of many trials, and says "the row is there" above a threshold. The two error rates of that
test, with Clopper-Pearson limits, give a lower bound on how far apart the two outputs are. That distance is turned into
ε as for Gaussian noise, which is what the sites claim to add (Nasr et al., 2023).
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import betaincinv, log_ndtr, ndtri

from securefed.aggregator.in_process import InProcessConnection
from securefed.analysis.private_table import PrivateStatistic, PrivateTable
from securefed.arithmetic.nested import flatten, layout_of
from securefed.array_types import Matrix
from securefed.audit.findings import Finding, Report
from securefed.deploy import Ledger, Participant
from securefed.errors import require, whole_number
from securefed.methods.describe.private_statistic import PrivateTallies
from securefed.methods.noisy.statistic import PrivateMoments
from securefed.privacy.guarantee import Privacy
from securefed.protocol.answer import Answer
from securefed.protocol.connection import Connection
from securefed.protocol.question import Question
from securefed.protocol.study import MAX_SITES
from securefed.protocol.watching import Contributed, Event, watching
from securefed.tables.coverage import Coverage
from securefed.tables.study import Study
from securefed.tables.table import Table

FALSE_ALARM = 1e-6
"""The probability, at most, that one check fails although the claim of privacy is true."""

_THRESHOLDS = np.linspace(0.05, 0.95, 7)
_TRIALS_OF_SUMS = 50_000
_TRIALS_OF_ROWS = 150
_LEVELS = 100
_RETRIES = 12

Trials = tuple[Matrix, Matrix]
"""An attacker's score in each of many trials: first on data without the planted row, and then on data with it."""


def audit_privacy(privacy: Privacy | None = None, sites: int = 5) -> Report:
    """Attack private sums of made-up data, and report whether any attack proves a larger ε than is claimed.

    The attacker is a coordinator that knows the colluding sites' noise. Only the `epsilon`, `delta` and `colluders` of
    `privacy` are used. By default they are 1, 1e-6 and fewer than half of the sites.
    """
    privacy = privacy or Privacy(1, 1e-6)
    require("privacy", privacy, Privacy)
    claim = Privacy(privacy.epsilon, privacy.delta, colluders=privacy.colluders, shares=1)
    names = [f"site {number}" for number in range(1, whole_number("sites", sites, 3, MAX_SITES) + 1)]

    def finding(check: str, about: str, run_trials: Callable[[Privacy, list[str]], Trials]) -> Finding:
        bound = epsilon_at_least(*run_trials(claim, names), claim.delta)
        status: Any = "failed" if bound > claim.epsilon else "passed"
        return Finding(check, about, status, f"ε is at least {bound:.2f}, where {claim.epsilon:g} is claimed")

    findings = (
        finding("noise", "the honest sites' noise hides one row of a sum", _trials_of_sums),
        finding("clipping", "a row far outside the bounds shows no more than any other", _trials_of_extreme_row),
        finding("retries", "asking again, at no charge, shows no more than asking once", _trials_of_retries),
    )
    return Report(f"privacy at ε = {claim.epsilon:g} and δ = {claim.delta:g} among {sites} sites", findings)


def epsilon_at_least(without: Matrix, with_row: Matrix, delta: float) -> float:
    """Return a lower bound on ε, from an attacker's scores in independent trials without the row and with it.

    The row must tend to raise the score. A fifth of the trials choose the thresholds, and the rest measure the errors.
    """
    spare = len(without) // 5
    risk = FALSE_ALARM / (2 * len(_THRESHOLDS))
    thresholds = np.quantile([*without[:spare], *with_row[:spare]], _THRESHOLDS)
    thresholds[len(thresholds) // 2] = (np.median(without[:spare]) + np.median(with_row[:spare])) / 2

    def error_at_most(wrong: Any) -> Any:
        count, trials = wrong.sum(axis=0), len(wrong)
        return np.where(count < trials, betaincinv(count + 1, np.maximum(trials - count, 1), 1 - risk), 1)

    false_positives = error_at_most(without[spare:, None] > thresholds)
    false_negatives = error_at_most(with_row[spare:, None] <= thresholds)
    # Two Gaussians with these error rates are this many standard deviations apart.
    apart = float((-ndtri(false_positives) - ndtri(false_negatives)).max())

    def excess(epsilon: float) -> float:
        above, below = log_ndtr(apart / 2 - epsilon / apart), log_ndtr(-apart / 2 - epsilon / apart)
        return math.exp(above) - math.exp(epsilon + below) - delta

    return float(brentq(excess, 0, 1000)) if apart > 0 and excess(0) > 0 else 0.0


def _trials_of_sums(claim: Privacy, names: list[str]) -> Trials:
    """Plant a 1 in half the numbers of one long sum. Each number gets its own noise, and so is one trial."""
    rehearsal = InProcessConnection(names, "masking", study_class=Study, privacy=replace(claim, sensitivity=1))
    zeros, planted = np.zeros(2 * _TRIALS_OF_SUMS), np.repeat([0.0, 1.0], _TRIALS_OF_SUMS)
    with _colluding(Study.of(rehearsal.study)) as their_noise:
        total = rehearsal.add({name: planted if name == names[0] else zeros for name in names})
    without, with_row = np.split(total.value - sum(their_noise), 2)
    return without, with_row


def _trials_of_extreme_row(claim: Privacy, names: list[str]) -> Trials:
    """Plant a row far outside the bounds, and have the honest sites make their noisy uploads many times over."""
    columns = ("a", "b")
    generator = np.random.default_rng(0)
    statistic = PrivateMoments(claim.cost, "", third=True)
    rehearsal = _of_tables(claim, names, statistic, {name: {"bounds": (-1, 1)} for name in columns})
    study = Study.of(rehearsal.study)
    layout = layout_of(statistic.shape(Coverage.of(study)))
    question = Question(b"", 1, statistic.name, statistic.params(), layout, False)
    enough = round(3 * statistic.weights(Coverage.of(study)).fewest_rows)
    ordinary = generator.uniform(-1, -0.9, (enough, 2))  # at the far corner from the row that is planted

    def values(rows: Any) -> Any:
        return PrivateTable(study, names[0], Table(columns, rows)).answer(question)[0]

    def upload(answer: Any) -> Matrix:
        return study.encoding(statistic.name).decode(Answer(study, question, answer, None).part(0)[0])

    def flat(answer: Any) -> Matrix:
        return np.hstack([np.ravel(array) for array in flatten(answer, layout)]).astype(float)

    with_planted = np.vstack([ordinary, [1e3, 1e3]])
    direction = flat(values(with_planted)) - flat(values(ordinary))
    other_honest_sites = [statistic.shape(Coverage.of(study))] * (_honest_count(study) - 1)

    def scores(rows: Any) -> Matrix:
        totals = (sum(map(upload, [values(rows), *other_honest_sites])) for _ in range(_TRIALS_OF_ROWS))
        return np.array([total @ direction for total in totals])

    return scores(ordinary), scores(with_planted)


def _trials_of_retries(claim: Privacy, names: list[str]) -> Trials:
    """Ask sites with ledgers for the same baseline table again and again, and average. Each cell is a trial."""
    statistic = PrivateTallies(claim.cost, "", "arm")
    levels = [*map(str, range(_LEVELS))]
    schema = {name: {"kind": "category", "levels": levels} for name in ("arm", "level")}
    rehearsal = _of_tables(claim, names, statistic, schema)
    study = Study.of(rehearsal.study)
    # One row is planted in each cell of the first half of the arms.
    planted = np.argwhere(np.ones((_LEVELS // 2, _LEVELS))).astype(float)
    like = statistic.shape(Coverage.of(study))
    views = []
    with TemporaryDirectory() as folder:
        ledgers = {name: Ledger(Path(folder, name)) for name in names}
        for name, ledger in ledgers.items():
            ledger.approve(study, rehearsal.keys[name])

        def restarted(name: str) -> Participant:
            table = PrivateTable(study, name, Table(tuple(schema), planted if name == names[0] else planted[:0]))
            return Participant(study, rehearsal.keys[name], ledgers[name], lambda: table)

        for _ in range(_RETRIES):
            with _colluding(study) as their_noise:
                total = Connection(rehearsal.coordinator, _RestartingTransport(restarted)).sum(
                    like, statistic.name, statistic.params()
                )
            noise_in_cells = np.reshape(np.sum(their_noise, axis=0)[_LEVELS + 1 :], (_LEVELS, -1))
            views.append(total.value["columns"][0] - noise_in_cells)
    with_row, without = np.split(np.mean(views, axis=0)[:, :_LEVELS].ravel(), 2)
    return without, with_row


class _RestartingTransport:
    """Delivers each request to a newly made party, which knows of earlier requests only through its ledger."""

    def __init__(self, party: Callable[[str], Participant]) -> None:
        self._party = party

    def exchange(self, requests: Mapping[str, bytes]) -> Iterable[bytes]:
        return (self._party(name).respond(request) for name, request in requests.items())


def _of_tables(
    claim: Privacy, names: list[str], statistic: PrivateStatistic, schema: dict[str, Any]
) -> InProcessConnection:
    columns, allowed = dict.fromkeys(names, tuple(schema)), {statistic.name: statistic.encoding}
    return InProcessConnection(
        names, "masking", study_class=Study, privacy=claim, statistics=allowed, columns=columns, schema=schema
    )


def _honest_count(study: Study) -> int:
    """Return how many sites do not collude. This is worked out here, so as not to rely on the code under test."""
    assert study.privacy is not None
    return len(study.sites) - (study.privacy.colluders or 0)


@contextmanager
def _colluding(study: Study) -> Iterator[list[Any]]:
    """Collect what the colluders, who are the last sites, add to a sum. An honest site's entry is zeros."""
    added: list[Any] = []
    (encoding,) = map(study.encoding, study.statistics)

    def note(event: Event) -> None:
        if isinstance(event, Contributed):
            values = encoding.decode(event.integers[0])
            is_colluder = event.site in study.site_names[_honest_count(study) :]
            added.append(values if is_colluder else np.zeros_like(values))

    with watching(note, alone=True):
        yield added
