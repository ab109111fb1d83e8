"""The `audit` command."""

import json as json_module
import warnings
from dataclasses import replace
from typing import Annotated, Any

import typer
from typer import Option

import securefed as sf
from securefed.cli.options.parsing import parse_statistic
from securefed.cli.options.privacy import PrivacyOptions
from securefed.cli.options.settings import StatisticParams, TableOptions
from securefed.cli.terminal import progress_bar, say

_STYLE_OF_STATUS = {"passed": "green", "failed": "bold red", "not applicable": "dim", "not examined": "yellow"}
_FEWEST_SITES = 5
_MADE_UP_BOUNDS = (-40, 60)


def audit(
    *,
    method: Annotated[
        str,
        Option(help="The analysis to audit: auto, tensor, entropy, ishc or hc (discover); score, pc or vote (effect)."),
    ] = "auto",
    statistic: Annotated[
        str | None, Option(help="Audit this installed statistic on your files, in place of --method.")
    ] = None,
    param: StatisticParams = None,
    json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    tables: TableOptions,
    privacy_options: PrivacyOptions,
) -> None:
    """Look for leaks in a backend, and in one analysis of your files or of made-up data.

    The exit status is 1 if a check fails or cannot run. With --epsilon the analysis is differentially private, and
    the audit also tests that ε holds. With --link it checks what each party of the linked analysis can see.

    \b
    Example:
      securefed audit --backend ckks
    """
    backend = tables.backend.load()
    site_count = max(_FEWEST_SITES, tables.backend.threshold or 0)
    privacy = privacy_options.to_privacy()
    options = tables.keywords()
    if privacy:
        options["privacy"] = privacy
    sites: list[Any] = tables.files or _made_up_tables(site_count, rows=20_000 if privacy else 300)
    if "link" in options and not tables.files:
        sites = _cut_by_columns(sites[0], options["link"])
    if privacy and not tables.files:
        options["privacy"] = replace(privacy, bounds=dict.fromkeys(sites[0].columns, _MADE_UP_BOUNDS))

    with progress_bar():
        with sf.audit.record() as recording, warnings.catch_warnings():
            if not tables.files:
                warnings.simplefilter("ignore")  # doubts about a graph of made-up data help nobody
            if statistic:
                sf.ask(sites, parse_statistic(statistic, param), backend, **options)
            else:
                _run_method(method, sites, backend, options)
        backend_report = sf.audit.audit_backend(backend, sites=site_count)
        findings = backend_report.findings + recording.audit().findings
        if privacy:
            findings += sf.audit.audit_privacy(privacy, len(recording.sums[0].study.sites)).findings

    audited = f"the statistic {statistic}" if statistic else f"method {method}"
    data = "your files" if tables.files else "made-up data"
    report = sf.audit.Report(f"{backend_report.subject}, and {audited} on {data}", findings)
    if json:
        typer.echo(json_module.dumps({"backend": backend.name, **report.to_dict()}, indent=2))
    else:
        for line in str(report).splitlines():
            say(line, style=_style_of(line))
    raise typer.Exit(0 if report.passed else 1)


def _made_up_tables(site_count: int, rows: int) -> list[Any]:
    import numpy as np

    from securefed.methods.graphs.simulation import LinearModel

    generator = np.random.default_rng(0)
    model = LinearModel.random(generator, 4, 0.5)
    return [model.sample(generator, rows) for _ in range(site_count)]


def _cut_by_columns(table: Any, link: str) -> list[Any]:
    """Give each of two sites half of the columns, and an identifier for every patient."""
    identifiers = {link: [f"P{number:06}" for number in range(len(table))]}
    return [table.iloc[:, start::2].assign(**identifiers) for start in range(2)]


def _run_method(method: str, sites: list[Any], backend: "sf.backends.Backend", options: dict[str, Any]) -> None:
    """Run a discovery, or ask for the effect of every column on every other."""
    from securefed.analysis.in_process import connect_tables
    from securefed.methods.ece.settings import METHODS as EFFECT_METHODS

    if method not in EFFECT_METHODS:
        sf.fed_ishc(sites, backend, method, **options)
    elif "privacy" in options:
        columns = options.get("columns") or list(options["privacy"].bounds or options.get("schema", ()))
        sf.fed_ece(sites, columns, columns, backend, method, **options)
    else:
        connection = connect_tables(sites, backend, options)
        columns = list(sf.Study.of(connection.study).holding)
        sf.fed_ece(connection, columns, columns, method=method)


def _style_of(line: str) -> str | None:
    """Colour a line of the report by the status with which it starts."""
    for status, style in _STYLE_OF_STATUS.items():
        if line.lstrip().startswith(f"{status} "):
            return style
    return None
