"""The `audit` command."""

import json as json_module
import warnings
from contextlib import nullcontext
from dataclasses import replace
from typing import Annotated

import numpy as np
import typer
from typer import Context, Option

import securefed as sf
from securefed.audit import Report, audit_backend, record
from securefed.cli import options as o
from securefed.cli import privacy as p
from securefed.cli.terminal import progress_bar, say

_STYLES = {"passed": "green", "failed": "bold red", "not applicable": "dim", "not examined": "yellow"}


def audit(
    context: Context,
    files: o.Files = None,
    backend: o.Backend = None,
    threshold: o.Threshold = None,
    method: Annotated[
        str, Option(help="The analysis whose sums are audited: tensor, entropy, ishc, hc, score, pc or vote.")
    ] = "tensor",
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
    json: o.Json = False,
    statistic: Annotated[str | None, Option(help="Audit this installed statistic on your files, not a method.")] = None,
    param: o.Param = None,
    schema: o.Schema = None,
    max_row_share: o.MaxRowShare = None,
    blur: o.Blur = None,
    encoding: o.Encoding = None,
    categorical: o.Categorical = None,
    epsilon: p.Epsilon = None,
    delta: p.Delta = None,
    bounds: p.Bounds = None,
    colluders: p.Colluders = None,
) -> None:
    """Check a backend, then one analysis of your files or of made-up data. Exits with 1 unless all is clear.

    With --epsilon the analysis is private, and the claim of that ε is tested too.

    \b
    Example:
      securefed audit --backend ckks
    """
    from securefed.analysis.opening import connect_tables
    from securefed.audit import audit_privacy
    from securefed.methods.ece.settings import METHODS as EFFECT_METHODS
    from securefed.methods.graphs.simulation import LinearModel

    chosen = sf.load_backend(backend or "shamir", **o.keywords(context.params, "threshold"))
    sites, generator = max(5, threshold or 0), np.random.default_rng(0)
    model = LinearModel.random(generator, 4, 0.5)
    privacy = p.privacy_of(context.params)
    tables = files or [model.sample(generator, 20_000 if privacy else 300) for _ in range(sites)]
    options = o.keywords(context.params, "split_by", *o.READING, *o.RULES)
    if privacy:
        made_up = dict.fromkeys(model.variables, (-40, 60))
        options["privacy"] = privacy if files else replace(privacy, bounds=made_up)
    with progress_bar():
        # Doubts about a graph of made-up data are of no use to anyone.
        with record() as recording, nullcontext() if files else warnings.catch_warnings(action="ignore"):
            if statistic:
                sf.ask(tables, o.statistic(statistic, param or []), chosen, **options)
            elif method in EFFECT_METHODS and privacy:
                names = options.get("columns") or list(options["privacy"].bounds or options.get("schema", ()))
                sf.fed_ece(tables, names, names, chosen, method, **options)
            elif method in EFFECT_METHODS:
                connection = connect_tables(tables, chosen, options)
                names = list(sf.Study.of(connection.study).holding)
                sf.fed_ece(connection, names, names, method=method)
            else:
                sf.fed_ishc(tables, chosen, method, **options)
        protocol = audit_backend(chosen, sites=sites)
        audited = f"the statistic {statistic}" if statistic else f"method {method}"
        subject = f"{protocol.subject}, and {audited} on {'your files' if files else 'made-up data'}"
        of_privacy = audit_privacy(privacy, len(recording.sums[0].study.sites)).findings if privacy else ()
        report = Report(subject, protocol.findings + recording.audit().findings + of_privacy)
    if json:
        typer.echo(json_module.dumps({"backend": chosen.name, **report.to_dict()}, indent=2))
    else:
        for line in str(report).splitlines():
            say(line, style=_STYLES.get(line[:14].strip()))
    raise typer.Exit(0 if report.passed else 1)
