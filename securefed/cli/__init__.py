"""The `securefed` command.

Every module here is imported for `securefed --help`, which must be quick. So they use the library through its lazy
exports (`sf.fed_ishc`), and import NumPy, pandas and the library's inner modules only inside functions.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Annotated

import typer

from securefed.cli import analyses, audit, demo, flower, planning, saved_results, study_setup, taking_part
from securefed.cli.help_pages import Command, CommandGroup
from securefed.cli.options.groups import expand_groups
from securefed.cli.terminal import fail, show_warning
from securefed.errors import SecureFedError, SecureFedWarning
from securefed.version import __version__

_DEPLOYMENT_PANEL = "Commands for parties on separate machines"


def _add_command(parent: typer.Typer, command: Callable[..., None], panel: str | None = None) -> None:
    parent.command(cls=Command, rich_help_panel=panel)(expand_groups(command))


app = typer.Typer(
    help="Analyse tables that several sites hold and may not pool. Only sums over all sites are revealed.\n\n"
    "Example: securefed demo",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    cls=CommandGroup,
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},
)
command: Callable[..., None]
for command in (
    demo.demo,
    analyses.discover,
    analyses.effect,
    analyses.describe,
    analyses.survival,
    analyses.ask,
    planning.forecast,
    planning.schema,
    saved_results.show,
    saved_results.report,
    saved_results.predict,
    audit.audit,
):
    _add_command(app, command)
for command in (
    study_setup.keygen,
    study_setup.study,
    taking_part.join,
    study_setup.check,
    study_setup.approve,
    taking_part.serve,
    taking_part.ledger,
):
    _add_command(app, command, _DEPLOYMENT_PANEL)

_flower_app = typer.Typer(
    help="Exchange a study's messages through Flower instead of a folder.\n\nExample: securefed flower local --help",
    no_args_is_help=True,
    cls=CommandGroup,
)
for command in (flower.node, flower.local):
    _add_command(_flower_app, command)
app.add_typer(_flower_app, name="flower", rich_help_panel=_DEPLOYMENT_PANEL)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"securefed {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    # The first argument of our own warnings knows how the command line spells the options that it names.
    show_warning(message.args[0] if isinstance(message, SecureFedWarning) else message)


def main(arguments: list[str] | None = None) -> None:
    """Run the command, and exit.

    The status is 0 when done, 1 if the audit found a leak, 2 on bad input or a refusal, and 3 while waiting for other
    parties.
    """
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # a name must not crash a terminal that lacks its letters
    command_line = sys.argv[1:] if arguments is None else arguments
    with warnings.catch_warnings(action="always", category=SecureFedWarning):
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="securefed", obj=command_line)
        except SecureFedError as error:
            fail(error)
