"""What the commands print. Results go to standard output, and all else to standard error."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from securefed import progress
from securefed.errors import RefusalError, SecureFedError, WaitingError, explain
from securefed.option_text import Advice
from securefed.results.content import printable


def console(stderr: bool = False) -> Console:
    # No markup, emoji or highlighting: a column may be called [bold] or :x:.
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = 10_000
    return made


def say(*lines: str, style: str | None = None, stderr: bool = False) -> None:
    for line in lines:
        console(stderr).print(printable(line), style=style, soft_wrap=True)


def heading(text: str) -> None:
    say("", text, style="bold")


def as_flags(message: object) -> str:
    """Spell the options in a message as the command line does."""
    return Advice.of(message).for_command_line


def show_warning(message: object) -> None:
    say(f"warning: {as_flags(message)}", style="yellow", stderr=True)


def fail(error: SecureFedError) -> NoReturn:
    is_waiting = isinstance(error, WaitingError)
    say(f"{'waiting' if is_waiting else 'error'}: {as_flags(error.advice)}", style="red", stderr=True)
    if isinstance(error, RefusalError) and error.__cause__:  # in a rehearsal, the site is this process
        say(f"At that site: {explain(error.__cause__)}", style="red", stderr=True)
    raise SystemExit(3 if is_waiting else 2)


@contextmanager
def progress_bar(enabled: bool = True) -> Iterator[None]:
    """Show what is going on, if standard error is a terminal."""
    errors = console(stderr=True)
    if not (enabled and errors.is_terminal):
        yield
        return
    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=errors, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting")
        with progress.watching(
            lambda text, done, total: bar.update(task, description=printable(text), completed=done, total=total)
        ):
            yield


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="underline")
    for name in headings:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console().print(table)
