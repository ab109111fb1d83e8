"""Prints for the commands. Results go to standard output. Warnings, errors and progress go to standard error."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from threading import Timer
from typing import TYPE_CHECKING, NoReturn

from securefed import progress
from securefed.errors import RefusalError, SecureFedError, WaitingError, explain
from securefed.names import printable
from securefed.option_text import Advice

if TYPE_CHECKING:
    from rich.console import Console

_SECONDS_BEFORE_A_LINE = 2.0


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    # Markup, emoji and highlighting are off, because a column may be called [bold] or :x:.
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = 10_000  # so that lines in a file or a pipe are not wrapped
    return made


def say(*lines: str, style: str | None = None, stderr: bool = False) -> None:
    """Print lines of text. Control characters are spelled out, so that a name cannot steer the terminal."""
    for line in lines:
        console(stderr).print(printable(line), style=style, soft_wrap=True)


def heading(text: str) -> None:
    say("", text, style="bold")


def as_flags(message: object) -> str:
    """Return a message with its options written as flags: `--max-depth 2` in place of `max_depth=2`."""
    return Advice.of(message).for_command_line


def show_warning(message: object) -> None:
    say(f"warning: {as_flags(message)}", style="yellow", stderr=True)


def fail(error: SecureFedError) -> NoReturn:
    """Print an error and exit: with status 3 if a party is silent or the folder is down, and otherwise with 2."""
    is_waiting = isinstance(error, WaitingError) or error.code == "outage"
    say(f"{'waiting' if is_waiting else 'error'}: {as_flags(error.advice)}", style="red", stderr=True)
    if isinstance(error, RefusalError) and error.__cause__:  # the cause is known if the site ran in this process
        say(f"At that site: {explain(error.__cause__)}", style="red", stderr=True)
    raise SystemExit(3 if is_waiting else 2)


@contextmanager
def progress_bar(enabled: bool = True, or_lines: bool = False) -> Iterator[None]:
    """Show the library's progress reports during the block, if standard error is a terminal.

    With `or_lines`, they are otherwise printed as lines, for a log.
    """
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    errors = console(stderr=True)
    if or_lines and not errors.is_terminal:
        with _ProgressLines() as lines, progress.watching(lines):
            yield
        return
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


class _ProgressLines(AbstractContextManager["_ProgressLines"]):
    """Prints the report with which a wait for several parties begins, and any other report that stands for a while."""

    def __init__(self) -> None:
        self._latest = ""
        self._timer = Timer(0, say)  # never started; it only gives the first report something to cancel

    def __call__(self, activity: str, done: int, total: int) -> None:
        if activity == self._latest:
            return
        self._latest = activity
        self._timer.cancel()
        if done == 0 and total > 1:
            say(activity, stderr=True)
            return
        self._timer = Timer(_SECONDS_BEFORE_A_LINE, say, [activity], {"stderr": True})
        self._timer.start()

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.table import Table

    table = Table(box=None, pad_edge=False, header_style="underline")
    for name in headings:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console().print(table)
