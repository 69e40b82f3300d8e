"""The reference step, ours against the peers': forward and backward of the Qwen3.6-27B drafter on one sequence.

Each contender has its own process. All warm up together, and are then timed one after another. In fp8 the
weights are cast once for all the packs of an optimizer step, so that is timed apart. An H200 has room for six.
"""

import multiprocessing
import statistics
import traceback
from contextlib import ExitStack

import click
import torch
from shapes import clock, default_device, print_profile, report, target_config
from step_contenders import CONTENDERS, TOKENS, Ours, Step, drafter_config

from dflash_pipeline.common.workers import fp8
from dflash_pipeline.common.workers.devices import compute_dtype

UNTIMED = 3
REPEATS = 15


def build(name: str, shape: str) -> Step:
    target = target_config(shape).to_dict()
    device = default_device()
    config = drafter_config(target)
    torch.set_default_dtype(compute_dtype(device))
    with device:
        ids = torch.randint(config.vocabulary, (TOKENS,))
        features = torch.randn(TOKENS, len(config.taps) * config.hidden)
        model, forward_backward = CONTENDERS[name](target, ids, features)
    torch.set_default_dtype(torch.float32)

    def step() -> None:
        model.zero_grad()
        forward_backward()

    return model, step


def contend(name: str, shape: str, profile: bool, all_warm, turn) -> None:
    try:
        model, step = build(name, shape)
        with fp8.weights_held(model):
            for _ in range(UNTIMED):
                step()
        torch.cuda.empty_cache()
    except Exception:
        print(name, "failed:", traceback.format_exc()[-2500:], flush=True)
        return
    finally:
        all_warm.wait()
    with turn, ExitStack() as held:
        on_gpu = torch.cuda.is_available()
        times = []
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        for _ in range(2):  # the first time pays for the memory
            held.close()
            began = clock()
            held.enter_context(fp8.weights_held(model))
        casts = {"weight_cast_ms": 1000 * (clock() - began)} if name.startswith("fp8") else {}
        for _ in range(UNTIMED + (REPEATS if on_gpu else 1)):
            began = clock()
            step()
            times.append(clock() - began)
        peak = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None
        report(contender=name, ms=1000 * statistics.median(times[UNTIMED:]), peak_gib=peak, **casts)
        if profile and isinstance(CONTENDERS[name], Ours):
            print_profile(step)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CONTENDERS)))
@click.option("--shape", default="qwen3.6-27b")
@click.option("--profile", is_flag=True)
def main(names: tuple[str, ...], shape: str, profile: bool) -> None:
    names = names or ("bf16-exact", "fp8-sparse", "fp8-sampled", "specforge", "speculators")
    context = multiprocessing.get_context("spawn")
    all_warm = context.Barrier(len(names))
    turn = context.Lock()
    processes = [context.Process(target=contend, args=(name, shape, profile, all_warm, turn)) for name in names]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


if __name__ == "__main__":
    main()
