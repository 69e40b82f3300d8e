"""Finding a table's header, and its faulty rows."""

import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.common.data.containers import csv_files
from support.rows import read


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.csv"


def test_a_line_of_text_is_not_taken_for_the_header(path):
    path.write_text('prompt,completion\na,"Use\ninput, output, context\n"\nb,c\n')
    assert [conversation.messages[0].content for _, conversation in read(path)] == ["a", "b"]


def test_an_unclosed_quote_swallows_no_row_silently(path):
    unclosed = 'prompt,completion\na,b\nc,"d\ne,f\ng,h\n'
    path.write_text(unclosed)
    assert [line for line, outcome in read(path) if "from line 3" in str(outcome)] == [3, 4, 5]
    path.write_text(unclosed + 'i,"j\nk,l"\n')
    with pytest.raises(UserError, match="between lines 3 and 6"):
        read(path)


def test_faults_name_their_line(path):
    path.write_text('prompt,completion\n"a\nb",c\nx,y,z\nd,e\n"torn,f')
    by_line = dict(read(path))
    assert list(by_line) == [2, 4, 5, 6]
    assert "3 and 2" in by_line[4]
    assert "invalid CSV" in by_line[6]


@pytest.mark.parametrize("row", ["{0},end", 'start,"{0}"', 'start,"one\n{0}\nmore"'])
def test_no_part_of_an_overlong_line_becomes_a_row(path, monkeypatch, row):
    monkeypatch.setattr(csv_files, "MAX_ROW_CHARS", 1 << 20)
    path.write_text(f"prompt,completion\na,b\n{row.format('x' * (3 << 20))}\nc,d\n")
    (_, before), (line, reason), (_, after) = read(path)
    assert (before.messages[0].content, after.messages[0].content) == ("a", "c")
    assert line == 3
    assert "the row is over" in reason


def test_an_overlong_line_that_leaves_a_quote_open_stops_the_command(path, monkeypatch):
    monkeypatch.setattr(csv_files, "MAX_ROW_CHARS", 1 << 20)
    path.write_text(f'prompt,completion\na,"{"x" * (3 << 20)}\nc,d\n"\n')
    with pytest.raises(UserError, match="line 2 is over 1 MB"):
        read(path)
