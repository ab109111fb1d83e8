"""What the benchmark scripts share: options, progress, and tables and plots in a folder."""

import argparse
import warnings
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track

import securefed as sf


def parser(description, parts):
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="run just these parts")
    options.add_argument("--out", type=Path, default=Path("benchmark-results"), help="the folder for tables and plots")
    options.add_argument("--quick", action="store_true", help="fewer and smaller cases")
    warnings.simplefilter("ignore", sf.SecureFedWarning)
    return options


def progress(steps, description):
    console = Console(stderr=True)
    return track(list(steps), description, console=console, transient=True, disable=not console.is_terminal)


def publish(folder, name, table, records, digits=3):
    """Print a table, and save it as Markdown with the measurements behind it as JSON."""
    flat = table.reset_index()
    header = [" ".join(map(str, column)).strip() if isinstance(column, tuple) else str(column) for column in flat]
    rows = [[_cell(value, digits) for value in row] for row in flat.itertuples(index=False)]
    text = "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
    print(f"\n## {name}\n\n{text}", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.md").write_text(text + "\n", encoding="utf-8")
    pd.DataFrame(records).to_json(folder / f"{name}.json", orient="records", indent=1, double_precision=15)


def plot(folder, name, panels, label, log=False):
    """Draw each panel's columns as lines over its index."""
    figure = Figure((5.5 * len(panels), 4.2), layout="constrained")
    for axes, (title, table) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for column in table:
            axes.plot(table.index, table[column], "o--" if "quoted" in str(column) else "o-", label=str(column))
        axes.set(title=title, xlabel=table.index.name, ylabel=label)
        if log:
            axes.set(xscale="log", yscale="log")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(folder / f"{name}.png", dpi=120)


def _cell(value, digits):
    if pd.isna(value):
        return ""
    if not isinstance(value, float):
        return str(value)
    if 0 < abs(value) < 10**-digits:
        return f"{value:.0e}"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{digits}f}"
