"""Random honest histories against real ledgers, judged by who the people really are."""

from contextlib import suppress
from functools import partial
from itertools import combinations_with_replacement
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import securefed as sf
from securefed.audit import record
from securefed.crypto.sealing import new_secret
from securefed.deploy.ledger import _last_opened
from tests.support import Deployment, at_once, slow

pytestmark = pytest.mark.filterwarnings("ignore::securefed.SecureFedWarning")

COLUMNS = ["age", "dose", "bp", "sex"]


class Consortium:
    """Each table's index says who a row is. The sites never see it."""

    def __init__(self, folder, seed):
        self.generator, self.admitted = np.random.default_rng(seed), 0
        self.tables = {site: self.patients(150) for site in "abcd"}
        # The keys decide which rows are withheld, so they are seeded too.
        with patch(
            "securefed.federation.keys.new_secret", partial(np.random.default_rng(seed).bytes, len(new_secret()))
        ):
            self.federation = Deployment(folder, "plaintext", "abcd", list(self.tables.values()), columns=COLUMNS)
        self.answers = []

    def patients(self, count):
        self.admitted += count
        values = [*self.generator.uniform(0, 100, (3, count)).round(3), self.generator.integers(2, size=count) * 1.0]
        return pd.DataFrame(dict(zip(COLUMNS, values, strict=True)), range(self.admitted - count, self.admitted))

    def some(self, items, count):
        return list(self.generator.choice(items, count, replace=False))

    def change(self, kind):
        site, count = self.generator.choice(list("abcd")), self.generator.choice([1, 2, 9, 10, 12, 30])
        table, column = self.tables[site], self.generator.choice(COLUMNS[:3])
        if kind == "admit":
            table = pd.concat([table, self.patients(count)])
        elif kind == "remove":
            table = table.drop(self.some(table.index, count))
        elif kind == "gaps":
            table.loc[self.some(table.index, count), column] = np.nan
        elif kind == "correct":
            table.loc[self.some(table.index, count), column] = self.patients(count)[column].to_numpy()
        elif kind == "re-export":
            table = table.assign(exported=self.generator.random()).sample(frac=1, random_state=self.generator)
            table = table[self.some(table.columns, table.shape[1])]
        self.tables[site] = table

    def ask(self):
        held = list(self.federation.study.holding)
        first, second, *rest = self.some(held, self.generator.integers(2, len(held) + 1))
        analysis = self.generator.choice(
            [
                partial(sf.fed_ishc, columns=[first, second, *rest]),
                partial(sf.fed_ece, treatment=first, outcome=second, adjustment_set=rest, center="pooled"),
            ]
        )
        self.federation.tables = {site: table.reset_index(drop=True) for site, table in self.tables.items()}
        with record() as recording, suppress(sf.RefusalError):
            at_once(self.federation, analysis)
        for observed in recording.sums:
            used = {site: self.tables[site].loc[rows.used, list(rows.columns)] for site, rows in observed.rows.items()}
            self.answers.append(pd.concat(used))

    def play(self, step):
        if step == "ask":
            self.ask()
        elif step == "restart":
            _last_opened.cache_clear()
        elif step == "new study":
            self.agree("abcd")
        elif step == "fewer sites":
            self.agree(sorted(self.some(list("abcd"), 3))), self.ask(), self.agree("abcd")
        else:
            self.change(step)

    def agree(self, sites):
        self.federation.agree(sites, backend="plaintext", columns=self.some(COLUMNS, self.generator.integers(3, 5)))


def assert_no_one_is_isolated(answers):
    for cell in map(list, map(set, combinations_with_replacement(COLUMNS, 2))):
        # A term of this cell's sums is a person, with the values that they had then.
        terms = [set(answer[cell].itertuples(name=None)) for answer in answers if set(cell) <= set(answer)]
        if not terms:
            continue
        everyone = sorted(set().union(*terms))
        equations = np.array([[term in used for term in everyone] for used in terms], float)
        # No combination of the sums can part terms that stand in the same ones.
        assert np.unique(equations, axis=1, return_counts=True)[1].min() >= 10, cell
        for site in "abcd":
            own = equations * [term[0][0] == site for term in everyone]
            misfit = own.T - equations.T @ np.linalg.lstsq(equations.T, own.T)[0]
            assert (np.abs(misfit).max(axis=0)[own.any(axis=1)] > 0.01).all(), (site, cell)


STEPS = ["ask"] * 4 + [
    "admit",
    "remove",
    "gaps",
    "gaps",
    "correct",
    "correct",
    "re-export",
    "restart",
    "new study",
    "fewer sites",
]


@pytest.mark.parametrize("examples", [3, *slow([10])])
def test_no_combination_of_totals_isolates_a_site_or_a_few_people(tmp_path_factory, examples):
    @settings(max_examples=examples)
    @given(seed=st.integers(0, 2**32), length=st.integers(15, 30))
    def play(seed, length):
        consortium = Consortium(tmp_path_factory.mktemp("history"), seed)
        for step in ["ask", *consortium.generator.choice(STEPS, length), "ask"]:
            consortium.play(step)
        assert len(consortium.answers) >= 6
        assert_no_one_is_isolated(consortium.answers)

    play()


def test_the_same_history_leaks_without_the_rule(tmp_path):
    consortium = Consortium(tmp_path, 0)
    consortium.federation.agree("abcd", backend="plaintext", columns=COLUMNS, rules=sf.Rules(close_rows="allow"))
    for step in ["ask", "remove", "admit", "correct"] * 3:
        consortium.play(step)
    with pytest.raises(AssertionError):
        assert_no_one_is_isolated(consortium.answers)
