import subprocess
import sys
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

import securefed as sf
from securefed.conformance import check_backend

PLUGIN = """
from dataclasses import dataclass
from securefed.backends import Backend, Integers, Upload

@dataclass(frozen=True)
class Notes(Backend):
    name = "notes"
    holders = "nobody"

    def exposure(self, sites):
        return "the coordinator alone"

    def upload(self, job, site, values):
        return Upload(note=values.to_bytes())

    def finish(self, job, summed, notes, replies):
        first, *rest = (Integers.from_bytes(note, job.length, job.bits) for note in notes.values())
        return sum(rest, first)
"""


def test_an_entry_point_adds_a_backend(tmp_path, monkeypatch):
    (tmp_path / "notes_backend.py").write_text(PLUGIN)
    (info := tmp_path / "notes_backend-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: notes-backend\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[securefed.backends]\nnotes = notes_backend:Notes\nshamir = notes_backend:Notes\nlost = nowhere:Lost\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert "notes" in sf.available_backends()
    assert sf.secure_sum([1, 2, 3], "notes").value == 6
    check_backend("notes")
    assert sf.load_backend("shamir").name == "shamir"
    with pytest.raises(sf.StudyError, match="lost backend could not be loaded"):
        sf.load_backend("lost")


def test_unknown_names_and_options():
    with pytest.raises(sf.StudyError, match="did you mean 'paillier'"):
        sf.secure_sum([1, 2, 3], "pailier")
    with pytest.raises(sf.StudyError, match="ckks backend has no option 'threshold'"):
        sf.secure_sum([1, 2, 3], "ckks", threshold=2)
    with pytest.raises(sf.StudyError, match="key_bits"):
        sf.load_backend("paillier", key_bits=1024)


def test_heavy_and_gpl_libraries_load_only_when_used():
    code = "import sys, securefed; securefed.secure_sum([1, 2, 3]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"phe", "gmpy2", "tenseal", "pandas", "scipy", "networkx", "rich"}.intersection(loaded)


def test_without_tenseal_only_ckks_is_refused():
    program = (
        "import sys; sys.modules['tenseal'] = None\n"
        "import securefed as sf, securefed.audit, securefed.cli, securefed.conformance, securefed.deploy\n"
        "print(*(sf.secure_sum([1, 2, 3], name).value for name in ('shamir', 'masking', 'plaintext')))\n"
        "sf.secure_sum([1, 2, 3], 'ckks')"
    )
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.stdout == "6.0 6.0 6.0\n"
    assert "StudyError: the ckks backend needs TenSEAL" in ran.stderr


@pytest.mark.parametrize(
    ("platform", "machine", "kernel", "has_wheel"),
    [
        ("linux", "x86_64", "#1 SMP", True),
        ("linux", "ppc64le", "#1 SMP", False),
        ("win32", "ARM64", "10.0.26100", False),
        ("darwin", "x86_64", "Darwin Kernel Version 23.6.0", False),
        ("darwin", "arm64", "Darwin Kernel Version 22.6.0", False),
        ("darwin", "arm64", "Darwin Kernel Version 24.1.0", True),
    ],
)
def test_tenseal_is_required_only_where_it_has_a_wheel(platform, machine, kernel, has_wheel):
    (tenseal,) = (Requirement(line) for line in requires("securefed") if line.startswith("tenseal"))
    system = {"sys_platform": platform, "platform_machine": machine, "platform_version": kernel}
    assert tenseal.marker.evaluate(system | {"python_version": "3.12"}) == has_wheel
