"""The commands that open saved results: `show`, `report` and `predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

import securefed as sf
from securefed.cli.options.output import OutputOptions, check_destination
from securefed.cli.options.reading import SiteReadingOptions
from securefed.cli.terminal import say, show_warning
from securefed.errors import InputError


def show(result: Annotated[Path, Argument(help="A result that was saved as JSON.")], output: OutputOptions) -> None:
    """Print a saved result, or save it in another format.

    \b
    Example:
      securefed show result.json --report result.html --out graph.png
    """
    output.check([result])
    loaded = sf.load_result(result)
    for warning in loaded.warnings:
        show_warning(warning)
    output.present(loaded)


def report(
    results: Annotated[list[Path], Argument(help="Results that were saved as JSON.")],
    out: Annotated[Path, Option(metavar="FILE.html", help="Where to write the page.")] = Path("report.html"),
) -> None:
    """Put several saved results on one HTML page, with a list of everything that they disclosed.

    \b
    Example:
      securefed report baseline.json odds.json hazard.json --out report.html
    """
    from securefed.results.replacing import check_replaceable

    check_destination(out, results)
    check_replaceable(out, ".html")
    sf.save_report([sf.load_result(path) for path in results], out)
    say(f"Wrote {out}.")


def predict(
    result: Annotated[Path, Argument(help="A result of `effect --model aipw` that was saved as JSON.")],
    table: Annotated[Path, Argument(help="Your own table. It needs only the covariates.")],
    reading: SiteReadingOptions,
) -> None:
    """Print the predicted effect for each row of your own table, as CSV. Nothing is sent anywhere.

    \b
    Example:
      securefed predict result.json north.csv
    """
    loaded = sf.load_result(result)
    if not isinstance(loaded, sf.Effects):
        raise InputError(f"{result} holds no effects; give a result of `securefed effect --model aipw`")
    effects = loaded.individual_effects(table, **reading.keywords())
    effects.index += 1
    echo(effects.to_csv(index_label="row", lineterminator="\n"), nl=False)
