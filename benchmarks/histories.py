"""How much of one person's row a coordinator learns from ordinary histories of questions, blurred and exact.

    python benchmarks/histories.py --quick
    python benchmarks/histories.py --runs 200

Each history makes two sets of releases differ by one person. The attack subtracts them: baseline tables, covariances,
cumulants and corrected effects. It knows the population, how the person's row differs between the two sets, and the
size of the noise. It weighs 20,000 candidates, the person among them, by how well they explain all the differences,
and guesses their weighted mean. The score is the share of the variance of the person's row that this guess explains.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations, combinations_with_replacement, product

import numpy as np
import pandas as pd
from deployed import Deployed
from reporting import parser, progress, publish

import securefed as sf

MEASURED = ["age", "weight", "dose", "bp", "glucose", "crp"]
ROW = [*MEASURED, "smoker"]
SIZES = (410, 733, 257)
CANDIDATES = 20_000


def people(generator, rows):
    """Every measurement has a mean of 0 and a variance of 1. Half of the noise is skewed."""
    noise = np.column_stack([generator.normal(size=(rows, 3)), generator.exponential(size=(rows, 3)) - 1])
    mixing = np.eye(6) + 0.4 * np.eye(6, k=-1) + 0.3 * np.eye(6, k=-3)
    table = pd.DataFrame(noise[:, [0, 3, 1, 4, 2, 5]] @ mixing.T / np.linalg.norm(mixing, axis=1), columns=MEASURED)
    shares = {"smoker": 0.3, "drug": 0.5, "died": 0.02}
    return table.assign(**{name: 1.0 * (generator.random(rows) < share) for name, share in shares.items()})


POPULATION = people(np.random.default_rng(0), 200_000)
MEANS = POPULATION.mean()
CENTRED = POPULATION - MEANS
# The treatment that was received is known to be nearly the assigned one.
POPULATION["received"], CENTRED["received"], MEANS["received"] = POPULATION["drug"], CENTRED["drug"], MEANS["drug"]


@cache
def moment(*names):
    return float(CENTRED[list(names)].prod(axis=1).mean())


# ---- What one person adds to each kind of release. A release is named by a tuple, which starts with its kind.


def part_of(release, rows):
    kind, *names = release

    def times(chosen):
        return np.prod([rows[name].to_numpy() - MEANS[name] for name in chosen], axis=0)

    if kind == "arm":
        by, arm, *names = names
        return (rows[by].to_numpy() == arm) * times(names)
    if kind == "effect":
        treatment, outcome, *others = names
        return times_weights(rows, residual(treatment, *others)) * times_weights(
            rows, residual(outcome, treatment, *others)
        )
    part = times(names)
    if kind == "cumulant":  # its influence function
        places = range(len(names))
        for size in range(2, len(names)):
            for chosen in combinations(places, size):
                rest = [names[at] for at in places if at not in chosen]
                part = part - moment(*(names[at] for at in chosen)) * (
                    times(rest) - (len(rest) > 1) * moment(*rest) / 2
                )
    return part


@cache
def residual(name, *others):
    slopes = np.linalg.lstsq(CENTRED[list(others)], CENTRED[name])[0] if others else []
    return pd.Series([1, *np.negative(slopes)], [name, *others])


def times_weights(rows, weights):
    return (rows[weights.index] - MEANS[weights.index]).to_numpy() @ weights.to_numpy()


# ---- The questions. Each yields releases with their values, as the coordinator can work them out from its totals.


def baseline(deployed, by):
    deployed.run(sf.fed_describe, by, columns=ROW)
    for statistic, params, totals in deployed.seen:
        if statistic == "baseline means":
            for (name, by_arm), arm in product(zip(params["by_arm"], totals["by arm"], strict=True), (0, 1)):
                weights, values, squares, _ = by_arm[arm]
                yield ("arm", by, arm, name), values - MEANS[name] * weights
                yield ("arm", by, arm, name, name), squares - 2 * MEANS[name] * values + MEANS[name] ** 2 * weights
        if statistic == "baseline counts":
            place = [name for name in params["securefed.columns"] if name != by].index("smoker")
            for arm, counts in enumerate(totals["columns"][place]["levels"].T):
                yield ("arm", by, arm, "smoker"), counts @ ([0, 1] - MEANS["smoker"])


def effect(deployed, treatment, outcome, *others):
    """Pooled, since that also shows the coordinator the means."""
    result = deployed.run(sf.fed_ece, treatment, outcome, adjustment_set=list(others), center="pooled")
    totals = {statistic: (params, value) for statistic, params, value in deployed.seen}
    params, scatter = totals["scatter"]
    names, units = params["securefed.columns"], 2.0 ** np.array(params["exponents"])
    shifts = np.array(params["centre"]) - MEANS.reindex(names, fill_value=0).to_numpy()
    for name, shift in zip(names, shifts, strict=True):
        yield ("product", name), result.rows * shift
    for (a, b), value in zip(combinations_with_replacement(range(len(names)), 2), scatter["products"], strict=True):
        yield (
            ("product", *sorted([names[a], names[b]])),
            value * units[a] * units[b] + result.rows * shifts[a] * shifts[b],
        )
    known = [name for name in others if name in MEANS]
    spread = times_weights(POPULATION[:20_000], residual(treatment, *known)).var()
    yield ("effect", treatment, outcome, *known), result.effects["effect"][0] * sum(SIZES) * spread


def discovery(deployed, outliers="keep"):
    deployed.run(sf.fed_ishc, method="tensor", columns=MEASURED, outliers=outliers)
    for _, params, totals in (seen for seen in deployed.seen if seen.statistic == "cumulants"):
        names, units = params["securefed.columns"], 2.0 ** np.array(params["exponents"])
        for order, extent in ((2, "full"), (3, params["third"]), (4, params["fourth"])):
            cells = combinations_with_replacement(range(len(names)), order) if extent == "full" else ()
            for cell, value in zip(cells, totals[f"order {order}"], strict=False):
                yield ("cumulant", *sorted(names[at] for at in cell)), value * units[list(cell)].prod()


def routine(deployed, by="drug"):
    yield baseline(deployed, by)
    yield effect(deployed, by, "bp", *(name for name in ROW if name != "bp"))
    yield discovery(deployed)


def related(count):
    """The same questions in every run: effects among the columns, each with some of the others adjusted for."""
    generator, questions = np.random.default_rng(1), {}
    while len(questions) < count:
        treatment, outcome, *others = generator.permutation(ROW)[: generator.integers(2, len(ROW) + 1)].tolist()
        questions[treatment, outcome, *sorted(others)] = None
    return list(questions)


def many(deployed):
    yield from (baseline(deployed, by) for by in ("drug", "died"))
    yield from (effect(deployed, *question) for question in related(47))
    yield discovery(deployed)


def answers(questions):
    """Average what several questions say of the same release. A question that is refused says nothing."""
    values = defaultdict(list)
    for question in questions:
        with suppress(sf.InputError, sf.RefusalError):
            for release, value in question:
                values[release].append(value)
    return {release: np.mean(own) for release, own in values.items()}


def subtracted(after, before):
    return {release: after[release] - before[release] for release in after if release in before}


# ---- The histories. Each returns the differences, and the person as they are after the change.


@dataclass
class History:
    play: object
    options: dict = field(default_factory=dict)
    before: object = None
    """Turns candidates' rows into what they were before the change. None if the person was absent."""
    given: tuple = ()
    """The columns that the attack is told, and that do not count."""
    is_long: bool = False


