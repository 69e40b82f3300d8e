"""Everything before the workers start: plan a new cache, or check an existing one and find what it still needs."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np

from dflash_pipeline.common.cache import manifest as layout
from dflash_pipeline.common.cache.manifest import CALIBRATION, CALIBRATION_COPY, Manifest, record_key
from dflash_pipeline.common.cache.reader import DamagedCache, FeatureCache, file_record, read_manifest
from dflash_pipeline.common.cache.summary import CacheSummary, SampleText
from dflash_pipeline.common.console import human_size, say
from dflash_pipeline.common.data.rejections import as_json_lines
from dflash_pipeline.common.data.resolve import load_template, open_reader
from dflash_pipeline.common.data.samples import SampleRules
from dflash_pipeline.common.errors import UserError, refuse_changes
from dflash_pipeline.common.storage.files import PARTIAL, writing
from dflash_pipeline.common.storage.folder import FolderStore
from dflash_pipeline.common.storage.store import Store, open_store
from dflash_pipeline.common.target.config import load_config
from dflash_pipeline.common.target.hub import portable_name
from dflash_pipeline.common.target.weights import target_fingerprint
from dflash_pipeline.extract.settings import DEFAULT_CODEC, ExtractSettings

from .choices import choose_layers, choose_mask_token
from .corpus import Corpus, read_corpus, spooled_words
from .placement import Plan, choose, plan_codecs, too_large
from .zarr_files import plan_files, write_plan, write_root

PERCENTILES = (0, 50, 90, 99, 100)


class Job:
    """One `extract` command, with its options resolved against the target."""

    def __init__(self, settings: ExtractSettings) -> None:
        self.settings, self.store = settings, open_store(settings.cache)
        self.config = load_config(str(settings.target))
        self.like = FeatureCache.open(settings.like) if settings.like else None
        self.layers = choose_layers(settings, self.config.num_hidden_layers, self.like.manifest if self.like else None)
        usual = self.like.manifest.codec if self.like else DEFAULT_CODEC
        self.codec = settings.codec or (None if settings.max_size else usual)
        if settings.top_k > self.config.vocab_size:
            raise UserError(f"--top-k is larger than the target's vocabulary of {self.config.vocab_size}.")
        self.reader = open_reader(settings, load_template(settings), self.config.vocab_size)
        self.rules = SampleRules(settings.max_length, settings.turns == "last")

    def forecast(self) -> CacheSummary:
        corpus = read_corpus(self.reader, self.rules, previews=self.settings.preview)
        plans = self._plans(corpus)
        plan, samples = choose(plans, self.codec, corpus.samples, self.settings), corpus.samples
        sources, tokenizer = plan.manifest.sources, self.reader.template.backend
        return CacheSummary(
            url=self.store.url,
            target=plan.manifest.target,
            samples=len(samples),
            validation_samples=plan.manifest.validation_samples,
            tokens=int(samples["length"].sum()),
            rejected=corpus.counts.rejected,
            bytes=plan.size,
            codec=plan.manifest.codec,
            layers=self.layers,
            complete=False,
            counts=asdict(corpus.counts),
            shards=len(plan.manifest.shards(plan.index)),
            shown=[
                SampleText(sources[sample["source"]], int(sample["line"]), words.spans(tokenizer))
                for sample, words in zip(samples, corpus.previews)
            ],
            length_percentiles={f"p{p}": int(np.percentile(samples["length"], p)) for p in PERCENTILES},
            bytes_by_codec={codec: other.size for codec, other in plans.items()},
            free_bytes=self.store.free_bytes(),
        )

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        ours = any(self.store.exists(key) for key in (layout.LOCK, layout.ROOT_COPY))
        if not ours and any(not key.startswith("lost+found") for key in self.store.sizes()):
            raise UserError(f"{self.store.url} holds other files and is not a cache. Choose a new or empty --cache.")
        with self.store.lock(
            layout.LOCK, f"Another `dflash extract` is running on {self.store.url}. Wait, or stop it."
        ):
            yield

    def prepare(self) -> list[int] | None:
        """Leaves the cache planned and free of damage. Returns the shards to fill, or None if it is complete."""
        for key in self.store.sizes():
            if key.endswith(PARTIAL):
                self.store.delete(key)
        if manifest := _recover_manifest(self.store):
            cache = FeatureCache(self.store, manifest)
            self._check_and_mend(cache)
        else:
            cache = FeatureCache(self.store, self._plan_new())
        self._copy_calibration(cache)
        unfinished = set(cache.unfinished())
        pending = [number for number, shard in enumerate(cache.shards) if shard.key in unfinished]
        for number in pending if isinstance(self.store, FolderStore) else ():
            self.store.delete(cache.shards[number].key)  # its room counts as free
        needed, free = sum(cache.shards[number].size for number in pending), self.store.free_bytes()
        if free is not None and needed > free:
            raise UserError(
                f"The rest of the cache needs {human_size(needed)}, but {human_size(free)} is free. Make room."
            )
        return pending if unfinished else None

    def _copy_calibration(self, cache: FeatureCache) -> None:
        """Supplies a lacking calibration from its other copy, or from the cache that lends it."""
        copies = {CALIBRATION, CALIBRATION_COPY}
        lacking = copies.intersection(cache.unfinished())  # is_done would remember records that mending deleted
        for key in lacking:
            if lacking < copies:
                cache.put(key, [cache.read(*copies - lacking)])
            elif self.like and "calibration" in cache.manifest.fingerprints:
                cache.put(key, [self.like.read(CALIBRATION)])

    def _plan_new(self) -> Manifest:
        with self._spool() as spool:
            corpus = read_corpus(self.reader, self.rules, spool)
            plans = self._plans(corpus)
            plan = choose(plans, self.codec, corpus.samples, self.settings)
            if (free := self.store.free_bytes()) is not None and plan.size > free:
                raise too_large(plan, plans, corpus.samples, free, f"only {human_size(free)} is free")
            say(f"Planned {len(plan.index):,} samples: {human_size(plan.size)} as {plan.manifest.codec}.")
            manifest = replace(plan.manifest, fingerprints=plan.manifest.fingerprints | self._fingerprints)
            return write_plan(self.store, manifest, self._files(plan, corpus, spool))

    def _check_and_mend(self, cache: FeatureCache) -> None:
        manifest, deep = cache.manifest, self.settings.verify
        recorded = {"calibration": "its own", "codec": manifest.codec, "layers": manifest.layers}
        recorded |= self.settings.defining().implied | manifest.settings | manifest.fingerprints
        current = self.settings.defining().values | self._fingerprints | {"layers": self.layers}
        current |= {"codec": self.codec or manifest.codec} | self._borrowed(manifest.codec)
        refuse_changes(cache.url, recorded, current, "Restore them to resume, or choose a new --cache (see --like).")
        if faults := cache.plan_faults(deep):
            say(f"Planning again, to rebuild {', '.join(faults)}.")
            with self._spool() as spool:
                corpus = read_corpus(self.reader, self.rules, spool)
                for key, data in self._files(self._plans(corpus)[manifest.codec], corpus, spool):
                    if key in faults and file_record([data]) == manifest.files[key]:
                        self.store.write(key, [data])
                        del faults[key]
            if faults:
                raise UserError(
                    f"{', '.join(faults)} in {cache.url} cannot be rebuilt exactly. Use the paths and library versions "
                    "that made the cache, or restore it from a copy."
                )
        for key, fault in cache.faults(deep).items():
            say(f"Rebuilding {key}: {fault}.")
            self.store.delete(record_key(key))

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        weights = target_fingerprint(str(self.settings.target))
        if self.like and self.like.manifest.fingerprints["target"] != weights:
            raise UserError(f"--like {self.like.url} was made from another target ({self.like.manifest.target}).")
        return {"target": weights} | self.reader.fingerprints()

    def _borrowed(self, codec: str) -> dict[str, str]:
        """The fingerprint of the calibration that --like lends. It serves only its own codec."""
        if self.like and self.like.manifest.codec == codec:
            return {"calibration": self.like.record(CALIBRATION)["xxh3"]}
        return {}

    def _plans(self, corpus: Corpus) -> dict[str, Plan]:
        base = Manifest(
            target=portable_name(str(self.settings.target)),
            target_config=json.loads(self.config.to_json_string(use_diff=False)),
            tied_head=bool(getattr(self.config, "tie_word_embeddings", False)),
            fingerprints={},
            settings=self.settings.defining().to_json(),
            codec=DEFAULT_CODEC,
            layers=self.layers,
            top_k=self.settings.top_k,
            mask_token=(
                self.like.manifest.mask_token
                if self.like
                else choose_mask_token(self.reader.template, corpus.used_tokens)
            ),
            shard_tokens={},
            validation_samples=0,
            sources=[source.name for source in self.reader.sources],
            counts=asdict(corpus.counts),
            files={},
        )
        extra = sum(len(data) for _, data in self._side_files(corpus)) + 2 * len(json.dumps(base.target_config))
        plans = plan_codecs(corpus.samples, base, self.settings, extra)
        return {
            codec: replace(plan, manifest=replace(plan.manifest, fingerprints=self._borrowed(codec)))
            for codec, plan in plans.items()
        }

    def _files(self, plan: Plan, corpus: Corpus, spool: IO[bytes]) -> Iterator[tuple[str, bytes]]:
        return chain(plan_files(plan, spooled_words(spool, corpus, plan.order)), self._side_files(corpus))

    def _side_files(self, corpus: Corpus) -> Iterator[tuple[str, bytes]]:
        template = self.reader.template
        yield layout.REJECTED, as_json_lines(corpus.rejections)
        yield f"{layout.TARGET_FILES}/config.json", self.config.to_json_string().encode()
        yield f"{layout.TARGET_FILES}/tokenizer.json", template.backend.to_str().encode()
        yield f"{layout.TARGET_FILES}/chat_template.jinja", str(template.jinja).encode()

    @contextmanager
    def _spool(self) -> Iterator[IO[bytes]]:
        """A nameless file for all the tokens: on the cache's own disk if it has one, since /tmp is often small."""
        folder = self.store.root if isinstance(self.store, FolderStore) else Path(tempfile.gettempdir())
        with writing(folder), tempfile.TemporaryFile(dir=folder) as spool:
            yield spool


def _recover_manifest(store: Store) -> Manifest | None:
    """The manifest from whichever of its two copies is intact, after mending the other."""
    intact: list[Manifest] = []
    for key in (layout.ROOT, layout.ROOT_COPY):
        with suppress(DamagedCache):
            intact += filter(None, [read_manifest(store, key)])
    if len(intact) == 1:
        write_root(store, intact[0])
    if not intact and store.sizes(layout.DONE):
        raise UserError(f"Both copies of the manifest of {store.url} are lost. Restore one, or choose a new --cache.")
    return intact[0] if intact else None
