"""A whole run on made-up data."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

import securefed as sf
from securefed.cli import options as o
from securefed.cli.terminal import heading, progress_bar, say, show_table
from securefed.files import make_folder, write_atomically

_EDGES = {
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
    backend: o.Backend = None,
    method: Annotated[str, Option(help="tensor, entropy, or the paper's ishc or hc.")] = "tensor",
    write: Annotated[Path | None, Option(metavar="FOLDER", help="Also save the four tables there as CSV.")] = None,
) -> None:
    """Make data for four hospitals, learn its graph by secure sums, and show who saw what.

    \b
    Example:
      securefed demo --backend ckks --write demo-data
    """
    from securefed.analysis.opening import connect_tables
    from securefed.methods.graphs.simulation import LinearModel

    weights = np.array([[_EDGES.get((cause, effect), 0.0) for cause in _VARIABLES] for effect in _VARIABLES])
    model, generator = LinearModel(_VARIABLES, weights), np.random.default_rng(1)
    tables = {site: model.sample(generator, rows).round(4) for site, rows in _ROWS.items()}
    with progress_bar():
        connection = connect_tables(tables, backend)
        connection.transport.record = True
        found = sf.fed_ishc(connection, method=method)
    say(f"Four hospitals hold {found.rows:,} made-up patients, and no row leaves its hospital.")

    heading("True and learned graph")
    learned = {(a, b): f"{weight:+.2f} ± {error:.2f}" for a, b, weight, error in found.edges.itertuples(index=False)}
    true = {edge: f"{weight:+.2f}" for edge, weight in _EDGES.items()}
    rows = [(" → ".join(edge), true.get(edge, "none"), learned.get(edge, "none")) for edge in true | learned]
    show_table(["edge", "true", "learned"], rows)

    heading("Who saw what")
    received: Counter[str] = Counter()
    for record in connection.transport.transcript:
        received[record.recipient] += len(record.data)
    show_table(
        ["party", "bytes received", "could read"],
        [(name, f"{size:,}", _sees(sf.Study.of(connection.study), name)) for name, size in received.items()],
    )
    say("", *found.disclosure.lines())
    if write is not None:
        make_folder(write)
        for site, table in tables.items():
            write_atomically(write / f"{site}.csv", table.to_csv(index=False).encode(), replace=False)


def _sees(study: sf.Study, name: str) -> str:
    backend = study.backend
    if name == study.coordinator.name:
        return "every site's statistics" if backend.holders == "nobody" else "the totals"
    if name in study.site_names:
        return "its own table" + (", and random shares or masks" if name in study.holders else "")
    return "the totals" if "key holder" in backend.audience else "masked totals"
