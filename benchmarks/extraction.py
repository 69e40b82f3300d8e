"""`dflash extract` from tokens to synced shards, on ragged samples and random weights, against the card's own rate.

Each precision runs in turn, on the same weights and samples. The cache in bf16 stays in FOLDER/cache, for loop.py.
The learned codec gets a random basis. It and pca are calibrated on as
few tokens as they allow, since calibration.py times that.
"""

import gc
import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import click
import numpy as np
import safetensors.torch
import torch
from shapes import (
    clock,
    default_device,
    peak_gib,
    print_profile,
    ragged_lengths,
    report,
    save_weightless_target,
    seconds_for,
    target_config,
    write_random_samples,
)

from dflash_pipeline.api import ExtractSettings, FeatureCache, extract
from dflash_pipeline.common.cache.codecs import CODECS, LEARNED
from dflash_pipeline.common.cache.keys import record_key
from dflash_pipeline.common.workers.devices import compute_dtype
from dflash_pipeline.extract.cost.random_weights import random_tensors
from dflash_pipeline.extract.cost.target_size import TargetSize
from dflash_pipeline.extract.fill.batches import Batcher
from dflash_pipeline.extract.fill.filler import Filler
from dflash_pipeline.extract.fill.soundness import Screening
from dflash_pipeline.extract.fill.source import FeatureSource
from dflash_pipeline.extract.plan.choices import default_layers
from dflash_pipeline.extract.plan.sizes import MIN_TOKENS_PER_FEATURE

PLAIN_BATCH = 4
PLAIN_BATCHES = 3
SUSTAINED_SECONDS = 3
PROFILED_SAMPLES = 10
CACHES = {"bf16": "cache", "fp8": "cache-fp8"}


def sustained_rate(device: torch.device) -> float:
    """FLOP/s of a large matrix product, once the card has had a second to settle at its power limit."""
    size = 8192 if device.type == "cuda" else 512
    a, b = torch.randn(2, size, size, device=device, dtype=compute_dtype(device))
    for seconds in (1, SUSTAINED_SECONDS):
        began = clock()
        count = 0
        while clock() - began < seconds:
            count += len([a @ b for _ in range(20)])
    return 2 * size**3 * count / (clock() - began)


@torch.no_grad()
def plain_rate(model, lengths: np.ndarray, layers: list[int]) -> float:
    """Tokens a second of a padded transformers loop that brings the taps to the host, and writes nothing."""
    batches = np.resize(lengths, (PLAIN_BATCHES, PLAIN_BATCH))
    for _ in range(2):  # the first round pays for whatever each new shape costs
        began = clock()
        for batch in torch.tensor(batches, device=model.device):
            mask = torch.arange(int(batch.max()), device=model.device) < batch[:, None]
            ids = torch.randint(model.config.vocab_size, mask.shape, device=model.device)
            out = model.base_model(ids, attention_mask=mask.long(), output_hidden_states=True, use_cache=False)
            torch.cat([out.hidden_states[layer + 1][mask] for layer in layers], 1).cpu()
            del out
    return batches.sum() / (clock() - began)


def save_random_basis(config, folder: Path) -> Path:
    """No more of a drafter than the learned codec reads."""
    taps = default_layers(config.num_hidden_layers)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"target_layer_ids": taps}))
    fc = torch.randn(config.hidden_size, len(taps) * config.hidden_size, dtype=torch.bfloat16)
    safetensors.torch.save_file({"fc.weight": fc}, folder / "model.safetensors")
    return folder


def encoding_seconds(cache: FeatureCache, device: torch.device) -> float:
    """For one token, in a batch of the default size."""
    tokens = ExtractSettings.batch_tokens
    features = torch.randn(tokens, cache.manifest.feature_shape.width, device=device, dtype=compute_dtype(device))
    encoding = cache.encoding(device)
    return seconds_for(lambda: encoding.encode(features)) / tokens


def extract_with_random_weights(settings: ExtractSettings, config, device: torch.device) -> FeatureSource:
    """Returns the worker's source. The weights are loaded as a checkpoint's are."""
    sources = []

    def noted_source(target, shares_prefixes: bool) -> FeatureSource:
        report(precision=settings.precision, peak_gib_while_loading=peak_gib())
        sources.append(FeatureSource(target, shares_prefixes))
        return sources[0]

    tensors = random_tensors(config, device)
    shutil.rmtree(settings.cache, ignore_errors=True)
    with (
        mock.patch("dflash_pipeline.common.target.weights.plain_tensors", return_value=tensors),
        mock.patch("dflash_pipeline.extract.fill.worker.plain_tensors", return_value=tensors),
        mock.patch("dflash_pipeline.extract.fill.worker.FeatureSource", noted_source),
        mock.patch("dflash_pipeline.extract.plan.request.target_fingerprint", return_value="random"),
        mock.patch("dflash_pipeline.extract.fill.calibration.TOKENS_PER_FEATURE", MIN_TOKENS_PER_FEATURE),
    ):
        extract(settings)
    return sources.pop()


