"""The same rows come out of every container, however it was saved and wherever it lies."""

import codecs
import gzip
import json

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from dflash_pipeline.api import UserError
from support.chats import chats, write_rows
from support.commands import extract_to
from support.regenerating import regenerate_to
from support.rows import TRICKY_ROWS, as_csv, as_json_lines, assert_reads_as, read

LINES = as_json_lines(TRICKY_ROWS)
TABLE = as_csv(TRICKY_ROWS)
TEXTS = {
    "plain.jsonl": LINES,
    "named.json": LINES,
    "windows.jsonl": "\r\n" + LINES.replace("\n", "\r\n\r\n"),
    "unended.jsonl": LINES.strip(),
    "array.json": json.dumps(TRICKY_ROWS),
    "indented.json": json.dumps(TRICKY_ROWS, indent=2, ensure_ascii=False),
    "array.jsonl": "[\n" + LINES.strip().replace("\n", ",\n") + "\n]",
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in TRICKY_ROWS),
    "plain.csv": TABLE,
    "windows.csv": TABLE.replace("\n", "\r\n") + ",\r\n",
    "semicolons.CSV": "sep=;\n" + as_csv(TRICKY_ROWS, ";", header=(" Prompt", "COMPLETION ")),
    "titled.csv": "Support chats, 2026,\n\n" + TABLE,
    "titled-like-a-header.csv": "Question,\n" + TABLE,
    "tabs.tsv": as_csv(TRICKY_ROWS, "\t"),
}
WESTERN_ROWS = [  # cp1252 has all of these, and Latin-1 lacks the euro and the quotes
    {"prompt": "Un café, s’il vous plaît", "completion": "“Voilà”: 3 €"},
    {"prompt": "Größe?", "completion": "Naïve – très"},
]
WESTERN_TEXTS = {
    "rows.jsonl": as_json_lines(WESTERN_ROWS),
    "rows.json": json.dumps(WESTERN_ROWS, indent=2, ensure_ascii=False),
    "rows.csv": as_csv(WESTERN_ROWS),
}
MARKS = {"utf-8": codecs.BOM_UTF8, "utf-16-le": codecs.BOM_UTF16_LE, "utf-16-be": codecs.BOM_UTF16_BE}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", TEXTS)
def test_text_files_however_they_are_saved(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(TEXTS[name].encode(encoding))
    assert_reads_as(TRICKY_ROWS, tmp_path / name)


@pytest.mark.parametrize("name", WESTERN_TEXTS)
def test_another_encoding_is_read_when_it_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(WESTERN_TEXTS[name].encode("cp1252"))
    assert_reads_as(WESTERN_ROWS, tmp_path / name, encoding="cp1252")


@pytest.mark.parametrize("options", [{}, {"encoding": "cp1252"}], ids=["no flag", "another encoding"])
@pytest.mark.parametrize("encoding", MARKS)
@pytest.mark.parametrize("name", WESTERN_TEXTS)
def test_a_byte_order_mark_needs_no_flag_and_wins_over_one(tmp_path, name, encoding, options):
    (tmp_path / name).write_bytes(MARKS[encoding] + WESTERN_TEXTS[name].encode(encoding))
    assert_reads_as(WESTERN_ROWS, tmp_path / name, **options)


@pytest.mark.parametrize("name", WESTERN_TEXTS)
def test_bytes_that_do_not_decode_point_to_the_flag(tmp_path, target, name):
    (tmp_path / name).write_bytes(WESTERN_TEXTS[name].encode("cp1252"))
    with pytest.raises(UserError, match=r"(?s)2 of 2 rows were rejected.*--encoding"):
        extract_to(tmp_path / "cache", target, tmp_path / name, dry_run=True)


def test_a_file_that_stops_decoding_points_to_the_flag(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(LINES.encode("utf-16")[:-1])
    with pytest.raises(UserError, match=f"Cannot read {path}.*--encoding"):
        read(path)


def test_compressed_and_columnar_files(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES.encode()))
    with pa.output_stream(tmp_path / "a.jsonl.zst", "zstd") as file:
        file.write(LINES.encode())
    pyarrow.parquet.write_table(pa.Table.from_pylist(TRICKY_ROWS), tmp_path / "a.parquet")
    pyarrow.feather.write_feather(pa.Table.from_pylist(TRICKY_ROWS), tmp_path / "a.arrow")
    for path in tmp_path.iterdir():
        assert_reads_as(TRICKY_ROWS, path)
        path.write_bytes(path.read_bytes()[:-12])
        with pytest.raises(UserError, match=f"Cannot read {path}"):
            read(path)


def test_several_files_a_folder_and_a_glob(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "README.md").write_text("not data")
    first = write_rows(tmp_path / "a.jsonl", TRICKY_ROWS[:1])
    second = write_rows(tmp_path / "b" / "c.jsonl", TRICKY_ROWS[1:])
    assert_reads_as(TRICKY_ROWS, first, second)
    assert_reads_as(TRICKY_ROWS, tmp_path)
    assert_reads_as(TRICKY_ROWS, f"{tmp_path}/**/*.jsonl")


def test_saved_data_sets(tmp_path):
    saved = datasets.Dataset.from_list(TRICKY_ROWS)
    saved.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.DatasetDict(train=saved, test=saved.select([0])).save_to_disk(tmp_path / "splits")
    assert_reads_as(TRICKY_ROWS, tmp_path / "saved")
    assert_reads_as(TRICKY_ROWS, tmp_path / "splits")


def test_a_missing_file_is_not_taken_for_a_hub_name():
    with pytest.raises(UserError, match="Found no data"):
        read("data/missing.jsonl")


def test_outputs_inside_the_data_folder_are_not_read_back(tmp_path, target):
    write_rows(tmp_path / "chats.jsonl", chats(5))
    for _ in range(2):
        assert regenerate_to(tmp_path / "a.jsonl", target, tmp_path, max_new_tokens=2).rows == 5
    for _ in range(2):
        assert extract_to(tmp_path / "cache", target, tmp_path).samples == 10
