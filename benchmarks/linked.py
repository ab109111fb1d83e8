"""Discovery on linked tables, 3 sites × 5 columns, beside MPyC and SecretFlow's SPU. Every timed result is checked.

    python benchmarks/linked.py --quick        # 1,000 patients
    python benchmarks/linked.py                # 10,000 and 100,000 patients

securefed is timed from matching to the graph. The rivals start from matched rows and stop at the moments, which favours
them. CPU time and traffic are those of all parties together. MPyC needs the `bench` extra. SPU needs NumPy 1 and Python
3.10 or 3.11, and so an environment of its own:

    python -m venv spu-env && spu-env/bin/pip install spu
    python benchmarks/linked.py --spu-python spu-env/bin/python
"""

import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import linked_rivals
import numpy as np
import pandas as pd
from measure import peak_megabytes
from reporting import parser, progress, publish

import securefed as sf
from securefed.methods.graphs.simulation import LinearModel
from securefed.protocol.watching import Answered, Finished, watching

SITES, WIDTH = ["hospital", "clinic", "lab"], 5
OURS = {"exact": "securefed", "blurred": "securefed, blur=True"}
RIVALS = {"mpyc": "MPyC", "spu128": "SPU, 128-bit ring", "spu64": "SPU, 64-bit ring"}


def joined_table(patients):
    generator = np.random.default_rng(0)
    return LinearModel.random(generator, len(SITES) * WIDTH, 0.3).sample(generator, patients)


def site_tables(joined):
    """Give each site its columns and the identifier, with the patients in an order of its own."""
    generator, tables = np.random.default_rng(1), {}
    identifiers = [f"P{number:08}" for number in range(len(joined))]
    for index, site in enumerate(SITES):
        table = joined.iloc[:, index * WIDTH : (index + 1) * WIDTH].assign(mrn=identifiers)
        tables[site] = table.sample(frac=1, random_state=generator, ignore_index=True)
    return tables


def edges_of(result):
    return set(result.to_networkx().edges)


def ours(level, patients):
    """Measure in a new process, so that the peak memory is this case's own."""
    joined = joined_table(patients)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        measured, edges = process.submit(measure_discovery, site_tables(joined), level == "blurred").result()
    pooled = sf.fed_ishc([joined], method="tensor", backend="plaintext", min_contributors=1)
    return measured | {"same graph": edges == edges_of(pooled)}


def measure_discovery(tables, blur):
    warnings.simplefilter("ignore", sf.SecureFedWarning)
    options = {"link": "mrn", "blur": True} if blur else {"link": "mrn"}
    sent, memory = [], {}

    def count(event):
        if isinstance(event, Answered):
            sent.append(len(event.request) + len(event.answer))
        if isinstance(event, Finished) and event.question.statistic == "matching":
            memory["MB to read and match"] = peak_megabytes() - memory["before"]
            memory["before"] = restart_peak_megabytes()

    # A small run loads the modules, which the rivals' times leave out too.
    sf.fed_ishc(site_tables(joined_table(500)), **options)
    memory["before"] = restart_peak_megabytes()
    cpu, wall = time.process_time(), time.perf_counter()
    with watching(count):
        result = sf.fed_ishc(tables, **options)
    measured = {"CPU s": time.process_time() - cpu, "wall s": time.perf_counter() - wall}
    memory["MB to multiply and search"] = peak_megabytes() - memory.pop("before")
    return measured | memory | {"MB sent": sum(sent) / 1e6}, edges_of(result)


def restart_peak_megabytes():
    """Have Linux forget this process's peak memory so far, and return the memory now in use."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return math.nan
    return peak_megabytes()


def rival(name, patients, python):
    columns = joined_table(patients).to_numpy().T.reshape(len(SITES), WIDTH, patients)
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "columns.npy"), columns)
        ran = subprocess.run([python, linked_rivals.__file__, name, path], capture_output=True, text=True)
    if ran.returncode:
        sys.exit(f"{name} failed:\n{ran.stderr}")
    measured = json.loads(ran.stdout.splitlines()[-1])
    if "moments" in measured:
        measured["moment error"] = check_moments(measured.pop("moments"), columns, linked_rivals.MOMENT_BITS[name])
    return measured


def plain_moments(columns):
    """The sums over the rows of every product of up to four columns, in the arithmetic of the columns' dtype."""
    columns = columns.reshape(-1, columns.shape[-1])
    factors = [np.ones_like(columns[0]), *columns]
    moments = linked_rivals.moment_factors(len(columns))
    return np.array([math.prod(factors[index] for index in moment).sum() for moment in moments])


def check_moments(moments, columns, bits):
    """Check every bit of the moments. Return the largest error that rounding left in a standardised moment."""
    integers, scales = linked_rivals.rounded(columns, bits)
    # Integers that wrap give a moment's lowest 64 bits, and floats give the higher bits.
    low_bits_agree = [moment % 2**64 for moment in moments] == plain_moments(integers.astype(np.uint64)).tolist()
    found = np.array(moments, float)
    high_bits_agree = np.abs(found - plain_moments(integers.astype(float))).max() < 2**62
    if not (low_bits_agree and high_bits_agree):
        raise AssertionError("the moments are wrong")
    errors = found / plain_moments(scales) - plain_moments(linked_rivals.standardised(columns))
    return np.abs(errors).max() / columns.shape[-1]


def compare(asked):
    records = []
    for patients, name in progress([(size, name) for size in asked.patients for name in asked.only], "linked"):
        if name in OURS:
            measured = ours(name, patients)
        else:
            measured = rival(name, patients, sys.executable if name == "mpyc" else asked.spu_python)
        if "note" in measured:
            print(measured["note"])
        else:
            records.append({"patients": patients, "who": (OURS | RIVALS)[name], **measured})
    if not records:
        return
    table = pd.DataFrame(records).set_index(["patients", "who"])
    table["CPU µs per patient"] = 1e6 * table["CPU s"] / table.index.get_level_values("patients")
    if "exact" in asked.only:
        for clock in ("wall", "CPU"):
            seconds = table[f"{clock} s"]
            table[f"{clock}, times ours"] = seconds.div(seconds.xs(OURS["exact"], level="who"), level="patients")
    publish(asked.out, "linked", table, records, 2)
    print("\nThe rivals leave out matching and the search. SPU's traffic is an estimate, without its inputs.")


if __name__ == "__main__":
    options = parser(__doc__, OURS | RIVALS)
    options.add_argument("--patients", type=int, nargs="+", help="the numbers of patients, if not the usual")
    options.add_argument("--spu-python", default=sys.executable, help="an interpreter that has SPU")
    asked = options.parse_args()
    asked.patients = asked.patients or ([1000] if asked.quick else [10_000, 100_000])
    # Idle BLAS threads spin, which would count as CPU time. The measured processes inherit these settings.
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    compare(asked)
