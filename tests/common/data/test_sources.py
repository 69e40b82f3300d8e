"""The same rows come out of every container, however it was saved."""

import csv
import gzip
import io
import json
import tracemalloc

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from dflash_pipeline.api import FeatureCache, RegenerateSettings, UserError, regenerate
from dflash_pipeline.common.data.containers import json_files
from dflash_pipeline.common.data.resolve import open_reader
from dflash_pipeline.common.data.template import ChatTemplate
from dflash_pipeline.common.errors import RowError
from dflash_pipeline.common.settings import DataSettings
from support.chats import chat, chats, read_rows, write_rows
from support.commands import dflash, extract_command, extract_to
from support.targets import VOCABULARY, make_tokenizer

ROWS = [
    {"prompt": 'Say "hé", then; stop', "completion": "one\ntwo\u2028three \\"},
    {"prompt": "[1] {braces}", "completion": "  indented ] }"},
    {"prompt": "第三", "completion": "42"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TEMPLATE = ChatTemplate(make_tokenizer())


def read(*data, **options):
    """Each row's line, and its conversation or the reason why it has none."""
    reader, found = open_reader(DataSettings(target="unused", data=data, **options), TEMPLATE, VOCABULARY), []
    for row in reader.rows():
        try:
            found.append((row.line, reader.parse(row)))
        except RowError as error:
            found.append((row.line, str(error)))
    return found


def assert_clean(*data, **options):
    found = [[message.content for message in row.messages] for _, row in read(*data, **options)]
    assert found == [list(row.values()) for row in ROWS]


def table(delimiter=",", newline="\n", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue().replace("\n", newline)


TEXTS = {
    "plain.jsonl": LINES,
    "named.json": LINES,
    "windows.jsonl": "\r\n" + LINES.replace("\n", "\r\n\r\n"),
    "unended.jsonl": LINES.strip(),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "array.jsonl": "[\n" + LINES.strip().replace("\n", ",\n") + "\n]",
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "plain.csv": table(),
    "windows.csv": table(newline="\r\n") + ",\r\n",
    "semicolons.CSV": "sep=;\n" + table(";", header=(" Prompt", "COMPLETION ")),
    "titled.csv": "Support chats, 2026,\n\n" + table(),
    "titled-like-a-header.csv": "Question,\n" + table(),
    "tabs.tsv": table("\t"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", TEXTS)
def test_text_files_however_they_are_saved(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(TEXTS[name].encode(encoding))
    assert_clean(tmp_path / name)


@pytest.mark.parametrize("piece", range(1, 12))
def test_an_array_on_one_line_is_cut_rightly_wherever_its_pieces_end(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(json_files, "PIECE_CHARS", piece + 2)
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    assert_clean(tmp_path / "rows.json")


def test_compressed_and_columnar_files(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES.encode()))
    with pa.output_stream(tmp_path / "a.jsonl.zst", "zstd") as file:
        file.write(LINES.encode())
    pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    pyarrow.feather.write_feather(pa.Table.from_pylist(ROWS), tmp_path / "a.arrow")
    for path in tmp_path.iterdir():
        assert_clean(path)
        path.write_bytes(path.read_bytes()[:-12])
        with pytest.raises(UserError, match=f"Cannot read {path}"):
            read(path)


def test_folders_globs_and_saved_data_sets(tmp_path):
    (tmp_path / "parts" / "b").mkdir(parents=True)
    (tmp_path / "parts" / "README.md").write_text("not data")
    parts = (
        write_rows(tmp_path / "parts" / "a.jsonl", ROWS[:1]),
        write_rows(tmp_path / "parts" / "b" / "c.jsonl", ROWS[1:]),
    )
    saved = datasets.Dataset.from_list(ROWS)
    saved.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.DatasetDict(train=saved, test=saved.select([0])).save_to_disk(tmp_path / "splits")
    for data in (
        parts,
        [tmp_path / "parts"],
        [f"{tmp_path}/parts/**/*.jsonl"],
        [tmp_path / "saved"],
        [tmp_path / "splits"],
    ):
        assert_clean(*data)
    with pytest.raises(UserError, match="Found no data"):
        read("data/missing.jsonl")


def test_a_hub_data_set_with_config_and_split(tmp_path, monkeypatch):
    """The real loader, on a folder laid out like a Hub repository."""
    (repository := tmp_path / "chats").mkdir()
    write_rows(repository / "chosen.jsonl", ROWS)
    card = "---\nconfigs:\n- config_name: small\n  data_files:\n  - split: sft\n    path: chosen.jsonl\n---\n"
    (repository / "README.md").write_text(card)
    load = datasets.load_dataset

    def from_folder(name, *arguments, **options):
        return load(str(tmp_path / name.removeprefix("owner/")), *arguments, cache_dir=tmp_path / "cache", **options)

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    assert_clean("owner/chats:small:sft")
    with pytest.raises(UserError, match="the Hub did not supply it"):
        read("owner/chats:large")


def test_tools_keep_their_own_keys_and_integers(tmp_path):
    def row(**properties):
        return chat("a", "b") | {"tools": [{"type": "function", "function": {"name": "f", "parameters": properties}}]}

    mixed, disjoint = [row(days=1), row(days=0.5, city="x")], [row(days=1), row(city="x")]
    pyarrow.parquet.write_table(pa.Table.from_pylist(disjoint), tmp_path / "rows.parquet")
    for path, rows in ((write_rows(tmp_path / "rows.jsonl", mixed), mixed), (tmp_path / "rows.parquet", disjoint)):
        assert [json.dumps(found.tools) for _, found in read(path)] == [json.dumps(row["tools"]) for row in rows]


def test_columns_can_be_named(tmp_path):
    (path := tmp_path / "rows.csv").write_text(table(header=("Problem", "Solution")))
    assert_clean(path, column=["prompt=problem", "completion=Solution"])
    with pytest.raises(UserError, match="--column"):
        read(path)
    with pytest.raises(UserError, match="solutoin, which no row"):
        read(path, column=["prompt=problem", "completion=solutoin"])


def test_a_line_of_text_is_not_taken_for_the_header(tmp_path):
    (tmp_path / "rows.csv").write_text('prompt,completion\na,"Use\ninput, output, context\n"\nb,c\n')
    assert [found.messages[0].content for _, found in read(tmp_path / "rows.csv")] == ["a", "b"]


def test_an_unclosed_quote_or_brace_swallows_no_row_silently(tmp_path):
    (path := tmp_path / "rows.csv").write_text('prompt,completion\na,b\nc,"d\ne,f\ng,h\n')
    assert [line for line, found in read(path) if "from line 3" in str(found)] == [3, 4, 5]
    path.write_text(path.read_text() + 'i,"j\nk,l"\n')
    with pytest.raises(UserError, match="between lines 3 and 6"):
        read(path)
    (path := tmp_path / "rows.json").write_text(TEXTS["objects.json"].replace("\n}", "", 1))
    with pytest.raises(UserError, match="line 1 do not match"):
        read(path)


def test_outputs_inside_the_data_folder_are_not_read_back(tmp_path, target):
    write_rows(tmp_path / "chats.jsonl", chats(5))
    settings = RegenerateSettings(target=target, data=tmp_path, out=tmp_path / "a.jsonl", max_new_tokens=2)
    assert [regenerate(settings).rows for _ in range(2)] == [5, 5]
    assert [extract_to(tmp_path / "cache", target, tmp_path).samples for _ in range(2)] == [10, 10]


def test_faults_in_a_csv_or_an_array_name_their_line(tmp_path):
    (tmp_path / "rows.csv").write_text('prompt,completion\n"a\nb",c\nx,y,z\nd,e\n"torn,f')
    found = dict(read(tmp_path / "rows.csv"))
    assert list(found) == [2, 4, 5, 6] and "3 and 2" in found[4] and "invalid CSV" in found[6]
    (tmp_path / "rows.json").write_text('[\n{"prompt": oops},\n7,\n{"prompt": "a", "output": "b"},\n{"prompt": "to')
    found = dict(read(tmp_path / "rows.json"))
    assert "invalid JSON" in found[2] and "object" in found[3] and found[4].messages and "ends inside" in found[5]
    (tmp_path / "rows.json").write_text('[\n{"prompt": "a",\n{"prompt": "b"}\n]')
    with pytest.raises(UserError, match="line 2 do not match"):
        read(tmp_path / "rows.json")


@pytest.mark.parametrize("form", ["{}\n{}\n{}\n", "[{},{},{}]"])
def test_huge_and_deep_rows_are_refused_in_bounded_memory(tmp_path, monkeypatch, form):
    monkeypatch.setattr(json_files, "MAX_ROW_CHARS", 1 << 20)
    deep = '{"messages": ' + "[" * 100_000 + "]" * 100_000 + "}"
    (tmp_path / "rows.json").write_text(
        form.format(json.dumps({"prompt": "x" * (40 << 20)}), deep, json.dumps(ROWS[0]))
    )
    tracemalloc.start()
    (_, huge), (_, nested), (_, fine) = read(tmp_path / "rows.json")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "MB" in huge and "too deeply" in nested and fine.messages and peak < 12 << 20


def test_rejected_rows_are_listed_and_kept_with_the_cache(tmp_path, target):
    data = write_rows(
        tmp_path / "rows.jsonl", [*chats(20), {"prompt": "no answer"}, chat("the " * 300, "never reached")]
    )
    data.write_bytes(data.read_bytes() + b'{"prompt": "caf\xe9", "output": "x"}\n{"messages": [{"ro')
    result = dflash(*extract_command(tmp_path / "cache", target, data), "--json")
    summary, listed = json.loads(result.stdout), read_rows(tmp_path / "cache/meta/rejected.jsonl")
    assert (summary["samples"], summary["rejected"], summary["counts"]["dropped"]) == (20, 3, 1)
    assert [(row["file"], row["line"]) for row in listed] == [(str(data), line) for line in (21, 23, 24)]
    assert "UTF-8" in listed[1]["reason"] and f"{data}:24: invalid JSON" in result.stderr
    assert len(FeatureCache.open(tmp_path / "cache")) == 20


def test_too_many_rejected_rows_stop_before_the_weights_load(tmp_path, target, monkeypatch):
    monkeypatch.delattr("dflash_pipeline.extract.fill.joined.load_model")
    data = write_rows(tmp_path / "rows.jsonl", [*chats(3), *[{"prompt": "why"}] * 2])
    with pytest.raises(UserError, match=r"(?s)2 of 5 rows.*2 × no answer.*regenerate.*--max-rejected"):
        extract_to(tmp_path / "cache", target, data)
    (tmp_path / "empty.jsonl").touch()
    with pytest.raises(UserError, match="no rows"):
        extract_to(tmp_path / "cache", target, tmp_path / "empty.jsonl")
