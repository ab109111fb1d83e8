"""The `securefed` command."""

import sys
import warnings

import typer

from securefed.cli import analyses, audit, demo, deployment, flower, privacy
from securefed.cli.terminal import fail, show_warning
from securefed.errors import SecureFedError, SecureFedWarning
from securefed.version import __version__

app = typer.Typer(
    help="Learn cause and effect from tables that may not be pooled.\n\nExample: securefed demo",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",
)
for command in (
    demo.demo,
    analyses.discover,
    analyses.effect,
    analyses.describe,
    analyses.ask,
    privacy.forecast,
    analyses.schema,
    analyses.show,
    analyses.report,
    audit.audit,
):
    app.command()(command)
for step in (
    deployment.keygen,
    deployment.study,
    deployment.check,
    deployment.approve,
    deployment.serve,
    deployment.ledger,
):
    app.command(rich_help_panel="Separate machines")(step)
app.add_typer(flower.app, name="flower", rich_help_panel="Separate machines")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"securefed {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Show the version."),
) -> None:
    pass


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    show_warning(message.args[0] if isinstance(message, SecureFedWarning) else message)


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 when done, 1 if the audit found a leak, 2 on bad input or a refusal, and 3 while waiting."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # a name must not crash a terminal that lacks its letters
    with warnings.catch_warnings(action="always", category=SecureFedWarning):
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="securefed", obj=sys.argv[1:] if arguments is None else arguments)
        except SecureFedError as error:
            fail(error)
