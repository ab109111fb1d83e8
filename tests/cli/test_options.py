"""Options are declared once, in groups, and every command that takes a group has all of its flags."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated

import pytest
import typer
from typer.main import get_command
from typer.testing import CliRunner

import securefed as sf
from securefed.cli import app
from securefed.cli.options import reading
from securefed.cli.options.groups import OptionGroup, expand_groups
from securefed.protocol.study import DEFAULT_MAX_SUMS
from securefed.tables.reading import Reading
from tests.support import from_edges

COMMANDS = get_command(app).commands
COMMANDS |= {f"flower {name}": command for name, command in COMMANDS["flower"].commands.items()}
ANALYSES = ["discover", "effect", "describe", "ask", "audit"]


def options_of(command):
    return {option.name: option for option in COMMANDS[command].params}


def call(command, *arguments):
    single = typer.Typer()
    single.command()(expand_groups(command))
    ran = CliRunner().invoke(single, arguments, catch_exceptions=False)
    assert ran.exit_code == 0, ran.output
    return ran.output


class Inner(OptionGroup):
    panel = "Inner things"

    depth: Annotated[int | None, typer.Option()] = None
    width: Annotated[int, typer.Option()] = 3


class Outer(OptionGroup):
    inner: Inner
    name: Annotated[str, typer.Argument()]


def test_a_command_gets_its_groups_back():
    def command(outer: Outer, loud: bool = False):
        typer.echo((outer.name, outer.inner.keywords(), loud))

    assert call(command, "x", "--loud") == "('x', {'width': 3}, True)\n"
    assert call(command, "x", "--depth", "0") == "('x', {'depth': 0, 'width': 3}, False)\n"
    assert "Inner things" in call(command, "--help")


def test_two_groups_cannot_declare_the_same_option():
    def command(outer: Outer, inner: Inner): ...

    with pytest.raises(ValueError, match="duplicate"):
        expand_groups(command)


def test_a_new_field_of_reading_becomes_a_flag(monkeypatch):
    @dataclass(frozen=True)
    class Wider(Reading):
        skip_rows: int = field(default=0, metadata={"help": "Skip rows."})
        strict: bool = field(default=False, metadata={"help": "Guess nothing."})
        dates: Sequence[str] = field(default=(), metadata={"help": "Read as dates."})

    def command(options: reading.SiteReadingOptions):
        typer.echo(options.keywords())

    monkeypatch.setattr(reading, "Reading", Wider)
    assert call(command) == "{}\n"
    given = call(command, "--skip-rows", "2", "--strict", "--dates", "born,died")
    assert given == "{'skip_rows': 2, 'strict': True, 'dates': ['born', 'died']}\n"


@pytest.mark.parametrize("command", [*ANALYSES, "schema"])
def test_commands_that_read_tables_have_every_reading_option(command):
    assert {option.name for option in fields(Reading)} <= set(options_of(command))


@pytest.mark.parametrize("command", [*ANALYSES, "study"])
def test_commands_that_apply_rules_have_every_rule(command):
    flags = set(options_of(command))
    assert {option.name for option in fields(sf.Rules)} - {"blur"} <= flags
    assert ("exact" if command == "study" else "blur") in flags


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_has_help(run, command):
    options = [option for option in COMMANDS[command].params if option.param_type_name == "option"]
    assert [option.name for option in options if not option.help] == []
    shown = run(*command.split(), "--help").out
    assert [option.name for option in options if option.opts[0] not in shown] == []
    assert " None\n" not in shown  # an argument without help
    assert "\\[" not in shown


def test_the_help_has_a_section_for_each_group(run):
    shown = run("describe", "--help").out
    assert re.search(r"Arguments:.*One table for each site.*Disclosure rules:.*--max-row-share", shown, re.DOTALL)
    assert re.search(r"Commands:.*discover.*separate machines:.*keygen", run("--help").out, re.DOTALL)


def test_the_help_states_the_library_s_defaults():
    for name in ("min_rows", "min_differing", "max_row_share", "max_release_ratio"):
        assert f"Default: {getattr(sf.Rules(), name)}." in options_of("study")[name].help
    assert f"Default: {DEFAULT_MAX_SUMS}." in options_of("study")["max_sums"].help


def test_describe_applies_the_rules_that_it_is_given(run):
    for name, table in zip("abc", from_edges("xy"), strict=True):
        table.to_csv(f"{name}.csv")
    files = "a.csv", "b.csv", "c.csv"
    run("describe", *files, "--max-row-share", 0.8, "--max-dropped", 0.1, "--max-release-ratio", 0.4)
    assert "--max-row-share" in run("describe", *files, "--max-row-share", 0.1, status=2).err
