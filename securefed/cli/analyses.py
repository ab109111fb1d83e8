"""The commands that run an analysis: `discover`, `effect`, `describe`, `survival` and `ask`."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import securefed as sf
from securefed.cli.options.groups import OptionGroup
from securefed.cli.options.output import OutputOptions
from securefed.cli.options.parsing import parse_names, parse_numbers, parse_statistic, parse_terms
from securefed.cli.options.privacy import AnalysisPrivacyOptions
from securefed.cli.options.settings import DiscoveryMethod, KnowledgeOptions, StatisticParams, TableOptions
from securefed.cli.options.transports import ConnectionOptions
from securefed.cli.terminal import progress_bar

CheckFit = Annotated[bool, Option(help="Check that the learned graph fits the data. This takes one more sum.")]

Confidence = Annotated[float, Option(help="The level of the confidence intervals.")]
Start = Annotated[
    str | None,
    Option(metavar="COLUMN", help="The time after which each row is at risk: for late entry, or start and stop rows."),
]
Arms = Annotated[
    str | None,
    Option(
        metavar="COLUMN", help="Compare the groups of this column or term, such as a trial's arms or 'cut(age,65)'."
    ),
]


MaxTraffic = Annotated[
    float | None,
    Option(metavar="BYTES", help="With --link: use only pairs of columns if more would send this much. Default: 4e9."),
]


class AnalysisOptions(OptionGroup):
    """What every analysis takes: the sites, as files or as a connection, and where the result goes."""

    context: Context
    where: Annotated[
        str | None,
        Option(
            metavar="FILTER", help="Use only the rows that meet this filter, such as \"age >= 18 and ward != 'ICU'\"."
        ),
    ] = None
    tables: TableOptions
    connection: ConnectionOptions
    output: OutputOptions

    def input_files(self) -> list[Path]:
        return [*(self.tables.files or []), *self.tables.reading.input_files(), *self.connection.input_files()]

    def run(
        self, analysis: Callable[..., "sf.Result"], privacy: AnalysisPrivacyOptions | None, **keywords: Any
    ) -> None:
        """Call one of the library's analyses on the sites, and present its result."""
        command_line: list[str] = self.context.obj
        files = self.tables.files or []
        connection = self.connection.connect(files, command_line) if self.connection.is_given else None

        keywords |= self.tables.backend.keywords() | self.tables.keywords()
        if self.where is not None:
            keywords["where"] = self.where
        if privacy is not None and privacy.keywords():
            keywords["privacy"] = privacy.to_privacy(sf.Study.of(connection.study) if connection else None)
        with progress_bar(or_lines=self.connection.may_wait):
            result = analysis(connection or files, **keywords)

        disclosure = replace(result.disclosure, command=shlex.join(["securefed", *command_line]))
        self.output.present(replace(result, disclosure=disclosure))


def discover(
    *,
    method: DiscoveryMethod = "auto",
    given: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="Columns that no other column causes, such as sex or ward. They are adjusted for."),
    ] = None,
    outliers: Annotated[
        str, Option(help="keep or trim the outlying rows. By default only a later stage of auto trims them.")
    ] = "auto",
    check_fit: CheckFit = True,
    max_traffic: MaxTraffic = None,
    knowledge: KnowledgeOptions,
    analysis: AnalysisOptions,
    privacy: AnalysisPrivacyOptions,
) -> None:
    """Learn which columns cause which, from one table for each site.

    \b
    Example:
      securefed discover a.csv b.csv c.csv --columns age,dose,bp --report graph.html
    """
    analysis.output.check(analysis.input_files())
    keywords: dict[str, Any] = {
        "method": method,
        "given": parse_names(given),
        "outliers": outliers,
        "check_fit": check_fit,
    }
    if max_traffic is not None:
        keywords["max_traffic"] = max_traffic
    analysis.run(sf.fed_ishc, privacy, **keywords, **knowledge.keywords())


class AdjustmentOptions(OptionGroup):
    """How `effect` decides which columns to adjust for."""

    panel = "What to adjust for"

    adjustment_set: Annotated[
        list[str] | None,
        Option(
            metavar="A,B",
            help="Adjust for these columns or terms, such as 'sex,spline(age)', and use no graph. Give '' for none.",
        ),
    ] = None
    graph: Annotated[
        Path | None,
        Option(
            help="Take the adjustment from this graph: a CSV edge list (from,to), or a saved .json, .graphml or .dot."
        ),
    ] = None
    unobserved: Annotated[list[str] | None, Option(metavar="A,B", help="Nodes of --graph that were not measured.")] = (
        None
    )
    estimator: Annotated[str, Option(help="How to choose the adjustment from a graph: optimal, local or global.")] = (
        "optimal"
    )

    def keywords(self) -> dict[str, Any]:
        keywords = super().keywords() | {"unobserved": parse_names(self.unobserved)}
        if self.adjustment_set:
            keywords["adjustment_set"] = parse_terms(self.adjustment_set)
        return keywords


class GraphLearningOptions(OptionGroup):
    """How `effect` learns a graph when it is given neither a graph nor an adjustment set."""

    panel = "Learning a graph (without --adjustment-set or --graph)"

    method: Annotated[str, Option(help="How to learn it: score, pc, or vote as the FedECE paper describes it.")] = (
        "score"
    )
    alpha: Annotated[float, Option(help="For pc and vote: the significance level of the independence tests.")] = 0.01
    max_depth: Annotated[int | None, Option(help="For pc and vote: the most columns that a test conditions on.")] = None
    beta: Annotated[float, Option(help="For vote: the share of sites that must vote to keep an edge.")] = 0.3
    site_weights: Annotated[str, Option(help="For vote: equal, or rows to weight each site by its size.")] = "equal"
    resamples: Annotated[
        int | None,
        Option(help="How many resampled graphs go into the interval that allows for a wrong graph. Default: 80."),
    ] = None
    check_fit: CheckFit = True


