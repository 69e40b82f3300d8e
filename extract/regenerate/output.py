"""What `regenerate` leaves on disk: the conversations, the rejected rows, and the settings that a resume must match."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dflash_pipeline.common.console import show_progress
from dflash_pipeline.common.data.conversation import Conversation
from dflash_pipeline.common.data.reader import Reader, Row
from dflash_pipeline.common.data.rejections import Rejection, as_json_lines
from dflash_pipeline.common.errors import RowError, UserError, refuse_changes
from dflash_pipeline.common.settings import Definition
from dflash_pipeline.common.storage.files import locked, write_atomic, writing

from . import journal

OTHER_CONTAINERS = (".gz", ".zst", ".csv", ".tsv", ".parquet", ".arrow")
POLL_SECONDS = 1


@dataclass(frozen=True)
class Output:
    path: Path

    def __post_init__(self) -> None:
        if self.path.suffix in OTHER_CONTAINERS or self.path.is_dir():
            raise UserError(
                f"--out is written as plain JSON Lines: give a file name that ends in .jsonl, not {self.path}."
            )

    @property
    def state_path(self) -> Path:
        return Path(f"{self.path}.state.json")

    @property
    def rejected_path(self) -> Path:
        return Path(f"{self.path}.rejected.jsonl")

    def has_rows(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    @contextmanager
    def exclusive(self, definition: Definition, inputs: dict[str, str]) -> Iterator[None]:
        """Locks the output, after checking that it is new or was begun with these settings and inputs."""
        if self.has_rows() and not self.state_path.exists():
            raise UserError(f"{self.path} exists, and `dflash regenerate` did not write it. Choose a new --out.")
        with locked(Path(f"{self.path}.lock"), f"Another `dflash regenerate` is writing {self.path}."):
            if self.has_rows():
                before = definition.implied | json.loads(self.state_path.read_bytes())
                del before["limit"]  # rows are independent, so a pilot may grow
                remedy = "Restore them to resume, or choose a new --out."
                refuse_changes(str(self.path), before, definition.values | inputs, remedy)
            write_atomic(self.state_path, [json.dumps(definition.to_json() | inputs).encode()])
            with writing(self.path):
                self.path.touch()
            yield

    def reset_rejections(self, rejections: Sequence[Rejection]) -> None:
        write_atomic(self.rejected_path, [as_json_lines(rejections)])

    def add(self, reader: Reader, row: Row, result: Conversation | RowError) -> None:
        """Safe to call from several processes."""
        if isinstance(result, RowError):
            journal.append(self.rejected_path, row.number, asdict(reader.rejection(row, result)))
        else:
            origin = {"file": reader.sources[row.source].name, "line": row.line}
            journal.append(self.path, row.number, as_row(result) | {"origin": origin})

    def finished_rows(self) -> set[int]:
        return journal.recover(self.path)

    def rejections(self) -> list[Rejection]:
        with self.rejected_path.open() as file:
            return [Rejection(row["file"], row["line"], row["reason"]) for row in map(json.loads, file)]

    def count_cut_off(self) -> int:
        with self.path.open() as file:
            return sum("finish_reason" in json.loads(line)["messages"][-1] for line in file)

    @contextmanager
    def showing_progress(self, total: int, start: int) -> Iterator[None]:
        """Counts the lines that the workers append."""
        ended = threading.Event()
        size_before = self.path.stat().st_size

        def watch() -> None:
            done = start
            with self.path.open("rb") as file, show_progress("Regenerating", total, "rows", start) as progress:
                file.seek(size_before)
                is_last_look = False
                while not is_last_look:
                    is_last_look = ended.wait(POLL_SECONDS)
                    if new_rows := file.read().count(b"\n"):
                        done += new_rows
                        progress.update(done)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()


def as_row(conversation: Conversation) -> dict[str, Any]:
    """In a form that reads back as the same conversation."""
    messages = []
    for message in conversation.messages:
        plain = message.plain()
        if message.cut_off:
            plain["finish_reason"] = "length"
        if not message.supervised:
            plain["loss"] = False
        messages.append(plain)
    if conversation.tools:
        return {"messages": messages, "tools": conversation.tools}
    return {"messages": messages}
