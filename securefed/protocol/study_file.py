"""The layout in which a study is written to its file and hashed.

A field that is added later must default to what earlier studies meant. Defaults are left out of the file, so the
hashes of earlier studies, and the approvals that name those hashes, stay valid.
"""

from typing import Any, Literal, NamedTuple

import msgspec

from securefed.protocol.keys import PublicKeys

NEWEST_VERSION = 3


class Section(NamedTuple):
    """Settings that a subclass adds to a study. The protocol stores and hashes them, but never reads them."""

    version: int
    """The lowest file version that can hold these settings. The version is part of the study's hash."""
    fields: dict[str, Any]


EMPTY_SECTION = Section(
    2, {"rules": {"min_rows": 10, "min_differing": 10, "max_release_ratio": 0.5}, "columns": {}, "schema": {}}
)
"""What a study of arrays stores in the section. These values have no effect, but stored hashes include them."""


class StoredSettings(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A group of settings in a study file. A misspelt name is refused, so that it cannot fall back to a default."""


class StoredEncoding(StoredSettings):
    bound: float
    resolution: float


class StoredPrivacy(StoredSettings):
    epsilon: float
    delta: float
    colluders: int
    shares: int
    sensitivity: float | None = None
    rows_per_patient: int | None = None


class StudyFile(StoredSettings):
    """All that a study file holds, apart from its format and version."""

    backend: str
    backend_options: dict[str, Any]
    statistics: dict[str, StoredEncoding]
    min_contributors: int
    min_sites: int
    max_sums: int | None
    max_message_bytes: int
    rules: dict[str, Any]
    columns: dict[str, Any]
    sites: tuple[PublicKeys, ...]
    coordinator: PublicKeys
    key_holder: PublicKeys | None
    schema: dict[str, Any] = {}
    versions: dict[str, int] = {}
    messages: Literal[2] | None = None
    """Always written as 2. It has no effect, but stored hashes include it."""
    models: bool = False
    privacy: StoredPrivacy | None = None
    link: str | None = None

    def section_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"rules": self.rules, "columns": self.columns, "schema": self.schema}
        if self.link is not None:
            fields["link"] = self.link
        return fields