class ModelOptions(OptionGroup):
    """The regression with which `effect` estimates an effect."""

    panel = "The regression model"

    model: Annotated[
        str,
        Option(help="The kind of regression, such as linear, logistic for a yes/no outcome, or cox for survival."),
    ] = "linear"
    time: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Each patient's follow-up time, for models of survival or of rates."),
    ] = None
    start: Start = None
    event: Annotated[
        str | None,
        Option(metavar="LEVEL", help="The outcome's level or value that is the event, such as deceased or 2."),
    ] = None
    errors: Annotated[
        str | None, Option(help="The kind of standard errors: robust or classical. The default depends on --model.")
    ] = None
    confidence: Confidence = 0.95
    splines: Annotated[
        bool, Option(help="For aipw: use splines of the continuous covariates if the rows allow it.")
    ] = True
    center: Annotated[
        str, Option(help="site gives each site its own intercept. pooled fits as if the tables were stacked.")
    ] = "site"
    by: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Estimate the effect in each subgroup of this column, and test if they differ."),
    ] = None
    one_sum: Annotated[
        bool, Option("--one-sum", help="Let each site fit the model alone, and average the fits. It takes fewer sums.")
    ] = False
    pairwise: Annotated[
        bool,
        Option("--pairwise", help="Keep a site that lacks a covariate, and use the pairs of columns that it has."),
    ] = False


def effect(
    *,
    treatment: Annotated[list[str], Option(metavar="A,B", help="The column or columns whose effect you want.")],
    outcome: Annotated[list[str], Option(metavar="A,B", help="The column or columns that they may affect.")],
    max_traffic: MaxTraffic = None,
    adjustment: AdjustmentOptions,
    model: ModelOptions,
    learning: GraphLearningOptions,
    knowledge: KnowledgeOptions,
    analysis: AnalysisOptions,
    privacy: AnalysisPrivacyOptions,
) -> None:
    """Estimate a treatment's total effect on an outcome, from one table for each site.

    \b
    Example:
      securefed effect a.csv b.csv c.csv --treatment dose --outcome bp --tier age,sex --tier dose,bp
      securefed effect a.csv b.csv c.csv --treatment drug --outcome died --adjustment-set age,sex --model logistic
    """
    inputs = analysis.input_files()
    if adjustment.graph:
        inputs.append(adjustment.graph)
    analysis.output.check(inputs)
    keywords = adjustment.keywords() | model.keywords() | learning.keywords() | knowledge.keywords()
    if max_traffic is not None:
        keywords["max_traffic"] = max_traffic
    analysis.run(sf.fed_ece, privacy, treatment=parse_terms(treatment), outcome=parse_terms(outcome), **keywords)


def describe(
    *,
    by: Arms = None,
    analysis: AnalysisOptions,
    privacy: AnalysisPrivacyOptions,
) -> None:
    """Make a baseline table of counts, means, quartiles and missing values. Small counts are hidden.

    With differential privacy nothing is hidden, and every number has noise.

    \b
    Example:
      securefed describe a.csv b.csv c.csv --by drug --columns age,sex,ward
    """
    analysis.output.check(analysis.input_files(), has_graph=False)
    analysis.run(sf.fed_describe, privacy, by=by)


def survival(
    *,
    time: Annotated[str, Option(metavar="COLUMN", help="Each patient's time to the event or to censoring.")],
    event: Annotated[str, Option(metavar="COLUMN", help="The column that says whether the time ended in the event.")],
    event_level: Annotated[
        str | None, Option(metavar="LEVEL", help="The level or value of --event that is the event, such as deceased.")
    ] = None,
    by: Arms = None,
    times: Annotated[
        list[str] | None,
        Option(metavar="T,U", help="Give the survival and the numbers at risk at these times. Default: round times."),
    ] = None,
    start: Start = None,
    confidence: Confidence = 0.95,
    analysis: AnalysisOptions,
) -> None:
    """Estimate Kaplan-Meier curves and their medians, and compare them by the log-rank test.

    \b
    Example:
      securefed survival a.csv b.csv c.csv --time days --event died --by drug --times 180,365 --report curves.html
    """
    analysis.output.check(analysis.input_files(), has_graph=False)
    keywords = {"time": time, "event": event, "event_level": event_level, "by": by, "start": start}
    chosen_times = parse_numbers("--times", times) if times else None
    analysis.run(sf.fed_survival, None, times=chosen_times, confidence=confidence, **keywords)


def ask(
    *,
    statistic: Annotated[str, Argument(help="The name of a statistic that an installed package provides.")],
    param: StatisticParams = None,
    analysis: AnalysisOptions,
) -> None:
    """Sum your own statistic over the sites, and show the total as a table.

    \b
    Example:
      securefed ask histogram a.csv b.csv c.csv --param column=age --param edges=0,40,65,120
    """
    analysis.output.check(analysis.input_files(), has_graph=False, has_known_headings=False)
    analysis.run(sf.ask, privacy=None, statistic=parse_statistic(statistic, param))
