"""The options of differential privacy, and the `forecast` command."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

import securefed as sf
from securefed.cli import options as o
from securefed.cli.terminal import say, show_table

_privacy = partial(Option, rich_help_panel="Differential privacy")

Epsilon = Annotated[float | None, _privacy(help="Add noise: what an analysis spends, or a study's whole budget.")]
Delta = Annotated[float | None, _privacy(help="Well under 1 / rows, such as 1e-6. With --study, that study's.")]
Bounds = Annotated[
    list[str] | None, _privacy(metavar="COLUMN=LOW,HIGH", help="Public bounds, to which it is clipped. Repeatable.")
]
Colluders = Annotated[int | None, _privacy(help="Sites that may side with the coordinator (default: under half).")]
Sensitivity = Annotated[float | None, _privacy(help="For arrays: how far one row can move a site's input.")]
Shares = Annotated[int | None, _privacy(help="Of the budget. A sum, or an analysis without --epsilon, takes one.")]
Release = Annotated[str | None, _privacy(metavar="TEXT", help="Change it to spend on a new answer to an old question.")]

_SETTINGS = ("epsilon", "delta", "bounds", "colluders", "sensitivity", "shares", "release")


def privacy_of(params: dict[str, Any], study: "sf.Study | None" = None) -> "sf.Privacy | None":
    """Return what the options ask for. What they leave out comes from a private study."""
    if not (given := o.keywords(params, *_SETTINGS)):
        return None
    given = _one_share(study) | given
    if missing := [f"--{name}" for name in _SETTINGS[:2] if name not in given]:
        raise sf.InputError(f"differential privacy needs {' and '.join(missing)}, as in --epsilon 1 --delta 1e-6")
    bounds = (entry.rpartition("=") for entry in given.pop("bounds", ()))
    return sf.Privacy(**given, bounds={name or ends: ends.split(",") for name, _, ends in bounds})


def _one_share(study: "sf.Study | None") -> dict[str, Any]:
    """Return the ε and δ of one share of a private study's budget, and nothing for any other."""
    if not (study and (budget := study.privacy)):
        return {}
    from securefed.privacy.accounting import epsilon_of

    return {"epsilon": epsilon_of(budget.share, budget.delta), "delta": budget.delta}


def forecast(
    context: Context,
    epsilon: Epsilon = None,
    delta: Delta = None,
    rows: Annotated[int | None, Option(help="The complete rows at all sites together.")] = None,
    sites: Annotated[int | None, Option(help="How many sites there are.")] = None,
    study: Annotated[Path | None, Option(help="A private study, in place of --sites and --bounds.")] = None,
    bounds: Bounds = None,
    schema: o.Schema = None,
    categorical: o.Categorical = None,
    columns: o.Columns = None,
    sensitivity: Sensitivity = None,
    colluders: Colluders = None,
) -> None:
    """Say how much noise an analysis would have at some ε and number of rows. Reads no data, and spends nothing.

    \b
    Example:
      securefed forecast --epsilon 1 --delta 1e-6 --sites 5 --rows 20000 --bounds age=18,100 --bounds bp=60,220
    """
    loaded = sf.Study.load(study) if study else None
    privacy = privacy_of(_one_share(loaded) | o.keywords(context.params, *_SETTINGS))
    if privacy is None or (federation := loaded or sites) is None:
        raise sf.InputError("give a private --study, or else --epsilon, --delta, --sites and each column's --bounds")
    table = sf.forecast_noise(
        privacy, federation, rows, **o.keywords(context.params, "columns", "schema", "categorical")
    )
    show_table(list(table.columns), [[*line[:2], *map(_shown, line[2:])] for line in table.itertuples(index=False)])
    say("", f"Standard deviations at ε = {privacy.epsilon:.3g} and δ = {privacy.delta:g}.")
    if len(table) > 1:
        say(
            "They assume bounds at 3 standard deviations from each mean, and weak correlations. Bounds twice as wide "
            "give a coefficient four times the noise. A site with fewer complete rows than it needs adds only noise."
        )


def _shown(size: float) -> str:
    return "" if not size > 0 else f"{size:,.0f}" if size >= 10 else f"{size:.2g}"
