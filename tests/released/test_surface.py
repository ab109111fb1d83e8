"""Everything that the release made public is still there, and takes what it took. Additions are allowed."""

import json
import pkgutil
import subprocess
import sys
from abc import ABC, abstractmethod
from importlib.util import find_spec
from pathlib import Path

import pytest

import securefed as sf
from securefed.cli import main
from tests.released import surface
from tests.released.scenarios import BACKENDS
from tests.released.surface import breaks

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_bytes())


def assert_kept(part, current):
    problems = breaks(RELEASED[part], current)
    assert not problems, "\n".join(problems)


def test_the_library(tmp_path):
    assert_kept("library", surface.describe_library(tmp_path))


@pytest.mark.parametrize("name", BACKENDS)
def test_a_backend(name):
    if name == "ckks":
        pytest.importorskip("tenseal")
    assert_kept(f"backend {name}", surface.describe_backend(name))


@pytest.mark.skipif(not find_spec("flwr"), reason="needs flwr")
def test_flower():
    assert_kept("flower", surface.describe_flower())


def test_the_fixture(leakage_audit):
    assert_kept("fixture", surface.describe_fixture(leakage_audit))


def test_the_commands():
    assert_kept("commands", surface.describe_commands())


@pytest.mark.slow
def test_the_json_output(tmp_path):
    assert_kept("json output", surface.describe_json_output(tmp_path))


def test_the_entry_points():
    assert_kept("entry points", surface.describe_entry_points())
    targets = surface.entry_points()
    assert pkgutil.resolve_name(targets["console_scripts"]["securefed"]) is main
    assert hasattr(pkgutil.resolve_name(targets["pytest11"]["securefed"]), "leakage_audit")


def test_the_package_runs_as_a_module():
    command = [sys.executable, "-m", "securefed", "--version"]
    output = subprocess.run(command, cwd=surface.PROJECT, capture_output=True, text=True, check=True).stdout
    assert output == f"securefed {sf.__version__}\n"


def signature_breaks(function, name="securefed.fed_ishc"):
    return breaks({name: RELEASED["library"][name]}, {name: {"parameters": surface.parameters(function)}})


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda sites, backend=None, method="tensor", *, knowledge=None, **o: 0, "replicates is gone"),
        (lambda data, backend=None, method="tensor", *, knowledge=None, replicates=12, **o: 0, "sites is gone"),
        (lambda sites, method="tensor", backend=None, *, knowledge=None, replicates=12, **o: 0, "left position 1"),
        (lambda sites, backend=None, *, method="tensor", knowledge=None, replicates=12, **o: 0, "left position 2"),
        (lambda sites, /, backend=None, method="tensor", *, knowledge=None, replicates=12, **o: 0, "given by name"),
        (lambda sites, backend=None, method="tensor", *, knowledge=None, replicates=13, **o: 0, "was 12, and is 13"),
        (lambda sites, backend=None, method="tensor", *, knowledge, replicates=12, **o: 0, "was None, and is gone"),
        (lambda sites, backend=None, method="tensor", *, knowledge=None, replicates=12, x, **o: 0, "newly required"),
        (lambda sites, backend=None, method="tensor", *, knowledge=None, replicates=12: 0, "**keywords is gone"),
    ],
)
def test_the_comparison_fails_on_a_broken_signature(function, problem):
    assert problem in "\n".join(signature_breaks(function))


def test_the_comparison_allows_new_optional_parameters():
    def wider(sites, backend=None, method="tensor", last=0, *, first=0, knowledge=None, replicates=12, **keywords): ...

    assert signature_breaks(wider) == []


def test_the_comparison_fails_on_a_broken_class():
    class Before(ValueError, ABC):  # noqa: N818
        code = "before"

        def __init__(self):
            self.site = ""

        def check(self): ...

    class After(ABC):
        code = "after"

        def __init__(self):
            self.party = ""

        @abstractmethod
        def check(self): ...

    assert breaks(surface.describe_class("C", Before, Before()), surface.describe_class("C", After)) == [
        "C: ValueError is gone",
        "C: Exception is gone",
        "C: BaseException is gone",
        "C: check is newly required",
        "C.code: value 'before' became 'after'",
        "C.site is gone",
    ]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("securefed effect --alpha", {"default": 0.05}),
        ("securefed effect --json", {"switch": False}),
        ("securefed approve", {"needs": ["--key", "--reason"]}),
        ("securefed approve", {"arguments": []}),
        ("securefed discover", {"arguments": [{"name": "files", "required": True, "many": True}]}),
        ("securefed discover", {"arguments": [{"name": "files", "required": False, "many": False}]}),
    ],
)
def test_the_comparison_fails_on_a_broken_command(name, change):
    commands = RELEASED["commands"]
    assert len(breaks(commands, commands | {name: commands[name] | change})) == 1


@pytest.mark.parametrize(("default", "is_allowed"), [(20, True), (100, True), (19, False), (None, False)])
def test_the_default_budget_may_only_rise(default, is_allowed):
    def causal_study(
        sites, coordinator, key_holder=None, *, columns, methods=("tensor", "score"), max_sums=default, **settings
    ): ...

    commands, flag = RELEASED["commands"], "securefed study --max-sums"
    assert (not signature_breaks(causal_study, "securefed.deploy.causal_study")) == is_allowed
    assert (not breaks(commands, commands | {flag: commands[flag] | {"default": default}})) == is_allowed
