"""The commands that produce or show a result."""

import math
import shlex
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Context, Option

import securefed as sf
from securefed.cli import flower as on_flower
from securefed.cli import options as o
from securefed.cli import privacy as p
from securefed.cli.terminal import progress_bar, say, show_warning

_model = partial(Option, rich_help_panel="The model")
_CheckFit = Annotated[bool, _model(help="Check the graph against the data, in one more sum.")]


def discover(
    context: Context,
    files: o.Files = None,
    method: Annotated[str, Option(help="tensor, entropy, or the paper's ishc or hc.")] = "tensor",
    backend: o.Backend = None,
    threshold: o.Threshold = None,
    columns: o.Columns = None,
    exclude: o.Exclude = None,
    rename: o.Rename = None,
    missing: o.Missing = None,
    decimal: o.Decimal = None,
    sheet: o.Sheet = None,
    max_dropped: o.MaxDropped = None,
    split_by: o.SplitBy = None,
    tier: o.Tier = None,
    forbid: o.Forbid = None,
    require: o.Require = None,
    min_contributors: o.MinContributors = None,
    min_rows: o.MinRows = None,
    min_differing: o.MinDiffering = None,
    max_release_ratio: o.MaxReleaseRatio = None,
    study: o.Study = None,
    key: o.Key = None,
    folder: o.Folder = None,
    flower: o.Flower = None,
    timeout: o.Timeout = None,
    once: o.Once = False,
    restart: o.Restart = False,
    json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
    schema: o.Schema = None,
    max_row_share: o.MaxRowShare = None,
    small_sites: o.SmallSites = None,
    blur: o.Blur = None,
    encoding: o.Encoding = None,
    categorical: o.Categorical = None,
    given: Annotated[
        list[str] | None, _model(metavar="A,B", help="Columns that come first, such as sex or a ward: hold them fixed.")
    ] = None,
    outliers: Annotated[str, _model(help="keep, or trim: each site sets its stray rows aside.")] = "keep",
    check_fit: _CheckFit = True,
    epsilon: p.Epsilon = None,
    delta: p.Delta = None,
    bounds: p.Bounds = None,
    colluders: p.Colluders = None,
    release: p.Release = None,
) -> None:
    """Find the causal graph, from one table per site.

    \b
    Example:
      securefed discover a.csv b.csv c.csv --columns age,dose,bp --report graph.html
    """
    _analyse(sf.fed_ishc, context, method=method, given=o.names(given or []), outliers=outliers, check_fit=check_fit)


