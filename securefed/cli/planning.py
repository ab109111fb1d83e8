"""The commands that help to plan a study, and send nothing: `schema` and `forecast`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import securefed as sf
from securefed.cli.options.parsing import parse_names
from securefed.cli.options.privacy import ForecastPrivacyOptions
from securefed.cli.options.reading import ReadingOptions, SchemaOptions
from securefed.cli.options.settings import SplitBy
from securefed.cli.terminal import say, show_table
from securefed.errors import InputError


def schema(
    files: Annotated[list[Path], Argument(help="One or more tables.")],
    reading: ReadingOptions,
    split_by: SplitBy = None,
) -> None:
    """Print each column's kind and levels as securefed reads them. Sends nothing.

    The output is a draft that you can edit and then pass to --schema.

    \b
    Example:
      securefed schema north.csv > schema.json
    """
    drafted = sf.draft_schema(files, split_by, **reading.keywords())
    typer.echo(drafted.to_json().encode(), nl=False)


def forecast(
    *,
    rows: Annotated[int | None, Option(help="The number of complete rows at all sites together.")] = None,
    sites: Annotated[int | None, Option(help="The number of sites.")] = None,
    study: Annotated[
        Path | None, Option(help="Take the sites and the bounds from this differentially private study.")
    ] = None,
    columns: Annotated[
        list[str] | None, Option(metavar="A,B", help="The analysis's columns. Default: all that have bounds or levels.")
    ] = None,
    privacy_options: ForecastPrivacyOptions,
    declared: SchemaOptions,
) -> None:
    """Predict how much noise differential privacy would add to an analysis. Reads no data, and spends no budget.

    \b
    Example:
      securefed forecast --epsilon 1 --delta 1e-6 --sites 5 --rows 20000 --bounds age=18,100 --bounds bp=60,220
    """
    loaded_study = sf.Study.load(study) if study else None
    privacy = privacy_options.to_privacy(loaded_study)
    study_or_count = loaded_study or sites
    if privacy is None or study_or_count is None:
        raise InputError("give a private --study, or else --epsilon, --delta, --sites and each column's --bounds")
    chosen_columns = parse_names(columns) if columns else None
    table = sf.forecast_noise(privacy, study_or_count, rows, columns=chosen_columns, **declared.keywords())

    lines = [[*line[:2], *map(_format_size, line[2:])] for line in table.itertuples(index=False)]
    show_table(list(table.columns), lines)
    say("", f"Standard deviations at ε = {privacy.epsilon:.3g} and δ = {privacy.delta:g}.")
    is_for_tables = len(table) > 1
    if is_for_tables:
        say(
            "They assume bounds at 3 standard deviations from each mean, and weak correlations. Bounds twice as wide "
            "give a coefficient four times the noise. A site with fewer complete rows than it needs adds only noise."
        )


def _format_size(size: float) -> str:
    if size >= 10:
        return f"{size:,.0f}"
    if size > 0:
        return f"{size:.2g}"
    return ""  # zero, or NaN where the column does not apply