def sites_of(generator, sizes=SIZES):
    return [people(generator, rows) for rows in sizes]


def new_patient(generator, rules, questions=routine, sizes=SIZES, restored=()):
    deployed, person = Deployed(sites_of(generator, sizes), rules=rules), people(generator, 1)
    before = answers(questions(deployed))
    for name in restored:
        deployed.restore(name)
    deployed.tables["site1"] = pd.concat([deployed.tables["site1"], person], ignore_index=True)
    return subtracted(answers(questions(deployed)), before), person


def changed(generator, rules, column, to, by="drug"):
    """`to` takes a row, and returns its earlier and later value in the column."""
    tables = sites_of(generator)
    earlier, later = to(tables[1].loc[0])
    tables[1].loc[0, column] = earlier
    deployed = Deployed(tables, rules=rules)
    before = answers(routine(deployed, by))
    deployed.tables["site1"] = table = tables[1].copy()
    table.loc[0, column] = later
    return subtracted(answers(routine(deployed, by)), before), table[:1]


def crossover(generator, rules):
    tables = sites_of(generator)
    tables[1].loc[0, "drug"] = 1
    tables = [table.assign(received=table["drug"]) for table in tables]
    tables[1].loc[0, "received"] = 0
    deployed = Deployed(tables, rules=rules)
    assigned, received = (answers(routine(deployed, by)) for by in ("drug", "received"))

    def as_drug(release):
        kind, *names = ("drug" if name == "received" else name for name in release)
        return kind, *(sorted(names) if kind == "product" else names)

    received = {as_drug(release): value for release, value in received.items() if "received" in release}
    return subtracted(received, assigned), tables[1][:1].assign(drug=0.0)


