"""What macOS and Windows need, with their system calls played by stand-ins."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import securefed as sf
from securefed import files


def test_on_macos_the_drives_own_cache_is_flushed(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda _, flag: asked.append(flag)))
    files.write_atomically(tmp_path / "file", b"new")
    assert asked == [51, 51]  # the file, then its folder


@pytest.mark.parametrize(("refusals", "contents"), [(3, b"new"), (99, b"old")])
def test_on_windows_an_open_file_is_waited_for(tmp_path, monkeypatch, refusals, contents):
    (path := tmp_path / "file").write_bytes(b"old")
    pauses, replace = [], Path.replace

    def refuse_while_open(draft, target):
        if len(pauses) < refusals:
            raise PermissionError(13, "Access is denied")
        replace(draft, target)

    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(files.time, "sleep", pauses.append)
    monkeypatch.setattr(Path, "replace", refuse_while_open)
    if contents == b"old":
        with pytest.raises(sf.InputError, match="Access is denied"):
            files.write_atomically(path, b"new")
    else:
        files.write_atomically(path, b"new")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"file": contents}
