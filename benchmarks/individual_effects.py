"""Effects on single people in IHDP: securefed beside FedCI and CausalRFF, under three papers' protocols.

    python benchmarks/individual_effects.py --data DIR     # DIR holds ihdp/ihdp_npci_1.csv

The papers of FedCI and CausalRFF use ten replicates of IHDP. Here the first run has the file's outcomes, and each other
run draws new ones from Hill's response surface B. FedECE's protocol shuffles the file's rows instead. Root PEHE is the
root mean square error of the effects on single people. The rivals need PyTorch, from the `bench` extra.
"""

import re
import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from reporting import parser, progress, publish

import securefed as sf

COVARIATES = [f"x{number}" for number in range(1, 26)]
MEASURES = ["root PEHE", "error of the average"]
# Each of securefed's rows: whether it leaves out the covariates that a refusal names, and its options.
OURS = {
    "securefed, all covariates": (False, {}),
    "securefed, fewer covariates": (True, {}),
    "securefed, fewer covariates, rules relaxed": (True, {"min_differing": 1, "max_release_ratio": None}),
    "securefed, fewer covariates, blurred": (True, {"blur": True}),
}


class Case(NamedTuple):
    """The sites' training and test tables, and the true effect on each test row. The two lists may be one."""

    training: list[pd.DataFrame]
    test: list[pd.DataFrame]
    truth: np.ndarray


class Protocol(NamedTuple):
    case: Callable[[pd.DataFrame, int], Case]
    rivals: tuple[str, ...]
    quoted: dict[str, tuple[float, float]]


def replicate(table, run):
    """Return the table itself for run 0, and otherwise its people with new outcomes from response surface B."""
    if run == 0:
        return table
    generator, covariates, is_treated = np.random.default_rng(run), table[COVARIATES], table["treatment"] == 1
    slopes = generator.choice([0, 0.1, 0.2, 0.3, 0.4], len(COVARIATES), p=[0.6, 0.1, 0.1, 0.1, 0.1])
    untreated, treated = np.exp((covariates + 0.5) @ slopes), covariates @ slopes
    # As in the file, the mean effect on the treated is 4.
    treated += 4 - (treated - untreated)[is_treated].mean()
    return table.assign(
        mu0=untreated,
        mu1=treated,
        y_factual=treated.where(is_treated, untreated) + generator.normal(size=len(table)),
        y_cfactual=untreated.where(is_treated, treated) + generator.normal(size=len(table)),
    )


def consecutive_sites(table, training_rows, test_rows):
    sites = [table.iloc[rows] for rows in np.array_split(np.arange(len(table)), 3)]
    return [site[:training_rows] for site in sites], [site[training_rows : training_rows + test_rows] for site in sites]


def fed_ci_case(table, run):
    """The truth is the difference between the two noisy outcomes."""
    training, test = consecutive_sites(replicate(table, run), 83, 83)
    tested = pd.concat(test)
    truth = (tested["y_factual"] - tested["y_cfactual"]) * (2 * tested["treatment"] - 1)
    return Case(training, test, truth.to_numpy())


def causal_rff_case(table, run):
    """Only the first site is scored."""
    training, (first, *others) = consecutive_sites(replicate(table, run), 50, 100)
    return Case(training, [first, *(site[:0] for site in others)], (first["mu1"] - first["mu0"]).to_numpy())


def fed_ece_case(table, run):
    """Five sites train on all the rows, dealt out as in effects.py, and the same rows are scored."""
    shuffled = table.sample(frac=1, random_state=run)
    sites = [shuffled.iloc[site::5] for site in range(5)]
    return Case(sites, sites, np.concatenate([site["mu1"] - site["mu0"] for site in sites]))


PROTOCOLS = {
    "FedCI": Protocol(fed_ci_case, ("FedCI",), {"FedCI": (2.49, 0.64)}),
    "CausalRFF": Protocol(causal_rff_case, ("CausalRFF",), {"CausalRFF": (1.2, 0.5)}),
    "FedECE": Protocol(
        fed_ece_case, ("FedCI", "CausalRFF"), {"FedCI": (np.nan, 0.4249), "CausalRFF": (np.nan, 0.4275)}
    ),
}


def arrays(site):
    covariates = site[COVARIATES].assign(x14=site["x14"] - 1)  # this flag is coded 1 and 2
    return covariates.to_numpy(float), site["treatment"].to_numpy(), site["y_factual"].to_numpy()


