"""Lays out `--help` as plain text, in sections.

Typer can draw such sections itself, but it imports a Markdown renderer to do so, which doubles the time of `--help`.
A section's heading is the `rich_help_panel` of its options or commands.
"""

import inspect
from collections import defaultdict
from typing import Any, get_args, get_type_hints

from typer.core import TyperArgument, TyperCommand, TyperGroup

_Sections = dict[str, list[tuple[str, str]]]


class Command(TyperCommand):
    """A command whose help lists its arguments first, and then its options under their groups' headings."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: _Sections = defaultdict(list, {"Arguments": [], "Options": []})
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            if record is None:
                continue
            label, text = record
            if isinstance(parameter, TyperArgument):
                sections["Arguments"].append((label, self._help_of_argument(parameter)))
            else:
                # Typer 0.20 escapes "[default: ...]" for its own renderer, even when that is turned off.
                sections[_heading_of(parameter, "Options")].append((label, text.replace("\\[", "[")))
        _write(sections, formatter)

    def _help_of_argument(self, argument: TyperArgument) -> str:
        """Read the help from the function's annotation, because Typer 0.20 loses it when it runs on Click 8.5."""
        _, declared = get_args(get_type_hints(self.callback, include_extras=True)[str(argument.name)])
        return str(declared.help)


class CommandGroup(TyperGroup):
    """A group of commands whose help gives each command's whole summary line, which Click would cut short."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections: _Sections = defaultdict(list)
        for name, command in self.commands.items():
            summary = inspect.cleandoc(command.help or "").partition("\n")[0]
            sections[_heading_of(command, "Commands")].append((name, summary))
        _write(sections, formatter)


def _heading_of(option_or_command: object, default: str) -> str:
    heading = getattr(option_or_command, "rich_help_panel", None)
    return heading if isinstance(heading, str) else default


def _write(sections: _Sections, formatter: Any) -> None:
    for heading, rows in sections.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl(rows)
