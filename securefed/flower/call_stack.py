"""Finds out which parts of Flower are calling, where Flower has no way of saying so."""

import inspect
from types import FrameType


def callers_in(*packages: str) -> list[FrameType]:
    """Return each frame on the call stack whose module's name starts with one of these prefixes."""
    found = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(packages):
            found.append(frame)
        frame = frame.f_back
    return found
