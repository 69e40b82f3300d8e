from dflash_pipeline.api import ExtractSettings, JobSettings, TrainSettings, run
from dflash_pipeline.train.resolve import resolve
from support.commands import TINY_CACHE, TINY_RUN


def test_a_dry_run_counts_the_steps_of_samples_that_are_longer_than_a_pack(tmp_path, target, data, cache):
    options = TINY_RUN | {"out": tmp_path / "run", "pack_tokens": 16, "batch_packs": 1}
    absent_gpus = {"extract": "200", "train": "201"}  # so that nothing is rehearsed
    folder = tmp_path / "cache"
    job = JobSettings(
        extract=ExtractSettings(target=target, data=data, cache=folder, devices=absent_gpus["extract"], **TINY_CACHE),
        train=TrainSettings(cache=folder, **options | {"devices": absent_gpus["train"]}),
        dry_run=True,
    )
    spec = resolve(TrainSettings(cache=cache, **options))
    assert spec.data.training.packs["parts"].max() > 1
    assert run(job).forecast.steps == spec.schedule.steps