def effect(
    context: Context,
    treatment: Annotated[list[str], Option(metavar="A,B", help="One or more treatments.", show_default=False)],
    outcome: Annotated[list[str], Option(metavar="A,B", help="One or more outcomes.", show_default=False)],
    files: o.Files = None,
    method: Annotated[str, Option(help="score, pc, or the paper's vote.")] = "score",
    estimator: Annotated[str, Option(help="optimal, local or global.")] = "optimal",
    graph: Annotated[Path | None, Option(help="A known graph: an edge list (from,to) or a saved result.")] = None,
    adjustment_set: Annotated[
        list[str] | None, Option(metavar="A,B", help="Adjust for just these; '' for none.")
    ] = None,
    center: Annotated[str, Option(help="site, or pooled: as if the tables were stacked.")] = "site",
    alpha: Annotated[float, Option(help="For pc and vote: the level of the tests.")] = 0.01,
    beta: Annotated[float, Option(help="For vote: the share of sites that must keep an edge.")] = 0.3,
    site_weights: Annotated[str, Option(help="For vote: equal, or rows.")] = "equal",
    max_depth: Annotated[int | None, Option(help="For pc and vote: the largest conditioning set.")] = None,
    confidence: Annotated[float, Option(help="The level of the intervals.")] = 0.95,
    backend: o.Backend = None,
    threshold: o.Threshold = None,
    columns: o.Columns = None,
    exclude: o.Exclude = None,
    rename: o.Rename = None,
    missing: o.Missing = None,
    decimal: o.Decimal = None,
    sheet: o.Sheet = None,
    max_dropped: o.MaxDropped = None,
    split_by: o.SplitBy = None,
    tier: o.Tier = None,
    forbid: o.Forbid = None,
    require: o.Require = None,
    min_contributors: o.MinContributors = None,
    min_rows: o.MinRows = None,
    min_differing: o.MinDiffering = None,
    max_release_ratio: o.MaxReleaseRatio = None,
    study: o.Study = None,
    key: o.Key = None,
    folder: o.Folder = None,
    flower: o.Flower = None,
    timeout: o.Timeout = None,
    once: o.Once = False,
    restart: o.Restart = False,
    json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
    schema: o.Schema = None,
    max_row_share: o.MaxRowShare = None,
    small_sites: o.SmallSites = None,
    blur: o.Blur = None,
    encoding: o.Encoding = None,
    categorical: o.Categorical = None,
    model: Annotated[str, _model(help="linear, logistic, poisson, cox or aipw.")] = "linear",
    errors: Annotated[
        str | None, _model(help="robust or classical. Robust by default for linear, poisson and aipw.")
    ] = None,
    time: Annotated[
        str | None, _model(metavar="COLUMN", help="For cox, the time to the event; for poisson, at risk.")
    ] = None,
    by: Annotated[str | None, _model(metavar="COLUMN", help="Fit each subgroup, and test for interaction.")] = None,
    one_sum: Annotated[bool, _model("--one-sum", help="Average the sites' own fits, in one sum.")] = False,
    pairwise: Annotated[
        bool, _model("--pairwise", help="Use a site that lacks a covariate for what it holds.")
    ] = False,
    unobserved: Annotated[
        list[str] | None, _model(metavar="A,B", help="Nodes of --graph that were not measured.")
    ] = None,
    resamples: Annotated[int | None, _model(help="Of a learned graph, for the overall interval (default 80).")] = None,
    check_fit: _CheckFit = True,
    epsilon: p.Epsilon = None,
    delta: p.Delta = None,
    bounds: p.Bounds = None,
    colluders: p.Colluders = None,
    release: p.Release = None,
) -> None:
    """Estimate total effects, from one table per site.

    \b
    Example:
      securefed effect a.csv b.csv c.csv --treatment dose --outcome bp --tier age,sex --tier dose,bp
      securefed effect a.csv b.csv c.csv --treatment drug --outcome died --adjustment-set age,sex --model logistic
    """
    settings = "method", "estimator", "center", "alpha", "beta", "site_weights", "max_depth", "confidence"
    _analyse(
        sf.fed_ece,
        context,
        treatment=o.names(treatment),
        outcome=o.names(outcome),
        graph=sf.load_result(graph) if graph and graph.suffix.lower() == ".json" else graph,
        adjustment_set=o.names(adjustment_set) if adjustment_set else None,
        unobserved=o.names(unobserved or []),
        check_fit=check_fit,
        **o.keywords(context.params, *settings, "model", "errors", "time", "by", "one_sum", "pairwise", "resamples"),
    )


def describe(
    context: Context,
    files: o.Files = None,
    by: Annotated[str | None, Option(metavar="COLUMN", help="The column whose levels are the arms.")] = None,
    backend: o.Backend = None,
    threshold: o.Threshold = None,
    columns: o.Columns = None,
    exclude: o.Exclude = None,
    rename: o.Rename = None,
    missing: o.Missing = None,
    decimal: o.Decimal = None,
    sheet: o.Sheet = None,
    split_by: o.SplitBy = None,
    schema: o.Schema = None,
    encoding: o.Encoding = None,
    categorical: o.Categorical = None,
    min_contributors: o.MinContributors = None,
    min_rows: o.MinRows = None,
    min_differing: o.MinDiffering = None,
    max_row_share: o.MaxRowShare = None,
    small_sites: o.SmallSites = None,
    blur: o.Blur = None,
    study: o.Study = None,
    key: o.Key = None,
    folder: o.Folder = None,
    flower: o.Flower = None,
    timeout: o.Timeout = None,
    once: o.Once = False,
    restart: o.Restart = False,
    json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
    epsilon: p.Epsilon = None,
    delta: p.Delta = None,
    bounds: p.Bounds = None,
    colluders: p.Colluders = None,
    release: p.Release = None,
) -> None:
    """Make a baseline table: counts, means and gaps by arm, with small cells hidden or noisy.

    \b
    Example:
      securefed describe a.csv b.csv c.csv --by drug --columns age,sex,ward
    """
    _analyse(sf.fed_describe, context, by=by)


