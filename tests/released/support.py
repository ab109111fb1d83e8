"""Helpers for the tests that hold today's code to the earlier releases."""

import io
import json
import tarfile
from contextlib import redirect_stdout
from pathlib import Path

import pytest

import securefed as sf
from securefed.cli import main


def run_command(*arguments):
    """Run the `securefed` command in this process. Return its exit status and its standard output."""
    with redirect_stdout(io.StringIO()) as output:
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stopped:
            return stopped.code, output.getvalue()
    return 0, output.getvalue()


def read_archive(name):
    """Return the contents of each file in an archive of samples, by its path there."""
    with tarfile.open(Path(__file__).with_name(name)) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def unpack_sample(files, sample, folder):
    """Copy one sample's files to `folder`. Return what the release recorded about the sample."""
    if "ckks" in sample:
        pytest.importorskip("tenseal")
    (folder / "exchange").mkdir()
    for name, content in files.items():
        if name.startswith(f"{sample}/"):
            path = folder / name.removeprefix(f"{sample}/")
            path.touch(0o600)
            path.write_bytes(content)
    return json.loads(files[f"{sample}/expected.json"])


def assert_same(found, expected, where="findings"):
    """Compare JSON values. Later releases may add keys, and the last digits of a float depend on the machine's BLAS."""
    if isinstance(expected, dict):
        for key in expected:
            assert key in found, f"{where}.{key} is gone"
            assert_same(found[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, 1e-9, 1e-12), where
    else:
        assert found == expected, where


def assert_result_opens_whole(path):
    """Check that a loaded result holds all that its file holds. It may be written back in a newer version."""
    stored = json.loads(path.read_bytes())
    del stored["version"]
    assert_same(sf.load_result(path).to_dict(), stored, path.name)
