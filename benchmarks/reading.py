"""Reads clean CSV files beside pandas, and measures CPU time and peak memory, each in a new process.

python -m benchmarks.reading --megabytes 50 1000
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import securefed as sf
from securefed.tables.formats.grid import MAX_CELLS
from securefed.tables.reading import Reading
from securefed.tables.sites import read_own_table


def block(kind: str, generator: np.random.Generator, rows: int = 20_000) -> pd.DataFrame:
    numbers = pd.DataFrame(generator.normal(50, 10, (rows, 20))).add_prefix("x")
    if kind == "clinical":
        return pd.DataFrame(
            {
                "age": generator.integers(18, 99, rows),
                "sex": generator.choice(["F", "M"], rows),
                "ward": generator.choice(["north", "south", "east"], rows),
                "treated": generator.choice(["yes", "no"], rows),
                "days": generator.integers(0, 900, rows),
                **numbers.iloc[:, :5].round(1).mask(generator.random((rows, 5)) < 0.02),
            }
        )
    return {"two decimals": numbers.round(2), "all digits": numbers, "narrow": numbers.iloc[:, :4].round(2)}[kind]


def write(path: Path, kind: str, size: int) -> None:
    """Repeat a few blocks, since formatting a gigabyte of numbers would take minutes."""
    generator = np.random.default_rng(0)
    blocks = [block(kind, generator).to_csv(index=False).encode().split(b"\n", 1) for _ in range(8)]
    cells = (blocks[0][0].count(b",") + 1) * blocks[0][1].count(b"\n")
    with path.open("wb") as file:
        file.write(blocks[0][0] + b"\n")
        for _ in range(MAX_CELLS // cells - 1):
            if file.tell() + len(rows := blocks[generator.integers(len(blocks))][1]) > size:
                break
            file.write(rows)


def measure(reader: str, path: Path) -> dict[str, float]:
    def read(source: Path) -> None:
        if reader == "pandas":
            pd.read_csv(source)
            return
        columns = list(pd.read_csv(source, nrows=0))
        levels = {"sex": ["F", "M"], "ward": ["north", "south", "east"]} if "sex" in columns else {}
        read_own_table("", source, Reading(columns, categorical=levels))

    with path.open("rb") as file:
        (small := path.with_suffix(".head")).write_bytes(b"".join(file.readlines(10_000)))
    read(small)  # loads the libraries
    before, start = memory("VmRSS"), time.process_time()
    read(path)
    return {"cpu": time.process_time() - start, "peak": memory("VmHWM") - before}


def memory(which: str) -> int:
    """Ask Linux for this process's present or peak memory, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(which)).split()[1])


def in_new_process(reader: str, path: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.reading", "--measure", reader, str(path)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50], help="in MiB, up to 1024")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", sf.SecureFedWarning)
    if arguments.measure:
        print(json.dumps(measure(arguments.measure[0], Path(arguments.measure[1]))))
        return
    print("| File | MiB | pandas, s | securefed, s | Ratio | Peak memory / size |\n" + "| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "site.csv")
        for size in arguments.megabytes:
            for kind in ("two decimals", "all digits", "narrow", "clinical"):
                write(path, kind, size << 20)
                theirs, ours = (
                    pd.DataFrame([in_new_process(reader, path) for _ in range(arguments.repeats)]).median()
                    for reader in ("pandas", "securefed")
                )
                print(
                    f"| {kind} | {path.stat().st_size / 2**20:,.0f} | {theirs.cpu:.2f} | {ours.cpu:.2f} | "
                    f"{ours.cpu / theirs.cpu:.1f} | {ours.peak / path.stat().st_size:.1f} |",
                    flush=True,
                )
        names = ",".join(f"x{k}" for k in range(20_000))
        path.write_text(f"{names}\n" + ("1.5," * 19_999 + "1.5\n") * (max(arguments.megabytes) * 13))
        start = time.perf_counter()
        try:
            sf.draft_schema(path)
        except sf.InputError:
            print(f"20,000 columns in {path.stat().st_size >> 20} MiB: refused in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
