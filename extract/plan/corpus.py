"""Rows to samples, on every core. Tokens go to a spool file, so memory holds only a few numbers a sample."""

import multiprocessing
import os
import signal
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO

import numpy as np

from dflash_pipeline.common.cache.entries import SUPERVISED, TOKEN_BYTES
from dflash_pipeline.common.console import show_progress
from dflash_pipeline.common.data.reader import Reader, Row
from dflash_pipeline.common.data.samples import make_samples
from dflash_pipeline.common.errors import RowError, UserError
from dflash_pipeline.common.workers.processes import cores, exit_after
from dflash_pipeline.extract.settings import ExtractSettings

BATCH_ROWS, BATCH_CHARS = 256, 1 << 20
MAX_PROCESSES = 64  # beyond this, the one process that reads the files cannot keep up
SAMPLE = np.dtype([("length", "i8"), ("source", "i8"), ("line", "i8"), ("row", "i8"), ("group", "u8")])
COUNTS = (
    "rows",
    "rejected",
    "dropped",
    "truncated",
    "cut_off",
    "split",
    "split_tokens",
    "answer_tokens",
    "answer_tokens_lost",
    "unrendered_reasoning",
    "unrendered_calls",
)


@dataclass(frozen=True)
class Corpus:
    """Every sample of the data, in the order read."""

    samples: np.ndarray  # of SAMPLE
    counts: dict[str, int]
    used_tokens: np.ndarray  # bool [vocabulary]
    first_words: list[np.ndarray]  # of the samples to preview


@dataclass(frozen=True)
class _Batch:
    words: np.ndarray  # of all its samples, back to back
    samples: np.ndarray
    counts: Counter[str]
    rejected: list[tuple[int, int, RowError]]


def read_corpus(reader: Reader, settings: ExtractSettings, spool: IO[bytes] | None) -> Corpus:
    """Writes the samples' token words to `spool`, back to back."""
    samples, first_words = [], list[np.ndarray]()
    counts, used = Counter[str](), np.zeros(reader.vocabulary, bool)
    with show_progress("Planning", None, "rows") as progress:
        for batch in _tokenized(reader, settings):
            words = batch.words
            if (words % SUPERVISED).max(initial=0) >= len(used):
                raise UserError(
                    "The tokenizer has tokens that the target's embedding lacks: they do not belong together."
                )
            used[words % SUPERVISED] = True
            if spool:
                spool.write(words.tobytes())
            samples.append(batch.samples)
            first_words += np.split(words, batch.samples["length"][: settings.preview - len(first_words)].cumsum())[:-1]
            counts.update(batch.counts)
            for rejection in batch.rejected:
                reader.reject(*rejection)
            progress.update(counts["rows"])
    reader.judge(counts["rows"])
    if not sum(map(len, samples)):
        raise UserError(f"Every prompt fills --max-length {settings.max_length}, which leaves no answer. Raise it.")
    return Corpus(np.concatenate(samples), {name: counts[name] for name in COUNTS}, used, first_words)


def spooled_words(spool: IO[bytes], lengths: np.ndarray, order: np.ndarray) -> Iterator[np.ndarray]:
    spool.flush()
    sizes, descriptor = lengths * TOKEN_BYTES, spool.fileno()
    for size, start in zip(sizes[order], (np.cumsum(sizes) - sizes)[order]):
        yield np.frombuffer(os.pread(descriptor, size, start), "<u4")


def _tokenized(reader: Reader, settings: ExtractSettings) -> Iterator[_Batch]:
    batches = _row_batches(reader.rows())
    processes = min(cores(), MAX_PROCESSES)
    head = list(islice(batches, 4))
    if len(head) < 4 or processes == 1:
        yield from (_tokenize(rows, reader, settings) for rows in chain(head, batches))
        return
    # Forked workers share the loaded tokenizer and libraries, so memory barely grows with the cores.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _adopt, (reader, settings)) as pool:
        flying: deque[Future[_Batch]] = deque()
        try:
            for rows in chain(head, batches):
                flying.append(pool.submit(_tokenize_adopted, rows))
                if len(flying) > 2 * processes:
                    yield flying.popleft().result()
            yield from (future.result() for future in flying)
        except BrokenProcessPool:
            raise UserError(
                "A tokenizing process was killed (out of memory, perhaps). Run the command again."
            ) from None


def _row_batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += len(row.content) if isinstance(row.content, str) else 0
        if len(batch) == BATCH_ROWS or size > BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _tokenize(rows: list[Row], reader: Reader, settings: ExtractSettings) -> _Batch:
    words, samples, counts, rejected = [np.empty(0, np.uint32)], list[tuple](), Counter[str](), []
    for row in rows:
        try:
            made = make_samples(reader.parse(row), reader.template, settings.max_length, settings.turns == "last")
        except RowError as error:
            rejected.append((row.source, row.line, error))
            continue
        words += made.words
        samples += [(len(sample), row.source, row.line, row.number, made.group) for sample in made.words]
        counts.update(made.counts)
    counts.update(rows=len(rows), rejected=len(rejected))
    return _Batch(np.concatenate(words), np.array(samples, SAMPLE), counts, rejected)


_adopted: tuple[Reader, ExtractSettings]  # in a forked worker


def _adopt(reader: Reader, settings: ExtractSettings) -> None:
    global _adopted
    _adopted = reader, settings
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None
    exit_after(parent.join)


def _tokenize_adopted(rows: list[Row]) -> _Batch:
    return _tokenize(rows, *_adopted)
