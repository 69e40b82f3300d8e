"""From what --data names to sources, each of which is one file or one data set, and to the container that reads it."""

import glob
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from dflash_pipeline.common.cache.keys import LOCK
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage.checksums import file_checksum
from dflash_pipeline.common.target.hub import is_hub_name

from .containers.arrow_tables import arrow_rows, load_data_set, parquet_rows, table_rows
from .containers.content import BrokenFile, Found
from .containers.csv_files import KnownColumns, csv_rows
from .containers.json_files import json_rows

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv")
SIDE_FILES = ("dataset_info.json", "dataset_infos.json", ".state.json", ".rejected.jsonl")


@dataclass(frozen=True)
class Source:
    name: str
    on_hub: bool = False

    def rows(self, encoding: str, known_columns: KnownColumns) -> Iterator[Found]:
        suffix = _suffix(self.name)
        try:
            if self.on_hub:
                yield from table_rows(load_data_set(self.name))
            elif suffix == ".parquet":
                yield from parquet_rows(self.name)
            elif suffix == ".arrow":
                yield from arrow_rows(self.name)
            elif suffix in (".csv", ".tsv"):
                with self._open_text(encoding) as text:
                    yield from csv_rows(text, known_columns)
            else:
                with self._open_text(encoding) as text:
                    yield from json_rows(text)
        except UnicodeError as error:
            raise UserError(f"Cannot read {self.name}: {error}. Check --encoding.") from error
        except (OSError, pa.ArrowException, BrokenFile) as error:
            raise UserError(f"Cannot read {self.name}: {error}") from error

    def fingerprint(self) -> str:
        if self.on_hub:
            return load_data_set(self.name)._fingerprint
        return file_checksum(Path(self.name))

    def _open_text(self, encoding: str) -> TextIO:
        """A byte order mark wins over `encoding`. Bytes that are not text become lone surrogates, for which their row
        alone is rejected.
        """
        compression = COMPRESSIONS.get(Path(self.name).suffix.lower())
        binary = io.BufferedReader(pa.input_stream(self.name, compression))
        marked = json.detect_encoding(binary.peek(4)[:4])  # "utf-8" if there is no mark
        return io.TextIOWrapper(binary, encoding if marked == "utf-8" else marked, errors="surrogateescape")


def find_sources(locations: Sequence[str]) -> list[Source]:
    return [source for location in locations for source in _sources_at(location)]


def _sources_at(location: str) -> list[Source]:
    path = Path(location).expanduser()
    if path.is_file():
        return [Source(str(path))]
    if path.is_dir():
        sources = _sources_in_folder(path)
    elif path.exists():
        raise UserError(
            f"{location} is not a regular file. The data is read more than once, so save it to a file first."
        )
    else:
        sources = _sources_matching(str(path))
    if sources:
        return sources
    looks_like_a_path = _suffix(location) in SUFFIXES or path.parent.exists()
    if is_hub_name(location.partition(":")[0]) and not looks_like_a_path:
        return [Source(location, on_hub=True)]
    raise UserError(
        f"Found no data at {location}. Give a file ({', '.join(SUFFIXES)}), a folder, a glob or a Hub name."
    )


def _sources_in_folder(folder: Path) -> list[Source]:
    if (folder / "dataset_dict.json").is_file():
        if not (folder / "train").is_dir():
            raise UserError(f"{folder} holds several splits and none is named train. Point --data at one of them.")
        return _sources_in_folder(folder / "train")
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():  # from save_to_disk
        return [Source(str(file)) for file in sorted(folder.glob("data-*.arrow"))]
    return _sources_matching(glob.escape(str(folder)) + "/**")


def _sources_matching(pattern: str) -> list[Source]:
    sources = []
    for match in sorted(glob.glob(pattern, recursive=True)):
        if Path(match).is_file():
            if _is_data(Path(match)):
                sources.append(Source(match))
        elif "**" not in pattern:  # which would have matched the folder's files by itself
            sources += _sources_at(match)
    return sources


def _is_data(file: Path) -> bool:
    """Whether a file that a search found is data, and not a description of data or part of a cache."""
    if _suffix(file.name) not in SUFFIXES or file.name.endswith(SIDE_FILES):
        return False
    return not any((folder / LOCK).exists() for folder in file.parents)


def _suffix(name: str) -> str:
    """The one that tells the container: .jsonl for chats.jsonl.gz."""
    path = Path(name.lower())
    if path.suffix in COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix
