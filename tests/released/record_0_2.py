"""Writes samples-0.2.tar.xz, with the files that release 0.2 (commit 86c14f2) stored.

Later code must open these files, so they are never regenerated. The script is kept to show how they were made. Their
keys protect nothing. With that release installed, it was run as:

    python -m tests.released.record_0_2
"""

import shutil
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import securefed as sf
from securefed import deploy
from tests.released.record import archive, keys_of, record_bare, set_up, small, write_json
from tests.released.scenarios import BACKENDS, COLUMNS, FOUR_SITES, made_up_tables

ARCHIVE = Path(__file__).with_name("samples-0.2.tar.xz")
BOUNDS = {"age": (0, 6), "dose": (0, 8), "bp": (-4, 7)}


class Above(sf.Statistic):
    name = "above"
    encoding = sf.Encoding(bound=1e9, resolution=1)

    limit: float

    @classmethod
    def describe(cls, coverage):
        return "how many patients are older than a limit"

    def shape(self, coverage):
        return 0

    def compute(self, rows):
        return (rows["age"] > self.limit).sum()


def trial_tables(rows=400):
    generator, tables = np.random.default_rng(0), {}
    for site in FOUR_SITES:
        table = {"age": generator.exponential(size=rows), "ward": generator.choice(list("ABC"), rows)}
        table["sex"], table["drug"] = generator.integers(2, size=(2, rows))
        table["dose"] = 0.7 * table["age"] + (table["ward"] == "B") + generator.exponential(size=rows)
        table["bp"] = 0.9 * table["age"] - 0.6 * table["dose"] + table["drug"] + generator.exponential(size=rows)
        table["died"] = (generator.random(rows) < 0.5 - 0.2 * table["drug"]).astype(int)
        table["visits"], table["days"] = generator.poisson(2, rows), generator.integers(1, 365, rows)
        tables[site] = pd.DataFrame(table).round(3)
    return tables


def record_results(target):
    target.mkdir()
    tables, trial, large = made_up_tables(), trial_tables(), trial_tables(5000)
    private = {"privacy": sf.Privacy(8, 1e-6, bounds=BOUNDS), "columns": COLUMNS}
    learned = partial(sf.fed_ece, tables, ["dose", "bp"], ["age", "bp"])
    adjusted = partial(sf.fed_ece, trial, "drug", adjustment_set=["age", "ward"])
    results = {
        **{f"discovery-{method}": sf.fed_ishc(tables, method=method) for method in ("tensor", "entropy", "ishc", "hc")},
        "discovery-trimmed": sf.fed_ishc(trial, columns=COLUMNS, outliers="trim"),
        "discovery-given": sf.fed_ishc(trial, columns=[*COLUMNS, "ward"], given=["ward"]),
        "discovery-private": sf.fed_ishc(large, **private),
        **{f"effects-{method}": learned(method=method) for method in ("score", "pc", "vote")},
        "effects-given-graph": learned(graph=[("age", "dose"), ("age", "bp"), ("dose", "bp")], estimator="local"),
        "effects-linear": adjusted("bp"),
        "effects-subgroups": adjusted("bp", by="sex"),
        "effects-levels": sf.fed_ece(trial, "ward", "dose", adjustment_set=["age"]),
        "effects-logistic": adjusted("died", model="logistic"),
        "effects-one-sum": adjusted("died", model="logistic", one_sum=True),
        "effects-poisson": adjusted("visits", model="poisson", time="days"),
        "effects-cox": adjusted("died", model="cox", time="days"),
        "effects-aipw": adjusted("bp", model="aipw"),
        "effects-private": sf.fed_ece(large, "dose", "bp", adjustment_set=["age"], **private),
        "baseline": sf.fed_describe(trial, by="drug", columns=["age", "sex", "ward"]),
        "baseline-private": sf.fed_describe(large, **private),
        "asked": sf.ask(tables, Above(1.5)),
    }
    with sf.open_session(tables, [Above]) as session:
        shares = [[limit, session.sum(Above(limit)).value / session.rows] for limit in (1, 2)]
        results["session"] = session.result("tails", sf.TableSection(["limit", "share above"], shares))
    for name, result in results.items():
        result.save(target / f"{name}.json")


def record_studies(target):
    target.mkdir()
    parties = [keys_of(site).public for site in FOUR_SITES], keys_of("hub").public
    values = partial(sf.Study, *parties)
    tables = partial(deploy.causal_study, *parties, columns=COLUMNS)
    schema = sf.Schema({"age": sf.Column(unit="years", bounds=(0, 120)), "dose": sf.Column("category", list("ABC"))})
    studies = {
        "values": values(),
        "first-messages": values(messages=1),
        "models": values(backend="secagg", models=True, min_sites=3),
        "private-values": values(privacy=sf.Privacy(1, 1e-6, sensitivity=1, shares=2)),
        "key-holder": values(keys_of("vault", "paillier").public, backend=small("paillier")),
        "tables": tables(),
        "all-methods": tables(methods=["tensor", "entropy", "ishc", "hc", "score", "pc", "vote"]),
        "schema": tables(schema=schema),
        "rules": tables(rules=sf.Rules(min_rows=25, max_row_share=0.8, close_rows="refuse", small_sites="sit-out")),
        "private-tables": tables(privacy=sf.Privacy(4, 1e-6, bounds=BOUNDS)),
    }
    for name, study in studies.items():
        study.save(target / f"{name}.json")
    write_json(target / "expected.json", {name: study.hash.hex() for name, study in studies.items()})


def main():
    if not sf.__version__.startswith("0.2"):
        raise SystemExit(f"this records release 0.2, but {sf.__version__} was imported")
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        root = Path(scratch, "samples")
        root.mkdir()
        record_results(root / "results")
        record_studies(root / "studies")
        for backend in [*BACKENDS, "secagg"]:
            folder = set_up(Path(tempfile.mkdtemp(dir=scratch)), backend, values=True, max_sums=1)
            for payloads in folder.path.glob("*.payloads"):
                shutil.rmtree(payloads)
            record_bare(folder.path, root / "bare" / backend)
        with ARCHIVE.open("xb") as file:
            file.write(archive(root))


if __name__ == "__main__":
    main()
