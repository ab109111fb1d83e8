"""securefed loads its heavy dependencies only when they are needed."""

import subprocess
import sys

import pytest

HEAVY = {"cryptography", "gmpy2", "matplotlib", "networkx", "numpy", "pandas", "scipy", "tenseal"}


def imported_by(*arguments):
    """Run Python with these arguments, and return the names of all the modules that it imported."""
    ran = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}


def test_the_pytest_plugin_loads_nothing_heavy_until_its_fixture_is_used(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_before():\n"
        "    assert 'securefed.audit.pytest_plugin' in sys.modules\n"
        f"    assert not {HEAVY} & set(sys.modules)\n"
        "def test_with_the_fixture(leakage_audit):\n"
        "    import securefed\n"
        "    with leakage_audit():\n"
        "        securefed.secure_sum([1.5, 2.25, 7.125])\n"
    )
    # Other plugins, such as Hypothesis's, may import NumPy themselves.
    command = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "2 passed" in ran.stdout, ran.stdout


@pytest.mark.parametrize("package", ["securefed", "securefed.audit", "securefed.deploy"])
def test_importing_a_package_loads_nothing_heavy(package):
    assert not HEAVY & imported_by("-c", f"import {package}")


@pytest.mark.parametrize("command", [[], ["effect"], ["study"], ["flower", "node"]])
def test_help_loads_no_analysis(command):
    imported = imported_by("-m", "securefed", *command, "--help")
    assert "securefed.cli" in imported
    assert not (HEAVY | {"flwr", "securefed.analysis", "securefed.methods"}) & imported
    assert command or "rich" not in imported  # its Markdown renderer would double the time of the first page
