"""Cutting JSON into rows, when it is whole and when it is not."""

import json
import tracemalloc

import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.common.data.containers import json_files
from support.rows import TRICKY_ROWS, assert_reads_as, read

MEGABYTE = 1 << 20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.json"


@pytest.mark.parametrize("piece_chars", range(3, 14))
def test_an_array_on_one_line_is_cut_rightly_wherever_its_pieces_end(path, monkeypatch, piece_chars):
    monkeypatch.setattr(json_files, "PIECE_CHARS", piece_chars)
    path.write_text(json.dumps(TRICKY_ROWS))
    assert_reads_as(TRICKY_ROWS, path)


def test_faults_in_an_array_name_their_line(path):
    path.write_text('[\n{"prompt": oops},\n7,\n{"prompt": "a", "output": "b"},\n{"prompt": "to')
    by_line = dict(read(path))
    assert "invalid JSON" in by_line[2]
    assert "object" in by_line[3]
    assert by_line[4].messages
    assert "ends inside" in by_line[5]


def test_an_unclosed_brace_in_an_array_swallows_no_row_silently(path):
    path.write_text('[\n{"prompt": "a",\n{"prompt": "b"}\n]')
    with pytest.raises(UserError, match="line 2 do not match"):
        read(path)


def test_an_unclosed_brace_among_indented_objects_swallows_no_row_silently(path):
    objects = "\n".join(json.dumps(row, indent=1) for row in TRICKY_ROWS)
    path.write_text(objects.replace("\n}", "", 1))
    with pytest.raises(UserError, match="line 1 do not match"):
        read(path)


@pytest.mark.parametrize("layout", ["{}\n{}\n{}\n", "[{},{},{}]"], ids=["lines", "array"])
def test_huge_and_deep_rows_are_refused_in_bounded_memory(path, monkeypatch, layout):
    monkeypatch.setattr(json_files, "MAX_ROW_CHARS", MEGABYTE)
    path.write_text(json.dumps(TRICKY_ROWS))
    read(path)  # so that what is made only once, such as the tokenizer, is not counted
    huge = json.dumps({"prompt": "x" * (40 * MEGABYTE)})
    deep = '{"messages": ' + "[" * 100_000 + "]" * 100_000 + "}"
    path.write_text(layout.format(huge, deep, json.dumps(TRICKY_ROWS[0])))

    tracemalloc.start()
    try:
        of_huge, of_deep, of_usual = [outcome for _, outcome in read(path)]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "MB" in of_huge
    assert "too deeply" in of_deep
    assert of_usual.messages
    assert peak < 12 * MEGABYTE


@pytest.mark.parametrize("layout", ["{blank}{row}\n{row}", "{row}{blank}\n{row}", "[{blank}{row},\n{row}]"])
def test_many_blank_lines_are_only_counted(path, layout):
    path.write_text(layout.format(blank="\n" * 200_000, row=json.dumps(TRICKY_ROWS[0])))
    (_, first), (line, second) = read(path)
    assert first == second
    assert line == 200_002


def test_a_huge_integer_costs_only_its_row(path):
    path.write_text(f'{{"prompt": {"9" * 1_000_000}}}\n{json.dumps(TRICKY_ROWS[0])}')
    (_, reason), (_, conversation) = read(path)
    assert "invalid JSON" in reason
    assert conversation.messages
