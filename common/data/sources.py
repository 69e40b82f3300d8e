"""Files and data sets to rows. A row stays unparsed where it can, so that workers share the parsing."""

import csv
import glob
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from dflash_pipeline.common.cache.manifest import LOCK
from dflash_pipeline.common.errors import RowError, UserError
from dflash_pipeline.common.settings import Location
from dflash_pipeline.common.storage.checksums import checksum
from dflash_pipeline.common.storage.files import stream
from dflash_pipeline.common.target.hub import is_hub_name

MAX_ROW_CHARS = 64 << 20
PIECE_CHARS = 1 << 20
TITLE_ROWS, HEADER_CHARS = 20, 1 << 16  # how far down and how long a CSV's header may be
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv")
SIDE_FILES = ("dataset_info.json", "dataset_infos.json", ".state.json", ".rejected.jsonl")
TOO_LONG = f"the row is over {MAX_ROW_CHARS >> 20} MB"
JSON_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+(?P<closed>")?|[{}\[\]]|[^\s,"{}\[\]]+')

Content = str | dict[str, Any] | RowError  # JSON text, a parsed row, or why there is none
HeaderScore = Callable[[list[str]], int]  # how many known columns some cells name, or 0 if they are no header


@dataclass(frozen=True)
class Source:
    name: str
    on_hub: bool = False

    @property
    def suffix(self) -> str:
        path = Path(self.name.lower())
        return (path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix

    def rows(self, score: HeaderScore) -> Iterator[tuple[int, Content]]:
        """Each row with its line, counted from 1. Tables without lines count their rows."""
        try:
            if self.on_hub:
                yield from enumerate(map(_without_nulls, self._data_set()), 1)
            elif self.suffix in (".parquet", ".arrow"):
                yield from enumerate((_without_nulls(row) for batch in self._batches() for row in batch.to_pylist()), 1)
            else:
                with self._text() as text:
                    yield from _csv_rows(text, score) if self.suffix in (".csv", ".tsv") else _json_rows(text)
        except (OSError, UnicodeError, pa.ArrowException, RowError) as error:
            raise UserError(f"Cannot read {self.name}: {error}") from error

    def fingerprint(self) -> str:
        return self._data_set()._fingerprint if self.on_hub else checksum(stream(Path(self.name)))

    def _text(self) -> TextIO:
        binary = io.BufferedReader(pa.input_stream(self.name, COMPRESSIONS.get(Path(self.name).suffix.lower())))
        # Bytes that are not text become lone surrogates, for which their row alone is rejected.
        return io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)[:4]), errors="surrogateescape")

    def _batches(self) -> Iterator[Any]:
        import pyarrow.parquet

        if self.suffix == ".parquet":
            return pyarrow.parquet.ParquetFile(self.name).iter_batches(256)
        try:
            return iter(pa.ipc.open_stream(pa.OSFile(self.name)))
        except pa.ArrowInvalid:
            file = pa.ipc.open_file(pa.OSFile(self.name))
            return map(file.get_batch, range(file.num_record_batches))

    def _data_set(self) -> Any:
        import datasets

        name, config, split = [*self.name.split(":"), "", ""][:3]
        try:
            return datasets.load_dataset(name, config or None, split=split or "train")
        except Exception as error:  # the loader raises many types
            raise UserError(
                f"{self.name} is not a file, and the Hub did not supply it as name[:config[:split]]: {error}"
            ) from error


def find_sources(data: Sequence[Location]) -> list[Source]:
    return [source for location in data for source in _expand(str(location))]


def _expand(name: str) -> list[Source]:
    path = Path(name).expanduser()
    if path.is_file():
        return [Source(str(path))]
    if (path / "dataset_dict.json").is_file():
        if not (path / "train").is_dir():
            raise UserError(f"{name} holds several splits and none is named train. Point --data at one of them.")
        return _expand(str(path / "train"))
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():  # from save_to_disk
        return [Source(str(file)) for file in sorted(path.glob("data-*.arrow"))]
    if path.exists() and not path.is_dir():
        raise UserError(f"{name} is not a regular file. The data is read more than once, so save it to a file first.")
    pattern = glob.escape(str(path)) + "/**" if path.is_dir() else str(path)
    found = []
    for match in sorted(glob.glob(pattern, recursive=True)):
        if Path(match).is_file():
            if Source(match).suffix in SUFFIXES and not _is_output(Path(match)):
                found.append(Source(match))
        elif not path.is_dir() and "**" not in pattern:
            found += _expand(match)
    if found:
        return found
    if is_hub_name(name.split(":")[0]) and Source(name).suffix not in SUFFIXES and not path.parent.exists():
        return [Source(name, on_hub=True)]
    raise UserError(f"Found no data at {name}. Give a file ({', '.join(SUFFIXES)}), a folder, a glob or a Hub name.")


