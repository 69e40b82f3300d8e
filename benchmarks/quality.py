"""Held-out acceptance length on SmolLM2-135M-Instruct, for codecs, precisions, recipes and architectures.

`data` has the target answer prompts, of which every sixth is held out. `run` trains variants side by side, each given
as NAME:option=value,... on top of a small drafter's defaults. `paper=true` starts from configs/paper.toml. `codec`,
`basis`, `bits`, `top-k`, `rolling`, `target-precision` and `ignored-share` pick the cache. `basis` and `init` name
another variant, of this command or of an earlier one in the same folder. Variants start in the order given, so put
those that must wait last.
`score` takes drafters from elsewhere to the held-out answers of a folder that `run` has worked in.

A drafter is scored from its export, on unquantised features, by replaying greedy speculative decoding along the
target's greedy answers to the held-out prompts: the count that `dflash eval` makes, much faster. It is scored on
other_prompts.toml too. A variant's `seconds_in_steps` is its GPU time only if it ran alone, with `--processes 1`.
"""

import json
import multiprocessing
import os
import tomllib
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from unittest import mock

import click
from shapes import default_device, report

from dflash_pipeline import api
from dflash_pipeline.extract.fill import learned_calibration
from dflash_pipeline.train.run.metrics_file import read_metrics

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_PROMPTS = Path(__file__).with_name("other_prompts.toml")
PRELOADED = ["dflash_pipeline.api", "transformers.models.llama.modeling_llama", "torch._inductor.compile_fx"]
HELD_OUT_EVERY = 6
ANSWER_TOKENS = 256
SMALL = {"draft_layers": 3, "block_size": 8, "pack_tokens": 8192, "anchors": 1024, "batch_packs": 1, "steps": 1200}


@dataclass(frozen=True)
class Cache:
    """Variants that agree in these share one."""

    data: str = "train"
    codec: str = "q8"
    basis: str | None = None
    bits: float | None = None
    top_k: int | None = None
    rolling: str | None = None
    target_precision: str | None = None
    ignored_share: float | None = None  # in the learned codec's calibration

    @classmethod
    def taken_from(cls, options: dict) -> "Cache":
        """What is left in `options` is for training."""
        chosen = {field.name: options.pop(field.name) for field in fields(cls) if field.name in options}
        if "basis" in chosen:
            chosen.setdefault("codec", "learned")
        return cls(**chosen)

    @property
    def name(self) -> str:
        others = [f"{key}={value}" for key, value in asdict(self).items() if value and key not in ("data", "codec")]
        return "-".join([self.data, self.codec, *others])


HELD_OUT = Cache("held-out", "bf16")
OTHER_KINDS = Cache("other-kinds", "bf16")


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("folder", type=Path)
@click.argument("prompts", nargs=-1, type=Path)
@click.option("--target", default=TARGET)
@click.option("--answers", default=10, help="To each training prompt.")
@click.option("--batch-size", default=2048)
def data(folder: Path, prompts: tuple[Path, ...], target: str, answers: int, batch_size: int) -> None:
    texts = [json.loads(line)["turns"][0] for path in prompts for line in path.read_text().splitlines()]
    training = sorted((text for n, text in enumerate(texts) if n % HELD_OUT_EVERY for _ in range(answers)), key=len)
    kinds = tomllib.loads(OTHER_PROMPTS.read_text())
    greedy = {"temperature": 0}
    sets = {
        "train": ([{"prompt": text} for text in training], {}),
        HELD_OUT.data: ([{"prompt": text} for text in texts[::HELD_OUT_EVERY]], greedy),
        OTHER_KINDS.data: ([{"prompt": text, "kind": kind} for kind in kinds for text in kinds[kind]], greedy),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, (rows, options) in sets.items():
        questions = folder / f"{name}-prompts.jsonl"
        questions.write_text("".join(json.dumps(row) + "\n" for row in rows))
        options |= {"max_new_tokens": ANSWER_TOKENS, "batch_size": batch_size}
        api.regenerate(api.RegenerateSettings(target=target, data=[questions], out=folder / f"{name}.jsonl", **options))


@main.command()
@click.argument("folder", type=Path)
@click.argument("variants", nargs=-1)
@click.option("--target", default=TARGET)
@click.option("--processes", default=12)
def run(folder: Path, variants: tuple[str, ...], target: str, processes: int) -> None:
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import that looks for a GPU keeps all forks from using it
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)  # or importing would take a good part of each task
    with ProcessPoolExecutor(processes, context, max_tasks_per_child=1) as pool:
        tasks = {cache.name: pool.submit(_extract, folder, target, cache) for cache in (HELD_OUT, OTHER_KINDS)}
        for variant in variants:
            name, _, text = variant.partition(":")
            options = _options(text)
            cache = Cache.taken_from(options)
            earlier = [tasks[other] for other in (cache.basis, options.get("init")) if other in tasks]
            if any(task.exception() for task in earlier):  # which waits for them
                report(failed=name, error="the variant that it starts from failed")
                continue
            if cache.name not in tasks:
                tasks[cache.name] = pool.submit(_extract, folder, target, cache)
            tasks[name] = pool.submit(_train, folder, name, cache, options)
        for name, task in tasks.items():
            if error := task.exception():
                report(failed=name, error=repr(error)[-1500:])