def rival(name, case, run, steps):
    """Return a rival's effect on each test row. With `steps` None, it takes its usual number."""
    import causal_rff
    import fed_ci

    training = [arrays(site) for site in case.training]
    if name == "CausalRFF":
        test = [arrays(site)[0] for site in case.test]
        return np.concatenate(causal_rff.causal_rff(training, test, run, steps or causal_rff.STEPS))
    test = [None if case.test is case.training else arrays(site) for site in case.test]
    return np.concatenate(fed_ci.fed_ci(training, test, run, steps or fed_ci.STEPS))


def ours(case, may_leave_out, options):
    """Return AIPW's effect on each test row, and the covariates used. Raise the refusal that cannot be met."""
    covariates = COVARIATES
    while True:
        sites = [site[["treatment", "y_factual", *covariates]] for site in case.training]
        try:
            result = sf.fed_ece(
                sites, "treatment", "y_factual", "plaintext", model="aipw", adjustment_set=covariates, **options
            )
        except sf.InputError as refusal:
            named = re.findall(r"'(x\d+)'", str(refusal))
            # The rule of released numbers lists all the columns, and blames none of them.
            if not may_leave_out or not named or refusal.code == "too-much":
                raise
            covariates = [name for name in covariates if name not in named]
        else:
            return result.individual_effects(pd.concat(case.test)[covariates]).to_numpy(), covariates


def errors(effects, truth):
    return {
        "root PEHE": np.sqrt(np.mean((effects - truth) ** 2)),
        "error of the average": abs(np.mean(effects - truth)),
    }


def measure(method, case, run, steps):
    start, used = time.process_time(), COVARIATES
    if method in OURS:
        try:
            effects, used = ours(case, *OURS[method])
        except sf.InputError as refusal:
            return {"answered": 0, "refusal": str(refusal)}
    elif method == "difference in means":
        means = pd.concat(case.training).groupby("treatment")["y_factual"].mean()
        effects, used = means[1] - means[0], []
    else:
        effects = rival(method, case, run, steps)
    return {"answered": 1, **errors(effects, case.truth), "covariates": len(used), "CPU s": time.process_time() - start}


def summary(records, quoted):
    methods = records.reindex(columns=["method", "answered", *MEASURES, "covariates", "CPU s"]).groupby(
        "method", sort=False
    )
    table = methods[["answered"]].sum().astype(object)
    for name, statistic in product(MEASURES, ("mean", "sem", "median")):
        table[f"{name}, {statistic}"] = methods[name].agg(statistic)
    table[["covariates", "CPU s"]] = methods[["covariates", "CPU s"]].mean()
    for method, figures in quoted.items():
        table.loc[f"{method}, quoted", [f"{name}, mean" for name in MEASURES]] = figures
    return table


def main():
    options = parser(__doc__, PROTOCOLS)
    options.add_argument("--data", type=Path, required=True, help="the folder that holds ihdp/")
    options.add_argument("--runs", type=int, default=10, help="of each protocol")
    options.add_argument("--steps", type=int, help="of each rival's training, instead of its usual number")
    options.add_argument("--no-rivals", action="store_true", help="leave out FedCI and CausalRFF, which are slow")
    asked = options.parse_args()
    if asked.quick:
        asked.runs, asked.steps = 2, asked.steps or 100
    if not asked.no_rivals and not find_spec("torch"):
        print("PyTorch is not installed, so FedCI and CausalRFF are skipped")
        asked.no_rivals = True
    table = pd.read_csv(asked.data / "ihdp" / "ihdp_npci_1.csv")
    for name in asked.only:
        protocol, records = PROTOCOLS[name], []
        methods = [*OURS, "difference in means", *(() if asked.no_rivals else protocol.rivals)]
        for run, method in progress(product(range(asked.runs), methods), f"{name}'s protocol"):
            measured = measure(method, protocol.case(table, run), run, asked.steps)
            records.append({"run": run, "method": method, **measured})
        publish(asked.out, f"individual-effects-{name}", summary(pd.DataFrame(records), protocol.quoted), records)
        for method, refusal in dict.fromkeys((row["method"], row["refusal"]) for row in records if "refusal" in row):
            print(f"\nRefused for {method}: {refusal}")


if __name__ == "__main__":
    main()
