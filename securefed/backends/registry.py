"""Finds a backend by its name, among the built-in backends and those that other packages install."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from securefed.backends.base import Backend, options_of
from securefed.errors import StudyError, quoted, unknown

ENTRY_POINT_GROUP = "securefed.backends"

# Imported on first use: phe is under the GPL, and TenSEAL is large.
_BUILT_IN = {
    "plaintext": "securefed.backends.plaintext:Plaintext",
    "shamir": "securefed.backends.shamir:Shamir",
    "paillier": "securefed.backends.paillier:Paillier",
    "ckks": "securefed.backends.ckks:CKKS",
    "masking": "securefed.backends.masking:Masking",
    "secagg": "securefed.backends.secagg:SecAgg",
}


def available_backends() -> tuple[str, ...]:
    """Return the names that `backend=` accepts."""
    return tuple(_BUILT_IN | _installed())


def load_backend(backend: str | Backend, /, **options: Any) -> Backend:
    """Return a backend with these options, as in `load_backend("shamir", threshold=3)`.

    `backend` is a name from `available_backends()`, or a backend whose options are to be changed.
    """
    kind = type(backend) if isinstance(backend, Backend) else _find(backend)
    known = [option.name for option in options_of(kind)]
    if extra := [name for name in options if name not in known]:
        takes = quoted(known) or "none"
        raise StudyError(f"the {kind.name} backend has no option {quoted(extra)}; it takes {takes}")
    if isinstance(backend, Backend):
        return replace(backend, **options) if options else backend
    return kind(**options)


def _find(name: object) -> type[Backend]:
    # A built-in name always wins, so that no installed package can stand in for it.
    target = None
    if isinstance(name, str):
        target = _BUILT_IN.get(name) or _installed().get(name)
    if target is None:
        raise StudyError(unknown("backend", name, available_backends()))
    try:
        kind = resolve_name(target)
    except (ImportError, AttributeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "tenseal":
            raise StudyError(
                "the ckks backend needs TenSEAL, which is not installed: it has no wheel for some systems, such as "
                "Intel Macs; install tenseal or build it from source, or use the paillier backend, which trusts the "
                "same parties"
            ) from None
        raise StudyError(f"the {name} backend could not be loaded ({error}); reinstall its package") from error
    if not (isinstance(kind, type) and issubclass(kind, Backend) and getattr(kind, "name", None) == name):
        raise StudyError(
            f"a package offers the backend {name!r}, but its entry point is not a subclass of Backend with "
            f"name = {name!r}; correct that package"
        )
    return kind


def _installed() -> dict[str, str]:
    """Return the import path of each backend that an installed package offers, by name."""
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
