import warnings
from types import SimpleNamespace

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
    tables, said = heard(read_sites, {"": source}, Reading(**options))
    return SimpleNamespace(**vars(tables[""]), column=tables[""].column, warnings=said)


def read_sites(sites, reading, **options):
    """Return each site's complete rows."""
    read = SiteTables(sites, reading, **options)
    read.check_missing_values(list(read.schema))
    return {site: table.select(table.columns, table.is_complete(table.columns)) for site, table in read.tables.items()}