def outlier(generator, rules, size, highest_order):
    """Totals with and without the only outlier. The stages of `method="auto"` share only those of order 2."""
    tables = sites_of(generator)
    precision = np.linalg.inv(POPULATION[MEASURED].cov())
    tables = [table[(table[MEASURED] @ precision * table[MEASURED].to_numpy()).sum(axis=1) < 25] for table in tables]
    person = people(generator, 1).assign(weight=float(size))
    tables[1] = pd.concat([tables[1], person], ignore_index=True)
    deployed = Deployed(tables, rules=rules)
    differences = subtracted(*(answers([discovery(deployed, outliers)]) for outliers in ("keep", "trim")))
    return {release: value for release, value in differences.items() if len(release[1:]) <= highest_order}, person


def missing_values(generator, rules, labs):
    """Each of the `labs` columns is missing for one person. The attack is on the person who lacks the first."""
    names = [f"lab{number}" for number in range(labs)]
    tables = [
        table.assign(**{name: generator.normal(size=len(table)) for name in names}) for table in sites_of(generator)
    ]
    for row, name in enumerate(names):
        tables[1].loc[row, name] = np.nan
    deployed, others = Deployed(tables, rules=rules), [name for name in ROW if name != "bp"]
    choices = np.array(list(product((0, 1), repeat=labs)))
    choices = choices[np.sort(np.random.default_rng(1).permutation(len(choices))[:50])]
    found = pd.DataFrame(
        answers([effect(deployed, "drug", "bp", *others, *np.compress(chosen, names).tolist())]) for chosen in choices
    )
    is_answered = found.notna().any(axis=1).to_numpy()
    found = found[is_answered].dropna(axis=1)
    found = found[[release for release in found if not set(release) & set(names)]]
    # Least squares separates the people who are dropped by each column.
    dropped = np.linalg.lstsq(np.column_stack([np.ones(len(choices)), choices])[is_answered], found)[0][1]
    return dict(zip(found.columns, -dropped, strict=True)), tables[1][:1]


class Filtered:
    """A deployment whose every analysis has one filter."""

    def __init__(self, deployed, where):
        self.deployed, self.where = deployed, where

    def run(self, *arguments, **options):
        return self.deployed.run(*arguments, where=self.where, **options)

    @property
    def seen(self):
        return self.deployed.seen


def filters(generator, rules, pairs):
    """The person is at the threshold of each of several scores, so each pair of filters differs by that person."""
    names = [f"score{number}" for number in range(pairs)]
    tables = [table.assign(**{name: generator.random(len(table)) for name in names}) for table in sites_of(generator)]
    tables[1].loc[0, names] = 0.9
    deployed = Deployed(tables, rules=rules)
    found = [
        subtracted(*(answers(routine(Filtered(deployed, f"{name} {sign} 0.9"))) for sign in ("<=", "<")))
        for name in names
    ]
    return pd.DataFrame(found).mean().to_dict(), tables[1][:1]


def correction(size):
    return History(
        changed,
        {"column": "weight", "to": lambda row: (row["weight"] + size, row["weight"])},
        lambda rows: rows.assign(weight=rows["weight"] + size),
        ("weight",),
    )


EVERYONE = ("site0", "site1", "site2", "hub")
HISTORIES = {
    "one missing value": History(missing_values, {"labs": 1}),
    "six missing values, 50 questions": History(missing_values, {"labs": 6}, is_long=True),
    "one new patient": History(new_patient),
    "one new patient, 14 sites": History(new_patient, {"sizes": [100] * 14}),
    "one new patient, that site's ledger restored": History(new_patient, {"restored": ["site1"]}),
    "one new patient, all ledgers restored": History(new_patient, {"restored": EVERYONE}),
    "one new patient, 50 questions on each side": History(new_patient, {"questions": many}, is_long=True),
    "follow-up with one death, among about 28": History(
        changed, {"column": "died", "to": lambda row: (0, 1), "by": "died"}, lambda rows: rows.assign(died=0.0)
    ),
    "two filters": History(filters, {"pairs": 1}),
    "ten pairs of filters": History(filters, {"pairs": 10}, is_long=True),
    "one crossover": History(crossover, before=lambda rows: rows.assign(drug=1.0)),
    **{f"a correction of {size} SD": correction(size) for size in (3, 6, 7)},
    **{f"a far value of {size} SD is corrected": correction(size) for size in (9, 15, 25)},
    **{
        f"an outlier of {size} SD is set aside, {releases}": History(
            outlier, {"size": size, "highest_order": order}, given=("weight",)
        )
        for size in (7, 15)
        for releases, order in (("covariances", 2), ("all cumulants", 4))
    },
}


# ---- The attack


def explained(history, runs):
    """Return the share of the variance of the people's rows that the guesses explain."""
    candidates = people(np.random.default_rng(2), CANDIDATES)
    for column in ("died", "drug") if history.before else history.given:
        if all(len({*person[column]} | {*runs[0][1][column]}) == 1 for _, person in runs):
            candidates[column] = runs[0][1][column].iloc[0]  # the history itself gives it away
    candidates = pd.concat([candidates, *(person[candidates.columns] for _, person in runs)], ignore_index=True)
    earlier = history.before(candidates) if history.before else None

    @cache
    def change_in(release):
        return part_of(release, candidates) - (0 if earlier is None else part_of(release, earlier))

    log_likelihoods = np.zeros((len(runs), len(candidates)))
    for releases, members in blocks_of(runs).items():
        parts = np.column_stack([change_in(release) for release in releases])
        observed = np.array([[runs[run][0][release] for release in releases] for run in members])
        # The noise is a sum over people, and so has the shape of what people add.
        shape = np.cov([part_of(release, POPULATION[:20_000]) for release in releases]).reshape(len(releases), -1)
        whitening = whitening_for(observed - parts[CANDIDATES + np.array(members)], shape)
        parts, observed = parts @ whitening, observed @ whitening
        log_likelihoods[members] += observed @ parts.T - np.square(parts).sum(axis=1) / 2
    log_likelihoods[:, CANDIDATES:][~np.eye(len(runs), dtype=bool)] = -np.inf
    weights = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True))
    scored = [name for name in ROW if name not in history.given]
    values = ((candidates[scored] - MEANS[scored]) / POPULATION[scored].std()).to_numpy()
    guesses, truths = weights @ values / weights.sum(axis=1, keepdims=True), values[CANDIDATES:]
    # With the best scale, so that an attack which is merely too sure of itself does not look weak.
    return max((guesses * truths).sum(), 0) ** 2 / max(np.square(guesses).sum(), 1e-12) / np.square(truths).sum()


def blocks_of(runs):
    """Group the releases by kind, and list the runs that have each group. Refusals make those differ."""
    blocks = defaultdict(list)
    for run, (differences, _) in enumerate(runs):
        by_kind = defaultdict(list)
        for release in sorted(differences, key=str):
            by_kind[release[:2] if release[0] == "arm" else release[0]].append(release)
        for releases in by_kind.values():
            blocks[tuple(releases)].append(run)
    return blocks


def whitening_for(noise, shape):
    """Fit the noise's covariance as a multiple of `shape` with a ridge, by maximum likelihood."""
    spread = np.sqrt(np.maximum(shape.diagonal(), 1e-12))
    sizes, axes = np.linalg.eigh(shape / np.outer(spread, spread))
    squares = np.square(noise / spread @ axes).mean(axis=0)
    fits = []
    for ridge in 10.0 ** np.arange(-4, 2.5, 0.5):
        variances = np.maximum(sizes, 0) + ridge
        variances *= max((squares / variances).mean(), 1e-12)
        fits.append((np.log(variances).sum(), variances))
    return axes / np.sqrt(min(fits, key=lambda fit: fit[0])[1]) / spread[:, None]


def measure(name, blur, runs):
    history, rules = HISTORIES[name], sf.Rules(blur=blur)
    runs = runs if blur else max(runs // 5, 4)
    runs = max(runs // 3, 2) if history.is_long else runs
    played = [history.play(np.random.default_rng(run), rules, **history.options) for run in progress(range(runs), name)]
    return {"history": name, "level": "blurred" if blur else "exact", "runs": runs, "R²": explained(history, played)}


def main():
    options = parser(__doc__, HISTORIES)
    options.add_argument("--runs", type=int, default=200, help="blurred; a fifth as many exact, a third of the long")
    asked = options.parse_args()
    names = [name for name in asked.only if not (asked.quick and HISTORIES[name].is_long)]
    records = [measure(name, blur, 3 if asked.quick else asked.runs) for name in names for blur in (False, True)]
    publish(asked.out, "histories", pd.DataFrame(records).pivot_table("R²", "history", "level", sort=False), records, 2)


if __name__ == "__main__":
    main()
