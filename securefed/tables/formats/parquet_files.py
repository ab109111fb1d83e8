"""Reads a Parquet file, once it is known not to unpack past the limits."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from securefed.errors import InputError, quoted
from securefed.tables.formats.grid import Grid, check_size, check_unpacked
from securefed.tables.formats.stored_times import DATE_SECONDS, DAY, DURATION_SECONDS, impossible_time_warning

_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 8, "FLOAT": 4, "DOUBLE": 8, "BYTE_ARRAY": 4}
"""What each value takes in memory. A text also takes its own length."""
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DICTIONARY_BATCH_ROWS = 2**16
_BATCH_ROWS = 2**10
_BATCH_BYTES = 2**28
_FEWEST_BATCH_ROWS = 16


def read_parquet(data: bytes) -> Grid:
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        # One row of lists can hold any number of values, and no analysis could use them.
        nested = [field.name for field in file.schema_arrow if field.type.num_fields]
        kinds = {field.name: field.type for field in file.schema_arrow if not field.type.num_fields}
        _check_limits(data, file.metadata, kinds)
        table = file.read(list(kinds) if nested else None)
        warnings = [f"the columns of lists or records, {quoted(nested, 3)}, were left out"] if nested else []
        for position, name in enumerate(table.column_names):
            stored = table.column(position)
            column = _with_valid_text(_with_possible_times(stored))
            if column.null_count > stored.null_count:
                row = pc.index(pc.xor(column.is_null(), stored.is_null()), True).as_py() + 1
                warnings.append(impossible_time_warning(name, row))
            if column is not stored:
                table = table.set_column(position, name, column)
        return Grid(table.to_pandas(date_as_object=False), warnings=warnings)
    except (InputError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"this is a damaged Parquet file ({str(error).strip()[:100]}); export it again") from None


def _check_limits(data: bytes, about: Any, kinds: dict[str, pa.DataType]) -> None:
    """Check the sizes that the file states, and then measure its texts, since it may store one and repeat it."""
    check_size(about.num_rows, about.num_columns)
    groups = [about.row_group(group) for group in range(about.num_row_groups)]
    check_size(sum(group.num_rows for group in groups), about.num_columns)
    columns = [(about.schema.column(at), [group.column(at) for group in groups]) for at in range(about.num_columns)]
    values = stated_size = size = 0
    for column, chunks in columns:
        count = sum(chunk.num_values for chunk in chunks)
        values += count
        stated_size += sum(chunk.total_uncompressed_size for chunk in chunks)
        size += count * _VALUE_BYTES.get(column.physical_type, column.length)
    check_size(values, 1)
    check_unpacked(max(size, stated_size))

    for column, chunks in columns:
        if column.physical_type == "BYTE_ARRAY" and column.path in kinds and chunks:
            for text_size in _text_sizes(
                data, about, column.path, chunks, isinstance(kinds[column.path], pa.BaseExtensionType)
            ):
                size += text_size
                check_unpacked(size)


def _text_sizes(data: bytes, about: Any, name: str, chunks: list[Any], is_extension: bool) -> Iterator[int]:
    """Yield how many bytes a column's texts unpack to, batch by batch, without unpacking many at once."""
    import pyarrow.parquet as pq

    encodings = {encoding for chunk in chunks for encoding in chunk.encodings}
    as_dictionary, batch_rows = [name], _DICTIONARY_BATCH_ROWS
    if encodings <= {"PLAIN", "RLE", "BIT_PACKED", "DELTA_LENGTH_BYTE_ARRAY"}:  # each text is stored in full
        as_dictionary, batch_rows = [], _BATCH_ROWS
    elif is_extension or any(encoding.startswith("DELTA") for encoding in encodings):
        # Arrow cannot read these as a dictionary. But no text is longer than the chunk that holds it.
        longest = max(1, *(chunk.total_uncompressed_size for chunk in chunks))
        as_dictionary, batch_rows = [], min(max(_BATCH_BYTES // longest, _FEWEST_BATCH_ROWS), _BATCH_ROWS)
    file = pq.ParquetFile(pa.BufferReader(data), metadata=about, read_dictionary=as_dictionary)
    for batch in file.iter_batches(batch_rows, columns=[name], use_threads=False):
        texts = batch.column(0)
        if pa.types.is_dictionary(texts.type):
            yield pc.sum(pc.binary_length(texts.dictionary).take(texts.indices), min_count=0).as_py()
        else:
            yield texts.nbytes


def _with_possible_times(column: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = column.type
    if pa.types.is_date(kind):
        limits, per_second = DATE_SECONDS, 1 / DAY if pa.types.is_date32(kind) else _PER_SECOND["ms"]
    elif pa.types.is_timestamp(kind):
        limits, per_second = DATE_SECONDS, _PER_SECOND[kind.unit]
    elif pa.types.is_duration(kind):
        limits, per_second = DURATION_SECONDS, _PER_SECOND[kind.unit]
    elif pa.types.is_time(kind):
        limits, per_second = (0, DAY - 1), _PER_SECOND[kind.unit]
    else:
        return column
    seconds = pc.floor(pc.divide(column.cast(f"int{kind.bit_width}").cast("float64", safe=False), per_second))
    is_possible = pc.and_(pc.greater_equal(seconds, limits[0]), pc.less_equal(seconds, limits[1]))
    column = pc.if_else(is_possible, column, None)
    return column.cast(pa.time64("us"), safe=False) if pa.types.is_time(kind) else column  # Python has no nanoseconds


def _with_valid_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a column of text as plain strings, with � for any bytes that are not UTF-8. Return another as it is."""
    if pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string())
    elif pa.types.is_binary_view(column.type):
        column = column.cast(pa.large_binary())
    try:
        column.validate(full=True)
    except pa.ArrowInvalid:
        cells = column.cast(pa.large_binary()).to_pylist()
        return pa.chunked_array([[None if cell is None else cell.decode(errors="replace") for cell in cells]])
    return column
