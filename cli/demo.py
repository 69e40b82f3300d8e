"""`dflash demo`: all three stages on a real model, small enough for two CPU cores."""

from pathlib import Path
from typing import Any

from dflash_pipeline.common.console import say
from dflash_pipeline.common.settings import Location, local_path
from dflash_pipeline.common.workers.devices import parse_devices
from dflash_pipeline.extract.command import extract
from dflash_pipeline.extract.settings import ExtractSettings
from dflash_pipeline.train.command import train
from dflash_pipeline.train.evaluate.command import Evaluation, evaluate
from dflash_pipeline.train.settings import EvalSettings, TrainSettings

from . import DEMO_FOLDER

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).with_name("demo.jsonl")  # the target's greedy answers; benchmarks/demo_data.py writes it
SMALL_CACHE: dict[str, Any] = {"max_length": 256, "shard_tokens": 2048, "val_fraction": 0.04, "compile": False}
SMALL_RUN: dict[str, Any] = {
    "steps": 100,
    "draft_layers": 1,
    "block_size": 6,
    "pack_tokens": 512,
    "anchors": 128,
    "batch_packs": 1,
}


def demo(out: Location = DEMO_FOLDER, *, devices: str | None = None) -> Evaluation:
    """Trains a small drafter in `out`, and measures it on prompts that it has not seen."""
    folder = Path(local_path(out, "--out"))
    cache = folder / "cache"
    run = folder / "run"
    device = parse_devices(devices)[0]
    say(f"1/3: extracting the hidden states of {TARGET} into {cache}")
    extract(ExtractSettings(target=TARGET, data=[DATA], cache=cache, devices=device, **SMALL_CACHE))
    say(f"2/3: training a drafter in {run}")
    train(TrainSettings(cache=[cache], out=run, devices=device, **SMALL_RUN))
    say("3/3: decoding held-out prompts, with the drafter and without")
    return evaluate(
        EvalSettings(drafter=[run / "drafter"], target=TARGET, cache=cache, limit=8, max_new_tokens=64, devices=device)
    )
