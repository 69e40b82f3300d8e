"""Rows of Parquet files, Arrow files and data sets. Columns that no form reads are left on disk."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from dflash_pipeline.common.errors import RowError, UserError

from .content import MAX_ROW_CHARS, Found, IsRead, size_of, too_large

BATCH_ROWS = 16  # few, since a row's size is not known until it is read
BUFFER_BYTES = 1 << 20  # without one, Parquet's reader holds a whole row group
UNCONVERTIBLE = (ValueError, OverflowError, KeyError)  # what a value raises, such as a date after the year 9999


def parquet_rows(path: str, is_read: IsRead) -> Iterator[Found]:
    with pyarrow.parquet.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
        names = file.schema_arrow.names
        batches = file.iter_batches(BATCH_ROWS, columns=list(filter(is_read, names)), use_threads=False)
        yield from _numbered(_rows_of_batches(batches), names, is_read)


def arrow_rows(path: str, is_read: IsRead) -> Iterator[Found]:
    """Both of Arrow's formats go by the same suffix."""
    with pa.OSFile(path) as file:
        is_stream = file.read_at(6, 0) != b"ARROW1"
        open_table = pa.ipc.open_stream if is_stream else pa.ipc.open_file
        file.seek(0)
        names = open_table(file).schema.names
        places = [place for place, name in enumerate(names) if is_read(name)]
        file.seek(0)
        table = open_table(file, options=pa.ipc.IpcReadOptions(included_fields=places or [0]))  # none would mean all
        batches = table if is_stream else map(table.get_batch, range(table.num_record_batches))
        yield from _numbered(_rows_of_batches(_sound_slices(batches, is_read)), names, is_read)


def _sound_slices(batches: Iterable[pa.RecordBatch], is_read: IsRead) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        batch.validate(full=True)  # a damaged offset would crash the process
        batch = batch.select([place for place, name in enumerate(batch.schema.names) if is_read(name)])
        for start in range(0, batch.num_rows, BATCH_ROWS):
            yield batch.slice(start, min(BATCH_ROWS, batch.num_rows - start))


def load_data_set(location: str) -> Any:
    """`location` is name[:config[:split]]."""
    import datasets

    name, _, choices = location.partition(":")
    config, _, split = choices.partition(":")
    try:
        return datasets.load_dataset(name, config or None, split=split or "train", trust_remote_code=False)
    except Exception as error:  # the loader raises many types
        raise UserError(
            f"{location} is not a file, and the Hub did not supply it as name[:config[:split]]: {error}"
        ) from error


def data_set_rows(data_set: Any, is_read: IsRead) -> Iterator[Found]:
    names = data_set.column_names
    rows: Iterable[dict[str, Any]] = ({} for _ in range(len(data_set)))
    if read_names := list(filter(is_read, names)):
        rows = data_set.with_format(None).select_columns(read_names)
    return _numbered(rows, names, is_read)


def _numbered(rows: Iterable[dict[str, Any] | RowError], names: list[str], is_read: IsRead) -> Iterator[Found]:
    """The columns that were not read keep their names, for the message about a row with no known columns."""
    unread = {name for name in names if not is_read(name)}
    for number, row in enumerate(rows, 1):
        if isinstance(row, RowError):
            yield Found(number, row)
            continue
        values = _without_nulls(row)
        yield Found(number, {name: values.get(name) for name in names if name in values or name in unread})


def _rows_of_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any] | RowError]:
    """If a batch's rows cannot be had together, each is tried alone."""
    for batch in batches:
        rows = None
        if batch.nbytes <= MAX_ROW_CHARS:
            with suppress(*UNCONVERTIBLE):
                rows = batch.to_pylist()
        yield from rows or (_only_row(batch.slice(number, 1)) for number in range(batch.num_rows))


def _only_row(batch: pa.RecordBatch) -> dict[str, Any] | RowError:
    try:
        (row,) = batch.to_pylist()
    except UNCONVERTIBLE as error:
        return RowError(f"the row has a value that cannot be read ({error})")
    return too_large() if size_of(row) > MAX_ROW_CHARS else row


def _without_nulls(value: Any) -> Any:
    """Arrow gives every row the keys of all rows, as nulls, which a template would print."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
