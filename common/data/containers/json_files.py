"""Rows of JSON Lines, of a JSON array, or of a series of indented objects. No file is ever held whole."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import TextIO

from dflash_pipeline.common.errors import RowError

from .content import MAX_ROW_CHARS, BrokenFile, Content, Found, too_large

PIECE_CHARS = 1 << 20  # a longer line is read in several pieces
BYTE_ORDER_MARK = "\ufeff"
# A string, which may lack its closing quote; a bracket; or any other run of characters, such as a number.
TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+(?P<closed>")?|[{}\[\]]|[^\s,"{}\[\]]+')
CLOSING_BRACKET = {"{": ord("}"), "[": ord("]")}


def json_rows(text: TextIO) -> Iterator[Found]:
    pieces = iter(lambda: text.readline(PIECE_CHARS), "")
    head: list[Iterable[str]] = []  # the pieces that are read here, with each run of blank lines as a count
    first_lines: list[str] = []  # without the blank ones
    blank_lines = 0
    for piece in pieces:
        if piece.isspace() and piece.endswith("\n"):
            blank_lines += 1
            continue
        head += [repeat("\n", blank_lines), [piece]]
        blank_lines = 0
        if piece.strip():
            first_lines.append(piece.strip())
        if len(first_lines) == 2:
            break
    if not first_lines:
        return iter(())
    all_pieces = chain(*head, repeat("\n", blank_lines), pieces)
    if _has_a_row_on_each_line(first_lines):
        return _cut_at_newlines(all_pieces)
    return _BracketCutter().cut(all_pieces)


def _has_a_row_on_each_line(first_lines: list[str]) -> bool:
    first = first_lines[0]
    if first.startswith("["):  # an array of rows, unless each row is a list of messages
        return len(first_lines) == 2 and first.endswith("]") and first_lines[1].startswith(("[", "{"))
    return first != "{"


class _RowText:
    """The text of one row as it arrives. Past the limit, only its size is kept."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.size = 0

    def add(self, part: str) -> None:
        self.size += len(part)
        if self.size <= MAX_ROW_CHARS:
            self.parts.append(part)

    def content(self) -> Content:
        if self.size > MAX_ROW_CHARS:
            return too_large()
        return "".join(self.parts).strip().lstrip(BYTE_ORDER_MARK)  # files that were joined have a mark each


def _cut_at_newlines(pieces: Iterable[str]) -> Iterator[Found]:
    line = 1
    row = _RowText()
    for piece in chain(pieces, ["\n"]):
        row.add(piece)
        if not piece.endswith("\n"):
            continue
        if content := row.content():
            yield Found(line, content)
        line += 1
        row = _RowText()


class _BracketCutter:
    """Cuts JSON into rows by matching brackets, so that a row that does not parse costs only itself."""

    def __init__(self) -> None:
        self.line = 1
        self.in_array = False  # the one that holds the rows
        self.open_string = ""  # stands in for a string that goes on in the next piece
        # The current row:
        self.row = _RowText()
        self.first_line = 1
        self.awaited = bytearray()  # the closing brackets that it still needs
        self.indent = ""
        self.last_sibling_line = 0  # the last line that opened an object at its indent

    def cut(self, pieces: Iterable[str]) -> Iterator[Found]:
        for piece in pieces:
            self._note_indent(piece)
            yield from self._scan(piece)
            if piece.endswith("\n"):
                self.line += 1
        if self.awaited and self.last_sibling_line > self.first_line:  # not a torn last row: it has swallowed others
            raise self._mismatch()
        if self.awaited:
            yield Found(self.first_line, RowError("the file ends inside this row"))

    def _note_indent(self, piece: str) -> None:
        if not self.awaited:
            self.indent = piece.removesuffix(piece.lstrip())
        if piece.startswith(self.indent + "{"):
            self.last_sibling_line = self.line

    def _scan(self, piece: str) -> Iterator[Found]:
        text = self.open_string + piece
        row_start = len(self.open_string)  # where the current row's part of `text` begins
        self.open_string = ""
        for token in TOKEN.finditer(text):
            symbol = text[token.start()]
            between_rows = not self.awaited
            if between_rows and symbol == ("]" if self.in_array else "["):
                self.in_array = not self.in_array
                continue
            if between_rows and token.start() >= row_start:
                self.row = _RowText()
                self.first_line = self.line
                row_start = token.start()
                if symbol not in CLOSING_BRACKET:
                    yield Found(self.line, RowError("the row is not a JSON object"))

            if symbol == '"' and not token["closed"] and not text.endswith("\n"):
                self.open_string = '"' + text[token.end() :]  # with the backslash, if the piece ends in mid-escape
                break
            if symbol in CLOSING_BRACKET:
                self.awaited.append(CLOSING_BRACKET[symbol])
            elif symbol in "}]":
                if not self.awaited or self.awaited.pop() != ord(symbol):
                    raise self._mismatch()
                if not self.awaited:
                    self.row.add(text[row_start : token.end()])
                    yield Found(self.first_line, self.row.content())
        if self.awaited:
            self.row.add(text[row_start:])

    def _mismatch(self) -> BrokenFile:
        return BrokenFile(f"the brackets or quotes of the row at line {self.first_line} do not match")
