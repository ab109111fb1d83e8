"""What each backend costs, beside other libraries and beside its own floor. Every timed result is checked.

    python benchmarks/protocols.py --quick     # about two minutes
    python benchmarks/protocols.py

Times are the CPU time of all parties together on one thread, with keys already made. Only the part `cores` reports
wall time, with every library's default threads. The peers need the `bench` extra.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
from reporting import parser, plot, progress, publish

BACKENDS = ["plaintext", "masking", "secagg", "shamir", "ckks", "paillier"]
ROUGH_NANOSECONDS = {"plaintext": 30, "masking": 40, "secagg": 50, "shamir": 200, "ckks": 650, "paillier": 45_000}
# A shared machine's speed drifts, so cases that are compared take turns, and each pass gives a ratio of its own.
PASSES = 3
# Threads that wait for each other use CPU time, for us and the peers alike.
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "SECUREFED_THREADS": "1"}


def measure(case, budget=None, variables=ONE_THREAD):
    """`budget` is the seconds to spend on repeats, if not the usual. `variables` are added to the environment."""
    environment = os.environ | variables
    asked = case if budget is None else case | {"budget": budget}
    command = [sys.executable, Path(__file__).with_name("measure.py"), json.dumps(asked)]
    ran = subprocess.run(command, capture_output=True, text=True, env=environment)
    if ran.returncode:
        sys.exit(f"{case} failed:\n{ran.stderr}")
    return json.loads(ran.stdout.splitlines()[-1])


def ours(backend, values, **more):
    return {"kind": "sum", "backend": backend, "values": values, **more}


def whole(backend, sites, values, **more):
    return {"kind": "whole", "backend": backend, "sites": sites, "values": values, **more}


def peer(name, values):
    return {"kind": "peer", "name": name, "values": values}


def causal(method, sites, rows, variables):
    return {"kind": "causal", "method": method, "sites": sites, "rows": rows, "variables": variables}


def sweep(asked):
    """Vary one thing at a time, from 10 sites with 10,000 narrow values."""
    usual = {"sites": 10, "values": 10_000, "width": "narrow", "dropouts": 0}
    changes = [{"values": 10**power} for power in ((2, 4, 6) if asked.quick else range(2, 7))]
    changes += [{"sites": sites} for sites in ((3, 30) if asked.quick else (3, 30, 100))]
    changes += [{"width": width} for width in (("default",) if asked.quick else ("default", "wide"))]
    cases = [{"backend": backend, **usual, **change} for backend in BACKENDS for change in changes]
    cases += [{"backend": "shamir", **usual, "dropouts": dropouts} for dropouts in (2, 4)]
    records = []
    for case in progress(cases, "sweep"):
        factor = {"narrow": 1, "default": 2, "wide": 5}[case["width"]] * (
            case["sites"] / 10 if case["backend"] == "shamir" else 1
        )
        guess = ROUGH_NANOSECONDS[case["backend"]] * 1e-9 * case["sites"] * case["values"] * factor
        too_long = guess > (7 if asked.quick else 40)
        records.append(
            case
            | (
                {"note": f"skipped: about {guess:.0f} s"}
                if too_long
                else measure({"kind": "sum", **case}, asked.budget)
            )
        )
    frame = pd.DataFrame(records).astype({"rounds": "Int64"})
    publish(asked.out, "protocols-sweep", frame.set_index(["backend", *usual]), frame)
    plain = frame[(frame["width"] == "narrow") & (frame["dropouts"] == 0)]
    panels = {
        "10 sites": plain[plain["sites"] == 10].pivot_table("CPU s", "values", "backend"),
        "10,000 values": plain[plain["values"] == 10_000].pivot_table("CPU s", "sites", "backend"),
    }
    plot(asked.out, "protocols-sweep", panels, "CPU seconds, all parties", log=True)


def against_peers(asked):
    """The two slowest peers get fewer values, since their cost per value is constant. Quick mode shrinks the rest."""
    less = 10 if asked.quick else 1
    contests = {
        "shamir": {
            "securefed": ours("shamir", 10**5 // less),
            "securefed, packing=3": ours("shamir", 10**5 // less, packing=3),
            "MPyC thresha": peer("mpyc", 10**5 // less),
            "floor": peer("shamir_floor", 10**5 // less),
        },
        "shamir, 100 values": {"securefed": ours("shamir", 100), "MPyC thresha": peer("mpyc", 100)},
        "paillier": {
            "securefed": ours("paillier", 10**4 // less),
            "phe with gmpy2": peer("phe", 40 // less),
            "HEU ZPaillier": peer("heu", 1000 // less),
            "floor": peer("paillier_floor", 10**4 // less),
        },
        "ckks": {
            "securefed": ours("ckks", 10**5 // less),
            "TenSEAL, tutorial": peer("tenseal", 10**5 // less),
            "TenSEAL, NVFlare": peer("nvflare", 10**5 // less),
            "floor": peer("ckks_floor", 10**5 // less),
        },
        "secagg": {
            "securefed": ours("secagg", 10**6 // less),
            "securefed, masking": ours("masking", 10**6 // less),
            "Flower SecAgg+": peer("secagg", 10**6 // less),
            "floor": peer("masking_floor", 10**6 // less),
        },
        "fed_ishc": {"securefed": causal("auto", 6, 1000, 20), "DirectLiNGAM": causal("lingam", 6, 1000, 20)},
        "fed_ece, pc": {
            "securefed": causal("pc", 5, 1000, 100),
            "causal-learn": causal("causal-learn pc", 5, 1000, 100),
        },
    }
    cases = [(contest, who, case) for contest, entries in contests.items() for who, case in entries.items()]
    turns = [(number, *case) for number in range(1 if asked.quick else PASSES) for case in cases]
    frame = pd.DataFrame(
        {"pass": number, "contest": contest, "who": who, "values": case.get("values"), **measure(case, asked.budget)}
        for number, contest, who, case in progress(turns, "peers")
    )
    cost = frame["ns per value per site"].fillna(frame["CPU s"])
    frame["times ours"] = cost / cost.groupby([frame["pass"], frame["contest"]]).transform("first")
    passes = frame.groupby(["contest", "who"], sort=False)
    table = passes.median(numeric_only=True).assign(
        least=passes["times ours"].min(), most=passes["times ours"].max(), note=passes.first().get("note")
    )
    table["values"] = table["values"].astype("Int64")
    shown = ["values", "CPU s", "ns per value per site", "times ours", "least", "most", "bytes per value per site"]
    publish(asked.out, "protocols-peers", table.filter([*shown, "error", "note"]).dropna(axis=1, how="all"), frame)


def on_all_cores(asked):
    """Compare wall times with one thread, with the peers, and with the version of securefed in `--earlier`."""
    less = 10 if asked.quick else 1
    contests = {
        "secagg, 1e6, narrow": ("secagg", 10**6 // less, "narrow", False, {"Flower SecAgg+": "secagg"}),
        "shamir, 1e6, default": ("shamir", 10**6 // less, "default", False, {}),
        "secure_sum, 1e6, default": ("shamir", 10**6 // less, "default", True, {}),
        "shamir, 1e5, narrow": ("shamir", 10**5 // less, "narrow", False, {"MPyC thresha": "mpyc"}),
    }
    turns = []
    for contest, (backend, values, width, in_one_call, rivals) in contests.items():
        case = {"kind": "cores", "backend": backend, "values": values, "width": width, "in_one_call": in_one_call}
        turns += [(contest, "securefed", case, {}), (contest, "one thread", case | {"threads": 1}, {})]
        if asked.earlier:
            turns.append((contest, "earlier version", case, {"PYTHONPATH": str(asked.earlier)}))
        turns += [(contest, who, peer(name, values), {}) for who, name in rivals.items()]
    passes = [(number, *turn) for number in range(1 if asked.quick else PASSES) for turn in turns]
    frame = pd.DataFrame(
        {"pass": number, "contest": contest, "who": who, **measure(case, asked.budget, variables)}
        for number, contest, who, case, variables in progress(passes, "cores")
    )
    frame["times ours"] = frame["wall s"] / frame.groupby(["pass", "contest"])["wall s"].transform("first")
    cases = frame.groupby(["contest", "who"], sort=False)
    table = cases[["wall s", "CPU s", "times ours"]].median()
    table = table.assign(least=cases["times ours"].min(), most=cases["times ours"].max())
    publish(asked.out, "protocols-cores", table, frame)


def many_sites(asked):
    """Sums over 100 and 1,000 sites, and of a whole model."""
    if asked.quick:
        print("\nsites is skipped in quick mode")
        return
    cases = {
        "masking, 100 × 1e3": whole("masking", 100, 1000),
        "shamir, 100 × 3": whole("shamir", 100, 3),
        "secagg, 100 × 1e3, 10% absent": whole("secagg", 100, 1000, absent=10),
        "secagg, 1,000 × 1e3, 10% absent": whole("secagg", 1000, 1000, absent=100),
        "for_models, 10 × 11e6": {"kind": "model", "for_models": True},
    }
    records = [{"case": name, "CPU s": measure(cases[name])["CPU s"]} for name in progress([*cases] * PASSES, "sites")]
    table = pd.DataFrame(records).groupby("case", sort=False)["CPU s"].agg(["median", "min", "max"])
    publish(asked.out, "protocols-sites", table, records, 2)


def with_dropouts(asked):
    """What it costs to allow dropouts, and to have them."""
    if asked.quick:
        print("\ndropouts is skipped in quick mode")
        return
    cases = [whole(name, 10, values) for name in BACKENDS[1:5] for values in (100, 10**5)]
    cases += [whole("paillier", 10, 1000), whole("ckks", 100, 1000)]
    for sites, values in (10, 100), (10, 10**5), (100, 1000), (100, 10**5), (1000, 1000):
        least = sites * 8 // 10 if sites == 10 else sites * 9 // 10
        for name in ("secagg", "shamir") if sites == 10 else ("secagg",):
            cases += [whole(name, sites, values)] if sites > 10 else []
            cases += [whole(name, sites, values, min_sites=least)]
            cases += [
                whole(name, sites, values, min_sites=least, absent=(sites - least) // 2, leaving=(sites - least) // 2)
            ]
    records = []
    for case in progress(cases * PASSES, "dropouts"):
        measured = measure(case, 1.5)
        usual = {"min_sites": case["sites"], "absent": 0, "leaving": 0}
        records.append(usual | case | {"CPU ms": 1000 * measured["CPU s"], "trips": measured["trips"]})
    groups = pd.DataFrame(records).groupby(["backend", "sites", "values", "min_sites", "absent", "leaving"], sort=False)
    publish(asked.out, "protocols-dropouts", groups.agg({"trips": "max", "CPU ms": "median"}), records, 2)


def at_scale(asked):
    cases = {
        "shamir, 100 sites × 1e5 values": ours("shamir", 10**5, sites=100),
        "masking, 10 sites × 1e7 values": ours("masking", 10**7),
        "secagg, 4 sites × 125e6 float32 values": {
            "kind": "long",
            "backend": "secagg",
            "sites": 4,
            "values": 125 * 10**6,
        },
        "discovery, 100 columns, 5 × 2,000 rows": causal("tensor", 5, 2000, 100),
        "discovery, 20 columns, 5 × 1e6 rows": causal("tensor", 5, 10**6, 20),
    }
    if asked.quick:
        print("\nscale is skipped in quick mode")
        return
    frame = pd.DataFrame({"case": name, **measure(cases[name])} for name in progress(cases, "scale"))
    publish(asked.out, "protocols-scale", frame.set_index("case")[["CPU s", "peak MB"]], frame)


def growth(asked):
    """Compare medians: the least of many short runs would catch a quiet moment that no long run gets."""
    pairs = {
        f"{backend}, 1e{power} to 1e{power + 1} values": [ours(backend, 10**power), ours(backend, 10 ** (power + 1))]
        for backend, power in {"plaintext": 6, "secagg": 6, "shamir": 5, "ckks": 5, "paillier": 3}.items()
    }
    pairs["discovery, 5 × 1e5 to 5 × 1e6 rows"] = [causal("tensor", 5, rows, 20) for rows in (10**5, 10**6)]
    if asked.quick:
        print("\ngrowth is skipped in quick mode")
        return
    records = []
    for name in progress([*pairs] * PASSES, "growth"):
        small, large = (measure(case, budget=6) for case in pairs[name])
        ratios = {"time": large["median CPU s"] / small["median CPU s"], "memory": large["peak MB"] / small["peak MB"]}
        records.append({"case": name, **ratios})
    table = pd.DataFrame(records).groupby("case", sort=False).agg({"time": ["median", "min", "max"], "memory": "max"})
    publish(asked.out, "protocols-growth", table, records, digits=1)


def imports(asked):
    floor = "numpy, cryptography.hazmat.primitives.hpke, cryptography.hazmat.primitives.ciphers"
    script = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"
    records = [
        {
            "import": name,
            "ms": 1000
            * min(float(subprocess.check_output([sys.executable, "-c", script.format(modules)])) for _ in range(10)),
        }
        for name, modules in {
            "securefed": "securefed",
            "all that secure_sum loads": "securefed.aggregator.summing",
            "numpy and cryptography": "numpy, cryptography",
            "with its ciphers": floor,
        }.items()
    ]
    publish(asked.out, "protocols-import", pd.DataFrame(records).set_index("import"), records)


PARTS = {
    "sweep": sweep,
    "peers": against_peers,
    "cores": on_all_cores,
    "sites": many_sites,
    "dropouts": with_dropouts,
    "scale": at_scale,
    "growth": growth,
    "import": imports,
}

if __name__ == "__main__":
    options = parser(__doc__, PARTS)
    options.add_argument("--earlier", type=Path, help="a checkout of another version, for the part `cores` to time too")
    asked = options.parse_args()
    asked.budget = 0.5 if asked.quick else None
    for part in asked.only:
        PARTS[part](asked)
