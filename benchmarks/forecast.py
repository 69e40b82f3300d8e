"""`dflash run --dry-run`, and then the job itself: each figure of the forecast against what the job took.

The target is a shape of shapes.py with random weights and random samples, or a real one with --target and --data.
Memory is measured in each stage's own process, so give it one device. Settings are added as in train.steps=300.
"""

import importlib
import json
import os
import shutil
import threading
import time
import tomllib
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import click

WATCH_SECONDS = 0.05


def measured(function: str, arguments: tuple, record: Path):
    """Runs in a stage's process, in the place of its function. So this file must be quick to import."""
    module, name = function.split(":")
    result = getattr(importlib.import_module(module), name)(*arguments)
    import torch

    from dflash_pipeline.common.workers.gauges import peak_host_bytes

    gpu_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    record.write_text(json.dumps({"ended": time.time(), "gpu_bytes": gpu_bytes, "host_bytes": peak_host_bytes()}))
    return result


@contextmanager
def measuring_stages(folder: Path):
    """Afterwards the dictionary has each stage's figures."""
    from dflash_pipeline.cli.job.stage import Call, Stage

    started = {}

    def start(name, call, *others):
        started.setdefault(name, time.time())
        return Stage(name, Call("forecast:measured", (*call, folder / f"{name}.json")), *others)

    figures = {}
    with mock.patch("dflash_pipeline.cli.job.supervisor.Stage", start):
        yield figures
    for name, began in started.items():
        record = json.loads((folder / f"{name}.json").read_text())
        figures[name] = record | {"hours": (record["ended"] - began) / 3600}


@contextmanager
def watching_disk(folders: dict[str, Path]):
    """Afterwards the dictionary has the most that each folder held."""
    peaks = dict.fromkeys(folders, 0)
    ended = threading.Event()

    def watch():
        is_last_look = False
        while not is_last_look:
            is_last_look = ended.wait(WATCH_SECONDS)
            for name, folder in folders.items():
                with suppress(FileNotFoundError):
                    size = sum(
                        os.stat(f"{root}/{file}").st_size for root, _, files in os.walk(folder) for file in files
                    )
                    peaks[name] = max(peaks[name], size)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        ended.set()
        watcher.join()


def random_inputs(shape: str, samples: int, longest: int, folder: Path) -> tuple[Path, Path]:
    import torch
    import transformers
    from shapes import default_device, ragged_lengths, save_weightless_target, target_config, write_random_samples

    config = target_config(shape)
    with default_device():
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "target")
    save_weightless_target(config, folder / "target")
    lengths = (ragged_lengths(samples) * longest // 4096).clip(16)
    write_random_samples(folder / "data.jsonl", lengths, config.vocab_size)
    return folder / "target", folder / "data.jsonl"


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.argument("settings", nargs=-1)
@click.option("--shape", default="smollm2")
@click.option("--samples", default=1000)
@click.option("--longest", default=4096, help="The random samples' length.")
@click.option("--target")
@click.option("--data")
def main(folder: Path, settings: tuple[str], shape: str, samples: int, longest: int, target: str, data: str) -> None:
    from shapes import default_device, report

    from dflash_pipeline.api import EvalSettings, ExtractSettings, JobSettings, TrainSettings, run

    outputs = {"cache": folder / "cache", "run": folder / "run"}
    for output in outputs.values():
        shutil.rmtree(output, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    if not target:
        target, data = random_inputs(shape, samples, longest, folder)
    tables = tomllib.loads("\n".join(settings))
    device = {"devices": str(default_device())}
    stages = {
        "extract": ExtractSettings(
            target=target, data=[data], cache=outputs["cache"], **device | tables.get("extract", {})
        ),
        "train": TrainSettings(cache=[outputs["cache"]], out=outputs["run"], **device | tables.get("train", {})),
    }
    if "eval" in tables:
        stages["eval"] = EvalSettings(target=target, drafter=[outputs["run"]], cache=outputs["cache"], **tables["eval"])

    began = time.monotonic()
    forecast = run(JobSettings(**stages, dry_run=True)).forecast
    report(dry_run_seconds=time.monotonic() - began, tokens=forecast.tokens, steps=forecast.steps, notes=forecast.notes)
    for stage in forecast.stages:
        report(**vars(stage))
    began = time.monotonic()
    with watching_disk(outputs) as disk, measuring_stages(folder) as actual:
        run(JobSettings(**stages))
    seconds = time.monotonic() - began

    lines = [("job, seconds", 3600 * forecast.hours, seconds)]
    lines += [(f"{name}, MB of disk", forecast.disks[0].parts[name] / 1e6, size / 1e6) for name, size in disk.items()]
    for stage in forecast.stages:
        took = actual[stage.stage]
        lines.append((f"{stage.stage}, seconds", 3600 * stage.hours, 3600 * took["hours"]))
        lines.append((f"{stage.stage}, MB of GPU memory", stage.gpu_bytes / 1e6, took["gpu_bytes"] / 1e6))
        lines.append((f"{stage.stage}, MB of host memory", stage.host_bytes / 1e6, took["host_bytes"] / 1e6))
    print(f"{'':32}{'forecast':>10}{'actual':>10}{'error':>8}")
    for title, expected, found in lines:
        if found:
            print(f"{title:32}{expected:10,.1f}{found:10,.1f}{expected / found - 1:+8.1%}")


if __name__ == "__main__":
    main()
