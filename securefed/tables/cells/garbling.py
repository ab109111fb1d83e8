"""Recognises a text that was written in one encoding and read in another, such as "mê¿czyzna" for "mężczyzna"."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from html.entities import codepoint2name

from securefed.names import key
from securefed.option_text import option

REMEDY = "save the file as UTF-8, or name its encoding with " + option("encoding")
LOST = "\ufffd"
"""What a decoder puts in place of bytes that it cannot read. An encoder puts a question mark."""

_ENCODINGS = (
    *(f"cp{page}" for page in (437, 850, 852, 866, 874, 932, 949, *range(1250, 1259))),
    *(f"iso8859-{part}" for part in (1, 2, 5, 7, 13, 15)),
    *("koi8-r", "mac-roman", "gbk", "big5", "euc-jp"),
)
_AS_WINDOWS_READS = {byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 160)}
"""Turns Latin-1 into Windows-1252. Windows keeps the five bytes that Python's codec refuses."""
_LONGEST = 200
"""A longer text is no level and no name."""


@lru_cache(maxsize=1024)
def garblings(text: str) -> frozenset[str]:
    """Collect the keys of the texts that a wrong encoding can make of this one, in any letter case."""
    if text.isascii() or len(text) > _LONGEST:
        return frozenset()
    originals = {text}
    with suppress(UnicodeError):  # the text may itself be UTF-8 that was read as Windows-1252
        originals.add(text.encode("cp1252").decode())
    cases = {case(original) for original in originals for case in (str, str.lower, str.upper, str.capitalize)}
    forms = {form for case in cases for form in _misread(case)}
    forms |= {form.replace(LOST, "?") for form in forms}
    return frozenset(map(key, forms)) - {key(text)}


def garbled_pair(originals: Iterable[str], others: Iterable[str]) -> tuple[str, str] | None:
    """Find one of the `originals` and one of the `others` of which either is the other in a wrong encoding."""
    originals, others = list(originals), list(others)
    for clean, garbled in ((originals, others), (others, originals)):
        by_key = {key(text): text for text in garbled}
        for text in clean:
            if found := garblings(text) & by_key.keys():
                return text, by_key[min(found)]
    return None


def _misread(text: str) -> Iterator[str]:
    in_utf8 = text.encode(errors="replace")
    yield _read_as_windows(_read_as_windows(in_utf8).encode())  # the same mistake, made twice
    yield text.encode("ascii", "replace").decode().replace("?", LOST)
    yield text.replace("\u2019", "'")
    yield text.encode("ascii", "xmlcharrefreplace").decode()
    yield "".join(
        f"&{codepoint2name[ord(char)]};" if char > "~" and ord(char) in codepoint2name else char for char in text
    )
    # R writes what it cannot encode as <U+00E9>, or byte by byte as <e9>.
    yield "".join(char if char.isascii() else f"<U+{ord(char):04X}>" for char in text)
    for written in (in_utf8, text.encode("cp1252", "replace")):
        yield "".join(chr(byte) if byte < 128 else f"<{byte:02x}>" for byte in written)
    for encoding in ("utf-8", *_ENCODINGS):
        yield in_utf8.decode(encoding, "replace")
        written = text.encode(encoding, "replace")
        yield _read_as_windows(written)
        for reader in (encoding, "utf-8", "ascii", "cp1252", "latin-1"):
            yield written.decode(reader, "replace")


def _read_as_windows(written: bytes) -> str:
    return written.decode("latin-1").translate(_AS_WINDOWS_READS)