@main.command()
@click.argument("folder", type=Path)
@click.argument("drafters", nargs=-1, type=Path)
def score(folder: Path, drafters: tuple[Path, ...]) -> None:
    for drafter in drafters:
        report(drafter=str(drafter), **_scores(drafter, folder))


def _options(text: str) -> dict:
    options = dict(pair.split("=") for pair in text.split(",") if pair)
    for key, value in options.items():
        with suppress(ValueError):
            options[key] = json.loads(value)
    paper = tomllib.loads((Path(__file__).parents[1] / "configs" / "paper.toml").read_text())["train"]
    chosen = (paper if options.pop("paper", False) else {}) | options
    length = {"steps": None} if "epochs" in chosen else {}
    return SMALL | length | {key.replace("-", "_"): value for key, value in chosen.items()}


def _extract(folder: Path, target: str, cache: Cache) -> None:
    places = {"target": target, "data": [folder / f"{cache.data}.jsonl"], "cache": folder / cache.name}
    if cache.basis:
        places["basis"] = folder / "runs" / cache.basis
    sizes = {"codec": cache.codec, "bits": cache.bits, "top_k": cache.top_k, "rolling": cache.rolling}
    settings = api.ExtractSettings(**places, **sizes, val_fraction=0, precision=cache.target_precision or "bf16")
    share = cache.ignored_share or learned_calibration.IGNORED_SHARE
    with mock.patch.object(learned_calibration, "IGNORED_SHARE", share):
        summary = api.extract(replace(settings, devices=str(default_device())))  # one device, and so this process
    report(cache=cache.name, tokens=summary.tokens, answers=summary.counts["answer_tokens"], bytes=summary.bytes)


def _train(folder: Path, name: str, cache: Cache, options: dict) -> None:
    out = folder / "runs" / name
    if "init" in options:
        options["init"] = folder / "runs" / options["init"]
    usual = {"save_every": 10**6, "follow": True, "pick": "last"}
    api.train(api.TrainSettings(cache=[folder / cache.name], out=out, **usual | options))
    seconds = sum(step.get("seconds", 0) for step in read_metrics(out))
    report(variant=name, **_scores(out / "drafter", folder), seconds_in_steps=seconds)


def _scores(drafter: Path, folder: Path) -> dict[str, float]:
    return {
        "acceptance_length": replayed_acceptance(drafter, folder / HELD_OUT.name),
        "on_other_kinds": replayed_acceptance(drafter, folder / OTHER_KINDS.name),
    }


def replayed_acceptance(drafter: Path, held_out: Path) -> float:
    settings = api.CompareSettings(drafter=[drafter], cache=held_out, samples="all", max_tokens=2**62)
    return api.compare(settings).drafters[0].acceptance_length


if __name__ == "__main__":
    main()
