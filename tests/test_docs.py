"""Runs the manual: each page's `python` and `sh` blocks, in order, in a folder that holds the demo's tables."""

import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="the examples use a POSIX shell")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, request):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    blocks = BLOCK.findall(page.read_text("utf-8"))
    if page.name == "trial.md":
        shutil.copytree(request.getfixturevalue("shared") / "data/ist", tmp_path, dirs_exist_ok=True)
    elif not any("demo --write" in code for _, code in blocks):
        blocks.insert(0, ("sh", "securefed demo --write ."))
    for language, code in blocks:
        (script := tmp_path / "test_example.py").write_text(code, "utf-8")
        runner = ["sh", "-e"] if language == "sh" else [sys.executable, *["-m", "pytest"] * ("def test_" in code)]
        ran = subprocess.run(
            [*runner, script], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400
        )
        assert ran.returncode == 0, code + ran.stdout + ran.stderr
        assert all(printed in ran.stdout for printed in re.findall(r"print\(.*\)  # (\[.*)", code))


def test_the_own_transport_example():
    assert subprocess.check_output([sys.executable, ROOT / "examples/own_transport.py"], text=True) == "[39. 79.]\n"


@pytest.mark.parametrize("module", ["", ".audit", ".backends", ".conformance", ".deploy", ".flower"])
def test_every_export_exists_and_is_documented(module):
    if module == ".flower":
        pytest.importorskip("flwr")
    package, manual = import_module(f"securefed{module}"), (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in package.__all__ if getattr(package, name) and not re.search(rf"`{name}\b", manual)] == []


def test_the_architecture_page_lists_the_whole_package():
    layout = (ROOT / "docs/architecture.md").read_text("utf-8").split("```text")[1].split("protocols/")[0]
    present = {path.name + "/" * path.is_dir() for path in (ROOT / "securefed").iterdir()}
    assert set(re.findall(r"(?:^  |, )(\w+(?:/|\.py))", layout, re.MULTILINE)) - {
        "checking/",
        "ishc/",
        "ece/",
        "regression/",
        "describe/",
        "private/",
    } == present - {
        "__init__.py",
        "__pycache__/",
        "py.typed",
    }


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "SECURITY.md", ROOT / "CHANGELOG.md", *ROOT.glob("protocols/**/*.md")],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
