"""Rows of Parquet files, Arrow files and data sets from the Hub."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from dflash_pipeline.common.errors import UserError

from .content import Found

BATCH_ROWS = 256


def parquet_rows(path: str) -> Iterator[Found]:
    return _rows_of_batches(pyarrow.parquet.ParquetFile(path).iter_batches(BATCH_ROWS))


def arrow_rows(path: str) -> Iterator[Found]:
    """Both of Arrow's formats go by the same suffix."""
    try:
        return _rows_of_batches(pa.ipc.open_stream(pa.OSFile(path)))
    except pa.ArrowInvalid:
        file = pa.ipc.open_file(pa.OSFile(path))
        return _rows_of_batches(file.get_batch(number) for number in range(file.num_record_batches))


def load_data_set(location: str) -> Any:
    """`location` is name[:config[:split]]."""
    import datasets

    name, _, choices = location.partition(":")
    config, _, split = choices.partition(":")
    try:
        return datasets.load_dataset(name, config or None, split=split or "train")
    except Exception as error:  # the loader raises many types
        raise UserError(
            f"{location} is not a file, and the Hub did not supply it as name[:config[:split]]: {error}"
        ) from error


def table_rows(table: Iterable[dict[str, Any]]) -> Iterator[Found]:
    for number, row in enumerate(table, 1):
        yield Found(number, _without_nulls(row))


def _rows_of_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[Found]:
    return table_rows(row for batch in batches for row in batch.to_pylist())


def _without_nulls(value: Any) -> Any:
    """Arrow gives every row the keys of all rows, as nulls, which a template would print."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
