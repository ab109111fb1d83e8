"""Tests the claim of differential privacy, by telling neighbouring data sets apart as well as it can.

A threshold test's two error rates, with Clopper-Pearson limits, bound from below how far apart the two outputs are.
That distance is turned into ε as for Gaussian noise, which is what the sites claim to add (Nasr et al., 2023).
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
"""The most that chance can fail one check."""

_THRESHOLDS = np.linspace(0.05, 0.95, 7)
_TRIALS_OF_SUMS, _TRIALS_OF_ROWS, _LEVELS, _RETRIES = 50_000, 150, 100, 12

Worlds = tuple[Matrix, Matrix]
"""What an attacker sees in each of many trials: without the row, and with it."""


def audit_privacy(privacy: Privacy | None = None, sites: int = 5) -> Report:
    """Estimate lower bounds on ε, on made-up data, for a coordinator that has the colluders' noise.

    Only the `epsilon`, `delta` and `colluders` of `privacy` are used. By default they are 1, 1e-6 and under half.
    """
    require("privacy", privacy := privacy or Privacy(1, 1e-6), Privacy)
    claim = Privacy(privacy.epsilon, privacy.delta, colluders=privacy.colluders, shares=1)
    names = [f"site {number}" for number in range(1, whole_number("sites", sites, 3, MAX_SITES) + 1)]

    def finding(check: str, about: str, play: Callable[[Privacy, list[str]], Worlds]) -> Finding:
        bound = epsilon_at_least(*play(claim, names), claim.delta)
        status: Any = "failed" if bound > claim.epsilon else "passed"
        return Finding(check, about, status, f"ε is at least {bound:.2f}, where {claim.epsilon:g} is claimed")

    findings = (
        finding("noise", "the honest sites' noise hides one row of a sum", _play_sums),
        finding("clipping", "a row far outside the bounds shows no more than any other", _play_extreme_row),
        finding("retries", "asking again, at no charge, shows no more than asking once", _play_retries),
    )
    return Report(f"privacy at ε = {claim.epsilon:g} and δ = {claim.delta:g} among {sites} sites", findings)


def epsilon_at_least(without: Matrix, with_row: Matrix, delta: float) -> float:
    """Take independent scores, which the row is expected to raise. A fifth of them only set the thresholds."""
    spare, risk = len(without) // 5, FALSE_ALARM / (2 * len(_THRESHOLDS))
    thresholds = np.quantile([*without[:spare], *with_row[:spare]], _THRESHOLDS)
    thresholds[len(thresholds) // 2] = (np.median(without[:spare]) + np.median(with_row[:spare])) / 2

    def error_at_most(wrong: Any) -> Any:
        count, trials = wrong.sum(axis=0), len(wrong)
        return np.where(count < trials, betaincinv(count + 1, np.maximum(trials - count, 1), 1 - risk), 1)

    errors = error_at_most(without[spare:, None] > thresholds), error_at_most(with_row[spare:, None] <= thresholds)
    apart = float((-ndtri(errors[0]) - ndtri(errors[1])).max())

    def excess(epsilon: float) -> float:
        above, below = log_ndtr(apart / 2 - epsilon / apart), log_ndtr(-apart / 2 - epsilon / apart)
        return math.exp(above) - math.exp(epsilon + below) - delta

    return float(brentq(excess, 0, 1000)) if apart > 0 and excess(0) > 0 else 0.0


def _play_sums(claim: Privacy, names: list[str]) -> Worlds:
    """Each number of a long sum gets noise of its own, and so is a trial."""
    rehearsal = InProcessConnection(names, "masking", study_class=Study, privacy=replace(claim, sensitivity=1))
    zeros, planted = np.zeros(2 * _TRIALS_OF_SUMS), np.repeat([0.0, 1.0], _TRIALS_OF_SUMS)
    with _colluding(Study.of(rehearsal.study)) as their_noise:
        total = rehearsal.add({name: planted if name == names[0] else zeros for name in names})
    without, with_row = np.split(total.value - sum(their_noise), 2)
    return without, with_row


def _play_extreme_row(claim: Privacy, names: list[str]) -> Worlds:
    """Have the honest sites answer many times over, as they would for their uploads."""
    columns, generator = ("a", "b"), np.random.default_rng(0)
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

    tables, others = (ordinary, np.vstack([ordinary, [1e3, 1e3]])), _honest(study) - 1
    direction, zeros = flat(values(tables[1])) - flat(values(tables[0])), statistic.shape(Coverage.of(study))
    without, with_row = (
        np.array([sum(map(upload, [values(rows), *[zeros] * others])) @ direction for _ in range(_TRIALS_OF_ROWS)])
        for rows in tables
    )
    return without, with_row


def _play_retries(claim: Privacy, names: list[str]) -> Worlds:
    """Ask sites with ledgers for the same baseline table again and again, and average. Each cell is a trial."""
    statistic, levels = PrivateTallies(claim.cost, "", "arm"), [*map(str, range(_LEVELS))]
    schema = {name: {"kind": "category", "levels": levels} for name in ("arm", "level")}
    rehearsal = _of_tables(claim, names, statistic, schema)
    study, planted = Study.of(rehearsal.study), np.argwhere(np.ones((_LEVELS // 2, _LEVELS))).astype(float)
    like, views = statistic.shape(Coverage.of(study)), []
    with TemporaryDirectory() as folder:
        ledgers = {name: Ledger(Path(folder, name)) for name in names}
        for name, ledger in ledgers.items():
            ledger.approve(study, rehearsal.keys[name])

        def restarted(name: str) -> Participant:
            table = PrivateTable(study, name, Table(tuple(schema), planted if name == names[0] else planted[:0]))
            return Participant(study, rehearsal.keys[name], ledgers[name], lambda: table)

        for _ in range(_RETRIES):
            with _colluding(study) as their_noise:
                total = Connection(rehearsal.coordinator, _Calls(restarted)).sum(
                    like, statistic.name, statistic.params()
                )
            views.append(
                total.value["columns"][0] - np.reshape(np.sum(their_noise, axis=0)[_LEVELS + 1 :], (_LEVELS, -1))
            )
    with_row, without = np.split(np.mean(views, axis=0)[:, :_LEVELS].ravel(), 2)
    return without, with_row


class _Calls:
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


def _honest(study: Study) -> int:
    """Worked out here, and not by the code under test."""
    assert study.privacy is not None
    return len(study.sites) - (study.privacy.colluders or 0)


@contextmanager
def _colluding(study: Study) -> Iterator[list[Any]]:
    """Collect what the last sites, which collude, add to a sum."""
    added: list[Any] = []
    (encoding,) = map(study.encoding, study.statistics)

    def note(event: Event) -> None:
        if isinstance(event, Contributed):
            added.append(encoding.decode(event.integers[0]) * (event.site in study.site_names[_honest(study) :]))

    with watching(note, alone=True):
        yield added
