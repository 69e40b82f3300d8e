"""The one way in for chat data, shared by extract, regenerate and eval."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import RowError, UserError
from dflash_pipeline.common.settings import DataSettings
from dflash_pipeline.common.storage.checksums import checksum

from .conversation import FORM_COLUMNS, KNOWN_COLUMNS, Conversation, Rendered, Tokenized, column_name, parse_row
from .sources import Content, find_sources
from .template import ChatTemplate

EXAMPLES = 5


@dataclass(frozen=True)
class Row:
    number: int  # among the rows of all sources, as --skip counts them
    source: int
    line: int
    content: Content


class Reader:
    def __init__(self, settings: DataSettings, template: ChatTemplate, vocabulary: int) -> None:
        self.settings, self.template, self.vocabulary = settings, template, vocabulary
        self.sources = find_sources(settings.data)
        self.renames = {}
        for pair in settings.column:
            known, _, theirs = map(column_name, pair.partition("="))
            if known not in KNOWN_COLUMNS or not theirs:
                raise UserError(f"--column takes KNOWN=YOURS, not {pair!r}. Known names: {', '.join(KNOWN_COLUMNS)}.")
            self.renames[theirs] = known
        self._require_columns()
        self.rejected: list[tuple[str, int, str]] = []  # file, line, reason

    def fingerprint(self) -> str:
        return checksum(source.fingerprint().encode() for source in self.sources)

    def _require_columns(self) -> None:
        """Reads until each --column has turned up, so that a misspelt one is not passed over for another."""
        unseen, rows = set(self.renames), self._all_rows()
        while unseen and (row := next(rows, None)):
            with suppress(ValueError, RecursionError):
                value = json.loads(row[2]) if isinstance(row[2], str) else row[2]
                unseen -= set(map(column_name, value)) if isinstance(value, dict) else set()
        if unseen:
            raise UserError(f"--column names {', '.join(sorted(unseen))}, which no row of the data has.")

    def _all_rows(self) -> Iterator[tuple[int, int, Content]]:
        def score(cells: list[str]) -> int:
            names = {self.renames.get(name, name) for name in map(column_name, cells)}
            return len(names.intersection(KNOWN_COLUMNS)) if names.intersection(FORM_COLUMNS) else 0

        return ((n, line, content) for n, source in enumerate(self.sources) for line, content in source.rows(score))

    def rows(self) -> Iterator[Row]:
        found, skip, limit = self._all_rows(), self.settings.skip, self.settings.limit
        return (Row(number, *row) for number, row in enumerate(islice(found, skip, limit and skip + limit), skip))

    def parse(self, row: Row) -> Conversation | Tokenized:
        if isinstance(row.content, RowError):
            raise row.content
        parsed = parse_row(row.content, self.renames)
        if isinstance(parsed, Tokenized) and not all(0 <= token < self.vocabulary for token in parsed.input_ids):
            raise RowError("input_ids holds a token that is not in the target's vocabulary")
        return self.template.parse(parsed.text) if isinstance(parsed, Rendered) else parsed

    def conversation(self, row: Row) -> Conversation:
        """As `parse`, with tokens turned back into messages. It must have a user's turn to answer."""
        parsed = self.parse(row)
        if isinstance(parsed, Tokenized):
            parsed = self.template.parse(self.template.decode(parsed.input_ids))
        if not any(message.role == "user" for message in parsed.messages):
            raise RowError("there is no user message to answer")
        return parsed

    def reject(self, source: int, line: int, error: RowError) -> None:
        self.rejected.append((self.sources[source].name, line, str(error).encode(errors="replace").decode()))

    def rejected_lines(self) -> bytes:
        rows = ({"file": file, "line": line, "reason": reason} for file, line, reason in self.rejected)
        return "".join(json.dumps(row) + "\n" for row in rows).encode()

    def judge(self, rows: int) -> None:
        """Lists the first rejected rows, and stops if they are too many of the `rows` read."""
        if not rows:
            raise UserError("The data has no rows" + (" after --skip." if self.settings.skip else "."))
        examples = [f"  {file}:{line}: {reason}" for file, line, reason in self.rejected[:EXAMPLES]]
        headline = f"{len(self.rejected):,} of {rows:,} rows were rejected."
        if len(self.rejected) == rows or len(self.rejected) > self.settings.max_rejected * rows:
            reasons = Counter(reason.partition(" (")[0] for _, _, reason in self.rejected).most_common(EXAMPLES)
            commonest = [f"  {count:,} × {reason}" for reason, count in reasons]
            remedy = ["Mend the data, or raise --max-rejected to go on without them."] * (len(self.rejected) < rows)
            raise UserError(
                "\n".join([f"{headline} The commonest reasons:", *commonest, "The first:", *examples, *remedy])
            )
        if self.rejected:
            say("\n".join([f"{headline} The first:", *examples]))
