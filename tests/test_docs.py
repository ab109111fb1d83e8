"""Runs the manual: each page's `python` and `sh` blocks, in order, in a folder that holds the demo's tables."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUNNABLE_BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
ANY_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def prose_of(page):
    return ANY_BLOCK.sub("", page.read_text("utf-8"))


def links_in(page):
    """Yield the file that each link leads to, and the link's anchor or an empty string."""
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        yield target.resolve(), anchor


def anchors_in(page):
    """List the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def runner_for(language, code):
    if language == "sh":
        return ["sh", "-e"]
    if "def test_" in code:
        return [sys.executable, "-m", "pytest"]
    return [sys.executable]


@pytest.fixture(scope="module")
def demo_tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    subprocess.run([sys.executable, "-m", "securefed", "demo", "--write", folder], check=True, capture_output=True)
    return folder


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="the examples use a POSIX shell")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if RUNNABLE_BLOCK.search(page.read_text("utf-8"))], ids=page_id
)
def test_the_examples_run(page, tmp_path, request):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    blocks = RUNNABLE_BLOCK.findall(page.read_text("utf-8"))
    all_code = "".join(code for _, code in blocks)
    if page.name in ("trial.md", "linked.md"):
        shutil.copytree(request.getfixturevalue("shared") / "data/ist", tmp_path, dirs_exist_ok=True)
    elif ".csv" in all_code and not re.search(r"^securefed demo --write", all_code, re.MULTILINE):
        shutil.copytree(request.getfixturevalue("demo_tables"), tmp_path, dirs_exist_ok=True)
    script = tmp_path / "test_example.py"
    for language, code in blocks:
        script.write_text(code, "utf-8")
        command = [*runner_for(language, code), script]
        ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400)
        assert ran.returncode == 0, code + ran.stdout + ran.stderr
        # A comment after print() that starts with a bracket states the output.
        for stated_output in re.findall(r"print\(.*\)  # (\[.*)", code):
            assert stated_output in ran.stdout


def test_the_own_transport_example():
    assert subprocess.check_output([sys.executable, ROOT / "examples/own_transport.py"], text=True) == "[39. 79.]\n"


@pytest.mark.parametrize("module", ["", ".audit", ".backends", ".conformance", ".deploy", ".flower"])
def test_every_export_exists_and_is_documented(module):
    if module == ".flower":
        pytest.importorskip("flwr")
    package, manual = import_module(f"securefed{module}"), (ROOT / "docs/reference/api.md").read_text("utf-8")
    names = [name for name in package.__all__ if not inspect.ismodule(getattr(package, name))]
    assert [name for name in names if not re.search(rf"`{name}\b", manual)] == []


def test_the_architecture_page_matches_the_tree():
    package, page = ROOT / "securefed", (ROOT / "docs/architecture.md").read_text("utf-8")
    listed, folders = set(), []
    for indent, names in re.findall(r"^((?:  )+)([\w./]+(?:, [\w.]+)*)", page.split("```")[1], re.MULTILINE):
        folders[len(indent) // 2 - 1 :] = [names]
        listed |= {"".join(folders[:-1]) + name for name in names.split(", ")}
    subpackages = {f"{path.parent.relative_to(package).as_posix()}/" for path in package.glob("*/**/__init__.py")}
    assert listed == subpackages | {path.name for path in package.glob("*.py")} - {"__init__.py"}
    named = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", page)
    exist = [path for path in named if (package / path).exists() or (ROOT / path).exists()]
    assert set(named) - set(exist) == {"data/", "oracle/"}


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "SECURITY.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("protocols/**/*.md"))], ids=page_id
)
def test_links_lead_somewhere(page):
    for target, anchor in links_in(page):
        assert target.exists()
        if anchor:
            assert anchor in anchors_in(target), target


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {target for target, _ in links_in(index)}
    assert [page_id(page) for page in (ROOT / "docs").rglob("*.md") if page.resolve() not in listed] == [page_id(index)]