def ask(
    context: Context,
    statistic: Annotated[str, Argument(help="An installed statistic's name.", show_default=False)],
    files: o.Files = None,
    param: o.Param = None,
    backend: o.Backend = None,
    threshold: o.Threshold = None,
    columns: o.Columns = None,
    exclude: o.Exclude = None,
    rename: o.Rename = None,
    missing: o.Missing = None,
    decimal: o.Decimal = None,
    sheet: o.Sheet = None,
    max_dropped: o.MaxDropped = None,
    split_by: o.SplitBy = None,
    min_contributors: o.MinContributors = None,
    min_rows: o.MinRows = None,
    min_differing: o.MinDiffering = None,
    max_release_ratio: o.MaxReleaseRatio = None,
    study: o.Study = None,
    key: o.Key = None,
    folder: o.Folder = None,
    flower: o.Flower = None,
    timeout: o.Timeout = None,
    once: o.Once = False,
    restart: o.Restart = False,
    json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
    schema: o.Schema = None,
    max_row_share: o.MaxRowShare = None,
    small_sites: o.SmallSites = None,
    blur: o.Blur = None,
    encoding: o.Encoding = None,
    categorical: o.Categorical = None,
) -> None:
    """Sum an installed statistic over the sites, and show it as a table.

    \b
    Example:
      securefed ask histogram a.csv b.csv c.csv --param column=age --param edges=0,40,65,120
    """
    _analyse(sf.ask, context, statistic=o.statistic(statistic, param or []))


def schema(
    context: Context,
    files: Annotated[list[Path], Argument(help="One or more tables.", show_default=False)],
    columns: o.Columns = None,
    exclude: o.Exclude = None,
    rename: o.Rename = None,
    missing: o.Missing = None,
    decimal: o.Decimal = None,
    sheet: o.Sheet = None,
    split_by: o.SplitBy = None,
    encoding: o.Encoding = None,
    categorical: o.Categorical = None,
) -> None:
    """Print how tables are read: each column's kind and levels, as a draft of a schema. Sends nothing.

    \b
    Example:
      securefed schema north.csv > schema.json
    """
    drafted = sf.draft_schema(files, **o.keywords(context.params, "split_by", *o.READING))
    typer.echo(drafted.to_json().encode(), nl=False)


def show(
    context: Context,
    result: Annotated[Path, Argument(help="A result that was saved as JSON.", show_default=False)],
    json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
) -> None:
    """Show a saved result, or write it in another format.

    \b
    Example:
      securefed show result.json --report result.html --out graph.png
    """
    _check_outputs(context.params, [result])
    loaded = sf.load_result(result)
    for warning in loaded.warnings:
        show_warning(warning)
    _present(loaded, context.params)


def report(
    results: Annotated[list[Path], Argument(help="Results that were saved as JSON.", show_default=False)],
    out: Annotated[Path, Option(metavar="FILE.html", help="Where to write the page.")] = Path("report.html"),
) -> None:
    """Put several saved results on one page, with all that they disclosed.

    \b
    Example:
      securefed report baseline.json odds.json hazard.json --out report.html
    """
    _check_outputs({"out": None, "report": out}, results)
    sf.save_report([sf.load_result(path) for path in results], out)
    say(f"Wrote {out}.")


