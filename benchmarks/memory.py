"""The host memory of `dflash train`, early and late in a run, from a small cache and a large one."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import click
import numpy as np
import psutil
import transformers
from shapes import report, save_weightless_target, target_config, write_random_samples

from dflash_pipeline.api import ExtractSettings, extract

SAMPLE_TOKENS = 100
SMALL = "--devices cpu --draft-layers 1 --pack-tokens 512 --anchors 8 --batch-packs 2 --save-every 200"


def resident_megabytes(cache: Path, run: Path, steps: int) -> np.ndarray:
    """Sampled at even times, from the first checkpoint to the end."""
    command = [sys.executable, "-m", "dflash_pipeline", "train", "--cache", cache, "--out", run, "--steps", str(steps)]
    sizes = []
    with psutil.Popen([*command, *SMALL.split()], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (run / "drafter").exists():
            if (run / "checkpoints").exists():
                sizes.append(process.memory_info().rss / 1e6)
            time.sleep(0.1)
    if process.returncode:
        raise RuntimeError("Training failed.")
    return np.array(sizes)


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option("--steps", default=5000)
def main(folder: Path, steps: int) -> None:
    config = target_config("tiny", layers=3)
    target = folder / "target"
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(target)
    save_weightless_target(config, target)
    for samples in (1000, 50_000):
        data, cache, run = (folder / f"{samples}{name}" for name in (".jsonl", "-cache", "-run"))
        write_random_samples(data, np.full(samples, SAMPLE_TOKENS), config.vocab_size)
        size = extract(ExtractSettings(target=target, data=[data], cache=cache, layers="0,1", val_tokens=2000)).bytes
        shutil.rmtree(run, ignore_errors=True)
        first, *_, last = (float(np.median(part)) for part in np.array_split(resident_megabytes(cache, run, steps), 10))
        report(samples=samples, cache_mb=size / 1e6, first_tenth_mb=first, last_tenth_mb=last)


if __name__ == "__main__":
    main()
