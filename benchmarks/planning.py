"""Planning on all cores: its speed against bare tokenizing, its memory, and the wait for the first step."""

import json
import multiprocessing
import random
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import click
import psutil
import transformers
from shapes import report, target_config

from dflash_pipeline.api import ExtractSettings, FeatureCache
from dflash_pipeline.cli.demo import DATA, TARGET
from dflash_pipeline.common.storage.store import open_store
from dflash_pipeline.common.workers.processes import cores
from dflash_pipeline.common.workers.ranks import Worker
from dflash_pipeline.extract.fill.board import open_board
from dflash_pipeline.extract.fill.common_files import Calibrating
from dflash_pipeline.extract.fill.worker import FillOptions, fill
from dflash_pipeline.extract.plan.planner import plan_new_cache
from dflash_pipeline.extract.prepare import exclusive
from dflash_pipeline.extract.resolve import resolve
from dflash_pipeline.train.data.order import POOL_SAMPLES

BARE_CHARACTERS = 20_000_000


def write_conversations(path: Path, count: int, words: int) -> None:
    rng = random.Random(0)
    vocabulary = [word for line in DATA.open() for word in json.loads(line)["messages"][2]["content"].split()]
    with path.open("w") as file:
        for _ in range(count):
            texts = (" ".join(rng.choices(vocabulary, k=size)) for size in (words // 4, words - words // 4))
            messages = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts)]
            file.write(json.dumps({"messages": messages}) + "\n")


def bare_rate(target: Path, data: Path, count: int) -> float:
    """Rendered conversations a second through the tokenizer alone, on one core."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    with data.open() as file:
        rows = islice(file, BARE_CHARACTERS * count // data.stat().st_size)
        texts = [tokenizer.apply_chat_template(json.loads(line)["messages"], tokenize=False) for line in rows]
    backend = tokenizer.backend_tokenizer
    began = time.perf_counter()
    for text in texts:
        backend.encode(text, add_special_tokens=False)
    return len(texts) / (time.perf_counter() - began)


def bare_rate_of_all_cores(*arguments) -> float:
    with multiprocessing.get_context("fork").Pool(cores()) as pool:
        return sum(pool.starmap(bare_rate, [arguments] * cores(), 1))


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option("--conversations", default=1_100_000)
@click.option("--words", default=30, help="In each conversation.")
def main(folder: Path, conversations: int, words: int) -> None:
    target = folder / "target"
    data = folder / "data.jsonl"
    cache = folder / "cache"
    for old in (cache, folder / "run"):
        shutil.rmtree(old, ignore_errors=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TARGET)
    config = target_config("tiny", layers=2)
    config.vocab_size = len(tokenizer)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(target)
    tokenizer.save_pretrained(target)
    write_conversations(data, conversations, words)
    settings = ExtractSettings(target=target, data=[data], cache=cache, top_k=1, val_tokens=4096)
    bare = bare_rate_of_all_cores(target, data, conversations)
    peak = 0
    planned = threading.Event()

    def watch_memory() -> None:
        nonlocal peak
        while not planned.wait(2):
            with suppress(psutil.NoSuchProcess):
                family = [psutil.Process(), *psutil.Process().children()]
                peak = max(peak, sum(process.memory_full_info().pss for process in family))

    threading.Thread(target=watch_memory, daemon=True).start()
    store = open_store(cache)
    began = time.perf_counter()
    with exclusive(store):
        plan_new_cache(store, resolve(settings))
    seconds = time.perf_counter() - began
    opened = FeatureCache.open(cache)
    planned.set()
    bare = (bare + bare_rate_of_all_cores(target, data, conversations)) / 2  # before and after, as machines drift
    share = conversations / seconds / bare
    tokens = int(opened.index.lengths.mean())
    report(conversations=conversations, tokens_each=tokens, seconds=seconds, share_of_bare=share, peak_gb=peak / 1e9)
    if words > 100:  # filling the first pool of long samples on a CPU would take hours
        return
    first_pool = opened.training_samples[:POOL_SAMPLES]
    pending = [place for place, shard in enumerate(opened.shards) if shard.samples.start < first_pool.stop]
    options = FillOptions(
        target=str(target),
        compile=False,
        batch_tokens=settings.batch_tokens,
        calibrating=Calibrating(settings.seed, basis_fc=None),
        max_set_aside=settings.max_set_aside,
        stall_timeout=settings.stall_timeout,
    )
    fill(Worker(0, 1, ["cpu"]), opened, pending, options, open_board(world=1))
    small = ["--steps", "1", "--batch-packs", "1", "--anchors", "8", "--draft-layers", "1", "--devices", "cpu"]
    began = time.perf_counter()
    command = [sys.executable, "-m", "dflash_pipeline", "train", "--cache", cache, "--out", folder / "run", "--follow"]
    subprocess.run([*command, *small], check=True, capture_output=True)
    report(seconds_for_a_whole_run_of_one_step=time.perf_counter() - began)


if __name__ == "__main__":
    main()