def _analyse(analysis: Callable[..., Any], context: Context, **arguments: Any) -> None:
    params = context.params
    files = [Path(file) for file in params["files"] or ()]
    _check_outputs(
        params, [*files, *(Path(params[name]) for name in ("graph", "study", "key", "schema") if params.get(name))]
    )
    knowledge = [[o.names([value]) for value in params.get(name) or ()] for name in ("tier", "forbid", "require")]
    if any(knowledge):
        arguments["knowledge"] = sf.Knowledge(*knowledge)
    sites = _connect(context) if any(params[name] for name in ("study", "key", "folder", "flower")) else files
    options = o.keywords(params, "backend", "threshold", "split_by", *o.READING, *o.RULES)
    if privacy := p.privacy_of(params, sf.Study.of(sites.study) if isinstance(sites, sf.Connection) else None):
        options["privacy"] = privacy
    with progress_bar():
        result = analysis(sites, **arguments, **options)
    command = shlex.join(["securefed", *context.obj])
    result = replace(result, disclosure=replace(result.disclosure, command=command))
    _present(result, params)


def _connect(context: Context) -> sf.Connection:
    from securefed.deploy import FolderTransport, ResumableConnection
    from securefed.deploy.ledger import ledger_of

    params = context.params
    if params["files"] or not (params["study"] and params["key"]) or bool(params["folder"]) == bool(params["flower"]):
        raise sf.InputError("give the sites' files; or else --study, --key, and one of --folder and --flower")
    if params["once"] and params["flower"]:
        raise sf.InputError("--once is for a folder: on Flower a round takes tens of seconds; use --timeout")
    study, keys, ledger = sf.Study.load(params["study"]), sf.PrivateKeys.load(params["key"]), ledger_of(params["key"])
    timeout = 0 if params["once"] else math.inf if params["timeout"] is None else params["timeout"]
    ledger.check(study, keys)
    if timeout and on_flower.grid.get() is None and not sys.stderr.isatty():  # a terminal gets the progress bar
        say(f"Asking {', '.join(study.site_names)} through {params['folder'] or 'Flower'}.", stderr=True)
    transport: sf.Transport
    if params["folder"]:
        transport = FolderTransport(params["folder"], study, timeout)
    else:
        from securefed.flower import FlowerTransport

        if on_flower.grid.get() is None:
            on_flower.submit(Path(params["flower"]), context.obj)
        transport = FlowerTransport(on_flower.grid.get(), study, timeout)
    return ResumableConnection(study, keys, transport, ledger, restart=params["restart"])


def _check_outputs(params: dict[str, Any], inputs: list[Path]) -> None:
    """Before any work is done or anything released."""
    from securefed.results.export import writer_for
    from securefed.results.replacing import check_replaceable

    for path in params["out"] or ():
        writer_for(path, has_graph="statistic" not in params and ("by" not in params or "treatment" in params))
    for path in map(Path, filter(None, [*(params["out"] or ()), params["report"]])):
        if path.is_dir() or not path.absolute().parent.is_dir():
            raise sf.InputError(f"{path} cannot be written; name a file in a folder that exists")
        if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
            raise sf.InputError(f"{path} is also an input, and would be overwritten; choose another name")
    for path in map(Path, params["out"] or ()):
        # The headings of a user's own statistic are not known yet, so its CSV file is checked when it is written.
        if not ("statistic" in params and path.suffix.lower() == ".csv"):
            check_replaceable(path, path.suffix.lower())
    if params["report"]:
        check_replaceable(params["report"], ".html")


def _present(result: "sf.Result", params: dict[str, Any]) -> None:
    from securefed.cli.results import show_result
    from securefed.results import export

    # The result has cost budget, so neither a file that cannot be written nor a closed pipe may lose it.
    try:
        if params["json"]:
            typer.echo(export.as_json(result).decode(), nl=False)
        else:
            show_result(result)
    finally:
        for path in params["out"] or ():
            export.save(result, path)
        if params["report"]:
            export.save_page([result], params["report"])
