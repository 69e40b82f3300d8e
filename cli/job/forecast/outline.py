"""A job's sizes and counts: all that follows from its settings and its data, whatever the machine's speed."""

from dataclasses import dataclass
from pathlib import Path

from dflash_pipeline.common.cache import FeatureCache, keys
from dflash_pipeline.common.data.resolve import load_template, open_reader
from dflash_pipeline.common.data.thinning import ThinningRules
from dflash_pipeline.common.storage.store import open_store
from dflash_pipeline.extract.cost.answers import AssumedAnswers, is_all_answered
from dflash_pipeline.extract.cost.figures import Extractor
from dflash_pipeline.extract.cost.outline import CacheOutline, coefficients
from dflash_pipeline.extract.cost.target_size import TargetSize
from dflash_pipeline.extract.regenerate.checked_rows import check_rows
from dflash_pipeline.extract.regenerate.output import Output
from dflash_pipeline.train.cost.command import outline_run
from dflash_pipeline.train.cost.figures import Trainers
from dflash_pipeline.train.cost.outline import RunOutline
from dflash_pipeline.train.resolve import arithmetic, as_begun

from ..checks import blaming, place
from ..layout import Layout
from ..request import Intent
from ..settings import JobSettings


@dataclass(frozen=True)
class JobOutline:
    job: JobSettings
    layout: Layout
    answers: AssumedAnswers | None  # while `regenerate` has work left
    cache: CacheOutline
    target: TargetSize
    extractor: Extractor
    run: RunOutline
    trainers: Trainers  # as training starts
    eval_prompts: int

    @property
    def extraction_flops(self) -> float:
        return self.cache.flops(self.target)

    @property
    def extractors(self) -> int:
        return len(self.layout.extract) // len(self.extractor.devices)


def outline_job(job: JobSettings, layout: Layout, intent: Intent) -> JobOutline:
    answers = _assumed_answers(job, intent)
    with blaming("extract"):
        cache = CacheOutline.of(intent.with_answers(answers))
        target = TargetSize.of(intent.request.target_config)
    with blaming("train"):
        planned = cache.as_cache(open_store(job.extract.cache))
        own = place(job.extract.cache)
        caches = [planned if place(url) == own else FeatureCache.open(url) for url in job.train.cache]
        run = outline_run(job.train, caches, coefficients(caches[0].manifest))

    decoding_batches = {1} if job.eval else set()
    if job.regenerate and answers and layout.regenerate:
        decoding_batches.add(job.regenerate.batch_size)
    group = layout.extract[: job.extract.gpus_per_target]
    servers = len(intent.servers.urls) if intent.servers else 0
    extractor = Extractor(group, job.extract.batch_tokens, job.extract.compile, tuple(decoding_batches), servers)
    trainers = Trainers(
        devices=layout.train if layout.together else layout.train_alone,
        arithmetic=arithmetic(as_begun(job.train)),
        frozen_weights=target.frozen,
        entry_bytes=max(one.manifest.entry_bytes(keys.TRAINING) for one in caches),
    )
    return JobOutline(
        job, layout, answers, cache, target, extractor, run, trainers, _eval_prompts(intent, answers, planned)
    )


def _assumed_answers(job: JobSettings, intent: Intent) -> AssumedAnswers | None:
    settings = job.regenerate
    if settings is None:
        return None
    out = Path(settings.out)
    with blaming("regenerate"):
        reader = open_reader(settings, load_template(settings), intent.request.reader.vocabulary).without_file(out)
        keeps_repeats = settings.keep_repeats or Output(out).is_from_an_earlier_release()
        questions = check_rows(reader, ThinningRules(settings.drop_duplicates, keeps_repeats))
        if is_all_answered(questions, out):
            return None
        return AssumedAnswers.of(questions, out, settings.max_new_tokens, is_sampled=settings.temperature > 0)


def _eval_prompts(intent: Intent, answers: AssumedAnswers | None, planned: FeatureCache) -> int:
    settings = intent.job.eval
    if settings is None:
        return 0
    with blaming("eval"):
        if not settings.cache:
            return sum(1 for _ in intent.reader_for(settings, answers).rows())
        is_planned = place(settings.cache) == place(intent.job.extract.cache)
        held_out = (planned if is_planned else FeatureCache.open(settings.cache)).held_out_samples
    return len(held_out[settings.skip :][: settings.limit])
