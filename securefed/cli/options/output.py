"""The flags that say how a result is printed and saved."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import securefed as sf
from securefed.cli.options.groups import OptionGroup
from securefed.errors import InputError


class OutputOptions(OptionGroup):
    """Where a result goes."""

    panel = "Output"

    json: Annotated[bool, Option("--json", help="Print the result as JSON, with nothing else on standard output.")] = (
        False
    )
    out: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Save the result as .json, .csv, .graphml, .dot, .png or .svg. Can be repeated."),
    ] = None
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Save a report as a single HTML page.")] = None

    def check(self, inputs: Sequence[Path], *, has_graph: bool = True, has_known_headings: bool = True) -> None:
        """Refuse outputs that cannot be written. Call this first, because an analysis spends budget.

        Args:
            inputs: The files that the command reads.
            has_graph: Whether the result can have a graph, which some formats need.
            has_known_headings: False for a user's own statistic. An existing CSV file is recognised as an earlier
                output by its headings, so that check then waits until the file is written.
        """
        from securefed.results.export import writer_for
        from securefed.results.replacing import check_replaceable

        for path in self.out or []:
            writer_for(path, has_graph=has_graph)
            check_destination(path, inputs)
            ending = path.suffix.lower()
            if has_known_headings or ending != ".csv":
                check_replaceable(path, ending)
        if self.report:
            check_destination(self.report, inputs)
            check_replaceable(self.report, ".html")

    def present(self, result: "sf.Result") -> None:
        """Print the result, and write its files."""
        from securefed.cli.results import show_result
        from securefed.results import export

        # The result has cost budget. Printing comes first in case a file cannot be written, and the files are written
        # even if printing fails on a closed pipe.
        try:
            if self.json:
                typer.echo(export.as_json(result).decode(), nl=False)
            else:
                show_result(result)
        finally:
            for path in self.out or []:
                result.save(path)
            if self.report:
                sf.save_report([result], self.report)


def check_destination(path: Path, inputs: Sequence[Path]) -> None:
    """Refuse an output path that has no folder, or that is one of the command's inputs."""
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise InputError(f"{path} cannot be written; name a file in a folder that exists")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"the output {path} is also an input, and would be overwritten; choose another name")
