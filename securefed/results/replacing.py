"""Keeps an output from overwriting a key, a ledger, a study or a table.

An output may replace only an earlier output of the same format. That is recognised by the file's first bytes and not
by its name, since a site's table or key may have any name.
"""

import codecs
import re
from pathlib import Path

from securefed.errors import InputError
from securefed.files import PathLike, unwritable

_STARTS = {
    ".json": rb'\s*\{\s*"format":\s*"securefed result"',
    ".html": rb"(?i)\s*<(!doctype html|html)",
    ".graphml": rb"<\?xml[^>]*>\s*<graphml",
    ".svg": rb"(<\?xml[^>]*>\s*)?<(!DOCTYPE )?svg",
    ".dot": rb"digraph \{",
    ".png": rb"\x89PNG",
    # An edge list, a table of effects, a baseline table, or survival curves.
    ".csv": rb"from,to(\r|,weight,std_error|,direction,certainty|,misfit)|treatment,outcome,effect,std_error,"
    rb"|variable,,|arm,time,at_risk,survival,ci_low,",
}
_BYTES_READ = 2**16


def check_replaceable(path: PathLike, ending: str, contents: bytes = b"") -> None:
    """Raise if writing an output to this path would destroy anything but an earlier output.

    Args:
        ending: The format of the new output, such as ".html".
        contents: The new output, if it is known. A user's own statistic chooses its headings, so its earlier CSV file
            is recognised by having the same headings.
    """
    path = Path(path)
    if not path.exists():
        return
    if path.is_file():
        try:
            with path.open("rb") as file:
                start = file.read(_BYTES_READ)
        except OSError as error:
            raise unwritable(path, error) from None
        if not start or re.match(_STARTS[ending], start.removeprefix(codecs.BOM_UTF8)):
            return
        if ending == ".csv" and start.splitlines()[:1] == contents.splitlines()[:1]:
            return
    raise InputError(
        f"{path} exists and is not an earlier {ending} output. It may be a key, a ledger, a study or a table, so it "
        "is never overwritten; choose another name"
    )
