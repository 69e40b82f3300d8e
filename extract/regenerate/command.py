"""`dflash regenerate`: the target's own answers to the user's conversations."""

import json
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

from dflash_pipeline.common.console import show_progress
from dflash_pipeline.common.data.conversation import Conversation
from dflash_pipeline.common.data.reader import Reader, Row
from dflash_pipeline.common.data.template import ChatTemplate, require_text
from dflash_pipeline.common.errors import RowError, UserError, refuse_changes
from dflash_pipeline.common.settings import Location
from dflash_pipeline.common.storage.files import locked, write_atomic, writing
from dflash_pipeline.common.target import weights as target
from dflash_pipeline.common.workers.devices import device_groups
from dflash_pipeline.common.workers.processes import run_workers
from dflash_pipeline.common.workers.ranks import Worker, launched
from dflash_pipeline.extract.settings import RegenerateSettings

from . import journal
from .dialogue import as_row, rewrite
from .local_answers import LocalAnswers
from .server_answers import ServerAnswers

REFUSALS_TO_GIVE_UP = 50  # when a server has refused this many rows and answered none


@dataclass(frozen=True)
class Regenerated:
    out: str
    rows: int
    rejected: int
    cut_off: int


def regenerate(settings: RegenerateSettings) -> Regenerated:
    """Writes a conversation for each row of the data, or for those that --out still lacks."""
    if launched():
        raise UserError(
            "`regenerate` does not run under torchrun. Use --server, or --skip and --limit on each machine."
        )
    out, reader = Path(settings.out), _reader(settings)
    groups = [] if settings.server else device_groups(settings.devices, settings.gpus_per_target)
    servers = ServerAnswers(settings, reader.template) if settings.server else None
    if out.suffix in (".gz", ".zst", ".csv", ".tsv", ".parquet", ".arrow") or out.is_dir():
        raise UserError(f"--out is written as plain JSON Lines: give a file name that ends in .jsonl, not {out}.")
    usable = _usable_rows(reader)
    rows = len(usable) + len(reader.rejected)
    reader.judge(rows)
    with _exclusive(settings, reader):
        todo = usable - set(journal.recover(out))
        with _watching(out, len(usable), len(usable) - len(todo)):
            if todo and servers:
                _ask_servers(servers, settings, reader, todo)
            elif todo:
                run_workers(_answer_locally, groups[: len(todo)], settings, sorted(todo))
        done = journal.recover(out)
        unreadable = len(reader.rejected)
        _collect_refusals(out, reader)
        if len(reader.rejected) > unreadable:
            reader.judge(rows)
        with out.open() as file:
            cut_off = sum("finish_reason" in json.loads(line)["messages"][-1] for line in file)
    return Regenerated(str(out), len(done), len(reader.rejected), cut_off)


def _reader(settings: RegenerateSettings) -> Reader:
    reader = Reader(settings, ChatTemplate.load(settings), target.load_config(settings.target).vocab_size)
    if _state_path(settings.out).exists():  # its own output may lie among the data
        reader.sources = [s for s in reader.sources if Path(s.name).resolve() != Path(settings.out).resolve()]
    return reader


def _usable_rows(reader: Reader) -> set[int]:
    usable = set()
    for row in reader.rows():
        try:
            require_text("".join(message.content for message in reader.conversation(row).messages))
            usable.add(row.number)
        except RowError as error:
            reader.reject(row.source, row.line, error)
    return usable


@contextmanager
def _exclusive(settings: RegenerateSettings, reader: Reader) -> Iterator[None]:
    """Locks --out, after checking that it is new or was begun by this same command."""
    out, state = Path(settings.out), _state_path(settings.out)
    if out.exists() and out.stat().st_size and not state.exists():
        raise UserError(f"{out} exists, and `dflash regenerate` did not write it. Choose a new --out.")
    current = settings.defining() | {"data": reader.fingerprint()} | reader.template.fingerprints()
    current["target"] = target.portable_name(settings.target)
    with locked(Path(f"{out}.lock"), f"Another `dflash regenerate` is writing {out}."):
        if out.exists() and out.stat().st_size:
            recorded = json.loads(state.read_bytes())
            recorded.pop("limit")  # rows are independent, so a pilot may grow
            refuse_changes(str(out), recorded, current, "Restore them to resume, or choose a new --out.")
        write_atomic(state, [json.dumps(current).encode()])
        write_atomic(_rejected_path(out), [reader.rejected_lines()])
        with writing(out):
            out.touch()
        yield