def steady_state(cache: FeatureCache, folder: Path) -> tuple[range, float]:
    """Samples and seconds from the first shard's record to the last full one's: no compiling, and no calibrating."""
    if len(cache.shards) < 3:
        raise click.ClickException("Timing takes at least three shards. Raise --samples, or lower --shard-tokens.")
    first, last = ((folder / record_key(cache.shards[n].key)).stat().st_mtime for n in (0, -2))
    return range(cache.shards[1].samples.start, cache.shards[-2].samples.stop), last - first


def profile_a_batch(cache: FeatureCache, source: FeatureSource) -> None:
    filler = Filler(cache, source, Batcher(cache, 0, lambda: None), Screening(cache, source, 0), 0)
    encoding = cache.encoding(source.device)
    samples = cache.training_samples[:PROFILED_SAMPLES]
    print("tokens:", cache.index.lengths_of(samples).sum())
    print_profile(lambda: filler.compute(samples, encoding), calls=2)


def measure(settings: ExtractSettings, config, device: torch.device, profile: bool, plain: bool) -> float:
    """Prints the figures of one precision, and returns its tokens a second."""
    source = extract_with_random_weights(settings, config, device)
    peak = peak_gib()
    cache = FeatureCache.open(settings.cache)
    timed, seconds = steady_state(cache, Path(settings.cache))
    lengths = cache.index.lengths_of(timed)
    rate = lengths.sum() / seconds
    flops = TargetSize.of(config).flops(lengths, supervised=int(cache.planned_tokens(timed).mask.sum()))
    card = sustained_rate(device)
    speed = {"tokens_per_second": rate, "gb_per_second": rate * cache.shards[0].entry_bytes / 1e9}
    report(
        precision=settings.precision, seconds=seconds, **speed, card_tflops=card / 1e12, share=flops / seconds / card
    )
    report(codec=settings.codec, encodings_share_of_the_time=rate * encoding_seconds(cache, device), peak_gib=peak)
    if profile:
        profile_a_batch(cache, source)
    if plain and settings.precision == "bf16":
        model = source.target.model
        for module in model.modules():  # back to transformers' own code
            module.__dict__.pop("forward", None)
        model.set_attn_implementation("sdpa")
        baseline = plain_rate(model, lengths, cache.manifest.layers)
        report(plain_tokens_per_second=baseline, ratio=rate / baseline)
    return rate


def free_the_device(device: torch.device) -> None:
    torch.compiler.reset()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


@click.command(help=__doc__)
@click.argument("shape")
@click.argument("folder", type=Path)
@click.option("--samples", default=320)
@click.option("--layers", type=int, help="Fewer than the real model's, to try things out.")
@click.option("--codec", default="q8", type=click.Choice([*CODECS, LEARNED]))
@click.option("--shard-tokens", type=int, help="A small codec needs this, to fill three shards soon.")
@click.option("--val-fraction", default=0.0, help="For validation.py. Held-out shards are bf16, which skews the rate.")
@click.option("--precision", "precisions", multiple=True, default=list(CACHES), type=click.Choice(list(CACHES)))
@click.option("--profile", is_flag=True)
@click.option("--plain", is_flag=True, help="Also time a plain loop. For a hybrid, its kernels take minutes to warm.")
def main(
    shape: str,
    folder: Path,
    samples: int,
    layers: int | None,
    codec: str,
    shard_tokens: int | None,
    val_fraction: float,
    precisions: tuple[str, ...],
    profile: bool,
    plain: bool,
) -> None:
    config = target_config(shape, layers)
    device = default_device()
    save_weightless_target(config, folder / "target")
    write_random_samples(folder / "data.jsonl", ragged_lengths(samples), config.vocab_size)
    settings = ExtractSettings(
        target=folder / "target",
        data=[folder / "data.jsonl"],
        cache=folder,
        basis=save_random_basis(config, folder / "basis") if codec == LEARNED else None,
        codec=codec,
        shard_tokens=shard_tokens,
        val_fraction=val_fraction,
        devices=str(device),
    )
    rates = {}
    for precision in precisions:
        free_the_device(device)
        own = replace(settings, cache=folder / CACHES[precision], precision=precision)
        rates[precision] = measure(own, config, device, profile, plain)
    if rates.keys() == CACHES.keys():
        report(shape=shape, fp8_against_bf16=rates["fp8"] / rates["bf16"])


if __name__ == "__main__":
    main()
