"""What a cache holds: its summary, its integrity and the text of its samples."""

from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
from tokenizers import Tokenizer

from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.settings import Location

from .entries import split_words
from .manifest import LENGTH, LINE, SOURCE, TARGET_FILES
from .reader import DamagedCache, FeatureCache

AGREEMENT_SAMPLES = 300
LOW_AGREEMENT = 0.7


@dataclass(frozen=True)
class SampleText:
    source: str
    line: int
    spans: list[tuple[str, bool]]  # text, and whether it is supervised


@dataclass(frozen=True, kw_only=True)
class CacheSummary:
    url: str
    target: str
    samples: int
    validation_samples: int
    tokens: int
    rejected: int
    bytes: int  # predicted, in a dry run
    codec: str
    layers: list[int]
    complete: bool
    counts: dict[str, int]  # what planning did to the rows
    shards: int
    shards_done: int = 0
    agreement: float | None = None  # how often a supervised token is the target's first choice
    damaged: dict[str, str] = field(default_factory=dict)
    shown: list[SampleText] = field(default_factory=list)
    # Only a dry run gives these.
    length_percentiles: dict[str, int] | None = None
    bytes_by_codec: dict[str, int] | None = None
    free_bytes: int | None = None


def inspect(url: Location, *, verify: bool = False, sample: int | None = None) -> CacheSummary:
    """Summarises a cache. `verify` reads every byte of it, and `sample` adds that sample's text."""
    cache = FeatureCache.open(url)
    manifest, unfinished = cache.manifest, set(cache.unfinished())
    damaged = cache.plan_faults(verify) | cache.faults(verify)
    shown = []
    if sample is not None:
        if not 0 <= sample < len(cache):
            raise UserError(f"There is no sample {sample}: the cache has samples 0 to {len(cache) - 1}.")
        tokenizer = Tokenizer.from_buffer(cache.read(f"{TARGET_FILES}/tokenizer.json"))
        spans = text_spans(tokenizer, cache.planned_words(range(sample, sample + 1)))
        shown.append(SampleText(manifest.sources[cache.index[sample, SOURCE]], int(cache.index[sample, LINE]), spans))
    return CacheSummary(
        url=cache.url,
        target=manifest.target,
        samples=len(cache),
        validation_samples=manifest.validation_samples,
        tokens=int(cache.index[:, LENGTH].sum()),
        rejected=manifest.counts["rejected"],
        bytes=sum(cache.store.sizes().values()),
        codec=manifest.codec,
        layers=manifest.layers,
        complete=not unfinished and not damaged,
        counts=manifest.counts,
        shards=len(cache.shards),
        shards_done=sum(shard.key not in unfinished for shard in cache.shards),
        agreement=agreement(cache),
        damaged=damaged,
        shown=shown,
    )


def agreement(cache: FeatureCache) -> float | None:
    """The share of supervised tokens that the target ranks first, once the first few hundred samples are filled."""
    agreed = supervised = 0
    for shard in cache.shards:
        if shard.samples.start >= AGREEMENT_SAMPLES:
            break
        if not cache.is_done(shard.key):
            return None
        try:
            record = cache.record(shard.key)
            agreed, supervised = agreed + record["agreed"], supervised + record["supervised"]
        except (DamagedCache, KeyError):  # `faults` reports a damaged record
            return None
    return agreed / max(supervised, 1)


def describe_agreement(share: float) -> str:
    advice = " That is low. A drafter learns best from the target's own words: run `dflash regenerate` on the data."
    return f"{share:.0%} of the answers' tokens are the target's first choice." + advice * (share < LOW_AGREEMENT)


def text_spans(tokenizer: Tokenizer, words: np.ndarray) -> list[tuple[str, bool]]:
    ids, mask = split_words(words)
    runs = groupby(zip(ids.tolist(), mask.tolist()), key=lambda pair: pair[1])
    return [(tokenizer.decode([token for token, _ in run], skip_special_tokens=False), on) for on, run in runs]