def _state_path(out: Location) -> Path:
    return Path(f"{out}.state.json")


def _rejected_path(out: Location) -> Path:
    return Path(f"{out}.rejected.jsonl")


def _finish(settings: RegenerateSettings, reader: Reader, row: Row, result: Conversation | RowError) -> None:
    place = {"file": reader.sources[row.source].name, "line": row.line}
    if isinstance(result, RowError):
        journal.append(_rejected_path(settings.out), row.number, place | {"reason": str(result)})
    else:
        journal.append(Path(settings.out), row.number, as_row(result) | {"origin": place})


def _collect_refusals(out: Path, reader: Reader) -> None:
    """Adds the rows that were rejected while answering to those that could not be read."""
    with _rejected_path(out).open() as file:
        reader.rejected = [(row["file"], row["line"], row["reason"]) for row in map(json.loads, file)]


def _answer_locally(worker: Worker, settings: RegenerateSettings, todo: list[int]) -> None:
    reader, mine = _reader(settings), set(todo[worker.rank :: worker.world])
    answers = LocalAnswers(settings, reader.template, worker.devices)
    rows = (row for row in reader.rows() if row.number in mine)
    while batch := list(islice(rows, settings.batch_size)):
        torch.manual_seed(_seed(settings, batch[0]))
        dialogues = [(row, rewrite(reader.conversation(row))) for row in batch]
        replies: list = [None] * len(batch)
        while dialogues:
            waiting, questions = [], []
            for (row, dialogue), reply in zip(dialogues, replies):
                try:
                    questions.append(dialogue.throw(reply) if isinstance(reply, RowError) else dialogue.send(reply))
                    waiting.append((row, dialogue))
                except StopIteration as end:
                    _finish(settings, reader, row, end.value)
                except RowError as error:
                    _finish(settings, reader, row, error)
            dialogues, replies = waiting, answers(questions)


def _ask_servers(servers: ServerAnswers, settings: RegenerateSettings, reader: Reader, todo: set[int]) -> None:
    rows, lock = (row for row in reader.rows() if row.number in todo), threading.Lock()
    failures: list[BaseException] = []
    tally = Counter[bool]()  # rows answered, and rows refused

    def converse(row: Row) -> Conversation | RowError:
        dialogue = rewrite(reader.conversation(row))
        try:
            question = next(dialogue)
            while True:
                question = dialogue.send(servers(question, _seed(settings, row)))
        except StopIteration as end:
            return end.value
        except RowError as error:
            return error

    def work() -> None:
        try:
            while not failures:
                with lock:
                    row = next(rows, None)
                if row is None:
                    return
                result = converse(row)
                with lock:
                    _finish(settings, reader, row, result)
                    tally[isinstance(result, Conversation)] += 1
                if tally[False] >= REFUSALS_TO_GIVE_UP and not tally[True] and not Path(settings.out).stat().st_size:
                    raise UserError(f"No row has been answered, and {tally[False]} were rejected. The last: {result}")
        except BaseException as error:
            failures.append(error)

    # Daemon threads, so that Ctrl-C need not wait for the requests in flight.
    threads = [threading.Thread(target=work, daemon=True) for _ in range(settings.concurrency * len(settings.server))]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except KeyboardInterrupt as interrupt:
        failures.append(interrupt)
    if failures:
        raise failures[0]


def _seed(settings: RegenerateSettings, row: Row) -> int:
    return (settings.seed * 1_000_003 + row.number) % 2**31


@contextmanager
def _watching(out: Path, total: int, start: int) -> Iterator[None]:
    """Shows progress by counting the lines that the workers append."""
    ended, size = threading.Event(), out.stat().st_size

    def watch() -> None:
        done, last = start, False
        with out.open("rb") as file, show_progress("Regenerating", total, "rows", start) as progress:
            file.seek(size)
            while not last:
                last = ended.wait(1)
                if new := file.read().count(b"\n"):
                    progress.update(done := done + new)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
