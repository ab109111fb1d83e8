"""The PyTorch example on a real SuperLink on loopback: plain, secure, and secure with a node killed and brought back.

python benchmarks/training.py     # about twenty minutes; needs PyTorch and the `flower` extra
"""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from reporting import parser, publish

import securefed as sf
from securefed.deploy import Ledger
from securefed.flower.loopback import flower_environment, local_federation, running
from securefed.flower.node import flower_command

EXAMPLE = Path(__file__).parents[1] / "examples/pytorch"
SITES = "abcd"
KILLED_AFTER = 2  # rounds


def set_up(root):
    """Write the keys, the study and the ledgers, and return each node's command."""
    keys = {name: sf.PrivateKeys.generate(name) for name in [*SITES, "hub"]}
    study = sf.Study(
        [keys[site].public for site in SITES], keys["hub"].public, backend="secagg", models=True, min_sites=3
    )
    study.save(root / "study.json")
    for name, own in keys.items():
        own.save(root / f"{name}.key")
        Ledger(root / f"{name}.ledger").approve(study, own)
    config = "securefed-study='{0}/study.json' securefed-key='{0}/{1}.key' seed={2}"
    return [
        [flower_command("flower-supernode"), "--node-config", config.format(root, site, seed)]
        for seed, site in enumerate(SITES)
    ]


def write_app(folder, is_secure):
    """The example, which for a plain run loses its marked lines and waits for all nodes."""
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("__pycache__"))
    if not is_secure:
        source = (folder / "app.py").read_text().replace("(mods=[secure_mod])  # secure", "()")
        source = source.replace(
            "FedAvg(fraction_evaluate=0)", f"FedAvg(fraction_evaluate=0, min_train_nodes={len(SITES)})"
        )
        (folder / "app.py").write_text(re.sub(r"(?m)^(import securefed.*|.*# secure)\n", "", source))
    return folder


@contextmanager
def supervising(command, log):
    """Start a node until it stays. A SuperLink turns it away until it has missed its heartbeats, for up to a minute."""
    is_over = threading.Event()

    def keep_running():
        while not is_over.wait(15):
            with running(command, log) as node:
                while node.poll() is None and not is_over.wait(1):
                    pass

    (thread := threading.Thread(target=keep_running)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def run(case, rounds):
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        root = Path(scratch)
        processes = stack.enter_context(local_federation(home := root / "flower", set_up(root)))
        command = [flower_command("flwr"), "run", write_app(root / "app", case != "plain"), "--stream", "--run-config"]
        command.append(f"study='{root}/study.json' key='{root}/hub.key' rounds={rounds}")
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started = stack.enter_context(
            subprocess.Popen(command, env=flower_environment(home) | {"PYTHONUNBUFFERED": "1"}, **output)
        )
        stack.callback(started.kill)
        ends, accuracies, said = [], [], []
        for line in started.stdout:
            said.append(line)
            if not (found := re.search(r"round (\d+): accuracy ([\d.]+)", line)):
                continue
            ends.append(time.monotonic())
            accuracies.append(float(found[2]))
            if case == "killed" and int(found[1]) == KILLED_AFTER:
                time.sleep((ends[-1] - ends[-2]) / 4)  # by then it is training
                os.killpg(processes[-1].pid, signal.SIGKILL)
                stack.enter_context(supervising(processes[-1].args, home / "node-back.log"))
        if len(accuracies) != rounds + 1:
            raise AssertionError("".join(said))
        uploads = [entry for entry in Ledger(root / f"{SITES[-1]}.ledger").read().entries if entry.event == "uploaded"]
    return {
        "case": case,
        "accuracy": accuracies[-1],
        "median round s": float(np.median(np.diff(ends)[1:])),
        "rounds s": " ".join(f"{seconds:.0f}" for seconds in np.diff(ends)),
        "uploads of the last site": len(uploads),
    }


if __name__ == "__main__":
    asked = parser(__doc__, ["plain", "secure", "killed"]).parse_args()
    records = [run(case, 3 if asked.quick and case != "killed" else 8) for case in asked.only]
    publish(asked.out, "training", pd.DataFrame(records).set_index("case"), records, digits=4)