def _is_output(file: Path) -> bool:
    """Whether a file found by searching belongs to a cache, or merely describes data."""
    return file.name.endswith(SIDE_FILES) or any((folder / LOCK).exists() for folder in file.parents)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every row the keys of all rows, as nulls, which a template would print."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _json_rows(text: TextIO) -> Iterator[tuple[int, Content]]:
    """JSON Lines, or else an array or a series of indented objects. The first line tells which."""
    pieces = iter(lambda: text.readline(PIECE_CHARS), "")
    head: list[str] = []
    for piece in pieces:
        head.append(piece)
        if len(filled := [line.strip() for line in head if line.strip()]) == 2:
            break
    if not head or not filled:
        return
    lists_on_lines = len(filled) == 2 and filled[0].endswith("]") and filled[1].startswith(("[", "{"))
    if filled[0] == "{" or (filled[0].startswith("[") and not lists_on_lines):
        yield from _json_values(chain(head, pieces))
        return
    number, line, size = 1, [], 0
    for piece in chain(head, pieces, "\n"):
        if (size := size + len(piece)) <= MAX_ROW_CHARS:
            line.append(piece)
        if piece.endswith("\n"):
            if size > MAX_ROW_CHARS:
                yield number, RowError(TOO_LONG)
            elif row := "".join(line).strip().lstrip("\ufeff"):  # joined files have a byte order mark each
                yield number, row
            number, line, size = number + 1, [], 0


def _json_values(pieces: Iterator[str]) -> Iterator[tuple[int, Content]]:
    """Cuts JSON into rows by matching brackets, so that neither a bad row nor a huge file is ever parsed whole."""
    number, began, size, carried, in_array = 1, 1, 0, "", False
    indent, opened = "", 0  # the current row's, and the last line that opened an object at that indent
    awaited = bytearray()  # the closing brackets that the current row still needs
    row: list[str] = []
    for piece in pieces:
        text, start, carried = carried + piece, len(carried), ""
        indent = indent if awaited else piece[: len(piece) - len(piece.lstrip())]
        opened = number if piece.startswith(indent + "{") else opened
        for token in JSON_TOKEN.finditer(text):
            first = text[token.start()]
            if not awaited and first == ("]" if in_array else "["):
                in_array = not in_array
                continue
            if not awaited and token.start() >= start:
                began, start, size, row = number, token.start(), 0, []
                if first not in "{[":
                    yield number, RowError("the row is not a JSON object")
            if first == '"' and not token["closed"] and not text.endswith("\n"):
                carried = '"' + text[token.end() :]  # the string goes on in the next piece, perhaps in mid-escape
                break
            if first in "{[":
                awaited += b"}" if first == "{" else b"]"
            elif first in "}]":
                if not awaited or awaited.pop() != ord(first):  # there is no telling where the next row starts
                    raise RowError(f"the brackets or quotes of the row at line {began} do not match")
                if not awaited:
                    whole = "".join([*row, text[start : token.end()]])
                    yield began, RowError(TOO_LONG) if size > MAX_ROW_CHARS else whole
        if awaited and (size := size + len(text) - start) <= MAX_ROW_CHARS:
            row.append(text[start:])
        number += text.endswith("\n")
    if awaited and opened > began:  # not a torn last row: it has swallowed others
        raise RowError(f"the brackets or quotes of the row at line {began} do not match")
    if awaited:
        yield began, RowError("the file ends inside this row")


def _csv_rows(text: TextIO, score: HeaderScore) -> Iterator[tuple[int, Content]]:
    """The header is the first line with two known columns under some delimiter, or else one. Titles are passed over."""
    csv.field_size_limit(MAX_ROW_CHARS)
    lines = iter(lambda: text.readline(MAX_ROW_CHARS + 1), "")
    top = list(islice(lines, TITLE_ROWS))
    tries = [
        (above, mark, next(csv.reader([line[:HEADER_CHARS]], delimiter=mark, skipinitialspace=True), []))
        for above, line in enumerate(top, 1)
        for mark in ",;\t|"
    ]
    above, delimiter, header = max(tries, key=lambda t: (min(score(t[2]), 2), -t[0], len(t[2])), default=(0, "", []))
    if not score(header):
        raise RowError("it has no header with known columns, such as prompt and completion. Name yours with --column.")
    names = [name.strip().lower() for name in header if name.strip()]
    if len(set(names)) < len(names):
        raise RowError(f"its header on line {above} names a column twice")
    padded = f"{delimiter} " in top[above - 1]  # only then is a space after the delimiter not part of the text
    reader = csv.reader(chain(top[above:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True)
    while True:
        number = above + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            spanned = range(number, above + reader.line_num + 1)
            if len(spanned) > 1 and "end of data" not in str(error):  # there is no telling where the next row starts
                raise RowError(f"the quotes between lines {number} and {spanned[-1]} do not match") from None
            yield from ((line, RowError(f"invalid CSV (in the row from line {number}: {error})")) for line in spanned)
            continue
        if not any(cell.strip() for cell in cells) or cells == header:
            continue
        if len(cells) < len(names) or any(cells[len(header) :]):
            yield number, RowError(f"the row and the header differ in their fields ({len(cells)} and {len(header)})")
        else:
            yield number, {name: cell for name, cell in zip(header, cells) if cell}
