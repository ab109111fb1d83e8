import warnings
from dataclasses import replace

import securefed as sf
from securefed.tables.reading import Reading
from securefed.tables.sites import SiteTables


def heard(call, *arguments, **options):
    """Return a call's result, and its warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sf.SecureFedWarning)
        return call(*arguments, **options), "\n".join(str(warning.message) for warning in caught)


def read(source, **options):
    """Return one table's complete rows, with all that was said about it as its `warnings`."""
    table, said = heard(lambda: SiteTables({"": source}, Reading(**options)).complete()[""])
    return replace(table, warnings=said)
