"""The `demo` command: a whole analysis of made-up data."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import securefed as sf
from securefed.cli.options.settings import BackendOptions, DiscoveryMethod
from securefed.cli.terminal import heading, progress_bar, say, show_table
from securefed.files import make_folder, write_atomically

if TYPE_CHECKING:
    import pandas as pd

_TRUE_EDGES = {
    ("age", "dose"): 0.5,
    ("age", "bp"): 0.6,
    ("weight", "dose"): 0.4,
    ("weight", "glucose"): 0.7,
    ("dose", "bp"): -0.8,
    ("bp", "risk"): 0.5,
    ("glucose", "risk"): 0.3,
}
_VARIABLES = ["age", "weight", "dose", "bp", "glucose", "risk"]
_ROWS = {"north": 900, "south": 1400, "east": 600, "west": 1100}


def demo(
    *,
    method: DiscoveryMethod = "auto",
    write: Annotated[Path | None, Option(metavar="FOLDER", help="Also save the four tables there, as CSV.")] = None,
    backend: BackendOptions,
) -> None:
    """Make up data for four hospitals, learn its causal graph by secure sums, and show who saw what.

    \b
    Example:
      securefed demo --backend ckks --write demo-data
    """
    from securefed.analysis.in_process import connect_tables

    tables = _made_up_tables()
    with progress_bar():
        connection = connect_tables(tables, backend.load())
        connection.transport.record = True
        discovery = sf.fed_ishc(connection, method=method)
    say(f"Four hospitals hold {discovery.rows:,} made-up patients, and no row leaves its hospital.")

    heading("True and learned graph")
    _compare_with_truth(discovery)

    heading("Who saw what")
    received: Counter[str] = Counter()
    for message in connection.transport.transcript:
        received[message.recipient] += len(message.data)
    study = sf.Study.of(connection.study)
    rows = [(party, f"{size:,}", _readable_by(party, study)) for party, size in received.items()]
    show_table(["party", "bytes received", "could read"], rows)
    say("", *discovery.disclosure.lines())

    if write is not None:
        make_folder(write)
        for site, table in tables.items():
            write_atomically(write / f"{site}.csv", table.to_csv(index=False).encode(), replace=False)


def _made_up_tables() -> dict[str, "pd.DataFrame"]:
    import numpy as np

    from securefed.methods.graphs.simulation import LinearModel

    weights = np.array([[_TRUE_EDGES.get((cause, effect), 0.0) for cause in _VARIABLES] for effect in _VARIABLES])
    model = LinearModel(_VARIABLES, weights)
    generator = np.random.default_rng(1)
    return {site: model.sample(generator, rows).round(4) for site, rows in _ROWS.items()}


def _compare_with_truth(discovery: "sf.Discovery") -> None:
    true = {edge: f"{weight:+.2f}" for edge, weight in _TRUE_EDGES.items()}
    learned = {
        (cause, effect): f"{weight:+.2f} ± {std_error:.2f}"
        for cause, effect, weight, std_error in discovery.edges.itertuples(index=False)
    }
    rows = [(" → ".join(edge), true.get(edge, "none"), learned.get(edge, "none")) for edge in true | learned]
    show_table(["edge", "true", "learned"], rows)


def _readable_by(party: str, study: "sf.Study") -> str:
    if party == study.coordinator.name:
        return "every site's statistics" if study.backend.holders == "nobody" else "the totals"
    if party not in study.site_names:
        return "the totals" if "key holder" in study.backend.audience else "masked totals"
    if party in study.holders:
        return "its own table, and random shares or masks"
    return "its own table"
