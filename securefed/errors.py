"""Every error that a user can cause. No message holds a site's value."""

import inspect
import re
import traceback
import warnings
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from numbers import Integral
from pathlib import Path

from securefed.option_text import Advice, Option, setting


class SecureFedError(Exception):
    """The base of all errors. Only `code` ever leaves the party at which one arose."""

    code = "failed"

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code

    @property
    def advice(self) -> Advice:
        """The message, with the options in it. Use this, not `str`, to make it part of another message."""
        return Advice.of(self.args[0])

    @property
    def options(self) -> tuple[Option, ...]:
        """The options that the message names, each with `.name` and any suggested `.value`."""
        return self.advice.options


class InputError(SecureFedError, ValueError):
    """Values, weights or tables that cannot be used as they are."""

    code = "bad-input"


class StudyError(SecureFedError, ValueError):
    """Settings, keys or a roster that do not make a valid study."""

    code = "bad-study"


class MessageError(SecureFedError):
    """Received bytes were rejected. The party's state is unchanged."""

    code = "malformed"


class OutOfStepError(MessageError):
    """An authentic request that this party is past, or of whose first round it has no record."""


class CohortError(SecureFedError):
    """Too few parties took part, or other ones than earlier in the run."""

    code = "cohort"


class WaitingError(CohortError):
    """Parties have not answered in time. The same call resumes the analysis."""

    code = "waiting"


class RefusalError(SecureFedError):
    """A site declined to answer."""

    def __init__(self, message: str, code: str | None = None, site: str = "") -> None:
        super().__init__(message, code)
        self.site = site


class ProtocolError(SecureFedError):
    """Authentic messages that do not add up, or a call that is out of turn."""

    code = "protocol"


class SecureFedWarning(UserWarning):
    """A result stands, but something about it or its data needs attention."""


RESTART = Advice(
    "give it up with conclude(), or with --restart on the command line",
    "give it up with --restart",
    (Option("restart"),),
)


def out_of_step(cause: str) -> ProtocolError:
    return ProtocolError(
        f"this analysis cannot go on: {cause}, as happens when a ledger is restored from a backup; " + RESTART,
        "out-of-step",
    )


def warn(message: str) -> None:
    """Warn as from the first caller outside this package."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("securefed.", "contextlib")):
        level, frame = level + 1, frame.f_back
    warnings.warn(SecureFedWarning(message), stacklevel=level)


def explain(error: BaseException) -> Advice:
    """Say what went wrong at a site, for its own operator. A fault in a statistic's code is shown with its line."""
    if isinstance(error, SecureFedError):
        return error.advice
    frames = traceback.extract_tb(error.__traceback__)
    # The first frame past ours is the user's function, and later ones are the libraries that it called.
    own = [number for number, frame in enumerate(frames) if Path(frame.filename).is_relative_to(Path(__file__).parent)]
    where = frames[max(own, default=-1) + 1 :] or frames[-1:]
    return Advice(repr(error) + "".join(f" in {frame.filename}, line {frame.lineno}" for frame in where[:1]))


def plain_spaces(text: str) -> str:
    """Make no-break, thin and ideographic spaces ordinary ones, which is how they look."""
    return re.sub("[\u00a0\u1680\u2000-\u200a\u202f\u205f\u3000]", " ", text)


def quoted(names: Iterable[object], most: int = 12) -> str:
    """List names for a message."""
    shown = [repr(plain_spaces(name) if isinstance(name, str) else name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that a name is unknown, with the nearest known one or else the choices."""
    folded = {choice.casefold(): choice for choice in known}
    nearest = get_close_matches(str(name).casefold(), folded, n=1)
    hint = f"did you mean {folded[nearest[0]]!r}? " if nearest else ""
    return f"unknown {kind} {name!r}; {hint}the choices are {quoted(folded.values())}"


def check_choice(kind: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(unknown(kind, value, choices))


def require(what: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise StudyError(f"{what} must be of type {kind.__name__}, not {type(value).__name__}")


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """Check a setting that counts something."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    allowed = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise StudyError(setting(name) + f" must be a whole number {allowed}, not {value!r}")
